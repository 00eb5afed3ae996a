"""Writes the statements that set the modes and plain attributes of modules."""

from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
from torch import Tensor, nn

from graphser._core import BLANK, descendants, dtype_name
from graphser.graph import NodeDescriptor, NodePointer, TensorRef, Term, ValueRef
from graphser.graph.graph import owned, tensor_info, within
from graphser.views.code import libraries
from graphser.views.code.editor import ATTRIBUTES, ModuleEditor
from graphser.views.code.errors import writing
from graphser.views.code.script import call, literal, quoted
from graphser.views.code.stored import branch, is_attribute_object, is_parameter, is_plain_data, key_of
from graphser.views.reading import mapping

_WORTH_A_LOOP = 4  # statements
_MUTABLE = list, dict, set, deque, bytearray, np.ndarray, Tensor


def to_write(node: NodeDescriptor) -> dict[str, Term]:
    """Return a node's attributes without those of every module, such as its mode and tables of hooks."""
    left_out = {*BLANK, *libraries.LEFT_OUT_ATTRIBUTES}
    return {key: term for key, term in node.attributes.items() if key not in left_out}


def set_modes(editors: list[ModuleEditor]) -> None:
    """Put the modules of a branch, given parents first, in their saved modes."""
    for editor in editors:
        if editor.module.training != _is_training(editor.node):
            _set_mode_of_branch(editor, _is_training(editor.node))
    for editor in editors:  # a shared module may have followed its second parent since
        training = _is_training(editor.node)
        if editor.module.training != training:
            editor.script.add(editor.code, f".training = {training}")
            editor.table(ATTRIBUTES)["training"] = training


def _is_training(node: NodeDescriptor) -> bool:
    return bool(node.attributes.get("training", True))


def _set_mode_of_branch(editor: ModuleEditor, training: bool) -> None:
    if editor.dry_run.can_call(editor.name, "train"):
        editor.write_call("train" if training else "eval")
        editor.module.train(training)
    if editor.module.training != training:
        _write_loop(editor, f"module.training = {training}")
        for module in descendants(editor.module):
            vars(module)["training"] = training


def set_throughout_branch(editor: ModuleEditor) -> None:
    """Set in one loop each flag that all modules of a branch were saved with, and many of them lack."""
    names = branch(editor.graph, [editor.name])
    if not all(name in editor.dry_run.modules for name in names):  # a shared module is still unfinished
        return
    nodes = [editor.graph.nodes[name] for name in names]
    modules = [editor.dry_run.modules[name] for name in names]
    for key, flag in to_write(editor.node).items():
        is_common = type(flag) is bool and all(node.attributes.get(key) is flag for node in nodes)
        if is_common and sum(key not in vars(module) for module in modules) >= _WORTH_A_LOOP:
            _write_loop(editor, f"vars(module)[{quoted(key)}] = {flag}")
            for module in modules:
                vars(module)[key] = flag


def _write_loop(editor: ModuleEditor, statement: str) -> None:
    editor.script.add("for module in ", editor.code, ".modules():\n    ", statement)


def set_differing(editor: ModuleEditor, written: Container[str]) -> None:
    """Set each attribute that is not as it was saved, but for those that are `written` already."""
    saved = to_write(editor.node)
    for key, term in saved.items():
        with writing(editor.name, key):
            _restore_arguments(editor, term)
    made = editor.dry_run.attributes(editor.name)
    for key, term in saved.items():
        if key in written or (key in made and _keep(editor, key, term, made[key])):
            continue
        with writing(editor.name, key):
            if key == "_priors" and _are_priors(editor, term):
                _register_priors(editor, mapping(editor.graph, term), made.get(key))
            else:
                _set(editor, key, libraries.without_conditioning(editor.graph, term))
    if editor.name in editor.dry_run.blanks and libraries.is_transformers_model(editor.node):
        editor.script.add(call(editor.expressions.code(libraries.REGISTER_OUTPUTS), editor.code))
    if libraries.has_implied_dtype(editor.node):
        _set_implied_dtype(editor)


