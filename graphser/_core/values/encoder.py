"""Turns live values into terms, keeping identity, and knowing the path to the value in hand."""

import contextlib
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from graphser._core.names import name_of
from graphser._core.tensors.table import TensorTable
from graphser._core.trust.resolver import is_never_loaded
from graphser._core.values.codecs import codec_for
from graphser._core.values.edits import Edits
from graphser._core.values.stack import LEVELS_PER_STACK, on_fresh_stack
from graphser.errors import Unstorable
from graphser.graph import Name, Term, ValueRef
from graphser.graph.entries import Entry
from graphser.graph.limits import MAX_INLINE, MAX_NESTING
from graphser.graph.terms import ATOMS

# The containers that are copied in place, and so lose their identity. Others become entries.
_IN_PLACE_IN_STATE = frozenset({tuple})
_IN_PLACE_IN_ARGUMENTS = frozenset({tuple, list, dict, OrderedDict})
# Below so many levels a container is copied only once: sharing that doubles at each level would never end.
_FREELY_COPIED_LEVELS = 4
# A load makes these empty and then fills them, as it does a plain object. So a circle may lead through them.
_FILLED_LATER = frozenset({list, dict, OrderedDict, defaultdict, deque, set, types.CellType})


class Key(str):
    """A step of a path that `skip=` can name: an attribute, or the key of a dict."""


class PendingWeakRef(NamedTuple):
    """A weak reference whose entry waits until it is known whether its target is stored."""

    ref: ValueRef
    target: Any
    owner: str | None  # with the path, where it was found
    path: list[object]


class Building:
    """An object whose `__reduce__` arguments are being encoded."""

    met_again = False  # among those arguments


