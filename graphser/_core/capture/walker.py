"""Walks an object, names its nodes, and gathers them into a graph."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._core.backend import BACKEND
from graphser._core.capture import nodes
from graphser._core.capture.problems import Problem, dotted, refusal
from graphser._core.capture.skipping import Skipping
from graphser._core.registry import CONSTANTS, Call, rules_for, version_of
from graphser._core.tensors.layout import Layout
from graphser._core.values.containers import settle_weak
from graphser._core.values.encoder import Encoder, truncator
from graphser._core.values.objects import refuse_dunders
from graphser._core.values.tensors import encode_plain
from graphser.errors import SaveError, Unstorable
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, ParamPointer, Term
from graphser.graph.descriptors import Origin
from graphser.graph.limits import MAX_NODES
from graphser.graph.metadata import plain_metadata
from graphser.graph.terms import ATOMS

_SETTLED = ATOMS | {NodePointer}


def capture_graph(obj: Any, *, metadata: Mapping[Any, Any] | None = None, skip: Any = ()) -> Graph:
    """Describe an object. The graph reads its values from the live tensors, when they are wanted."""
    return Walker(skip=skip).walk(obj, metadata)


class Walker(Encoder):
    """State comes first. Calls follow, so that it is known which of their arguments the model still holds."""

    def __init__(self, *, skip: Any = (), live: bool = False, lenient: bool = False) -> None:
        super().__init__(live=live)
        self.lenient = lenient  # only to look at the nodes: what cannot be stored is passed over
        self.skipping = Skipping(skip)
        self.chosen: Mapping[int, str] = {}  # by id: the names that were given to `register_node`
        self.objects: dict[str, Any] = {}  # every node that has a name
        self.nodes: dict[str, NodeDescriptor] = {}
        self.waiting: list[str] = []  # named, in order; those beyond `len(nodes)` are not yet described
        self.problems: list[Problem] = []
        self._classes: dict[type, Name] = {}
        self._shadowed: dict[tuple[type, tuple[str, ...]], tuple[str, ...]] = {}

    def walk(self, obj: Any, metadata: Mapping[Any, Any] | None = None) -> Graph:
        plain = plain_metadata(metadata)
        root = self.encode(obj)
        self._describe_waiting()
        if self.problems and not self.lenient:
            raise refusal(self.problems)
        self.problems.clear()
        self.skipping.check_all_used()
        if len(self.nodes) > MAX_NODES:
            raise SaveError(f"The model has more than {MAX_NODES:,} modules. Save it in parts.")
        for name in self.waiting:  # the list grows by the modules that only a call holds
            self._describe_call(name)
        layout = Layout(self.tensors)
        return Graph(
            nodes=self.nodes,
            metadata=plain,
            root=root,
            values=self.values,
            tensors=layout.specs,
            blocks=layout.blocks,
            pools=layout.pools,
            names=set(self.named),
            versions=self._versions(),
            fingerprints={},
            source=layout,
            backend=BACKEND,
        )

    def _describe_waiting(self) -> None:
        while len(self.nodes) < len(self.waiting):
            self.owner = name = self.waiting[len(self.nodes)]
            try:
                self.nodes[name] = nodes.describe_state(self, name, self.objects[name])
            except Unstorable as error:
                self.nodes[name] = NodeDescriptor(Name("", ""))
                self.problems.append(Problem(name, [], str(error)))
        while self.weak:
            ref, target, owner, path = self.weak.pop()
            try:
                settle_weak(self, ref, target)
            except Unstorable as error:
                self.problems.append(Problem(owner, path, str(error)))

    def _describe_call(self, name: str) -> None:
        obj, node = self.objects[name], self.nodes[name]
        call = nodes.recorded_call(obj)
        if call is None or not self._try_call(name, call, "recorded", only_held=True):
            call = nodes.inferred_call(obj)
            if call is not None:
                self._try_call(name, call, "inferred", only_held=not node.held or bool(node.skipped))

    def _try_call(self, name: str, call: Call, origin: Origin, *, only_held: bool) -> bool:
        """A call with an argument that cannot be stored is forgotten, with all that it brought in."""
        node = self.nodes[name]
        if ATOMS.issuperset(map(type, call.kwargs.values())):  # most calls bring in nothing new
            args = tuple([arg if type(arg) in ATOMS else self.memo.get(id(arg), ...) for arg in call.args])
            if _SETTLED.issuperset(map(type, args)):
                node.args, node.kwargs, node.origin = args, call.kwargs, origin
                return True
        forget = truncator([*self.tables(), self.objects, self.nodes, self.waiting, self._classes])
        self.owner, self.only_held = name, only_held
        args = self.argument(tuple(call.args), "args")
        kwargs = {key: self.argument(value, key) for key, value in call.kwargs.items()}
        self._describe_waiting()
        if not self.problems:
            node.args, node.kwargs, node.origin = args, kwargs, origin
            return True
        self.problems.clear()
        forget()
        return False

    def refuse(self, reason: Unstorable) -> None:
        self.problems.append(Problem(self.owner, [*self.path], str(reason)))

    def skips(self, key: str, value: Any) -> bool:
        if not self.skipping:
            return False
        path = dotted(self.owner, [*self.path, key])
        if nodes.has_parameters(value):
            self.skipping.protect(path)
            return False
        return self.skipping.takes(path)

    def tensor(self, value: Any, key: str) -> Term:
        """As `encode`, with a short cut for the thousands of plain tensors that a model may have."""
        if type(value) in (Tensor, nn.Parameter) and id(value) not in self.memo:
            try:
                if (term := encode_plain(self, value)) is not None:
                    return term
            except Unstorable:
                pass
        return self.encode(value, key)

    def own_parameter(self, name: str, key: str, value: Any) -> Term:
        """The first node that registers a parameter owns it, and any other points to it."""
        if value is None:
            return None
        known = id(value) in self.memo
        term = self.tensor(value, key)
        if term is not None and type(term) is not ParamPointer and not (known and self.only_held):
            self.memo[id(value)] = ParamPointer(name, key)
        return term

    def special(self, value: Any) -> Term | None:
        if isinstance(value, nn.Module | Optimizer):
            return self._name_tree(value)
        if id(value) in CONSTANTS:
            name = Name(*CONSTANTS[id(value)])
            self.named[name] = value
            return name
        return None

    def reducer(self, cls: type) -> Callable[[Any], tuple[Any, ...]] | None:
        return rules_for(cls).reduce

    def prepare(self, obj: Any, state: dict[str, Any]) -> dict[str, Any]:
        state = state.copy()
        for rule in rules_for(type(obj)).on_save:
            rule(obj, state)
        return state

    def _name_tree(self, top: Any) -> Term:
        """Name a module and all under it, as `named_modules()` would."""
        path = dotted(None, self.path)
        if self.owner is None and (unwrapped := _unwrapped(top)) is not top:
            return self.remember(top, self.memo.get(id(unwrapped)) or self._name_tree(unwrapped))
        pending = [(path if self.owner is None else f"{self.owner}#{path}", top)]
        while pending:
            name, obj = pending.pop()
            if id(obj) in self.memo:
                continue
            name = self.chosen.get(id(obj), name)
            while name in self.objects:
                name += "'"
            self.objects[name], self.memo[id(obj)] = obj, NodePointer(name)
            self.waiting.append(name)
            if children := vars(obj).get("_modules"):
                prefix = f"{name}." if name else ""
                found = [(prefix + key, child) for key, child in children.items() if child is not None]
                pending += reversed(self._not_skipped(found) if self.skipping else found)
        return self.memo[id(top)]

    def _not_skipped(self, children: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [(path, c) for path, c in children if nodes.has_parameters(c) or not self.skipping.takes(path)]

    def class_name(self, cls: type) -> Name:
        if cls not in self._classes:
            try:
                if not hasattr(cls, "__del__"):  # which would run on the empty instance
                    object.__new__(cls)
            except TypeError as error:
                raise Unstorable(f"an instance of {cls.__qualname__} has state that lies in C") from error
            self._classes[cls] = self.name(cls)
        return self._classes[cls]

    def shadowed(self, cls: type, keys: tuple[str, ...]) -> tuple[str, ...]:
        """Check the names of a node's members, and return those for which its class has a property."""
        if (cls, keys) not in self._shadowed:
            refuse_dunders(keys)
            found = {key: getattr(cls, key, None) for key in keys}
            self._shadowed[cls, keys] = tuple(
                key
                for key, attribute in found.items()
                if hasattr(attribute, "__set__") and not isinstance(attribute, types.MemberDescriptorType)
            )
        return self._shadowed[cls, keys]

    def _versions(self) -> dict[str, str]:
        homes = {base.__module__ for cls in self._classes for base in cls.__mro__}
        packages = sorted({home.partition(".")[0] for home in (*homes, *self.named)} | {"torch"})
        return {package: version for package in packages if (version := version_of(package))}


def _unwrapped(module: Any) -> Any:
    for rule in rules_for(type(module)).unwrap:
        if (inner := rule(module)) is not module:
            return _unwrapped(inner)
    return module
