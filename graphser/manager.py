"""The `GraphManager`, after that of ELEKTRONN2."""

import os
import sys
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

from torch import nn

from graphser import api
from graphser._core import (
    StateDictWalker,
    Undo,
    Walker,
    graph_from_bytes,
    join_path,
    recorded_call,
    set_call,
    signature_of,
    start_watching,
)
from graphser.errors import GraphserError, InvalidTypeError, MissingIndex, MissingKey, suggest
from graphser.graph import Graph, NodeDescriptor, NodePointer, Term
from graphser.graph.graph import pointees
from graphser.graph.parts import entries
from graphser.network.split import Split
from graphser.network.steps import unused_name
from graphser.options import LoadOptions
from graphser.rules import Call, rules_for

if TYPE_CHECKING:
    from graphser.views.plotting import Picture


class _Walk(NamedTuple):
    """What a walk over a live object has found."""

    graph: Graph
    modules: dict[str, nn.Module]  # by the name of their node
    met_ids: Set[int]  # of all that it met, tensors included


class GraphManager:
    """Records the constructor calls of the modules that this thread builds inside its `with` block.

    A recorded module accepts `override=`, and gets what a later version of its constructor adds. Each
    module keeps its own recording, so `graphser.save(model, path)` needs no manager.

    Each module is a node, named by its path. One outermost module is the root, and has the name "".
    Several make a dict, under the names given to `register_node` or else by class: `resnet`, `resnet_1`.

    Args:
        name: A label for the manager's `repr`.

    Example:
        >>> with graphser.GraphManager() as manager:
        ...     model = ResNet([64, 128], classes=10)
        >>> manager.node_descriptors[""].kwargs
        {'classes': 10}
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._open_blocks: list[Undo] = []  # one for each `with`, since they may be nested
        self.reset()

    def __enter__(self) -> Self:
        block = Undo(process_wide=True)
        try:
            start_watching(block.__enter__(), self._on_constructed)
            self._open_blocks.append(block)
            return self
        except BaseException:
            block.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._open_blocks[-1].__exit__()
        finally:  # once more, since no block around this one would finish it after an interrupt
            self._open_blocks.pop().__exit__()

    def __repr__(self) -> str:
        return f"<GraphManager {self.name!r} with {self.node_count} nodes>"

    def __getitem__(self, key: str | int) -> nn.Module:
        """Return one live module.

        Args:
            key: The name of its node, or its position in `nodes`.

        Raises:
            KeyError: No node has this name.
            IndexError: No node has this position.
        """
        nodes = self.nodes
        if isinstance(key, str):
            if key not in nodes:
                raise MissingKey(f"There is no node {key!r}. {suggest(key, nodes)}")
            return nodes[key]
        try:
            return list(nodes.values())[key]
        except IndexError as error:
            raise MissingIndex(f"There is no node number {key} among the {len(nodes)}.") from error
        except TypeError as error:
            raise InvalidTypeError(f"A node goes by its name or its position, not by {key!r}.") from error

    @property
    def nodes(self) -> dict[str, nn.Module]:
        """The live modules, by the name of their node, as in `manager.nodes["layer1.conv"]`."""
        return self._walk(self._root()).modules

    @property
    def node_descriptors(self) -> dict[str, NodeDescriptor]:
        """The class and constructor arguments of each node, by its name."""
        return self._walk(self._root()).graph.nodes

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self.nodes)

    @property
    def sources(self) -> list[nn.Module]:
        """The modules that hold no other, such as the layers of a `Sequential`."""
        walk = self._walk(self._root())
        return [module for name, module in walk.modules.items() if not pointees(walk.graph, name)]

    @property
    def sinks(self) -> list[nn.Module]:
        """The modules that no other holds, such as the model itself."""
        return self._outermost()

    def reset(self) -> None:
        """Forget all nodes. The modules keep their recordings.

        Example:
            >>> manager.reset()
            >>> manager.node_count
            0
        """
        # Every int here is the id of a module.
        self._recorded: dict[int, nn.Module] = {}  # built or registered, in the order they were finished
        self._chosen_names: dict[int, str] = {}  # as given to `register_node`
        self._built_by_operator: set[int] = set()  # as by `kernel + kernel`
        self._restored_root: Any = None

    def register_node(
        self, module: nn.Module, name: str, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> None:
        """Add a module under a name of your choice, and record the call that built it.

        The call is taken to be `type(module)(*args, **kwargs)`. If you give no arguments, a module keeps
        the recording that it has.

        Args:
            module: The module, which may have been built outside the `with` block.
            name: The name of its node.
            args: The positional arguments that its constructor got.
            kwargs: The keyword arguments that its constructor got.

        Raises:
            GraphserError: `module` is no module, or another was registered under this name.

        Example:
            >>> manager.register_node(nn.Linear(4, 2, bias=False), "head", (4, 2), {"bias": False})
        """
        if not isinstance(module, nn.Module):
            raise GraphserError(f"register_node takes a torch.nn.Module, not a {type(module).__name__}.")
        other_names = [taken for module_id, taken in self._chosen_names.items() if module_id != id(module)]
        if name in other_names:
            raise GraphserError(f"Another node is named {name!r}. Choose another name, or call reset().")
        cls = rules_for(type(module)).stored_class
        # Giving no arguments must neither erase a recording nor record a call that would fail.
        if args or kwargs or (recorded_call(module) is None and _needs_no_arguments(cls)):
            set_call(module, cls, Call(tuple(args), dict(kwargs or {})))
        self._recorded[id(module)] = module
        self._chosen_names[id(module)] = name

    def register_split(
        self,
        node: nn.Module | str,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Add a node with several outputs: a module that returns the parts `func(node(x), *args, **kwargs)`.

        Args:
            node: The module whose result is divided, or its name.
            func: A function that returns the parts, such as `torch.chunk`.
            name: The name of the new node.
            args: Further positional arguments of `func`.
            kwargs: Keyword arguments of `func`.

        Returns:
            The name of the new node: `name`, with a number added if that was taken.

        Raises:
            KeyError: No node has the name `node`.
            GraphserError: `node` is neither a module nor a name, or `func` cannot be called.

        Example:
            >>> name = manager.register_split(encoder, torch.chunk, "halves", (2,), {"dim": 1})
            >>> mean, log_variance = manager[name](x)
        """
        source = self[node] if isinstance(node, str) else node
        if not isinstance(source, nn.Module) or not callable(func):
            raise GraphserError("register_split takes a module or its name, and then a function.")
        name = unused_name(name, {*self.nodes, *self._chosen_names.values()})
        split = Split(func, args, kwargs, source)
        self.register_node(split, name, (func, split.args, split.kwargs), {"source": source})
        return name

    def serialise(self) -> Graph:
        """Describe all nodes as a graph.

        Returns:
            A `Graph` with a copy of the present values, for `restore`, `graphser.load` or `graphser.save`.

        Raises:
            SaveError: Something cannot be stored exactly.

        Example:
            >>> graphser.save(manager.serialise(), "model.gser")
        """
        graph = self._walk(self._root(), to_store=True).graph
        # That graph reads from the live tensors. Going through bytes takes the copy.
        return graph_from_bytes(api.dumps(graph))

    def restore(self, graph: Graph, **options: Unpack[LoadOptions]) -> Any:
        """Rebuild what a graph describes, and make that the manager's nodes in place of those it had.

        Args:
            graph: What `serialise` or `graphser.inspect` returned.
            **options: The options of `graphser.load`, such as `trust` and `freeze`.

        Returns:
            The root of the graph: a module, or a dict if there were several outermost ones.

        Raises:
            UntrustedError: The graph names classes or functions that `trust` does not cover.
            RestoreError: The model cannot be rebuilt with these options.
            FormatError: The file that the graph reads its values from is damaged.

        Example:
            >>> frozen = manager.restore(manager.serialise(), freeze=True)
        """
        graph = api.inspect(graph)
        root = api.load(graph, **options)
        self.reset()
        self._restored_root = root
        if options.get("only") is None:
            self._chosen_names = _find_chosen_names(graph, root)
        return root

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Picture":
        """Draw the nodes, as `graphser.plot` does.

        Args:
            path: Where to write the picture. Its ending, `.svg` or `.png`, chooses the format.

        Returns:
            A picture that shows itself in a notebook. Its `figure` is the matplotlib `Figure`.

        Raises:
            GraphserError: There are no nodes, matplotlib is missing, or `path` has another ending or
                cannot be written.

        Example:
            >>> manager.plot("model.svg")
        """
        from graphser.views.plotting import plot

        return plot(self._root(), path)

    def function_code(self) -> str:
        """Write the nodes as Python source, as `graphser.to_python` does.

        Returns:
            A script that leaves the root in the variable `model`, without its trained weights.

        Raises:
            GraphserError: Something cannot be written as code. The message names the attribute.

        Example:
            >>> print(manager.function_code())
        """
        from graphser.views.source import to_python

        return to_python(self._root())

    def _on_constructed(self, module: nn.Module) -> None:
        """Note a module whose constructor has just returned."""
        self._recorded[id(module)] = module
        constructor_caller = sys._getframe(3).f_code.co_name
        if constructor_caller in ("__add__", "__mul__"):
            self._built_by_operator.add(id(module))

    def _root(self) -> Any:
        """Return the object that holds all nodes: the one outermost module, or a dict of several."""
        if self._restored_root is not None and not self._recorded:
            return self._restored_root
        outermost = self._outermost_by_name()
        if len(outermost) == 1:
            return next(iter(outermost.values()))
        return outermost

    def _outermost_by_name(self) -> dict[str, nn.Module]:
        """Name each outermost module as was chosen, or else after its class: `resnet`, `resnet_1`."""
        named: dict[str, nn.Module] = {}
        for module in self._outermost():
            preferred = self._chosen_names.get(id(module)) or type(module).__name__.lower()
            taken = set(named)
            if id(module) not in self._chosen_names:
                taken.update(self._chosen_names.values())
            named[unused_name(preferred, taken)] = module
        return named

    def _outermost(self) -> list[nn.Module]:
        """Return the modules that no other holds, in the order in which they were finished."""
        candidates = [*_top_modules(self._restored_root).values(), *self._recorded.values()]
        seen_ids: set[int] = set()
        outermost: list[nn.Module] = []
        # A parent is finished after its children, so going backwards spares most of them a walk.
        for module in reversed(candidates):
            if id(module) in seen_ids or self._is_intermediate_result(module, seen_ids):
                continue
            walk = self._walk(module)
            held_ids = {id(held) for held in walk.modules.values()}
            # It may have been given a child that was built after it.
            outermost = [later for later in outermost if id(later) not in held_ids]
            outermost.insert(0, module)
            seen_ids.update(held_ids, walk.met_ids)
        return outermost

    def _is_intermediate_result(self, module: nn.Module, seen_ids: set[int]) -> bool:
        """Tell whether a module is a sum or product of kernels whose parts now belong to a later one.

        `a + b + c` first makes the sum of a and b, and then takes it apart.
        """
        if id(module) not in self._built_by_operator:
            return False
        return all(id(parameter) in seen_ids for parameter in module.parameters())

    def _walk(self, root: Any, *, to_store: bool = False) -> _Walk:
        """Describe a live object. Unless that is `to_store` it, pass over what cannot be saved."""
        walker = StateDictWalker() if to_store else Walker.for_viewing()
        walker.chosen = self._chosen_names
        graph = walker.walk(root)
        return _Walk(graph, walker.objects, walker.memo.keys())


