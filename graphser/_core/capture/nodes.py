"""Describes one module or optimizer: first the state that it holds, then the call that makes it."""

import contextlib
import copyreg
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from torch import nn

from graphser._core.capture.recording import constructed_bytes
from graphser._core.registry import Call, Rules, rules_for
from graphser._core.state import BLANK, NON_PERSISTENT, RECORDING, TABLES, descendants, is_hook_table
from graphser._core.values.hooks import encode_hooks
from graphser.errors import Unstorable
from graphser.graph import NodeDescriptor, ParamPointer, TensorRef, Term
from graphser.graph.descriptors import descriptor_class
from graphser.graph.terms import ATOMS

if TYPE_CHECKING:
    from graphser._core.capture.walker import Walker

_FLAGS = [key for key in BLANK if key not in TABLES]
_USUAL = [BLANK[key] for key in _FLAGS]
_NO_TABLES: list[dict[str, Any]] = [{}, {}, {}]  # an optimizer has none
_SHRUNK_BY = 32 << 20


def describe_state(walker: "Walker", name: str, obj: Any) -> NodeDescriptor:
    rules = rules_for(type(obj))
    cls = walker.class_name(rules.stored_class)
    node = descriptor_class(cls)(cls, held=not walker.only_held)
    state = _stored_state(obj, rules)
    if recording := state.pop(RECORDING, None):
        node.deleted = recording.deleted(state)
    if isinstance(obj, nn.Module):
        state = _without_blanks(state)
    tables = list(map(state.pop, TABLES, _NO_TABLES))
    if walker.skipping:
        node.skipped = _skip(walker, state, tables)
    parameters, buffers, children = tables
    for key, value in parameters.items():
        node.parameters[key] = walker.own_parameter(name, key, value)
    for key, value in buffers.items():
        node.buffers[key] = walker.tensor(value, key)
    for key, value in children.items():
        node.children[key] = walker.memo.get(id(value)) or walker.encode(value, key)
    if not ATOMS.issuperset(map(type, state.values())):
        for key, value in state.items():
            if type(value) not in ATOMS:
                state[key] = (
                    encode_hooks(walker, value, key) if _has_hooks(key, value) else walker.encode(value, key)
                )
    node.attributes = state
    node.shadowed = walker.shadowed(type(obj), (*state, *parameters, *buffers, *children))
    if "#" not in name and not walker.chosen:
        _name_tensors(walker, name, node, vars(obj).get(NON_PERSISTENT, ()))
    return node


def _stored_state(obj: Any, rules: Rules) -> dict[str, Any]:
    state = vars(obj).copy()
    for slot in copyreg._slotnames(type(obj)) if hasattr(type(obj), "__slots__") else ():  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            state[slot] = getattr(obj, slot)
    state.pop("__orig_class__", None)  # what typing notes on an instance of Generic[T]
    for rule in rules.on_save:
        rule(obj, state)
    return state


def _without_blanks(state: dict[str, Any]) -> dict[str, Any]:
    """Leave out what every module has, unless it differs. The rest of it comes first, in a fixed order."""
    if "_modules" not in state:
        raise Unstorable("its constructor did not call nn.Module's. Call super().__init__()")
    values = list(map(state.pop, _FLAGS, _USUAL))
    if values == _USUAL:
        return state
    return {key: value for key, value, usual in zip(_FLAGS, values, _USUAL) if value != usual} | state


def _has_hooks(key: str, value: Any) -> bool:
    return type(value) is OrderedDict and bool(value) and is_hook_table(key, value)


def _skip(walker: "Walker", state: dict[str, Any], tables: list[dict[str, Any]]) -> tuple[str, ...]:
    """Take what `skip=` names out of the attributes and out of copies of the tables."""
    skipped = []
    tables[:] = [dict(table) for table in tables]
    for holder in (state, *tables):
        for key, value in list(holder.items()):
            if key not in ("training", NON_PERSISTENT) and walker.skips(key, value):
                del holder[key]
                skipped.append(key)
    return tuple(skipped)


def has_parameters(value: Any) -> bool:
    modules = descendants(value) if isinstance(value, nn.Module) else ()
    return isinstance(value, nn.Parameter) or any(list(each.parameters(recurse=False)) for each in modules)


def _name_tensors(walker: "Walker", name: str, node: NodeDescriptor, hidden: Any) -> None:
    """Give tensors their keys in the state_dict."""
    prefix, keys = f"{name}." if name else "", walker.tensors.keys
    for table in (node.parameters, node.buffers):
        for key, term in table.items():
            ref = term if type(term) is TensorRef else _strided_data(walker, term)
            if ref is not None and ref not in keys and key not in hidden:
                keys[ref] = prefix + key


def _strided_data(walker: "Walker", term: Term) -> TensorRef | None:
    if term is None or type(term) is ParamPointer:
        return None
    entry = walker.values[term]
    return entry[5][1] if entry[0] == "tensor" and entry[5][0] == "strided" else None


def recorded_call(obj: Any) -> Call | None:
    """Return the recorded call, unless the module has since changed its class or shed most of its size."""
    recording = vars(obj).get(RECORDING)
    if recording is None or recording.cls is not rules_for(type(obj)).stored_class:
        return None
    if recording.nbytes > _SHRUNK_BY and recording.nbytes > 2 * constructed_bytes(obj):
        return None
    return recording.as_called()


def inferred_call(obj: Any) -> Call | None:
    infer = rules_for(type(obj)).infer
    try:
        return infer(obj) if infer else None
    except Exception:  # the user may have deleted or replaced anything that the rule reads
        return None
