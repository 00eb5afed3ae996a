"""Any other object: by pickle's protocol, which `reducing.py` asks it for.

What that gives is stored as an `ObjectEntry`, and rebuilt in pickle's order. Unlike pickle, a load audits
every name before it is called, and sets no dunder attribute.
"""

import contextlib
import copyreg
import functools
import types
from typing import Any

import torch

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import global_name
from graphser._core.registry import Rules, rules_for
from graphser._core.signatures import signature_of
from graphser._core.state import slots_of, state_with_slots
from graphser._core.trust.checks import check_to_save
from graphser._core.values.attributes import (
    note_dunders,
    refuse_unsettable_state,
    set_attributes_and_slots,
    set_pickled_state,
)
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.edits import Edits
from graphser._core.values.encoder import Encoder
from graphser._core.values.reducing import Reduction, creation_of, own_pickle_methods, reduction_of
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import OBJECT_KINDS, Entry, ObjectEntry, without_defaults
from graphser.graph.terms import ATOMS

_REFUSED_CLASSES = {
    types.ModuleType: "it is a Python module. Import it where it is used",
    types.CodeType: "it is code, which a file never holds",
}
_ITEMS_PER_EXTEND = 1000  # as pickle hands them to a list
_NEW_OBJECT = vars(copyreg)["__newobj__"]
_AS_ATTRIBUTES: Any = "attributes"  # in place of a state setter: set them directly, past `__setstate__`


@encodes(object, subclasses=True, direct=True)
def encode_any(encoder: Encoder, value: Any) -> Term:
    """Encode a value that has no codec of its own. Ufuncs, cached functions and the like have a name."""
    cls = type(value)
    if callable(value) and (name := encoder.name_if_any(value)):
        return name
    for refused, reason in _REFUSED_CLASSES.items():
        if isinstance(value, refused):
            raise Unstorable(reason)
    if cls is object and (name := global_name(value)):  # a sentinel, which code compares with `is`
        return encoder.use_name(name, value)
    rules = rules_for(cls)
    for unwrap in rules.unwrap:
        if (inner := unwrap(value)) is not value:
            return encoder.encode(inner)

    reduction = _reduction(value, rules, encoder.edits)
    if isinstance(reduction, str):
        return _encode_global(encoder, value, reduction)
    return encoder.entry(value, functools.partial(_encode_object, reduction=reduction))


def _reduction(value: Any, rules: Rules, edits: Edits) -> Reduction | str:
    """Say how a value is rebuilt: as its rules have it, and else as pickle would.

    A rule's own reduction comes first, then its constructor call, and then its word that the attributes
    are to be stored. A `before_save` leaves it to pickle's methods, as long as those give it a dict.
    """
    cls: Any = type(value)
    if rules.reduce:
        answer = rules.reduce(value)
        return answer if isinstance(answer, str) else Reduction(*answer)
    if rules.infer and (call := rules.infer(value)):
        return _by_attributes(value, functools.partial(cls, **call.kwargs), call.args)
    if rules.replaced_pickling and not own_pickle_methods(cls):
        return _by_attributes(value, _NEW_OBJECT, (cls,))
    if not (rules.needs_attributes and _has_only_attributes(cls)):
        return reduction_of(value, edits)
    with contextlib.suppress(Unstorable):
        reduction = reduction_of(value, edits)
        if isinstance(reduction, Reduction) and type(reduction.state) is dict:
            return reduction
    return _by_attributes(value, _NEW_OBJECT, (cls,))


def _by_attributes(value: Any, builder: Any, args: tuple[Any, ...]) -> Reduction:
    """Return a reduction that passes over the object's own `__getstate__` and `__setstate__`."""
    return Reduction(builder, args, state_with_slots(value), state_setter=_AS_ATTRIBUTES)


def _has_only_attributes(cls: type) -> bool:
    """Tell whether an instance's attributes and slots are all that there is to it."""
    allocators = [vars(base).get("__new__") for base in cls.__mro__[:-1]]
    return not any(isinstance(allocator, types.BuiltinFunctionType) for allocator in allocators)


def _encode_global(encoder: Encoder, value: Any, qualname: str) -> Name:
    """Store an object whose `__reduce__` gives the name under which its module holds it."""
    name = global_name(value, qualname)
    if name is None:
        raise Unstorable(f"it says that it is the global {qualname}, which no module holds")
    return encoder.use_name(name, value)


def _encode_object(encoder: Encoder, value: Any, reduction: Reduction) -> Entry:
    check_to_save(value)
    if type(reduction.state) is dict:
        state = encoder.prepare(value, reduction.state)
        items_are_attributes = getattr(value, "__dict__", None) is value
        if items_are_attributes and not hasattr(type(value), "__setstate__"):
            note_dunders(encoder, state)
            state = value
        reduction = reduction._replace(state=state)
    return _encode_reduction(encoder, value, reduction)


def reduction_entry(encoder: Encoder, value: Any, reduction: Reduction) -> Term:
    """Add the entry for the reduction of a node or a tensor, which has a term of its own besides."""
    return encoder.entry(reduction, lambda encoder, _: _encode_reduction(encoder, value, reduction))


