"""How a save goes: walk an object, name its nodes, and describe first their states and then their calls.

docs/internals/save.md follows an example through it.
"""

import contextlib
import enum
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._core.backend import BACKEND
from graphser._core.capture.node_state import NodeState, gives_own_state, node_state
from graphser._core.capture.problems import Problem, problem_with, refusal
from graphser._core.capture.recording import recorded_call
from graphser._core.capture.redefinition import is_same_definition, successor_of
from graphser._core.capture.skipping import Skipping
from graphser._core.code.fingerprint import fingerprint_of
from graphser._core.names import name_of
from graphser._core.registry import CONSTANTS, Call, has_rules, package_of, rules_for, version_of
from graphser._core.state import (
    BLANK,
    BLANK_CONTAINERS,
    NODE_CLASSES,
    NON_PERSISTENT,
    RECORDING,
    TABLES,
    State,
    is_hook_table,
    is_property,
    join_path,
    stored_state,
)
from graphser._core.tensors.layout import Layout
from graphser._core.trust.checks import check_to_save
from graphser._core.trust.table import TRUSTED_NAMES, is_stock_class
from graphser._core.undo import Undo, interruptible
from graphser._core.values.attributes import refuse_dunders
from graphser._core.values.containers import encode_dict, settle_weak
from graphser._core.values.encoder import Encoder, truncator
from graphser._core.values.hooks import encode_hooks, settle_hooks
from graphser._core.values.objects import reduction_entry
from graphser._core.values.reducing import WITH_ITEMS, own_pickle_methods
from graphser._core.values.tensors import encode_plain
from graphser._terminal import warn
from graphser.errors import SaveError, Unstorable
from graphser.graph import (
    Fingerprint,
    Graph,
    Name,
    NodeDescriptor,
    NodePointer,
    ParamPointer,
    TensorRef,
    Term,
)
from graphser.graph.descriptors import IN_EVAL_MODE, Origin, descriptor_class
from graphser.graph.entries import ObjectEntry, TensorEntry, entry_of
from graphser.graph.limits import MAX_NODES
from graphser.graph.metadata import plain_metadata
from graphser.graph.terms import ATOMS, are_settable

# What every module has beside its tables, and the usual values, which a file leaves out.
_BLANK_KEYS = [key for key in BLANK if key not in TABLES]
_BLANK_VALUES = [BLANK[key] for key in _BLANK_KEYS]
_CONTAINER_KEYS = sorted(BLANK_CONTAINERS)
_NO_TABLES: list[dict[str, Any]] = [{}, {}, {}]  # an optimizer has none
_ATOMS_AND_POINTERS = ATOMS | {NodePointer}


