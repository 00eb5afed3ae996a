"""The `GraphManager`, after that of ELEKTRONN2."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from graphser import api
from graphser._core import Walker, graph_from_bytes, recorded_call, set_call, watching
from graphser.errors import GraphserError, suggest
from graphser.graph import Graph, NodeDescriptor, NodePointer
from graphser.graph.graph import pointees
from graphser.graph.parts import entries
from graphser.network.split import Split
from graphser.network.steps import unused_name
from graphser.rules import Call, rules_for


class GraphManager:
    """Records the constructor calls of the modules that this thread builds inside its `with` block.

    >>> with graphser.GraphManager() as manager:
    ...     model = ResNet([64, 128], classes=10)
    >>> manager.node_descriptors[""].kwargs
    {'classes': 10}

    Each module keeps its own recording, so `graphser.save(model, path)` needs no manager.
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._blocks: list[contextlib.ExitStack] = []
        self.reset()

    def __enter__(self) -> Self:
        self._blocks.append(contextlib.ExitStack())
        self._blocks[-1].enter_context(watching(self._built))
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().close()

    def __repr__(self) -> str:
        return f"<GraphManager {self.name!r} with {self.node_count} nodes>"

    def __getitem__(self, key: str | int) -> nn.Module:
        """Return a module by its name, or by its position in `nodes`."""
        nodes = self.nodes
        if not isinstance(key, str):
            return list(nodes.values())[key]
        if key not in nodes:
            raise KeyError(f"There is no node {key!r}. {suggest(key, nodes)}")
        return nodes[key]

    @property
    def nodes(self) -> dict[str, nn.Module]:
        """The live modules, by name."""
        return self._walked(self._root())[0].objects

    @property
    def node_descriptors(self) -> dict[str, NodeDescriptor]:
        return self._walked(self._root())[1].nodes

    @property
    def node_count(self) -> int:
        return len(self.nodes)

    @property
    def sources(self) -> list[nn.Module]:
        """The modules that hold no other."""
        walker, graph = self._walked(self._root())
        return [module for name, module in walker.objects.items() if not pointees(graph, name)]

    @property
    def sinks(self) -> list[nn.Module]:
        """The modules that no other holds."""
        return self._outermost()

    def reset(self) -> None:
        """Forget all nodes. The modules keep their recordings."""
        self._candidates: dict[int, nn.Module] = {}
        self._names: dict[int, str] = {}
        self._by_operator: set[int] = set()
        self._restored: Any = None

    def register_node(
        self, module: nn.Module, name: str, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> None:
        """Add, under this name, a module that was built by `type(module)(*args, **kwargs)`."""
        if not isinstance(module, nn.Module):
            raise GraphserError(f"register_node takes a torch.nn.Module, not a {type(module).__name__}.")
        if any(taken == name and key != id(module) for key, taken in self._names.items()):
            raise GraphserError(f"Another node is named {name!r}. Choose another name, or call reset().")
        cls = rules_for(type(module)).stored_class
        if args or kwargs or (recorded_call(module) is None and _needs_no_arguments(cls)):
            set_call(module, cls, Call(tuple(args), dict(kwargs or {})))
        self._candidates[id(module)], self._names[id(module)] = module, name

    def register_split(
        self,
        node: nn.Module | str,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Add a node that gives `func(node(x), *args, **kwargs)`. Return its name, numbered if taken."""
        source = self[node] if isinstance(node, str) else node
        if not isinstance(source, nn.Module) or not callable(func):
            raise GraphserError("register_split takes a module or its name, and then a function.")
        name = unused_name(name, {*self.nodes, *self._names.values()})
        split = Split(func, args, kwargs, source)
        self.register_node(split, name, (func, split.args, split.kwargs), {"source": source})
        return name

    def serialise(self) -> Graph:
        """Return the graph, with a copy of the present values."""
        return graph_from_bytes(api.dumps(self._walked(self._root(), to_store=True)[1]))

    def restore(self, graph: Graph, **options: Any) -> Any:
        """Replace all nodes by those of a graph, and return its root. It takes the options of `load`."""
        graph = api.inspect(graph)
        root = api.load(graph, **options)
        self.reset()
        self._restored = root
        self._names = _chosen_names(graph, root) if options.get("only") is None else {}
        return root

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the nodes, as `graphser.plot` does."""
        from graphser.views.plotting import plot

        return plot(self._root(), path)

    def function_code(self) -> str:
        """Return source that constructs the nodes, as `graphser.to_python` does."""
        from graphser.views.source import to_python

        return to_python(self._root())

    def _built(self, module: nn.Module) -> None:
        self._candidates[id(module)] = module
        if sys._getframe(3).f_code.co_name in ("__add__", "__mul__"):  # the caller of the constructor
            self._by_operator.add(id(module))

    def _root(self) -> Any:
        """One outermost module is the root. Several make a dict."""
        if self._restored is not None and not self._candidates:
            return self._restored
        named = self._named_outermost()
        return next(iter(named.values())) if len(named) == 1 else named

    def _named_outermost(self) -> dict[str, nn.Module]:
        named: dict[str, nn.Module] = {}
        for module in self._outermost():
            name = stem = self._names.get(id(module)) or type(module).__name__.lower()
            number = 0
            while name in named or (id(module) not in self._names and name in self._names.values()):
                number += 1
                name = f"{stem}_{number}"
            named[name] = module
        return named

    def _outermost(self) -> list[nn.Module]:
        """Later modules are asked first, since a parent is finished after its children."""
        candidates = [*_modules_by_key(self._restored).values(), *self._candidates.values()]
        inside: set[int] = set()
        outermost: list[nn.Module] = []
        for module in reversed(candidates):
            # `a + b + c` first makes the sum of a and b, and then takes it apart.
            spent = id(module) in self._by_operator and all(id(p) in inside for p in module.parameters())
            if id(module) not in inside and not spent:
                walker = self._walked(module)[0]
                reached = {id(obj) for obj in walker.objects.values()}
                outermost = [module, *(later for later in outermost if id(later) not in reached)]
                inside |= reached | walker.memo.keys()
        return outermost

    def _walked(self, root: Any, *, to_store: bool = False) -> tuple[Walker, Graph]:
        walker = Walker(live=not to_store, lenient=not to_store)
        walker.chosen = self._names
        return walker, walker.walk(root)


def _needs_no_arguments(cls: type) -> bool:
    parameters = inspect.signature(cls).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _modules_by_key(root: Any) -> dict[Any, nn.Module]:
    if not isinstance(root, dict | list | tuple):
        root = {"": root}
    pairs = root.items() if isinstance(root, dict) else enumerate(root)
    return {key: value for key, value in pairs if isinstance(value, nn.Module)}


def _chosen_names(graph: Graph, root: Any) -> dict[int, str]:
    """Find the restored modules whose names are not their paths."""
    terms = entries(graph) or {"": graph.root}
    pending: list[tuple[str, Any, Any]] = [
        (str(key), terms.get(key), module) for key, module in _modules_by_key(root).items()
    ]
    chosen, seen = {}, set()
    while pending:
        path, term, module = pending.pop(0)
        if type(term) is NodePointer and module is not None and (name := term.target_id) not in seen:
            seen.add(name)
            if name != path:
                chosen[id(module)] = name
            children = graph.nodes[name].children.items()
            pending[:0] = [(f"{name}.{key}".lstrip("."), t, module._modules.get(key)) for key, t in children]
    return chosen
