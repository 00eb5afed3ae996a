"""Turns live values into terms, keeping identity, and knowing the path to the value in hand."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphser._core.names import name_of
from graphser._core.tensors.table import TensorTable
from graphser._core.values.codecs import codec_for
from graphser._core.values.stack import LEVELS_PER_STACK, on_fresh_stack
from graphser.errors import Unstorable
from graphser.graph import Name, Term, ValueRef
from graphser.graph.limits import MAX_INLINE, MAX_NESTING
from graphser.graph.terms import ATOMS

_STATE = frozenset({tuple})
_COPIED_LEVELS = 4
_ARGUMENTS = frozenset({tuple, list, dict, OrderedDict})


class Key(str):
    """A step of a path that `skip=` can name: an attribute, or the key of a dict."""


class Encoder:
    """The tables of one save. A subclass adds nodes, and what the libraries' rules say."""

    def __init__(self, *, live: bool) -> None:
        self.live = live  # for `rebuild`: a class or function needs no name, since it stays in this process
        self.values: list[tuple[Term, ...]] = []
        self.tensors = TensorTable()
        self.named: dict[Name, Any] = {}
        self.memo: dict[int, Term] = {}
        self.alive: list[Any] = []  # so that no id in the memo is used again
        self.owner: str | None = None  # the node being described
        self.path: list[object] = []  # from there
        self._inlined: dict[int, Any] = {}
        self.hook_numbers: dict[int, int] = {}
        self.building: set[int] = set()  # objects whose constructor's arguments are being encoded
        self.weak: list[tuple[ValueRef, Any, str | None, list[object]]] = []
        self.only_held = False  # store a tensor that was not met before as a stand-in

    def encode(self, value: Any, step: object = None) -> Term:
        """Return the term for a value. `step` extends the path that an error gives."""
        if type(value) in ATOMS:
            return value
        if type(value) is tuple:
            return self._in_place(value, step, _STATE, 0)
        return self._shared(value, step)

    def argument(self, value: Any, step: object) -> Term:
        """As `encode`, but lists and dicts are copied in place, where a reader of the call sees them."""
        return value if type(value) in ATOMS else self._in_place(value, step, _ARGUMENTS, 0)

    def each(self, values: Iterable[Any]) -> list[Term]:
        return [v if type(v) in ATOMS else self.encode(v, i) for i, v in enumerate(values)]

    def pairs(self, items: Iterable[tuple[Any, Any]]) -> list[Term]:
        """Return keys and values in turn."""
        terms = []
        for number, (key, value) in enumerate(items):
            step = key if type(key) in (str, int) else number
            terms += [self.encode(key, step), self.encode(value, step)]
        return terms

    def entries(self, mapping: Mapping[Any, Any]) -> list[Term]:
        """As `pairs`, for attributes and dicts, from which `skip=` may leave some out."""
        terms = []
        for number, (key, value) in enumerate(mapping.items()):
            step = Key(key) if type(key) is str else key if type(key) is int else number
            if not (type(key) is str and self.skips(key, value)):
                terms += [self.encode(key, step), self.encode(value, step)]
        return terms

    def skips(self, key: str, value: Any) -> bool:
        raise NotImplementedError

    def refuse(self, reason: Unstorable) -> None:
        """Note that the value in hand cannot be stored. The walk goes on, to find the others."""
        raise NotImplementedError

    def name(self, thing: Any) -> Name:
        """Return the name of a class or function."""
        name = name_of(thing) or (self.live and self.alias(thing))
        if not name:
            raise Unstorable(
                f"{getattr(thing, '__qualname__', thing)} cannot be imported by its name. Define it at the "
                "top level of a module; if it has been defined again since, build the model anew"
            )
        self.named[name] = thing
        return name

    def alias(self, thing: Any) -> Name:
        """Make up a name, which only this process can resolve."""
        name = Name("<live>", f"{getattr(thing, '__name__', '')}@{id(thing)}")
        self.named[name] = thing
        return name

    def entry(self, value: Any, encode: Callable[[Any, Any], tuple[Term, ...]]) -> ValueRef:
        """Add a value to the table. Its place is reserved first, so that it may hold itself."""
        ref = self.remember(value, ValueRef(len(self.values)))
        self.values.append(("unfinished",))
        try:
            self.values[ref] = encode(self, value)
        except Unstorable:
            del self.memo[id(value)]
            raise
        return ref

    def remember(self, value: Any, term: Term) -> Term:
        self.memo[id(value)] = term
        self.alive.append(value)
        return term

    def special(self, value: Any) -> Term | None:
        """Return the term of a value that no codec handles: a node, or a library's constant."""
        raise NotImplementedError

    def reducer(self, cls: type) -> Callable[[Any], tuple[Any, ...]] | None:
        """Return what a library's rule puts in place of this class's `__reduce__`."""
        return None

    def prepare(self, obj: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Return an object's attributes as they are to be stored."""
        raise NotImplementedError

    def tables(self) -> list[Any]:
        """Return the lists and dicts that grow as values are encoded."""
        return [self.values, self.weak, self.named, self.memo, self.hook_numbers, *self.tensors.tables()]

    def _in_place(self, value: Any, step: object, kinds: frozenset[type], depth: int) -> Term:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind not in kinds or depth >= MAX_INLINE:
            return self._shared(value, step)
        is_mapping = isinstance(value, dict)
        if is_mapping and not ATOMS.issuperset(map(type, value)):
            return self._shared(value, step)
        if ATOMS.issuperset(map(type, value.values() if is_mapping else value)):
            return kind(value)
        if depth >= _COPIED_LEVELS:  # sharing that doubles at each level would never end if it were copied
            if id(value) in self._inlined:
                return self._shared(value, step)
            self._inlined[id(value)] = value
        self.path.append(step)
        try:
            if is_mapping:
                return kind({k: self._in_place(v, k, kinds, depth + 1) for k, v in value.items()})
            return kind([self._in_place(v, i, kinds, depth + 1) for i, v in enumerate(value)])
        finally:
            self.path.pop()

    def _shared(self, value: Any, step: object) -> Term:
        term = self.memo.get(id(value))
        if term is not None and id(value) not in self.building:
            return term
        path = self.path
        path.append(step)
        try:
            if term is not None:
                raise Unstorable("it holds itself among the arguments that its __reduce__ gives")
            if len(path) < self._next_stack:
                return self._dispatch(value)
            return self._deeper(value)
        except Unstorable as error:
            self.refuse(error)
            return None
        finally:
            path.pop()

    _next_stack = LEVELS_PER_STACK

    def _deeper(self, value: Any) -> Term:
        if len(self.path) > MAX_NESTING:
            raise Unstorable(f"it is nested more than {MAX_NESTING:,} deep. Flatten it")
        before, self._next_stack = self._next_stack, min(len(self.path) + LEVELS_PER_STACK, MAX_NESTING + 1)
        try:
            return on_fresh_stack(self._dispatch, value)
        finally:
            self._next_stack = before

    def _dispatch(self, value: Any) -> Term:
        term = self.special(value)
        if term is not None:
            return term
        encode, direct = codec_for(type(value))
        return encode(self, value) if direct else self.entry(value, encode)


def truncator(tables: list[Any]) -> Callable[[], None]:
    """Return a function that cuts lists and dicts back to their present lengths."""
    lengths = list(map(len, tables))

    def truncate() -> None:
        for table, length in zip(tables, lengths):
            while len(table) > length:
                table.popitem() if isinstance(table, dict) else table.pop()

    return truncate
