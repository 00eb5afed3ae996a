"""Writes a Network as the calls that wire it. Where these will not do, its steps are set as an attribute."""

from typing import NamedTuple

from graphser.graph import Graph, SplitDescriptor, Term
from graphser.graph.entries import entry_or_tuple
from graphser.graph.graph import within
from graphser.views.code.editor import CHILDREN, ModuleEditor
from graphser.views.code.script import Code, Shared, call, quoted
from graphser.views.code.stored import key_of
from graphser.views.reading import STEP, VALUE, StoredStep, children, flows, is_object_of, mapping, steps

ATTRIBUTES = "_steps", "_result"  # what the calls set


class _SplitArguments(NamedTuple):
    parts: Term
    dim: Term


def wire(editor: ModuleEditor) -> bool:
    """Write the calls that wire a new Network, and tell whether the module is one that they can make."""
    saved = steps(editor.graph, editor.node)
    if not saved or vars(editor.module).get("_steps") != {} or not _can_be_wired(editor, saved):
        return False
    outputs: dict[str, Shared] = {}
    for key, step in saved.items():
        _spell_values(editor, (step.args, step.kwargs), outputs)
        outputs[key] = Shared(_call_for(editor, key, step), key, named=True)
        editor.script.add(outputs[key])
    result = editor.node.attributes.get("_result")
    if result is not None:
        _spell_values(editor, result, outputs)
        several = type(result) is tuple and len(result) > 1
        editor.write_call("output", *editor.expressions.each(result if several else [result]))
    return True


def _spell_values(editor: ModuleEditor, term: Term, outputs: dict[str, Shared]) -> None:
    """Have each `Value` in a term written as the variable that holds its step's output."""
    for ref in within(editor.graph, term):
        if is_object_of(editor.graph, ref, VALUE):
            source, index = flows(editor.graph, ref)[0]
            code = outputs[source] if index is None else (outputs[source], f"[{index:d}]")
            editor.expressions.known[key_of(ref)] = code


def _call_for(editor: ModuleEditor, key: str, step: StoredStep) -> Code:
    """Return the call that adds a step, and give the dry run's Network any layer that it adds."""
    expressions = editor.expressions
    if step.kind == "input":
        return call((editor.code, ".input"), quoted(key))
    arguments = expressions.each(step.args)
    if step.kind == "module" and (split := _split_arguments(editor, key)):
        node = editor.graph.nodes[children(editor.node)[key]]
        split_class = editor.dry_run.resolve(node.cls)
        editor.table(CHILDREN)[key] = split_class(*editor.dry_run.arguments.decode(node.args))
        parts = expressions.code(split.parts)
        return call((editor.code, ".split"), quoted(key), *arguments, parts, dim=expressions.code(split.dim))
    if step.kind == "module":
        operation = expressions.code(editor.node.children[key])
        editor.table(CHILDREN)[key] = editor.dry_run.modules[children(editor.node)[key]]
    else:
        operation = expressions.code(step.target)
    keywords = expressions.keywords(mapping(editor.graph, step.kwargs))
    return call((editor.code, ".add"), quoted(key), operation, *arguments, **keywords)


def _can_be_wired(editor: ModuleEditor, saved: dict[str, StoredStep]) -> bool:
    """Tell whether `input`, `add`, `split` and `output` would make just these steps."""
    graph = editor.graph
    stored_steps = mapping(graph, editor.node.attributes["_steps"]).values()
    # These calls make no `ConditionalStep`, nor any other class with fields that `StoredStep` does not show.
    if not all(is_object_of(graph, term, STEP) for term in stored_steps):
        return False
    is_split: dict[str, bool] = {}  # for each step so far

    def has_variables(term: Term) -> bool:
        """Tell whether the values in a term are of earlier steps, and indexed if and only if split."""
        return all(is_split.get(source) == (index is not None) for source, index in flows(graph, term))

    for key, step in saved.items():
        if not _can_be_added(editor, key, step) or not has_variables((step.args, step.kwargs)):
            return False
        is_split[key] = step.kind == "module" and _split_arguments(editor, key) is not None
    result = editor.node.attributes.get("_result")
    return result is None or (has_variables(result) and _holds_only_values(graph, result))


def _can_be_added(editor: ModuleEditor, key: str, step: StoredStep) -> bool:
    if step.no_grad or not key or "." in key:
        return False
    if step.kind == "module":  # `add` makes it the child of the step's own name
        return step.target == key and key in children(editor.node) and not hasattr(type(editor.module), key)
    return step.kind in ("input", "function")


def _holds_only_values(graph: Graph, term: Term) -> bool:
    """Tell whether a result holds no constant. `output` would take a string for the name of a node."""
    kind, *fields = entry_or_tuple(graph, term)
    if kind in ("tuple", "list"):
        return all(_holds_only_values(graph, item) for item in fields)
    if kind == "dict":
        return all(_holds_only_values(graph, item) for item in mapping(graph, term).values())
    return is_object_of(graph, term, VALUE)


def _split_arguments(editor: ModuleEditor, key: str) -> _SplitArguments | None:
    """Return the arguments for `Network.split`, if that makes the layer with this key."""
    node = editor.graph.nodes[children(editor.node)[key]]
    if isinstance(node, SplitDescriptor) and not node.kwargs:
        match node.args:
            case ("torch.tensor_split", (int(count),), {"dim": dim}):
                return _SplitArguments(count, dim)
            case ("torch.split_with_sizes", (list(sizes),), {"dim": dim}):
                return _SplitArguments(sizes, dim)
    return None
