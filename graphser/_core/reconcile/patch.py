"""Step 5 of a load: apply what was kept of the constructors' work to the assembled model."""

import contextlib
import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from graphser._core.caching import cached_property
from graphser._core.capture.argument_snapshot import is_plain_object
from graphser._core.reconcile.additions import is_skipped
from graphser._core.reconcile.merging import Merger
from graphser._core.reconcile.override_rules import following_override_rules
from graphser._core.restore.assemble import Assembly
from graphser._core.restore.construction import Construction, MemberOf
from graphser._core.restore.patches import ConstructorPatch, TensorSettings
from graphser._core.state import (
    TABLES,
    Member,
    Place,
    State,
    descendants,
    is_hook_table,
    join_path,
    members,
    modules_in,
    move_after,
    put_member,
    remove_member,
)
from graphser.errors import RestoreError


def apply_patches(model: Assembly, made: Construction) -> None:
    """Add, replace and remove members as the patches say. A parameter without saved values is an error."""
    patcher = _Patcher(model, made)
    with following_override_rules(model, made):
        for name in reversed(model.plan.held):
            if name in made.patches:
                patcher.apply(name, made.patches[name])
        patcher.share_merged_holders()
    _connect_hook_handles(model, made)


class _Patcher:
    def __init__(self, model: Assembly, made: Construction) -> None:
        self._model = model
        self._made = made
        self._plan = model.plan
        self._nodes = {id(instance) for instance in model.instances.values()}
        # The ids of the tensors that have their values, their device and their dtype already.
        decoded = [*model.tensors.made.values(), *model.decoder.memo.values()]
        self._settled = {id(value) for value in decoded} | made.borrowed.keys()
        self._converted: dict[int, Tensor] = {}  # by the id of the constructor's, so that ties hold
        self._new_modules: list[nn.Module] = []

    @cached_property
    def _merger(self) -> Merger:
        return Merger(self._model.instances, self._made.merged_holders)

    def share_merged_holders(self) -> None:
        """Give new layers the same configuration as the old ones, where that is a merged copy."""
        for state in map(vars, self._new_modules):
            state.update({key: self._merger.merged.get(id(value), value) for key, value in state.items()})

    def apply(self, name: str, patch: ConstructorPatch) -> None:
        obj = self._model.instances[name]
        state = vars(obj)
        dtype = self._plan.placement.dtype or _dtype_of(obj)
        saved_places = members(state)
        for member in saved_places.keys() & patch.removed:
            remove_member(state, saved_places.pop(member))

        # Members are taken in the constructor's order, and each new one is put after the one before it.
        # A `Sequential` runs its layers in that order, and any module its hooks.
        last_keys: dict[str, Any] = {}  # by table
        for member in patch.order:
            saved_place = saved_places.get(member)
            if member in patch.replaced:
                place: Place | None = self._replace_member(name, member, patch, saved_place, dtype)
            elif member in patch.added and (saved_place is None or saved_place.is_hook):
                place = self._add_member(name, member, patch.added[member], dtype)
            else:
                place = saved_place
                if member in patch.added:  # `__setstate__` has supplied it, so it is no news
                    with contextlib.suppress(ValueError):
                        self._made.findings.added.remove(MemberOf(name, member))
            if place and place.table:
                if place != saved_place or member in patch.moved:
                    move_after(state[place.table], place.key, last_keys.get(place.table))
                last_keys[place.table] = place.key

        for member in saved_places.keys() & patch.settings.keys():
            _apply_settings(saved_places[member].get(state), patch.settings[member])
        for member, items in patch.added_items.items():
            if isinstance(state.get(member), dict):
                state[member].update({key: items[key] for key in items if key not in state[member]})
        if patch.training is not None:
            state["training"] = patch.training

    def _add_member(self, name: str, member: str, new: Member, dtype: torch.dtype | None) -> Place | None:
        """Add a member that the file lacks. Return where it lies, or None if it is left out."""
        was_skipped = is_skipped(self._plan.graph.nodes[name], member)
        # An object that was skipped is meant to be made anew, with whatever layers it holds.
        tensors = _tensors_within(join_path(name, member), new.value, enter_objects=not was_skipped)
        self._refuse_new_parameters(tensors)
        if name in self._made.findings.renumbered and member.isdigit() and not was_skipped:
            return None
        state = vars(self._model.instances[name])
        put_member(state, new._replace(value=self._match_model(new.value, dtype, state)))
        return new.place

    def _replace_member(
        self,
        name: str,
        member: str,
        patch: ConstructorPatch,
        saved_place: Place | None,
        dtype: torch.dtype | None,
    ) -> Place:
        """Put what an override has made in place of the saved member, if any. Return where it lies."""
        state = vars(self._model.instances[name])
        new = patch.replaced[member]
        saved = saved_place.get(state) if saved_place else None
        value = new.value
        if member in patch.agreements:
            value = self._merger.merge(saved, value, patch.agreements[member])
        value = self._match_model(value, dtype, state)
        if (
            isinstance(saved, nn.Parameter)
            and isinstance(value, nn.Parameter)
            and id(value) not in self._settled
        ):
            value.requires_grad = saved.requires_grad  # what was frozen stays so
        self._carry_over(name, member, saved, value, new.place)
        place = new.place
        if saved_place and saved_place.table == place.table:
            place = saved_place  # a hook keeps its id, which a saved handle may hold
        elif saved_place:
            remove_member(state, saved_place)
        put_member(state, new._replace(place=place, value=value))
        return place

    def _refuse_new_parameters(self, tensors: dict[str, Tensor]) -> None:
        """Refuse a parameter without saved values, which would be a random weight in a trained model."""
        missing = [
            path for path, tensor in self._unsettled(tensors).items() if isinstance(tensor, nn.Parameter)
        ]
        if missing:
            raise RestoreError(
                f"The code now makes parameters for which the file has no values: {', '.join(missing)}. "
                "Load it with the code that saved it. Or build the new model, and fill it with "
                "graphser.load_into(model, file, strict=False)."
            )

    def _carry_over(self, name: str, member: str, old: Any, new: Any, place: Place) -> None:
        """Give a replacement the saved parameters whose name and shape fit, and note what stays new."""
        path = join_path(name, member)
        saved = _tensors_within(path, old) if type(old) is type(new) else {}
        is_registered = place.table in TABLES or not isinstance(new, Tensor)
        is_given = place.table == "_buffers" and member in self._plan.override_arguments(name)
        # A module that was shared and no longer is becomes an equal copy, with its buffers.
        is_copy = isinstance(new, nn.Module) and self._is_shared_child(name, member)
        for key, tensor in self._unsettled(_tensors_within(path, new)).items():
            if (is_copy or isinstance(tensor, nn.Parameter)) and _has_values_for(saved.get(key), tensor):
                tensor.detach().copy_(saved[key].detach())
            elif is_registered and not is_given:
                self._made.findings.initialised.append(key)
            self._settled.add(id(tensor))

    def _is_shared_child(self, name: str, member: str) -> bool:
        child = self._plan.graph.nodes[name].children.get(member)
        return child is not None and child.target_id != join_path(name, member)

    def _unsettled(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {path: tensor for path, tensor in tensors.items() if id(tensor) not in self._settled}

    def _match_model(self, value: Any, dtype: torch.dtype | None, holder: State) -> Any:
        """Give what is new the device, the dtype and the train or eval mode of the model around it."""
        for module in modules_in(value):
            if id(module) not in self._nodes and id(module) not in self._made.borrowed:
                self._new_modules.append(module)
                module.training &= holder.get("training", True)
                for table in (vars(module)["_parameters"], vars(module)["_buffers"]):
                    table.update(
                        {key: self._convert(each, dtype) for key, each in table.items() if each is not None}
                    )
        return self._convert_within(value, dtype)

    def _convert_within(self, value: Any, dtype: torch.dtype | None, depth: int = 4) -> Any:
        """Convert a tensor, or those in a plain container. That is then copied, since it may be a global."""
        if isinstance(value, Tensor):
            return self._convert(value, dtype)
        if type(value) not in (list, tuple, dict) or not depth:
            return value
        old = list(value.values()) if type(value) is dict else list(value)
        new = [self._convert_within(item, dtype, depth - 1) for item in old]
        if all(map(operator.is_, old, new)):
            return value
        return dict(zip(value, new)) if type(value) is dict else type(value)(new)

    def _convert(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Move a tensor as `Module.to` would: a parameter in place, and any other as a copy."""
        is_copied = id(tensor) in self._made.borrowed and not isinstance(tensor, nn.Parameter)
        if (id(tensor) in self._settled and not is_copied) or not tensor.is_leaf:
            return tensor
        follows = dtype is not None and tensor.dtype == torch.get_default_dtype()
        moved = tensor.data.to(self._plan.placement.device, dtype if follows else tensor.dtype)
        if (moved.device, moved.dtype) == (tensor.device, tensor.dtype):
            return tensor
        if not isinstance(tensor, nn.Parameter):
            return self._converted.setdefault(id(tensor), moved.requires_grad_(tensor.requires_grad))
        if torch._has_compatible_shallow_copy_type(tensor, moved):
            tensor.data = moved
        else:
            torch.utils.swap_tensors(tensor, Tensor._make_subclass(type(tensor), moved, tensor.requires_grad))
        return tensor


def _apply_settings(tensor: Any, settings: TensorSettings) -> None:
    if not isinstance(tensor, Tensor):  # the user has put something else there
        return
    if settings.dtype is not None:
        tensor.data = tensor.data.to(settings.dtype)
    if settings.requires_grad is not None:
        tensor.requires_grad = settings.requires_grad


def _has_values_for(saved: Tensor | None, new: Tensor) -> bool:
    if saved is None or saved.is_meta or any(map(nn.parameter.is_lazy, (saved, new))):
        return False
    return saved.shape == new.shape


def _tensors_within(path: str, value: Any, *, enter_objects: bool = True) -> dict[str, Tensor]:
    """Return a member's tensors by path: itself, or the parameters and layers in any holder."""
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[str, Tensor] = {}
    pending = [(path, value)]
    seen = set()
    while pending:
        path, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        named: list[tuple[str, Tensor]] = []
        if isinstance(value, nn.Parameter):
            named = [(path, value)]
        elif isinstance(value, nn.Module):
            named = [*value.named_parameters(path), *value.named_buffers(path)]
        elif isinstance(value, list | tuple):
            pending += [(path, item) for item in reversed(value)]
        elif isinstance(value, dict) or (enter_objects and is_plain_object(value)):
            items = value if isinstance(value, dict) else vars(value)
            pending += [(f"{path}.{key}", item) for key, item in reversed(items.items())]
        for key, tensor in named:  # the items of a list share its path, and are told apart by a number
            found[f"{key} ({len(found)})" if key in found else key] = tensor
    return found


def _dtype_of(obj: Any) -> torch.dtype | None:
    """Return the dtype of a module's first floating-point parameter."""
    modules = descendants(obj) if isinstance(obj, nn.Module) else ()
    parameters = (parameter for module in modules for parameter in module.parameters(recurse=False))
    return next((parameter.dtype for parameter in parameters if parameter.is_floating_point()), None)


def _connect_hook_handles(model: Assembly, made: Construction) -> None:
    """Point the handles of new hooks at the model's tables, in place of those that the constructor filled."""
    if not made.hook_handles:
        return
    states = [vars(instance) for instance in model.instances.values()]
    tables = [
        value for state in states for key, value in state.items() if is_hook_table(key, value) and value
    ]
    for handle in made.hook_handles:
        if holders := [weakref.ref(table) for table in tables if handle.id in table]:
            handle.hooks_dict_ref, handle.extra_dict_ref = holders[0], tuple(holders[1:])
