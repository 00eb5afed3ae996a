"""`fx.GraphModule`: stored as the nodes of its graph, from which a load has torch generate the code again.

That is why the class is not in the default table. `fx_graphs.py` is imported only when one is met.
"""

from typing import Any, NoReturn

from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from graphser.errors import FormatError
from graphser.rules import Call, Unstorable, guards, on_fill, on_save, replace_pickling, stored_as

_GENERATED = "_code", "_lineno_map", "_prologue_start"
_CLASS_NAME = "_graphser_class_name"

replace_pickling(fx.GraphModule, _LazyGraphModule)  # which store the source


@stored_as(fx.GraphModule)
def class_without_code(cls: type) -> type:
    """Each instance has a subclass to itself, which holds its `forward`."""
    return cls.__bases__[0] if cls.__qualname__.endswith(".GraphModuleImpl") else cls


@on_save(fx.GraphModule)
def store_graphs_as_data(module: fx.GraphModule, state: dict[str, Any]) -> None:
    from graphser.libraries.torch import fx_graphs

    if not isinstance(module, _LazyGraphModule) and module.graph.python_code("self").src != module.code:
        raise Unstorable("its graph has been edited since its code was generated. Call recompile()")
    stored = {}  # by id, since a subclass may hold a graph twice, as torchvision's does
    for key, graph in list(state.items()):
        if isinstance(graph, fx.Graph):
            try:
                if id(graph) not in stored:
                    stored[id(graph)] = fx_graphs.to_stored(graph)
                    fx_graphs.check(stored[id(graph)], module)
            except fx_graphs.Unsafe as error:
                raise Unstorable(f"it is a GraphModule, and {error}") from None
            state[key] = stored[id(graph)]
    for key in _GENERATED:
        state.pop(key, None)
    state[_CLASS_NAME] = type(module).__name__


@on_fill(fx.GraphModule)
def generate_code(module: fx.GraphModule) -> None:
    from graphser.libraries.torch import fx_graphs

    state = vars(module)
    if type(state.get("_graph")) is not fx_graphs.StoredGraph:
        raise FormatError("The file holds a GraphModule without the nodes of its graph.")
    graphs = {}
    for key, stored in list(state.items()):
        if type(stored) is fx_graphs.StoredGraph:
            if id(stored) not in graphs:
                try:
                    fx_graphs.check(stored, module)
                except fx_graphs.Unsafe as error:
                    raise FormatError(
                        f"No code is generated for a GraphModule in the file: {error}."
                    ) from None
                graphs[id(stored)] = stored, fx_graphs.from_stored(stored)
            state[key] = graph = graphs[id(stored)][1]
            graph.owning_module = module
            graph._tracer_cls = state.get("_tracer_cls")

    own_class = type(fx.GraphModule.__new__(type(module)))
    own_class.__name__ = state.pop(_CLASS_NAME)
    module.__class__ = own_class
    module.recompile()


@on_save(fx.Graph)
def refuse_bare_graph(graph: fx.Graph, state: dict[str, Any]) -> None:
    raise Unstorable("it is an fx.Graph outside its GraphModule. Keep the GraphModule instead")


@guards(fx.Graph)
def never_construct_from_graph(module: Any, call: Call, result_is_kept: bool) -> NoReturn:
    """The constructor might generate code from it. No save stores a graph as an argument."""
    raise FormatError("The file gives an fx.Graph to a constructor, which is never allowed.")
