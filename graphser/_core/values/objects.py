"""Any other object: by pickle's protocol, which `reducing.py` asks it for.

What that gives is stored as an `ObjectEntry`, and rebuilt in pickle's order. Unlike pickle, a load audits
every name before it is called, and sets no dunder attribute.
"""

import contextlib
import copyreg
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import global_name
from graphser._core.registry import Rules, rules_for
from graphser._core.state import slots_of, state_with_slots
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.edits import Edits
from graphser._core.values.encoder import Encoder, Key
from graphser._core.values.reducing import Reduction, creation_of, own_pickle_methods, reduction_of
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import OBJECT_KINDS, Entry, ObjectEntry, without_defaults
from graphser.graph.terms import ATOMS, is_settable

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


def refuse_unsettable_state(encoder: Encoder, value: Any, state: Any, *, as_attributes: bool = False) -> None:
    """Refuse a state for which a load would refuse the file."""
    if state is None or state is value:
        return
    if not as_attributes and _has_setstate(type(value)):
        if isinstance(state, dict):
            note_dunders(encoder, {key: state[key] for key in getattr(value, "__dict__", {}) if key in state})
        return
    if isinstance(state, dict):
        note_dunders(encoder, state)
        return
    parts = _attributes_and_slots(state)
    if parts is None:
        raise Unstorable("its __getstate__ gives no dict of attributes, and it has no __setstate__")
    for part in parts:
        refuse_dunders(part)


def _has_setstate(cls: type) -> bool:
    """Tell whether a class takes its state through `__setstate__`. torch passes over that of `Tensor`."""
    return getattr(cls, "__setstate__", torch.Tensor.__setstate__) is not torch.Tensor.__setstate__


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
        inspect.signature(new).bind(cls)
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
    if not isinstance(
        obj, torch.nn.Module | torch.optim.Optimizer | torch.Tensor
    ):  # those are noted elsewhere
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
    _set_attributes_and_slots(obj, (attributes, slots))


def set_pickled_state(obj: Any, state: Any, *, stock: bool) -> None:
    """Give an object its state as pickle does. It is `stock` if its builder is in the default table."""
    if _has_setstate(type(obj)):
        _call_setstate(obj, state, stock=stock)
    elif state is obj and isinstance(obj, dict) and not stock:  # its items are its attributes
        _check_stored_keys(obj)
        object.__setattr__(obj, "__dict__", obj)
    else:
        _set_attributes_and_slots(obj, state)


def _call_setstate(obj: Any, state: Any, *, stock: bool) -> None:
    """Call `__setstate__`, and check that the file has set no dunder attribute through it.

    A user's class may give itself one, so there only the keys of the state count. No stock class does.
    """
    if stock:
        check_expansion_limit(state, f"the state of {type(obj).__name__}")
    obj.__setstate__(state)
    keys = getattr(obj, "__dict__", {}).keys()
    if stock:
        _check_stored_keys(keys)
    elif isinstance(state, dict):
        for key in list(_forbidden_keys(keys & state)):
            # A note for `__setstate__`, such as `__version__`, which the saved object did not have either.
            if type(state[key]) in ATOMS and not hasattr(type(obj), key):
                del vars(obj)[key]
        _check_stored_keys(keys & state)


def _attributes_and_slots(state: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Split the state of an object without `__setstate__`. Return None if it has neither form for that."""
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if isinstance(attributes, dict | None) and isinstance(slots, dict | None):
        return attributes or {}, slots or {}
    return None


def _set_attributes_and_slots(obj: Any, state: Any) -> None:
    parts = _attributes_and_slots(state)
    if parts is None:
        raise FormatError(f"The file gives a {type(obj).__name__} attributes that are not a dict.")
    attributes, slots = parts
    if attributes:
        set_attributes(obj, attributes)
    _check_stored_keys(slots)
    for key, value in slots.items():
        object.__setattr__(obj, key, value)
    if dataclasses.is_dataclass(obj):
        _fill_new_fields(obj)


def _fill_new_fields(obj: Any) -> None:
    """Set the fields with a default factory that a dataclass has gained since the save.

    A field with a plain default needs nothing, since that lies on the class.
    """
    for field in dataclasses.fields(obj):
        if field.default_factory is not dataclasses.MISSING and not hasattr(obj, field.name):
            object.__setattr__(obj, field.name, field.default_factory())


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """Put attributes from a file into an object's dict, past any `__setattr__`."""
    _check_stored_keys(attributes)
    vars(obj).update(attributes)


def _forbidden_keys(keys: Iterable[Any]) -> Iterator[Any]:
    """Yield the names of attributes that a file may not set. Save and load both ask this, and so agree."""
    for key in keys:  # one by one, since a file may give an endless range in place of a dict
        if type(key) is not str or not is_settable(key):
            yield key


def refuse_dunders(keys: Iterable[str]) -> None:
    """In a save, refuse an object with an attribute that a file may not set."""
    for key in _forbidden_keys(keys):
        raise Unstorable(f"it has the attribute {key!r}, which a file may not set")


def note_dunders(encoder: Encoder, attributes: dict[str, Any]) -> None:
    """As `refuse_dunders`, but refuse each such attribute by itself, so that `skip=` can leave it out."""
    for key in _forbidden_keys(attributes):
        if type(key) is not str:
            refuse_dunders([key])
        if not encoder.skips(key, attributes[key]):
            encoder.path.append(Key(key))
            encoder.refuse(attributes[key], Unstorable(f"a file may not set the attribute {key!r}"))
            encoder.path.pop()


def _check_stored_keys(keys: Iterable[Any]) -> None:
    """In a load, refuse a file that sets such an attribute."""
    for key in _forbidden_keys(keys):
        if type(key) is not str:
            raise FormatError(f"The file names an attribute with a {type(key).__name__}, which is not text.")
        raise FormatError(f"The file tries to set the attribute {key!r}, which is never allowed.")