def _encode_reduction(encoder: Encoder, value: Any, reduction: Reduction) -> Entry:
    """Return the entry that rebuilds a value as a reduction says."""
    kind, builder, args, keywords = creation_of(reduction)
    if kind == "object" and _new_needs_arguments(builder) and not _has_only_attributes(builder):
        raise Unstorable(f"the __new__ of {builder.__qualname__} takes arguments. Give it a __getnewargs__")
    setter = reduction.state_setter
    if not callable(setter):
        refuse_unsettable_state(encoder, value, reduction.state, as_attributes=setter is _AS_ATTRIBUTES)
    with encoder.building() as building:
        builder_name = encoder.name(builder)
        args_term = encoder.encode(args)
        keyword_terms = tuple(encoder.pairs(keywords.items()))
    if building.met_again and not _can_be_completed(value, [*args, *keywords.values()]):
        raise Unstorable("it is among the arguments that its __reduce__ makes up")
    entry = ObjectEntry(
        kind,
        builder_name,
        args_term,
        state=encoder.encode(reduction.state),
        items=tuple(encoder.each(reduction.items or ())),
        pairs=tuple(encoder.entries(reduction.pairs or ())),
        keywords=keyword_terms,
        state_setter=encoder.name(setter) if callable(setter) else setter,
    )
    return without_defaults(entry)


def _can_be_completed(value: Any, arguments: list[Any]) -> bool:
    """Tell whether an object may be made before its arguments are full: it keeps them, or is a set."""
    if isinstance(value, set):
        return True
    held = [*state_with_slots(value).values(), *(value if isinstance(value, tuple) else ())]
    return {id(each) for each in arguments if type(each) not in ATOMS} <= set(map(id, held))


def decode_object(kind: str, decoder: Decoder, *fields: Term) -> Any:
    entry = ObjectEntry(kind, *fields)
    made = _construct(decoder, entry)
    obj = decoder.remember(made)
    if obj is not made:
        # A circle through the arguments has made the object once already, from containers that were not
        # yet full. The others refer to that instance, so it gets what this one has.
        getattr(obj, "__dict__", {}).update(getattr(made, "__dict__", {}))
        if isinstance(obj, set):
            set.update(obj, made)
    if entry.kind == "object" or not decoder.is_decoding_again():
        _fill(decoder, entry, obj)
    return obj


for _kind in OBJECT_KINDS:
    decodes(_kind)(functools.partial(decode_object, _kind))


def _construct(decoder: Decoder, entry: ObjectEntry) -> Any:
    name = entry.builder
    if entry.kind == "object":
        cls = _plain_class(decoder.names.resolve(name), name)
        return object.__new__(cls) if _new_needs_arguments(cls) else cls.__new__(cls)
    builder = decoder.names.resolve_callable(name)
    args = decoder.decode(entry.args)
    keywords = dict(decoder.pairs(entry.keywords))
    decoder.names.check_call(name, args, keywords)
    if entry.kind == "new":
        return _plain_class(builder, name).__new__(builder, *args, **keywords)
    return builder(*args, **keywords)


def _new_needs_arguments(cls: type) -> bool:
    """Tell whether `cls.__new__(cls)` would fail, as it does in pickle without a `__getnewargs__`."""
    new = cls.__new__
    if not isinstance(new, types.FunctionType):
        return False
    try:
        signature_of(new).bind(cls)
    except TypeError:
        return True
    return False


def _plain_class(cls: Any, name: Name) -> Any:
    """Return a class, unless it is one of modules or tensors, which have checks of their own to pass.

    Such a class is exempt if it has its own way to be pickled. Then it is none of the default table.
    """
    is_class = isinstance(cls, type)
    if not is_class or (issubclass(cls, torch.nn.Module | torch.Tensor) and not own_pickle_methods(cls)):
        raise FormatError(f"The file takes {name} for the class of a plain object, which it is not.")
    return cls


def _fill(decoder: Decoder, entry: ObjectEntry, obj: Any) -> None:
    """Give a new object its items, its pairs and its state, in pickle's order."""
    has_contents = entry.state is not None or entry.items or entry.pairs
    # A trusted call may return what exists already, and what the whole process shares.
    if has_contents and isinstance(obj, type | types.FunctionType | types.ModuleType):
        raise FormatError("The file tries to change a class, a function or a module.")
    if has_contents and entry.kind == "call" and isinstance(obj, torch.ScriptObject):
        raise FormatError("The file tries to change packed weights, after they have been checked.")
    _add_items(obj, decoder.each(entry.items))
    for key, value in decoder.pairs(entry.pairs):
        obj[key] = value
    if entry.state is not None:
        state = decoder.decode(entry.state)
        if entry.state_setter is None:
            set_pickled_state(obj, state, stock=decoder.names.is_stock(entry.builder))
        elif type(entry.state_setter) is Name:
            setter = decoder.names.resolve_callable(entry.state_setter)
            decoder.names.check_call(entry.state_setter, (obj, state), {})
            setter(obj, state)
        else:
            _set_as_attributes(decoder, entry, obj, state)
    is_noted_elsewhere = isinstance(obj, torch.nn.Module | torch.optim.Optimizer | torch.Tensor)
    if not is_noted_elsewhere:
        decoder.objects.append(obj)


def _add_items(obj: Any, items: list[Any]) -> None:
    if items and hasattr(obj, "extend"):
        for start in range(0, len(items), _ITEMS_PER_EXTEND):
            obj.extend(items[start : start + _ITEMS_PER_EXTEND])
    else:
        for item in items:
            obj.append(item)


def _set_as_attributes(decoder: Decoder, entry: ObjectEntry, obj: Any, state: Any) -> None:
    """Set attributes and slots from one dict, although the class may have a `__setstate__`."""
    if type(state) is not dict:
        raise FormatError(f"The file gives a {type(obj).__name__} attributes that are not a dict.")
    if decoder.names.is_stock(entry.builder):
        check_expansion_limit(state, f"the state of {type(obj).__name__}")
    cls: type = type(obj)
    slots = {key: state[key] for key in slots_of(cls) if key in state}
    attributes = {key: value for key, value in state.items() if key not in slots}
    set_attributes_and_slots(obj, (attributes, slots))