def _needs_no_arguments(cls: type) -> bool:
    """Tell whether `cls()` fits the signature of the constructor."""
    for parameter in signature_of(cls).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            return False
    return True


def _top_modules(root: Any) -> dict[Any, nn.Module]:
    """Return the modules in a dict, list or tuple, by key or position. A lone module has the key ""."""
    if not isinstance(root, dict | list | tuple):
        root = {"": root}
    items = root.items() if isinstance(root, dict) else enumerate(root)
    return {key: value for key, value in items if isinstance(value, nn.Module)}


def _find_chosen_names(graph: Graph, root: Any) -> dict[int, str]:
    """Recover the names that `register_node` gave, by the id of the restored module.

    The graph and the restored object are walked side by side, depth first. A node whose name is not the
    path by which it is first reached was given that name.
    """
    top_terms = entries(graph) or {"": graph.root}
    stack: list[tuple[str, Term, nn.Module | None]] = []
    for key, top in reversed(_top_modules(root).items()):
        stack.append((str(key), top_terms.get(key), top))

    chosen_names = {}
    visited = set()
    while stack:
        path, term, module = stack.pop()
        if type(term) is not NodePointer or module is None or term.target_id in visited:
            continue
        name = term.target_id
        visited.add(name)
        if name != path:
            chosen_names[id(module)] = name
        for key, child_term in reversed(graph.nodes[name].children.items()):
            stack.append((join_path(name, key), child_term, module._modules.get(key)))
    return chosen_names
