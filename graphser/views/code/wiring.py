"""A Network as the calls that wire it. One that these cannot express gets its steps as an attribute."""

from graphser.graph import Graph, SplitDescriptor, Term
from graphser.graph.entries import entry_of
from graphser.graph.graph import within
from graphser.views.code.script import Code, Shared, call, quoted
from graphser.views.code.simulation import identity
from graphser.views.code.writer_state import WriterState
from graphser.views.reading import VALUE, StoredStep, children, flows, is_object_of, mapping, steps


def wire(writer: WriterState, name: str) -> None:
    graph, node, place, values = writer.graph, writer.nodes[name], writer.places[name], writer.values
    wired, result, layers = steps(graph, node), node.attributes.get("_result"), children(node)
    if not wired or vars(place.draft).get("_steps") != {} or not _is_plain(writer, name, wired):
        return
    outputs: dict[str, Shared] = {}

    def name_values(terms: Term) -> None:
        for ref in within(graph, terms):
            if is_object_of(graph, ref, VALUE):
                source, index = flows(graph, ref)[0]
                values.known[identity(ref)] = (
                    outputs[source] if index is None else (outputs[source], f"[{index:d}]")
                )

    for key, step in wired.items():
        name_values((step.args, step.kwargs))
        arguments = values.each(step.args)
        code: Code
        if step.kind == "input":
            code = call((place.code, ".input"), quoted(key))
        elif step.kind == "module" and (parts := _split_arguments(writer, layers[key])):
            code = call(
                (place.code, ".split"),
                quoted(key),
                *arguments,
                values.code(parts[0]),
                dim=values.code(parts[1]),
            )
            split = writer.simulation.find(writer.nodes[layers[key]].cls)
            place.draft._modules[key] = split(
                *writer.simulation.arguments.decode(writer.nodes[layers[key]].args)
            )
        else:
            operation = writer.reference(layers[key]) if step.kind == "module" else values.code(step.target)
            keywords = values.keywords(mapping(graph, step.kwargs))
            code = call((place.code, ".add"), quoted(key), operation, *arguments, **keywords)
            if step.kind == "module":
                place.draft._modules[key] = writer.simulation.modules[layers[key]]
        outputs[key] = Shared(code, key, named=True)
        writer.script.add(outputs[key])
    if result is not None:
        name_values(result)
        place.call("output", *values.each(result if type(result) is tuple and len(result) > 1 else [result]))
    writer.written |= {(name, "_steps"), (name, "_result")}


def _is_plain(writer: WriterState, name: str, wired: dict[str, StoredStep]) -> bool:
    """Tell whether `input`, `add`, `split` and `output` would make just these steps."""
    graph, node = writer.graph, writer.nodes[name]
    layers, cls, result = children(node), type(writer.places[name].draft), node.attributes.get("_result")
    done: set[str] = set()
    splits: set[str] = set()

    def is_readable(terms: Term) -> bool:
        return all(s in done and (s in splits) == (index is not None) for s, index in flows(graph, terms))

    for key, step in wired.items():
        is_layer = step.kind == "module" and step.target == key and key in layers and not hasattr(cls, key)
        if not (is_layer or step.kind in ("input", "function")) or step.no_grad or not key or "." in key:
            return False
        if not is_readable((step.args, step.kwargs)):
            return False
        done.add(key)
        if is_layer and _split_arguments(writer, layers[key]):
            splits.add(key)
    return result is None or (is_readable(result) and _has_only_values(graph, result))


def _has_only_values(graph: Graph, term: Term) -> bool:
    """`output` would take a string for the name of a node."""
    kind, *fields = ("list", *term) if type(term) is tuple else entry_of(graph, term)
    if kind in ("list", "dict"):
        return all(_has_only_values(graph, item) for item in (fields if kind == "list" else fields[1::2]))
    return is_object_of(graph, term, VALUE)


def _split_arguments(writer: WriterState, name: str) -> tuple[Term, Term] | None:
    """Return the parts and the dimension, if `Network.split` makes this node."""
    node = writer.nodes[name]
    if isinstance(node, SplitDescriptor) and not node.kwargs and writer.simulation.find(node.cls):
        match node.args:
            case ("torch.tensor_split", (int(parts),), {"dim": dim}):
                return parts, dim
            case ("torch.split_with_sizes", (list(sizes),), {"dim": dim}):
                return sizes, dim
    return None
