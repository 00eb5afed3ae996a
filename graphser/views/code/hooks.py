"""Writes the calls that register the hooks of modules and tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from graphser.graph import Graph, Name, Term
from graphser.graph.entries import HooksEntry, TensorEntry, WrappedHookEntry, entry_of
from graphser.views.code import libraries
from graphser.views.code.dry_run import DryRun
from graphser.views.code.editor import ModuleEditor
from graphser.views.code.errors import Unwritable, writing
from graphser.views.code.script import Code, call
from graphser.views.summary import batchnorm_mode

# For each table of hooks, the method that adds to it.
_METHODS = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
    "_state_dict_hooks": "_register_state_dict_hook",
    "_state_dict_pre_hooks": "register_state_dict_pre_hook",
    "_load_state_dict_pre_hooks": "_register_load_state_dict_pre_hook",
    "_load_state_dict_post_hooks": "register_load_state_dict_post_hook",
}
# The options of those methods. torch notes each in a further table, under the id of the hook.
_OPTIONS = {
    "_forward_pre_hooks": {"with_kwargs": "_forward_pre_hooks_with_kwargs"},
    "_forward_hooks": {
        "with_kwargs": "_forward_hooks_with_kwargs",
        "always_call": "_forward_hooks_always_called",
    },
}
_SHOW_MODE = Name("graphser.transforms.modes", "show_mode_in_repr")


class _Hook(NamedTuple):
    number: int  # in place of its id
    function: Term


def register(editor: ModuleEditor) -> None:
    """Register the hooks of a module that its constructor has not."""
    for table in _METHODS:
        if table in editor.node.skipped:
            continue
        with writing(editor.name, table):
            for hook in _missing(editor.dry_run, editor.node.attributes.get(table), editor.table(table)):
                _register(editor, table, hook)
    if batchnorm_mode(editor.graph, editor.node):  # such a mode is a hook
        editor.script.add(call(editor.expressions.code(_SHOW_MODE), editor.code))


def register_on_tensor(editor: ModuleEditor, code: Code, saved: TensorEntry, tensor: Tensor) -> None:
    """Register the hooks of a tensor, which the script reaches by `code`, that no constructor has."""

    def write(method: str, stored: Term, present: Any) -> None:
        for hook in _missing(editor.dry_run, stored, present):
            editor.script.add(call((code, ".", method), editor.expressions.code(hook.function)))

    write("register_hook", saved.backward_hooks, tensor._backward_hooks)
    write("register_post_accumulate_grad_hook", saved.accumulate_hooks, tensor._post_accumulate_grad_hooks)


def _stored_hooks(graph: Graph, table: Term) -> list[_Hook]:
    """List the hooks of a stored table. An empty one is stored as None."""
    entry = entry_of(graph, table)
    return list(map(_Hook, *HooksEntry.of(entry))) if entry[0] == "hooks" else []


def _missing(dry_run: DryRun, stored: Term, present: dict[Any, Any] | None) -> list[_Hook]:
    """List the stored hooks that follow those which a constructor has registered."""
    graph = dry_run.graph
    hooks = [
        hook for hook in _stored_hooks(graph, stored) if not libraries.is_output_hook(graph, hook.function)
    ]
    made = list((present or {}).values())
    agree = all(dry_run.matches(hook.function, function) for hook, function in zip(hooks, made))
    if len(made) > len(hooks) or not agree:
        raise Unwritable("a hook that its constructor registers has been removed, changed or preceded")
    return hooks[len(made) :]


def _register(editor: ModuleEditor, table: str, hook: _Hook) -> None:
    attributes = editor.node.attributes
    method = _METHODS[table]
    if table == "_backward_hooks" and not attributes.get("_is_full_backward_hook"):
        method = "register_backward_hook"

    options: dict[str, Code] = {}
    for option, flag_table in _OPTIONS.get(table, {}).items():
        flags = _stored_hooks(editor.graph, attributes.get(flag_table))
        if any(flag.number == hook.number for flag in flags):
            options[option] = "True"

    function = hook.function
    if table == "_load_state_dict_pre_hooks":  # torch wraps these
        entry = entry_of(editor.graph, function)
        if entry[0] != "wrapped":
            raise Unwritable("a hook was put there without torch's method")
        wrapped = WrappedHookEntry(*entry)
        function = wrapped.hook
        if wrapped.module is not None:
            options["with_module"] = "True"
    editor.write_call(method, editor.expressions.code(function), **options)
