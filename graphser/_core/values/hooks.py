"""Tables of hooks, and their handles.

torch draws the ids of hooks from one counter for the whole process. A file numbers them from zero, so that
its bytes do not depend on that counter. A load draws new ids, so that none collides with a later hook's.
"""

from collections import OrderedDict
from typing import Any

from torch.nn.modules.module import _WrappedHook
from torch.utils.hooks import RemovableHandle

from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.graph import Term, ValueRef
from graphser.graph.entries import Entry

Table = dict[int, Any]

_HIGHEST_LIKELY_ID = 2**31


def encode_hooks(encoder: Encoder, table: Table | None, step: str | None) -> Term:
    """Return the term for a table of hooks, which is None for an empty one."""
    if not table:
        return None
    if id(table) in encoder.memo:  # it may have been met under another name, as a plain dict
        encoder.hook_tables.append(encoder.memo[id(table)])
        return encoder.memo[id(table)]
    encoder.path.append(step)
    try:
        return encoder.entry(table, _encode_table)
    finally:
        encoder.path.pop()


def _encode_table(encoder: Encoder, table: Table) -> Entry:
    numbers = tuple([_number(encoder, hook_id) for hook_id in table])
    return "hooks", numbers, *encoder.each(table.values())


def settle_hooks(encoder: Encoder, ref: ValueRef) -> None:
    """Make an entry a table of hooks, if it was stored as a dict before it was known to be one."""
    kind, *terms = encoder.values[ref]
    if kind == "ordered":
        numbers = tuple(_number(encoder, hook_id) for hook_id in terms[::2])
        encoder.values[ref] = "hooks", numbers, *terms[1::2]


@decodes("hooks")
def decode_hooks(decoder: Decoder, numbers: tuple[int, ...], *hooks: Term) -> Table:
    table = decoder.remember(OrderedDict())
    for number, hook in zip(numbers, hooks, strict=True):
        table[fresh_id(decoder, number)] = decoder.decode(hook)
    return table


@encodes(_WrappedHook)
def encode_wrapped(encoder: Encoder, wrapped: _WrappedHook) -> Entry:
    """Store torch's holder for a hook of `load_state_dict`. Every GPyTorch module has one."""
    module = wrapped.module() if wrapped.with_module else None
    return "wrapped", encoder.encode(wrapped.hook), encoder.encode(module)


@decodes("wrapped")
def decode_wrapped(decoder: Decoder, hook: Term, module: Term) -> _WrappedHook:
    wrapped = decoder.remember(object.__new__(_WrappedHook))
    state = {
        "hook": decoder.decode(hook),
        "module": decoder.decode(module),
        "with_module": module is not None,
    }
    wrapped.__setstate__(state)
    return wrapped


@encodes(RemovableHandle)
def encode_handle(encoder: Encoder, handle: RemovableHandle) -> Entry:
    """Store a handle with the tables that still hold its hook."""
    tables = [ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    terms = [encode_hooks(encoder, table, None) for table in tables if table and handle.id in table]
    return "handle", _number(encoder, handle.id), *terms


@decodes("handle")
def decode_handle(decoder: Decoder, number: int, *tables: Term) -> RemovableHandle:
    first, *others = decoder.each(tables) or [OrderedDict()]  # a removed hook is in no table
    handle = RemovableHandle(first, extra_dict=others)
    handle.id = fresh_id(decoder, number)
    return handle


def _number(encoder: Encoder, hook_id: int) -> int:
    return encoder.hook_numbers.setdefault(hook_id, len(encoder.hook_numbers))


def fresh_id(decoder: Decoder, number: int) -> int:
    """Return the id for the hook with this number in the file, drawn as a new handle would draw it."""
    if number not in decoder.hook_ids:
        decoder.hook_ids[number] = RemovableHandle.next_id
        RemovableHandle.next_id += 1
    return decoder.hook_ids[number]


def reserve_ids(table: dict[Any, Any]) -> None:
    """Keep torch from drawing an id that is a key of this dict, in case a library keeps hooks in it.

    Its keys stay as they are, since they may as well be the numbers of layers.
    """
    for key, value in table.items():
        if type(key) is int and RemovableHandle.next_id <= key < _HIGHEST_LIKELY_ID and callable(value):
            RemovableHandle.next_id = key + 1