class Walker(Encoder):
    """The encoder of one save. To the codecs' values it adds nodes: modules and optimizers."""

    def __init__(
        self, *, skip: Any = (), live: bool = False, lenient: bool = False, by_attributes: bool = False
    ) -> None:
        """Start a walk.

        Args:
            skip: The paths or globs of what to leave out.
            live: The graph stays in this process, so a class or function needs no importable name.
            lenient: The graph is only to be looked at, so what cannot be stored is passed over.
            by_attributes: Describe nodes as they are, whatever their own `__getstate__` would leave out.
        """
        super().__init__(live=live)
        self.chosen: Mapping[int, str] = {}  # by id: the names that were given to `register_node`
        self.objects: dict[str, Any] = {}  # by name: every node that has been met
        self.nodes: dict[str, NodeDescriptor] = {}  # those whose state has been described
        self._queue: list[str] = []  # the keys of `objects`; those beyond `len(nodes)` are still to do
        self._lenient = lenient
        self._by_attributes = by_attributes
        self._skipping = Skipping(skip)
        self._problems: list[Problem] = []
        self._class_names: dict[type, Name] = {}
        self._may_drop_children: dict[type, bool] = {}
        self._own_states: dict[str, NodeState] = {}  # by node, from when it is named until it is described
        self._outdated: dict[Name, Any] = {}  # classes and functions whose names now stand for other code
        self._older_code: dict[str, Fingerprint] = {}  # for classes with an instance that still needs it
        self._shadowed: dict[tuple[type, tuple[str, ...]], tuple[str, ...]] = {}

    @classmethod
    def for_viewing(cls) -> Self:
        """Start a walk that shows any live object as it is, whether or not it could be saved."""
        return cls(live=True, lenient=True, by_attributes=True)

    @interruptible
    def walk(self, obj: Any, metadata: Mapping[Any, Any] | None = None) -> Graph:
        with Undo() as undo:
            undo.add(self.edits.undo)
            return self._walk(obj, plain_metadata(metadata))

    def _walk(self, obj: Any, metadata: dict[Any, Any]) -> Graph:
        root = self.encode(obj)
        self._describe_states()
        if self._problems and not self._lenient:
            raise refusal(self._problems)
        self._problems.clear()
        self._skipping.check_all_used()
        if len(self.nodes) > MAX_NODES:
            raise SaveError(f"The model has more than {MAX_NODES:,} modules. Save it in parts.")
        self.describe_more(root)

        # Calls come second, so that it is known which of their arguments the model still holds.
        for name in self._queue:  # it grows by the modules that only a call holds
            self._describe_call(name)
        if self.values:  # only now is it known what else holds a part of a node
            self._describe_sharing()
        if self._outdated:
            warn(
                f"{', '.join(self._outdated)} has been defined again, with other code, since the model was "
                "built. The file holds only its name, so a load gets the code that has the name then. "
                "Check the loaded model's outputs."
            )

        layout = Layout(self.tensors)
        return Graph(
            nodes=self.nodes,
            metadata=metadata,
            root=root,
            values=self.values,
            tensors=layout.specs,
            blocks=layout.blocks,
            pools=layout.pools,
            names=set(self.named),
            versions=self._versions(),
            fingerprints={} if self.live else self._fingerprints(),
            source=layout,
            backend=BACKEND,
            live=self.named if self.live else {},
            needed_rules={} if self.live else self._needed_rules(),
        )

    def describe_more(self, root: Term) -> None:
        """Let a subclass add to the tables, once the states are described and before any call is."""

    def _versions(self) -> dict[str, str]:
        packages = {"torch"}.union(*map(_packages_of_bases, self._class_names))
        packages.update([name.partition(".")[0] for name in self.named])
        return {package: version for package in sorted(packages) if (version := version_of(package))}

    def _fingerprints(self) -> dict[str, Fingerprint]:
        """Take the fingerprints of the classes of nodes and of other objects, but for the stock ones."""
        if TRUSTED_NAMES.issuperset(self.named):
            return {}
        names = {*self._class_names.values()}
        names.update(ObjectEntry(*entry).builder for entry in self.values if entry[0] == "object")
        fingerprints = {}
        for name in sorted(names - TRUSTED_NAMES):
            cls = self._outdated.get(name, self.named[name])
            fingerprints[str(name)] = self._older_code.get(name) or fingerprint_of(cls)
        return fingerprints

    def _needed_rules(self) -> dict[str, str]:
        """Name, by class, the user's rules without which a load would leave its instances incomplete."""
        if not has_rules("needed_at_load"):
            return {}
        stored_classes = {rules_for(type(value)).stored_class for value in self.objects.values()}
        stored_classes.update(map(type, self.alive))
        needed = {}
        for name, thing in self.named.items():
            if isinstance(thing, type) and thing in stored_classes and rules_for(thing).needed_at_load:
                needed[str(name)] = ", ".join(rule.__name__ for rule in rules_for(thing).needed_at_load)
        return needed

    # Naming nodes.

    def _name_tree(self, top: Any) -> Term:
        """Name a module and all under it, as `named_modules()` would, and queue them."""
        may_be_unwrapped = self.owner is None or isinstance(top, Optimizer)
        if may_be_unwrapped and (unwrapped := _unwrapped(top)) is not top:
            return self.remember(top, self.memo.get(id(unwrapped)) or self._name_tree(unwrapped))
        path = join_path(*self.path)
        pending = [(path if self.owner is None else f"{self.owner}#{path}", top)]
        while pending:
            name, obj = pending.pop()
            if id(obj) in self.memo:
                continue
            name = self.chosen.get(id(obj), name)
            while name in self.objects:
                name += "'"
            self.objects[name] = obj
            self.memo[id(obj)] = NodePointer(name)
            self._queue.append(name)
            is_ordinary = self._may_drop_children.get(type(obj)) is False
            state = vars(obj) if is_ordinary else self._state_with_children(name, obj)
            if table := state.get("_modules"):
                prefix = f"{name}." if name else ""
                children = [(prefix + key, child) for key, child in table.items() if child is not None]
                if self._skipping.patterns:
                    children = [each for each in children if not self._skipping.leaves_out(*each)]
                pending += reversed(children)
        return self.memo[id(top)]

    def _state_with_children(self, name: str, obj: Any) -> State:
        """Ask a node for its state now, since a `__getstate__` or a rule may leave children out."""
        cls = type(obj)
        if cls not in self._may_drop_children:
            is_asked = gives_own_state(cls) and not self._by_attributes
            self._may_drop_children[cls] = is_asked or rules_for(cls).needs_attributes
        if self._may_drop_children[cls]:
            with contextlib.suppress(Unstorable):  # a rule refuses it, and does so again when it is described
                self._own_states[name] = node_state(obj, self.edits)
                return self._own_states[name].members
        return vars(obj)

    def _class_name(self, cls: type) -> Name:
        if cls not in self._class_names:
            try:
                if not hasattr(cls, "__del__"):  # which would run on the empty instance
                    object.__new__(cls)
            except TypeError as error:
                raise Unstorable(f"an instance of {cls.__qualname__} has state that lies in C") from error
            self._class_names[cls] = self.name(cls)
        return self._class_names[cls]

    def _name_of_nearest(self, cls: type) -> Name:
        """Name the class of a node that a reduction makes. If it has no name, a base will do."""
        bases = [base for base in cls.__mro__ if issubclass(base, NODE_CLASSES)]
        named = next(base for base in bases if self.live or name_of(base) or successor_of(base))
        return self._class_names.setdefault(named, self.name(named))

    # Describing states.

    def _describe_states(self) -> None:
        """Describe the queued nodes, and those that they bring in."""
        while len(self.nodes) < len(self._queue):
            name = self.owner = self._queue[len(self.nodes)]
            try:
                self.nodes[name] = self._describe_state(name, self.objects[name])
            except Unstorable as error:
                self.nodes[name] = NodeDescriptor(Name("", ""))
                self._problems.append(Problem(name, [], str(error), skippable=False))
        while self.weak:  # only now is it known whether their targets are stored
            ref, target, owner, path = self.weak.pop()
            try:
                settle_weak(self, ref, target)
            except Unstorable as error:
                self._problems.append(Problem(owner, path, str(error)))

    def _describe_state(self, name: str, obj: Any) -> NodeDescriptor:
        own_state = self._own_states.pop(name, None)
        check_to_save(obj)
        state_kind, attributes, reduction = own_state or ("members", stored_state(obj), None)
        stored_class = rules_for(type(obj)).stored_class
        cls = self._class_name(stored_class) if reduction is None else self._name_of_nearest(stored_class)
        is_mere_argument = self.only_held  # it was first met in a call, whose new tensors get no values
        node = descriptor_class(cls)(cls, held=not is_mere_argument, state_kind=state_kind)
        if reduction is not None:
            self._encode_hook_tables(obj, reduction.state)
            node.reduction = reduction_entry(self, obj, reduction)
            if state_kind == "opaque":
                self._describe_opaque(name, node, obj)
                return node
        if recording := attributes.pop(RECORDING, None):
            node.deleted = recording.deleted(attributes)
            if recording.fingerprint:
                self._older_code[str(cls)] = recording.fingerprint
        if isinstance(obj, nn.Module):
            attributes = _without_usual_values(attributes)
        tables = list(map(attributes.pop, TABLES, _NO_TABLES))
        if self._skipping.patterns:
            tables = [dict(table) for table in tables]  # the model's own stay as they are
            node.skipped = self._remove_skipped([attributes, *tables])

        if isinstance(obj, Optimizer) and "__setstate__" in own_pickle_methods(type(obj)):
            self._remove_what_pickle_drops(attributes)

        parameters, buffers, children = tables
        for key, parameter in parameters.items():
            node.parameters[key] = self._parameter(name, key, parameter)
        for key, buffer in buffers.items():
            node.buffers[key] = self.tensor(buffer, key)
        for key, child in children.items():
            node.children[key] = self.memo.get(id(child)) or self.encode(child, key)
        if not ATOMS.issuperset(map(type, attributes.values())):  # most layers have nothing else
            for key, value in attributes.items():
                if type(value) not in ATOMS:
                    attributes[key] = self._attribute(key, value)
        node.attributes = attributes
        node.shadowed = self._check_keys(type(obj), (*attributes, *parameters, *buffers, *children))
        if (parameters or buffers) and "#" not in name and not self.chosen:
            self._name_tensors(name, node, vars(obj).get(NON_PERSISTENT, ()))
        return node

    def _describe_opaque(self, name: str, node: NodeDescriptor, obj: Any) -> None:
        """Note by path what `restore/opaque.py` needs. Tensors share their bytes with those of the state."""
        if not isinstance(obj, nn.Module):
            return
        node.parameters = {path: self.tensor(each, path) for path, each in obj.named_parameters()}
        node.buffers = {path: self.tensor(each, path) for path, each in obj.named_buffers()}
        in_eval_mode = [path for path, layer in obj.named_modules() if not layer.training]
        node.attributes = {IN_EVAL_MODE: tuple(in_eval_mode)}
        if "#" not in name and not self.chosen:
            self._name_tensors(name, node, vars(obj).get(NON_PERSISTENT, ()))

    def _encode_hook_tables(self, obj: Any, state: Any) -> None:
        """Store a node's tables of hooks as such, before they are met within an opaque state."""
        for key, table in state.items() if isinstance(state, dict) else ():
            if table is vars(obj).get(key) and is_hook_table(key, table):
                encode_hooks(self, table, key)

    def _remove_what_pickle_drops(self, attributes: State) -> None:
        """Leave out what cannot be stored of an optimizer whose `__setstate__` has to do without it anyway.

        torch's `__getstate__` keeps only the settings and the state.
        """
        for key in [key for key in attributes if key not in ("defaults", "state", "param_groups")]:
            forget = truncator([*self._tables_of_walk(), self._problems])
            known_problems = len(self._problems)
            self._attribute(key, attributes[key])
            if len(self._problems) > known_problems:
                forget()
                del attributes[key]

    def _tables_of_walk(self) -> list[Any]:
        return [*self.tables(), self.objects, self.nodes, self._queue, self._class_names, self._outdated]

    def _remove_skipped(self, holders: list[dict[str, Any]]) -> tuple[str, ...]:
        skipped = []
        for holder in holders:
            for key, value in list(holder.items()):
                if key not in ("training", NON_PERSISTENT) and self.skips(key, value):
                    del holder[key]
                    skipped.append(key)
        return tuple(skipped)

    def _parameter(self, name: str, key: str, value: Any) -> Term:
        """The first node that registers a parameter owns it, and any other points to it."""
        if value is None:
            return None
        belongs_to_model = self.only_held and id(value) in self.memo  # so a mere argument may not own it
        term = self.tensor(value, key)
        if term is not None and type(term) is not ParamPointer and not belongs_to_model:
            self.memo[id(value)] = ParamPointer(name, key)
        return term

    def tensor(self, value: Any, key: str) -> Term:
        """As `encode`, with a short cut for the thousands of plain tensors that a model may have."""
        if type(value) in (Tensor, nn.Parameter) and id(value) not in self.memo:
            try:
                if (term := encode_plain(self, value)) is not None:
                    return term
            except Unstorable:
                pass  # `encode` meets it again, and notes the path
        return self.encode(value, key)

    def _attribute(self, key: str, value: Any) -> Term:
        """As `encode`, but for tables of hooks, and with a short cut for GPyTorch's many empty dicts."""
        if type(value) is dict and not value and id(value) not in self.memo and id(value) not in CONSTANTS:
            return self.entry(value, encode_dict)
        if type(value) is OrderedDict and value and is_hook_table(key, value):
            return encode_hooks(self, value, key)
        return self.encode(value, key)

    def _check_keys(self, cls: type, keys: tuple[str, ...]) -> tuple[str, ...]:
        """As `_checked_keys`, once for all the nodes that are alike."""
        shadowed = self._shadowed.get((cls, keys))
        if shadowed is None:
            check = _checked_stock_keys if is_stock_class(cls) else _checked_keys
            shadowed = self._shadowed[cls, keys] = check(cls, keys)
        return shadowed

    def _name_tensors(self, name: str, node: NodeDescriptor, non_persistent: Any) -> None:
        """Give tensors their keys in the `state_dict`, under which safetensors readers will find them."""
        prefix = f"{name}." if name else ""
        give_key = self.tensors.keys.setdefault
        for key, term in (node.parameters | node.buffers).items():
            ref = term if type(term) is TensorRef else self._strided_data(term)
            if ref is not None and key not in non_persistent:
                give_key(ref, prefix + key)

    def _strided_data(self, term: Term) -> Term:
        """Return the values of a tensor that has a class or attributes of its own, unless it is sparse."""
        entry = entry_of(self, term)
        if entry[0] != "tensor":
            return None
        layout, data, *_ = TensorEntry(*entry).data
        return data if layout == "strided" else None

    def _describe_sharing(self) -> None:
        """Note the parts of each node that are also stored as values, so that a load shares them again."""
        for ref in self.hook_tables:
            settle_hooks(self, ref)
        memo = self.memo
        for name, node in self.nodes.items():
            if node.state_kind == "opaque":
                continue
            state = vars(self.objects[name])
            # This runs for every node, so the loop over its containers is left to C.
            container_ids = map(id, map(state.get, _CONTAINER_KEYS))
            are_stored = map(memo.__contains__, container_ids)
            for key in itertools.compress(_CONTAINER_KEYS, are_stored):
                term = memo[id(state[key])]
                if key in TABLES:
                    node.shared_tables[key] = term
                elif not state[key]:  # any other is among the attributes already
                    node.attributes.setdefault(key, term)

    # Describing calls.

    def _describe_call(self, name: str) -> None:
        """Give a node its recorded call, or else the inferred one, or else none."""
        obj = self.objects[name]
        node = self.nodes[name]
        if node.reduction is not None and not self._can_be_constructed(node, obj):
            return
        call = recorded_call(obj) if RECORDING in vars(obj) else None
        if call is not None and self._try_call(name, call, "recorded", only_held=True):
            self._describe_defaults(node, call, vars(obj)[RECORDING].defaults)
        elif (call := _inferred_call(obj)) is not None:
            self._try_call(name, call, "inferred", only_held=not node.held or bool(node.skipped))

    def _can_be_constructed(self, node: NodeDescriptor, obj: Any) -> bool:
        """Tell whether a load could compare a node that a reduction makes with what a constructor makes."""
        is_blankable = not isinstance(obj, WITH_ITEMS)
        return node.state_kind == "own_members" and self.named[node.cls] is type(obj) and is_blankable

    def _try_call(self, name: str, call: Call, origin: Origin, *, only_held: bool) -> bool:
        """Store a call, or forget it with all that it brought in if an argument cannot be stored.

        With `only_held`, a tensor that the model does not hold is stored without its values.
        """
        node = self.nodes[name]
        known = [  # the terms of atoms and of values that have been met, and `...` for any other
            value if type(value) in ATOMS else self.memo.get(id(value), ...)
            for value in (*call.args, *call.kwargs.values())
        ]
        if _ATOMS_AND_POINTERS.issuperset(map(type, known)):  # most calls bring in nothing new
            count = len(call.args)
            node.args = tuple(known[:count])
            node.kwargs = dict(zip(call.kwargs, known[count:])) if call.kwargs else call.kwargs
            node.origin = origin
            return True
        if layers := self._known_layers(call):
            node.args = (layers,)
            node.kwargs = {}
            node.origin = origin
            return True
        forget = truncator(self._tables_of_walk())
        self.owner = name
        self.only_held = only_held
        args = self.argument(tuple(call.args), "args")
        kwargs = {key: self.argument(value, key) for key, value in call.kwargs.items()}
        self._describe_states()
        if self._problems:
            self._problems.clear()
            forget()
            return False
        node.args, node.kwargs, node.origin = args, kwargs, origin
        return True

    def _known_layers(self, call: Call) -> list[Term] | None:
        """Return the pointers for a call whose one argument is a list of known nodes, as a ModuleList's."""
        if call.kwargs or len(call.args) != 1 or type(call.args[0]) is not list:
            return None
        terms = list(map(self.memo.get, map(id, call.args[0])))
        return terms if set(map(type, terms)) == {NodePointer} else None

    def _describe_defaults(self, node: NodeDescriptor, call: Call, defaults: dict[str, Any]) -> None:
        for key, value in defaults.items():
            if key not in call.kwargs and self._needs_nothing_new(value):
                node.defaults[key] = self.argument(value, key)

    def _needs_nothing_new(self, value: Any, depth: int = 3) -> bool:
        """Tell whether a default is plain data, and names nothing that would need more trust."""
        if type(value) in ATOMS or type(value) is torch.dtype:
            return True
        if type(value) in (tuple, list, dict):
            items = [*value, *value.values()] if type(value) is dict else value
            return depth > 0 and all(self._needs_nothing_new(item, depth - 1) for item in items)
        named = type(value) if isinstance(value, enum.Enum) else value
        name = name_of(named) if callable(named) and not isinstance(named, nn.Module) else None
        return name in TRUSTED_NAMES or name in self.named

    # What an encoder leaves to its subclass.

    def special(self, value: Any) -> Term | None:
        if isinstance(value, NODE_CLASSES):
            return self._name_tree(value)
        if id(value) in CONSTANTS:
            name = Name(*CONSTANTS[id(value)])
            self.named[name] = value
            return name
        return None

    def name_of_replaced(self, thing: Any) -> Name:
        successor = successor_of(thing)
        name = None if successor is None else name_of(successor)
        if name is None:
            raise Unstorable(
                f"{getattr(thing, '__qualname__', thing)} cannot be imported by its name. Define it at the "
                "top level of a module; if something else has taken its name since, build the model anew"
            )
        if not is_same_definition(thing, successor):
            self._outdated[name] = thing
        return name

    def refuse(self, value: Any, reason: Unstorable) -> None:
        holders = self.holders
        if self.owner is not None:
            holders = [self.objects.get(self.owner), *holders]
        self._problems.append(problem_with(value, reason, self.owner, [*self.path], holders))

    def skips(self, key: str, value: Any) -> bool:
        if not self._skipping.patterns:
            return False
        return self._skipping.leaves_out(join_path(self.owner, *self.path, key), value)

    def prepare(self, obj: Any, state: State) -> State:
        state = state.copy()
        for rule in rules_for(type(obj)).on_save:
            rule(obj, state)
        return state


