"""Gives an object its state as pickle does, and says which attributes a file may not set."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphser._core.expansion import check_expansion_limit
from graphser._core.values.encoder import Encoder, Key
from graphser.errors import FormatError, Unstorable
from graphser.graph.terms import ATOMS, is_settable


def set_pickled_state(obj: Any, state: Any, *, stock: bool) -> None:
    """Give an object its state as pickle does. It is `stock` if its builder is in the default table."""
    if _has_setstate(type(obj)):
        _call_setstate(obj, state, stock=stock)
    elif state is obj and isinstance(obj, dict) and not stock:  # its items are its attributes
        _check_stored_keys(obj)
        object.__setattr__(obj, "__dict__", obj)
    else:
        set_attributes_and_slots(obj, state)


def _has_setstate(cls: type) -> bool:
    """Tell whether a class takes its state through `__setstate__`. torch passes over that of `Tensor`."""
    return getattr(cls, "__setstate__", torch.Tensor.__setstate__) is not torch.Tensor.__setstate__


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


def set_attributes_and_slots(obj: Any, state: Any) -> None:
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


# What a file may not set.


def _forbidden_keys(keys: Iterable[Any]) -> Iterator[Any]:
    """Yield the names of attributes that a file may not set. Save and load both ask this, and so agree."""
    for key in keys:  # one by one, since a file may give an endless range in place of a dict
        if type(key) is not str or not is_settable(key):
            yield key


def _check_stored_keys(keys: Iterable[Any]) -> None:
    """In a load, refuse a file that sets such an attribute."""
    for key in _forbidden_keys(keys):
        if type(key) is not str:
            raise FormatError(f"The file names an attribute with a {type(key).__name__}, which is not text.")
        raise FormatError(f"The file tries to set the attribute {key!r}, which is never allowed.")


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