class Encoder:
    """The tables of one save, and the methods with which codecs encode what their values hold.

    A subclass adds nodes and what the libraries' rules say, through the methods that are
    left to it below.
    """

    def __init__(self, *, live: bool) -> None:
        self.live = live  # for `rebuild`: a class or function needs no name, since it stays in this process

        # What goes into the graph.
        self.values: list[Entry] = []
        self.tensors = TensorTable()
        self.named: dict[Name, Any] = {}  # every name that is used, and what it stands for

        # What has been met.
        self.memo: dict[int, Term] = {}  # by the id of a value
        self._names_by_id: dict[int, Name] = {}
        self.alive: list[Any] = []  # so that no id in the memo is used again
        self.hook_numbers: dict[int, int] = {}  # by the id that torch gave a hook
        self.hook_tables: list[ValueRef] = []  # entries that have turned out to be tables of hooks
        self.edits = Edits()  # that pickle methods have made to live objects, to be undone after the walk
        self.weak: list[PendingWeakRef] = []
        self._copied_deep: dict[int, Any] = {}  # by id: containers below `_FREELY_COPIED_LEVELS`

        # Where the walk is.
        self.owner: str | None = None  # the node being described
        self.path: list[object] = []  # from there to the value in hand
        self.holders: list[Any] = []  # the values whose entries are being made, the innermost last
        self._building: dict[int, Building] = {}  # by the id of the object
        self.only_held = False  # a tensor whose memory the model does not hold becomes a stand-in
        self._next_stack_at = LEVELS_PER_STACK  # the length of the path at which a fresh stack is due

    # What codecs call.

    def encode(self, value: Any, step: object = None) -> Term:
        """Return the term for a value. `step` extends the path that an error gives."""
        if type(value) in ATOMS:
            return value
        if type(value) is tuple:
            return self._in_place(value, step, _IN_PLACE_IN_STATE, 0)
        return self._by_identity(value, step)

    def argument(self, value: Any, step: object) -> Term:
        """As `encode`, but lists and dicts are copied in place, where a reader of the call sees them."""
        if type(value) in ATOMS:
            return value
        return self._in_place(value, step, _IN_PLACE_IN_ARGUMENTS, 0)

    def each(self, values: Iterable[Any]) -> list[Term]:
        """Return the terms for the items of a sequence. Atoms, which most are, are spared a call."""
        return [
            value if type(value) in ATOMS else self.encode(value, index) for index, value in enumerate(values)
        ]

    def pairs(self, items: Iterable[tuple[Any, Any]]) -> list[Term]:
        """Return the terms for keys and values, in turn."""
        terms = []
        for position, (key, value) in enumerate(items):
            step = key if type(key) in (str, int) else position
            terms += [self.encode(key, step), self.encode(value, step)]
        return terms

    def entries(self, items: Iterable[tuple[Any, Any]]) -> list[Term]:
        """As `pairs`, for attributes and dicts, from which `skip=` may leave some out."""
        terms = []
        for position, (key, value) in enumerate(items):
            step: object = position
            if type(key) is str or (type(key) is int and key.bit_length() <= 64):
                step = Key(key)
                if self.skips(step, value):
                    continue
            terms += [self.encode(key, step), self.encode(value, step)]
        return terms

    def name(self, thing: Any) -> Name:
        """Return the name of a class or function, and note that the graph uses it."""
        name = self.name_if_any(thing)
        if name is not None:
            return name
        if self.live:
            return self.alias(thing)
        return self.use_name(self.name_of_replaced(thing), thing)

    def name_if_any(self, thing: Any) -> Name | None:
        """As `name`, but only if a name leads to this very object. A model repeats the same few often."""
        name = self._names_by_id.get(id(thing))
        if name is None and (name := name_of(thing)) is not None:
            self._names_by_id[id(thing)] = self.use_name(name, thing)
            self.alive.append(thing)
        return name

    def use_name(self, name: Name, thing: Any) -> Name:
        """Note that the graph uses a name, unless no load would accept it."""
        if name not in self.named:
            if not self.live and is_never_loaded(name):
                raise Unstorable(f"it is {name}, and a file may name nothing that unpickles or runs text")
            self.named[name] = thing
        return name

    @contextlib.contextmanager
    def building(self) -> Iterator[Building]:
        """Mark the block that encodes the arguments from which a load makes the present entry's value."""
        value = self.holders[-1]
        self._building[id(value)] = Building()
        try:
            yield self._building[id(value)]
        finally:
            del self._building[id(value)]

    def alias(self, thing: Any) -> Name:
        """Make up a name, which only this process can resolve."""
        name = Name("<live>", f"{getattr(thing, '__name__', '')}@{id(thing)}")
        self.named[name] = thing
        return name

    def entry(self, value: Any, encode: Callable[[Any, Any], Entry]) -> ValueRef:
        """Add the entry that `encode` makes for a value.

        Its place is reserved first, so that the value may hold itself.
        """
        ref = self.remember(value, ValueRef(len(self.values)))
        self.values.append(("unfinished",))
        self.holders.append(value)
        try:
            self.values[ref] = encode(self, value)
        except Unstorable:
            del self.memo[id(value)]  # so that it is refused again wherever else it is held
            raise
        finally:
            self.holders.pop()
        return ref

    def remember(self, value: Any, term: Term) -> Term:
        """Use this term whenever the same object is met again, and return it."""
        self.memo[id(value)] = term
        self.alive.append(value)
        return term

    def tables(self) -> list[Any]:
        """Return the lists and dicts that grow as values are encoded, for `truncator`."""
        own = [
            self.values,
            self.weak,
            self.named,
            self._names_by_id,
            self.memo,
            self.hook_numbers,
            self.hook_tables,
        ]
        return own + self.tensors.tables()

    # What a subclass supplies.

    def special(self, value: Any) -> Term | None:
        """Return the term of a value that no codec handles: a node, or a library's constant."""
        raise NotImplementedError

    def name_of_replaced(self, thing: Any) -> Name:
        """Return the name of a class or function that has been defined again since, or refuse it."""
        raise NotImplementedError

    def prepare(self, obj: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of an object's attributes, as they are to be stored."""
        raise NotImplementedError

    def skips(self, key: str, value: Any) -> bool:
        """Tell whether `skip=` leaves out this attribute or item of the value in hand."""
        raise NotImplementedError

    def refuse(self, value: Any, reason: Unstorable) -> None:
        """Note that the value in hand cannot be stored. The walk goes on, to find the others."""
        raise NotImplementedError

    # The walk.

    def _in_place(self, value: Any, step: object, copied: frozenset[type], depth: int) -> Term:
        """Copy a container of one of the `copied` types, with terms for its items. Encode anything else."""
        cls = type(value)
        if cls in ATOMS:
            return value
        if cls not in copied or depth >= MAX_INLINE:
            return self._by_identity(value, step)
        is_mapping = isinstance(value, dict)
        if is_mapping and not ATOMS.issuperset(map(type, value)):  # a key in place must be an atom
            return self._by_identity(value, step)
        items = value.values() if is_mapping else value
        if ATOMS.issuperset(map(type, items)):  # as a shape or a kernel's size: it is its own term
            return cls(value)
        if depth >= _FREELY_COPIED_LEVELS:
            if id(value) in self._copied_deep:
                return self._by_identity(value, step)
            self._copied_deep[id(value)] = value
        self.path.append(step)
        try:
            if is_mapping:
                return cls({key: self._in_place(item, key, copied, depth + 1) for key, item in value.items()})
            return cls([self._in_place(item, index, copied, depth + 1) for index, item in enumerate(value)])
        finally:
            self.path.pop()

    def _by_identity(self, value: Any, step: object) -> Term:
        """Encode an object the first time that it is met, and give the same term ever after.

        One that cannot be stored is reported to `refuse`, and gets the term None.
        """
        known = self.memo.get(id(value))
        if known is not None and id(value) not in self._building:
            return known
        path = self.path
        path.append(step)
        try:
            if known is not None:
                self._close_circle(value)
                return known
            if len(path) < self._next_stack_at:
                return self._dispatch(value)
            return self._dispatch_on_fresh_stack(value)
        except Unstorable as error:
            self.refuse(value, error)
            return None
        finally:
            path.pop()

    def _close_circle(self, value: Any) -> None:
        """Accept an object among its own arguments only by way of a value that a load can fill later."""
        for holder in reversed(self.holders):
            if holder is value:
                break
            is_made = codec_for(type(holder)) is codec_for(object) and id(holder) not in self._building
            if is_made or type(holder) in _FILLED_LATER:
                self._building[id(value)].met_again = True
                return
        raise Unstorable("it holds itself among the arguments that its __reduce__ gives")

    def _dispatch_on_fresh_stack(self, value: Any) -> Term:
        """Go on where Python's stack would soon be full. The limit on nesting is checked only here."""
        depth = len(self.path)
        if depth > MAX_NESTING:
            raise Unstorable(f"it is nested more than {MAX_NESTING:,} deep. Flatten it")
        before = self._next_stack_at
        self._next_stack_at = min(depth + LEVELS_PER_STACK, MAX_NESTING + 1)
        try:
            return on_fresh_stack(self._dispatch, value)
        finally:
            self._next_stack_at = before

    def _dispatch(self, value: Any) -> Term:
        """Hand a value that has not been met before to its codec."""
        term = self.special(value)
        if term is not None:
            return term
        encode, direct = codec_for(type(value))
        return encode(self, value) if direct else self.entry(value, encode)


def truncator(tables: list[Any]) -> Callable[[], None]:
    """Return a function that cuts lists and dicts back to their present lengths, to undo an attempt."""
    lengths = list(map(len, tables))

    def truncate() -> None:
        for table, length in zip(tables, lengths):
            remove_last = table.popitem if isinstance(table, dict) else table.pop
            while len(table) > length:
                remove_last()

    return truncate