def _set_implied_dtype(editor: ModuleEditor) -> None:
    """Give a `LightningModule` the dtype of its first weight, as a load does."""
    dtypes = [each.dtype for each in nn.Module.parameters(editor.module) if each.is_floating_point()]
    if dtypes and editor.table(ATTRIBUTES).get("_dtype") != dtypes[0]:
        editor.script.add(editor.code, "._dtype = ", editor.expressions.torch(dtype_name(dtypes[0])))


def _keep(editor: ModuleEditor, key: str, term: Term, made: Any) -> bool:
    """Keep a constructor's value if it is as it was saved, and is shared as that was. Tell whether it is."""
    if not editor.dry_run.matches(term, made):
        return False
    # A rule may have made the value for the save, so only the module's own object can be shared.
    is_mutable = isinstance(made, _MUTABLE) or is_attribute_object(editor.graph, term)
    if not is_mutable or made is not editor.table(ATTRIBUTES).get(key):
        return True
    if not editor.dry_run.bind_attribute(term, made):
        return False
    if type(term) in (ValueRef, TensorRef):
        editor.expressions.known.setdefault(key_of(term), editor.member(ATTRIBUTES, key))
    return True


def _set(editor: ModuleEditor, key: str, term: Term) -> None:
    graph = editor.graph
    present = editor.table(ATTRIBUTES).get(key)
    code = editor.expressions.edited_copy(term, present, editor.member(ATTRIBUTES, key), key)
    if code is None:
        code = editor.expressions.code(term, key)
    # A tensor with an entry may be a parameter of any class, or an `nn.Buffer`.
    term = owned(graph, term)
    is_special_tensor = tensor_info(graph, term) and (type(term) is ValueRef or is_parameter(graph, term))
    editor.set_attribute(key, code, term, would_register=type(term) is NodePointer or bool(is_special_tensor))


def _restore_arguments(editor: ModuleEditor, term: Term) -> None:
    """Undo what constructors have done to those parts of an attribute that were also their arguments.

    The script holds such a part in one variable, as it does a config, and that has to end up as it was saved.
    """
    graph = editor.graph
    expressions = editor.expressions
    given = editor.dry_run.arguments.memo
    parts = [found for found in within(graph, term) if type(found) is ValueRef and found in given]
    for part in reversed(parts):  # the inner ones first
        if not is_plain_data(graph, part) or editor.dry_run.matches(part, given[part]):
            continue
        if not is_attribute_object(graph, part):
            del given[part]
            expressions.known.pop(key_of(part), None)  # so that it is written anew
            continue
        saved = mapping(graph, part)
        for statement in expressions.edits(expressions.code(part), given[part], saved):
            editor.script.add(statement)
        vars(given[part]).clear()
        vars(given[part]).update(editor.dry_run.arguments.decode(saved))


def _are_priors(editor: ModuleEditor, term: Term) -> bool:
    """Tell whether a term is GPyTorch's table of priors, each of which has two functions beside it."""
    items = mapping(editor.graph, term).values()
    return bool(items) and all(type(item) is tuple and len(item) == 3 for item in items)


def _register_priors(editor: ModuleEditor, saved: dict[str, Term], made: Any) -> None:
    """Write the priors of a GP's module that its constructor has not registered."""
    table = editor.member(ATTRIBUTES, "_priors")
    if made is None or list(made) != list(saved)[: len(made)]:
        editor.script.add(table, " = {}")
        made = {}
    for key, term in saved.items():
        if key in made and editor.dry_run.matches(term, made[key]):
            continue
        prior, getter, _setter = term
        if type(getter) is str:  # it was registered by a parameter's name, and is stored so
            editor.write_call("register_prior", literal(key), *editor.expressions.each([prior, getter]))
        else:
            editor.script.add(table, f"[{literal(key)}] = ", editor.expressions.code(term))
