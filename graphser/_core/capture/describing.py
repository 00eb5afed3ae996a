"""Describes live values with graphser's own encoder, so that two of them can be compared.

Two values are the same if a save would store the same for both. A description is flat, with one item for
each part of the value, so that a comparison can tell which parts differ.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from xxhash import xxh3_128_hexdigest

from graphser._core.registry import rules_for
from graphser._core.state import State, join_path, members, read_member, stored_state
from graphser._core.values.encoder import Encoder
from graphser.errors import Unstorable
from graphser.graph import Name, Term, ValueRef
from graphser.graph.entries import Entry
from graphser.graph.terms import ATOMS

Description = dict[tuple[Any, ...], str]  # by the path from the value to each of its parts

TENSOR_SETTINGS = {("value", "dtype"), ("value", "requires_grad")}  # the paths of these, in a member
_ONE_PART = {"list", "tuple", "set", "frozenset", "deque"}  # if they hold only numbers and text


def same_value(first: Any, second: Any) -> bool:
    if type(first) in ATOMS or type(second) in ATOMS:
        return type(first) is type(second) and repr(first) == repr(second)
    return first is second or Describer().value(first) == Describer().value(second)


class Describer(Encoder):
    """Describes the members of one set of modules, so that another set like it can be compared."""

    def __init__(
        self,
        nodes: Mapping[str, Any] | None = None,
        unique: Iterable[Any] = (),
        before_reading: Callable[[Tensor], None] = lambda tensor: None,
        parameter_values: bool = True,
    ) -> None:
        """Say which modules and tensors get special treatment.

        Args:
            nodes: Modules that are described by their name alone, wherever a member refers to them.
            unique: Modules that are like no other.
            before_reading: Is called with each tensor whose values are about to be read.
            parameter_values: Whether the values of a parameter count, beside its shape.
        """
        super().__init__(live=True)
        self.tensors: Any = types.SimpleNamespace(add=lambda tensor, *_, **__: self._tensor(tensor))
        self._nodes = nodes or {}
        self._before_reading = before_reading
        self._parameter_values = parameter_values
        self._labels = {id(module): f"module {id(module)}" for module in unique}
        self._labels |= {id(module): f"node {name}" for name, module in self._nodes.items()}
        self._members: dict[str, dict[str, Any]] = {}
        self._first_paths: dict[int, str] = {}  # of each registered tensor, which tells what is tied
        for name, module in self._nodes.items():
            for table in ("_parameters", "_buffers"):
                for key, tensor in vars(module).get(table, {}).items():
                    self._first_paths.setdefault(id(tensor), join_path(name, key))

    def value(self, value: Any) -> Description:
        return self._flatten(self._encode_and_undo(value))

    def member(self, node: str, member: str) -> Description:
        """Describe a member of one of the nodes. The description of an absent one is empty."""
        if node not in self._members:
            self._members[node] = (
                _members_with_flags(stored_state(self._nodes[node])) if node in self._nodes else {}
            )
        if member not in self._members[node]:
            return {}
        value, flags = self._members[node][member]
        return self._flatten({"value": self._encode_and_undo(value), "flags": flags})

    def unknown(self, value: Any) -> Term:
        """Describe a value that cannot be stored, such as a lock. Only its identity is known."""
        return f"object {id(value)}"

    def _encode_and_undo(self, value: Any) -> Term:
        try:
            return self.encode(value)
        finally:
            self.edits.undo()

    def _flatten(self, root: Term) -> Description:
        description: Description = {}
        first_paths: dict[int, tuple[Any, ...]] = {}
        pending: list[tuple[tuple[Any, ...], Term]] = [((), root)]
        while pending:
            path, term = pending.pop()
            is_sequence = type(term) is tuple
            if type(term) is ValueRef:
                if first_paths.setdefault(term, path) != path:
                    description[path] = f"the same as {first_paths[term]}"
                    continue
                term = self.values[term]
                is_sequence = term[0] in _ONE_PART
            if type(term) is dict:
                pending += [((*path, key), item) for key, item in term.items()]
            elif type(term) is tuple and term and not (is_sequence and ATOMS.issuperset(map(type, term))):
                pending += [((*path, index), item) for index, item in enumerate(term)]
            else:
                description[path] = ascii(term)
                if type(term) is tuple:  # even a random list has a definite length
                    description[(*path, "length")] = str(len(term))
        return description

    def _tensor(self, tensor: Tensor) -> Term:
        described: dict[str, Term] = {
            "class": type(tensor).__qualname__,
            "first path": self._first_paths.get(id(tensor)),
            "dtype": str(tensor.dtype),
            "requires_grad": tensor.requires_grad,
        }
        if not nn.parameter.is_lazy(tensor):
            described["shape"] = tuple(tensor.shape)
            if not tensor.is_meta and (self._parameter_values or not isinstance(tensor, nn.Parameter)):
                self._before_reading(tensor)
                described["values"] = _digest(tensor)
        return described

    # What an encoder leaves to its subclass.

    def special(self, value: Any) -> Term | None:
        if id(value) in self._labels:
            return self._labels[id(value)]
        if isinstance(value, nn.Module | Optimizer):
            return self.entry(value, _encode_module)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) is RemovableHandle:  # it holds only an id, which is new each time
            return "hook handle"
        if type(value) is weakref.ref:
            return "weak", self.encode(value())
        return None

    def alias(self, thing: Any) -> Name:
        """Name a local function by its code and a local class by its qualname: each run makes them anew."""
        if isinstance(thing, types.FunctionType):
            return Name("<live>", str(id(thing.__code__)))
        return Name("<live>", thing.__qualname__ if isinstance(thing, type) else str(id(thing)))

    def _dispatch(self, value: Any) -> Term:
        try:
            return super()._dispatch(value)
        except Unstorable:
            return self.remember(value, self.unknown(value))

    def refuse(self, value: Any, reason: Unstorable) -> None:
        pass

    def skips(self, key: str, value: Any) -> bool:
        return False

    def prepare(self, obj: Any, state: State) -> State:
        return state.copy()


def _members_with_flags(state: State) -> dict[str, tuple[Any, str]]:
    """Return the value of each member, with text that tells its table and its flags."""
    found = {}
    for name, place in members(state).items():
        member = read_member(state, place)
        found[name] = member.value, f"{place.table} {member.non_persistent} {member.hook_flags}"
    return found


def _encode_module(encoder: Encoder, module: Any) -> Entry:
    described = _members_with_flags(stored_state(module))
    terms = {name: (encoder.encode(value), flags) for name, (value, flags) in described.items()}
    return (
        "module",
        encoder.name(rules_for(type(module)).stored_class),
        tuple(terms),
        terms,
        vars(module).get("training"),
    )


def _digest(tensor: Tensor) -> str:
    try:
        dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        flat = dense.new_empty(dense.numel()).copy_(dense.reshape(-1))
        return xxh3_128_hexdigest(flat.view(torch.uint8).numpy().tobytes())
    except (TypeError, RuntimeError) as error:
        raise Unstorable("its values cannot be read") from error
