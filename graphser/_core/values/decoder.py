"""Turns terms back into live values."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from graphser._core.expansion import hashable
from graphser._core.tensors.store import TensorStore
from graphser._core.trust.resolver import Resolver
from graphser._core.values.codecs import decoder_for
from graphser._core.values.stack import LEVELS_PER_STACK, on_fresh_stack
from graphser.errors import FormatError
from graphser.graph import Graph, Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.graph import owned
from graphser.graph.limits import MAX_NESTING
from graphser.graph.terms import ATOMS

# By kind, what makes the value of an entry without fields.
_EMPTY_VALUES = {"dict": dict, "list": list, "size": torch.Size}
_DEEPEST = 4 * MAX_NESTING  # a constructor's argument may be a module that has arguments in turn


class Decoder:
    """One copy of a graph's values. Decoding a reference twice gives the same object.

    `names` resolves and audits names, `tensors` reads tensors, and `node` returns a node's module by name.
    """

    def __init__(
        self, graph: Graph, names: Resolver, tensors: TensorStore, node: Callable[[str], Any]
    ) -> None:
        self.graph = graph
        self.names = names
        self.tensors = tensors
        self.node = node
        self.memo: dict[int, Any] = {}  # by `ValueRef`
        self.hook_ids: dict[int, int] = {}  # by a hook's number in the file
        self.objects: list[Any] = []  # plain objects, for the libraries' `on_load` rules
        self.depth = 0
        self._in_progress: list[ValueRef] = []  # the entries being decoded, the innermost last
        self._next_stack_at = LEVELS_PER_STACK  # the depth at which a fresh stack is due

    def decode(self, term: Term) -> Any:
        """Return the value for a term. The most frequent terms are tested first."""
        kind = type(term)
        if kind in ATOMS:
            return term
        if kind is TensorRef:
            return self.tensors.get(term)
        if kind is ValueRef:
            if term in self.memo:
                return self.memo[term]
            entry = self.graph.values[term]
            if len(entry) == 1 and entry[0] in _EMPTY_VALUES:
                # Modules hold many empty tables. These cannot fail or recurse, so they need no bookkeeping.
                return self.memo.setdefault(term, _EMPTY_VALUES[entry[0]]())
            return self.nested(self._entry, term)
        if kind is NodePointer:
            return self.node(term.target_id)
        if kind is Name:
            return self.names.resolve(term)
        if kind is ParamPointer:
            return self.decode(owned(self.graph, term))
        if kind is bytes:
            return term
        return self.nested(self._in_place, term)

    def each(self, terms: Iterable[Term]) -> list[Any]:
        """Return the values for several terms. Atoms, which most are, are spared a call."""
        return [term if type(term) in ATOMS else self.decode(term) for term in terms]

    def pairs(self, terms: tuple[Term, ...]) -> Iterable[tuple[Any, Any]]:
        """Decode keys and values that are stored in turn. The keys are safe to hash."""
        decoded = self.each(terms)
        keys = hashable(decoded[::2])
        return zip(keys, decoded[1::2], strict=True)

    def remember(self, value: Any) -> Any:
        """Announce the value being decoded before it is filled, so that it may hold itself.

        Return the value that counts. In a circle, decoding the entry's fields may have announced one already.
        """
        return self.memo.setdefault(self._in_progress[-1], value)

    def replace(self, value: Any) -> Any:
        """Announce another value in place of the one that was, and return it."""
        self.memo[self._in_progress[-1]] = value
        return value

    def is_decoding_again(self) -> bool:
        """Tell whether the entry being decoded was reached through itself."""
        return self._in_progress.count(self._in_progress[-1]) > 1

    def device(self, saved: torch.device) -> torch.device:
        """Return the device that takes the place of a saved one in this load."""
        return self.tensors.placement.device_for(saved)

    def nested(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call a function one level deeper: on a fresh stack when one is due, and never without end."""
        self.depth += 1
        before = self._next_stack_at
        try:
            if self.depth < before:
                return function(argument)
            if self.depth > _DEEPEST:
                raise FormatError(f"The file nests values more than {MAX_NESTING:,} deep, or in a circle.")
            self._next_stack_at += LEVELS_PER_STACK
            return on_fresh_stack(function, argument)
        finally:
            self.depth -= 1
            self._next_stack_at = before

    def _in_place(self, term: Term) -> Any:
        kind = type(term)
        if kind is tuple or kind is list:
            return kind(self.each(term))
        if kind is dict or kind is OrderedDict:
            keys = hashable(self.each(term))
            return kind(zip(keys, self.each(term.values())))
        raise FormatError(f"The graph holds a {kind.__name__}, which is not a stored value.")

    def _entry(self, ref: ValueRef) -> Any:
        kind, *fields = self.graph.values[ref]
        decode = decoder_for(kind)
        self._in_progress.append(ref)
        try:
            value = decode(self, *fields)
            # Through a cycle, a tuple may have been decoded again meanwhile. Then that one counts.
            return self.memo.setdefault(ref, value)
        except BaseException:
            self.memo.pop(ref, None)  # it may have been remembered, and is only half filled
            raise
        finally:
            self._in_progress.pop()
