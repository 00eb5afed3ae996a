"""What a constructor contributes beyond the saved state: what is new, skipped or overridden."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from graphser._core.registry import rules_for
from graphser._core.restore.built import Built
from graphser._core.restore.likeness import Likeness
from graphser._core.restore.overriding import modules_in
from graphser._core.state import NON_PERSISTENT, TABLES, Place, descendants, is_hook_table, members
from graphser._core.values.decoder import Decoder
from graphser.errors import RestoreError
from graphser.graph import NodeDescriptor


def additions(built: Built, name: str) -> list[str]:
    """Name the members that constructors made, that the file lacks, and that the user had not deleted."""
    node, made = built.nodes[name], built.made.get(name)
    if made is None:
        return []
    maker = built.nodes[built.maker[name]]
    if maker.origin != "recorded" and built.plan.is_unchanged(maker.cls):
        return [member for member in made if _is_skipped(member, node.skipped)] if node.skipped else []
    obj = built.objects[name]
    extra = made.difference(members(vars(obj)), node.deleted if maker.origin == "recorded" else ())
    return [member for member in extra if not isinstance(getattr(type(obj), member, None), property)]


def _is_skipped(member: str, skipped: tuple[str, ...]) -> bool:
    return member.partition(".")[0] in skipped


class Keeper:
    """Moves members from what a thorough constructor made into the loaded node."""

    def __init__(self, built: Built, unsound: dict[str, set[str]], decoder: Decoder) -> None:
        self.built, self._unsound, self._decoded = built, unsound, decoder
        self.initialised: list[str] = []  # the tensors that an override left without saved values
        self.unplaced: list[str] = []  # new layers, left out because the saved ones have other numbers now

    @functools.cached_property
    def loaded(self) -> set[int]:
        """The tensors that have saved values."""
        return {id(value) for value in (*self._decoded.tensors.made.values(), *self._decoded.memo.values())}

    def made(self, name: str, key: str) -> Any:
        """Return an attribute as the constructor made it."""
        if any(member.partition(".")[0] == key for member in self._unsound.get(name, ())):
            raise _from_stand_in(name, key)
        return self.built.states[name].get(key)

    def keep(self, name: str, added: list[str]) -> None:
        node, made, state = self.built.nodes[name], self.built.states[name], vars(self.built.objects[name])
        effect = self.built.effects.get(name)
        fresh, gone = (effect.fresh, effect.gone) if effect else ([], [])
        dtype = self.built.plan.placement.dtype or _dtype(self.built.objects[name])
        present = members(state)
        for member in gone:
            if member in present:
                del present[member].holder(state)[present[member].key]
        renumbered = not effect and _is_renumbered(node, made, state)
        previous: dict[str | None, Any] = {}  # in each table, the key of the member that was made before
        for member, place in members(made).items():
            if member not in fresh and member not in added:
                if member in present:
                    previous[present[member].table] = present[member].key
                continue
            skipped = member not in fresh and _is_skipped(member, node.skipped)
            if member in self._unsound.get(name, ()):
                if skipped:
                    continue
                raise _from_stand_in(name, member)
            old = present[member].get(state) if member in present else None
            value = self._placed(place.get(made), old, dtype, state.get("training", True))
            if effect and member in effect.untied:
                self._copy(old, value)
            self._account(name, member, place, value, allowed=member in fresh)
            if renumbered and member.isdigit() and not skipped:
                self.unplaced.append(name)
                continue
            if member in present and (present[member] != place):
                del present[member].holder(state)[present[member].key]
            _put(state, made, place, value)
            if place.table and present.get(member) != place:
                _move_after(state[place.table], place.key, previous.get(place.table))
            previous[place.table] = place.key

    def _copy(self, old: Any, new: Any) -> None:
        """Give what is no longer shared the saved values that fit it."""
        saved = _tensors(old)
        for key, tensor in _tensors(new).items():
            if id(tensor) not in self.loaded and key in saved and saved[key].shape == tensor.shape:
                tensor.detach().copy_(saved[key].detach())
                self.loaded.add(id(tensor))

    def _placed(self, value: Any, old: Any, dtype: torch.dtype | None, training: bool) -> Any:
        """Give what is new the device, dtype and flags of the model around it."""
        device = self.built.plan.placement.device
        modules = list(descendants(value)) if isinstance(value, nn.Module) else []
        tensors = [t for m in modules for t in (*m.parameters(False), *m.buffers(False))]
        for tensor in [value] if isinstance(value, Tensor) else tensors:
            if id(tensor) not in self.loaded and id(tensor) not in self.built.shared and tensor.is_leaf:
                follows = tensor.dtype == torch.get_default_dtype()
                moved = tensor.data.to(device, dtype if dtype and follows else tensor.dtype)
                if not torch._has_compatible_shallow_copy_type(tensor, moved):
                    torch.utils.swap_tensors(
                        tensor, Tensor._make_subclass(type(tensor), moved, tensor.requires_grad)
                    )
                tensor.data = moved
        if isinstance(old, nn.Parameter) and isinstance(value, nn.Parameter):
            value.requires_grad = old.requires_grad
        known = {id(obj) for obj in self.built.objects.values()} if modules else set()
        for module in modules:
            if id(module) not in known and id(module) not in self.built.shared:
                module.training = training
        return value

    def _account(self, name: str, member: str, place: Place, value: Any, *, allowed: bool) -> None:
        path = f"{name}.{member}".lstrip(".")
        if isinstance(value, nn.Module):
            tensors = [*value.named_parameters(path), *value.named_buffers(path)]
        elif isinstance(value, Tensor) and place.table in TABLES:
            tensors = [(path, value)]
        else:  # a plain list or dict may hold layers too
            own = [module for module in modules_in(value) if id(module) not in self.built.shared]
            tensors = [pair for module in own for pair in module.named_parameters(path, recurse=False)]
        new = [(key, tensor) for key, tensor in tensors if id(tensor) not in self.loaded]
        if allowed:
            chosen = modules_in(self.built.plan.overrides)  # the caller's own modules come with their values
            given = {id(tensor) for module in chosen for tensor in (*module.parameters(), *module.buffers())}
            if place.table == "_buffers" and member in self.built.plan.overrides.get(name, ()):
                given.add(id(value))
            self.initialised += [key for key, tensor in new if id(tensor) not in given]
        elif missing := [key for key, tensor in new if isinstance(tensor, nn.Parameter)]:
            raise RestoreError(
                f"{self.built.nodes[name].cls} now has parameters for which the file has no values: "
                f"{', '.join(missing)}. Load it with the code that saved it; or build the new model, and "
                "fill it from graphser.inspect(file).param_values()."
            )


def _put(state: dict[str, Any], made: dict[str, Any], place: Place, value: Any) -> None:
    if place.table is not None:
        state.setdefault(place.table, type(made[place.table])())
    place.holder(state)[place.key] = value
    if place.table == "_buffers" and place.key in made[NON_PERSISTENT]:
        state[NON_PERSISTENT].add(place.key)
    if place.table and is_hook_table(place.table, made[place.table]):  # with the flags under the same id
        for table, flags in made.items():
            if is_hook_table(table, flags) and place.key in flags:
                state[table][place.key] = flags[place.key]


def _move_after(table: dict[Any, Any], key: Any, previous: Any) -> None:
    """Order matters: it is that in which a `Sequential` runs its layers, and a module its hooks."""
    keys = list(table)
    for other in keys[0 if previous is None else keys.index(previous) + 1 :]:
        if other != key:
            table[other] = table.pop(other)


def _is_renumbered(node: NodeDescriptor, made: dict[str, Any], state: dict[str, Any]) -> bool:
    """Tell whether the constructor now gives the number of a saved layer to one of another class."""
    saved = state.get("_modules", {})
    return any(
        rules_for(type(child)).stored_class is not rules_for(type(saved[key])).stored_class
        for key, child in made.get("_modules", {}).items()
        if key.isdigit() and key in saved and key not in node.deleted
    )


def _tensors(value: Any) -> dict[str, Tensor]:
    if isinstance(value, nn.Module):
        return dict([*value.named_parameters(), *value.named_buffers()])
    return {"": value} if isinstance(value, Tensor) else {}


def _dtype(obj: Any) -> torch.dtype | None:
    modules = descendants(obj) if isinstance(obj, nn.Module) else ()
    return next((p.dtype for m in modules for p in m.parameters(False) if p.is_floating_point()), None)


def dependence(built: Built, other: Built) -> dict[str, set[str]]:
    """Find the members that came out otherwise when the stand-ins had other values."""
    twins = [(obj, other.objects[name]) for name, obj in built.objects.items() if name in other.objects]
    same, unsound = Likeness(*twins, exact=True), {}
    for name, state in built.states.items():
        theirs = other.states.get(name, {})
        places = members(theirs)
        unsound[name] = {
            member
            for member, place in members(state).items()
            if member not in places or not same(place.get(state), places[member].get(theirs))
        }
    return unsound


def _from_stand_in(name: str, member: str) -> RestoreError:
    return RestoreError(
        f"{f'{name}.{member}'.lstrip('.')} has to come from its constructor, which computes it from a tensor "
        "that the model no longer held when it was saved. Pass that argument with override=, or load the "
        "file with the code that saved it."
    )