def _checked_keys(cls: type, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse members with dunder names, and return the names for which the class has a property."""
    if not are_settable(keys):
        refuse_dunders(keys)
    return tuple(key for key in keys if is_property(cls, key))


# Only a stock class's answer is kept between saves, since a class of the user's may gain a property.
_checked_stock_keys: Callable[..., tuple[str, ...]] = functools.lru_cache(maxsize=256)(_checked_keys)


@functools.lru_cache(maxsize=4096)
def _packages_of_bases(cls: type) -> frozenset[str]:
    return frozenset(map(package_of, cls.__mro__))


def _unwrapped(module: Any) -> Any:
    """Take off wrappers such as `DataParallel`."""
    for rule in rules_for(type(module)).unwrap:
        if (inner := rule(module)) is not module:
            return _unwrapped(inner)
    return module


def _without_usual_values(state: State) -> State:
    """Leave out what every module has, unless it differs. Then it comes first, in a fixed order."""
    if "_modules" not in state:
        raise Unstorable("its constructor did not call nn.Module's. Call super().__init__()")
    values = list(map(state.pop, _BLANK_KEYS, _BLANK_VALUES))
    if values == _BLANK_VALUES:
        return state
    unusual = {key: value for key, value in zip(_BLANK_KEYS, values) if value != BLANK[key]}
    return unusual | state


def _inferred_call(obj: Any) -> Call | None:
    infer = rules_for(type(obj)).infer
    try:
        return infer(obj) if infer else None
    except SaveError:  # a mistake in a rule of the user's
        raise
    except Exception:  # the user may have deleted or replaced anything that the rule reads
        return None
