"""Lists, dicts, sets and their kin, and weak references."""

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import Any

from graphser._core.expansion import hashable
from graphser._core.values.attributes import refuse_dunders, set_attributes
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder, PendingWeakRef
from graphser._core.values.hooks import reserve_ids
from graphser.errors import Unstorable
from graphser.graph import Term
from graphser.graph.entries import Entry


@encodes(list, tuple)
def encode_sequence(encoder: Encoder, value: list[Any] | tuple[Any, ...]) -> Entry:
    return type(value).__name__, *encoder.each(value)


@decodes("list")
def decode_list(decoder: Decoder, *items: Term) -> list[Any]:
    value = decoder.remember([])
    value += decoder.each(items)
    return value


@decodes("tuple")
def decode_tuple(decoder: Decoder, *items: Term) -> tuple[Any, ...]:
    return tuple(decoder.each(items))


@encodes(dict)
def encode_dict(encoder: Encoder, value: dict[Any, Any]) -> Entry:
    if not value:  # as most tables of a module are
        return ("dict",)
    return "dict", *encoder.entries(value.items())


@decodes("dict")
def decode_dict(decoder: Decoder, *items: Term) -> dict[Any, Any]:
    return _filled(decoder, {}, items) if items else {}


@encodes(OrderedDict)
def encode_ordered(encoder: Encoder, value: OrderedDict[Any, Any]) -> Entry:
    if vars(value):  # a state_dict has `_metadata`
        refuse_dunders(vars(value))
        attributes = encoder.encode(dict(vars(value)), 0)
        return "attributed", attributes, *encoder.entries(value.items())
    return "ordered", *encoder.entries(value.items())


@decodes("ordered")
def decode_ordered(decoder: Decoder, *items: Term) -> OrderedDict[Any, Any]:
    value = _filled(decoder, OrderedDict(), items)
    reserve_ids(value)
    return value


@decodes("attributed")
def decode_attributed(decoder: Decoder, attributes: Term, *items: Term) -> OrderedDict[Any, Any]:
    value = decode_ordered(decoder, *items)
    set_attributes(value, decoder.decode(attributes))
    return value


@encodes(defaultdict)
def encode_defaultdict(encoder: Encoder, value: defaultdict[Any, Any]) -> Entry:
    return "defaultdict", encoder.encode(value.default_factory), *encoder.entries(value.items())


@decodes("defaultdict")
def decode_defaultdict(decoder: Decoder, factory: Term, *items: Term) -> defaultdict[Any, Any]:
    value = _filled(decoder, defaultdict(), items)
    value.default_factory = decoder.decode(factory)
    return value


def _filled(decoder: Decoder, mapping: Any, items: tuple[Term, ...]) -> Any:
    decoder.remember(mapping).update(decoder.pairs(items))
    return mapping


@encodes(MappingProxyType)
def encode_proxy(encoder: Encoder, value: MappingProxyType[Any, Any]) -> Entry:
    mapping = gc.get_referents(value)[0]  # the only way to the mapping itself, which others may hold too
    return "proxy", encoder.encode(mapping)


@decodes("proxy")
def decode_proxy(decoder: Decoder, mapping: Term) -> MappingProxyType[Any, Any]:
    return MappingProxyType(decoder.decode(mapping))


@encodes(deque)
def encode_deque(encoder: Encoder, value: deque[Any]) -> Entry:
    return "deque", value.maxlen, *encoder.each(value)


@decodes("deque")
def decode_deque(decoder: Decoder, maxlen: int | None, *items: Term) -> deque[Any]:
    value = decoder.remember(deque(maxlen=maxlen))
    value += decoder.each(items)
    return value


@encodes(set, frozenset)
def encode_set(encoder: Encoder, value: set[Any] | frozenset[Any]) -> Entry:
    """Store the members sorted, so that the bytes depend neither on hash seeds nor on addresses."""

    def order(member: Any) -> tuple[str, str]:
        if isinstance(member, tuple):
            text = repr(list(map(order, member)))
        elif isinstance(member, frozenset):
            text = repr(sorted(map(order, member)))
        else:  # an object's own repr may show its address, so its term is better if it has one
            text = repr(encoder.memo.get(id(member), member))
        return type(member).__name__, text

    return type(value).__name__, *encoder.each(sorted(value, key=order))


@decodes("set")
def decode_set(decoder: Decoder, *items: Term) -> set[Any]:
    value = decoder.remember(set())
    value.update(hashable(decoder.each(items)))
    return value


@decodes("frozenset")
def decode_frozenset(decoder: Decoder, *items: Term) -> frozenset[Any]:
    return frozenset(hashable(decoder.each(items)))


@encodes(weakref.ref)
def encode_weak(encoder: Encoder, value: weakref.ref[Any]) -> Entry:
    """Store a dead reference. `settle_weak` gives it its target, once it is known whether that is stored."""
    if value.__callback__ is not None:
        raise Unstorable("it is a weak reference with a callback")
    target = value()
    if target is not None:
        ref = encoder.memo[id(value)]
        encoder.weak.append(PendingWeakRef(ref, target, encoder.owner, encoder.path.copy()))
    return "weak", None


def settle_weak(encoder: Encoder, ref: int, target: Any) -> None:
    """Finish the entry of a weak reference. Its target must be stored anyway, or have a name."""
    term = encoder.memo.get(id(target))
    if term is None:
        if not (callable(target) and hasattr(target, "__qualname__")):
            raise Unstorable(
                f"it is a weak reference to a {type(target).__name__} that is not being saved. "
                "Save both together in a dict"
            )
        term = encoder.name(target)
    encoder.values[ref] = "weak", term


@decodes("weak")
def decode_weak(decoder: Decoder, target: Term) -> weakref.ref[Any]:
    if target is None:
        return weakref.ref(set())  # the set dies at once, which leaves a dead reference
    return weakref.ref(decoder.decode(target))
