"""Builds what the script would have built so far, and compares that with what was saved.

It imports and runs only the classes of a live model and those of the default table, as far as the latter
need no library but torch, NumPy and GPyTorch.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from graphser._core import (
    RECORDING,
    TABLES,
    Budget,
    Contents,
    Decoder,
    Describer,
    OverBudget,
    Placement,
    Resolver,
    Sandbox,
    TensorStore,
    TensorWrites,
    blank_state,
    meta_shapes,
    modules_in,
    own_tensors,
    same_value,
    stored_state,
)
from graphser.errors import FormatError, GraphserError, Unresolved
from graphser.graph import Graph, Name, TensorRef, Term, ValueRef
from graphser.graph.terms import ATOMS
from graphser.rules import INCIDENTAL, Call, rules_for
from graphser.views.code.chance import MAY_BE_LUCK, ChanceWatcher
from graphser.views.code.stored import TermKey, branch, key_of, nodes_in

# The packages that may be imported for a file. GPyTorch itself imports the last two.
_IMPORTABLE = {*sys.stdlib_module_names, "graphser", "numpy", "torch", "gpytorch", "linear_operator", "pyro"}
_NOT_THE_CONSTRUCTORS_FAULT = FormatError, OverBudget, RecursionError


class Unknown(nn.Module):
    """Stands for a module whose class is not imported."""


class SpoiltByConstructor(Exception):
    """A constructor has changed its arguments in a way that the script cannot follow."""

    def __init__(self, cls: Name) -> None:
        super().__init__(cls)
        self.cls = cls


class _SparingResolver(Resolver):
    """Takes a name for unknown if its package is slow to import and has no constructor that is run."""

    def resolve(self, name: Name) -> Any:
        if name.package not in _IMPORTABLE and not self.is_live(name):
            raise GraphserError(f"{name} is not imported.")
        return super().resolve(name)


def is_finished_by_load(cls: type | None) -> bool:
    """Tell whether a library's rule rebuilds part of an instance at load."""
    if cls is None:
        return False
    rules = {*rules_for(cls).on_load, *rules_for(cls).on_fill} - {*rules_for(nn.Module).on_fill}
    return any(rule not in INCIDENTAL for rule in rules)


class DryRun:
    """The modules and tensors that the script has made so far. Each is *bound* to the saved one it is for."""

    def __init__(self, graph: Graph, writes: TensorWrites) -> None:
        self.graph = graph
        self.modules: dict[str, Any] = {}  # by node
        self.tensors: dict[TermKey, Tensor] = {}  # parameters and buffers
        self.blanks: set[str] = set()  # the nodes that are made without their constructor
        self.used_stand_ins = False
        self.made_by_chance: set[Name] = set()  # the classes whose constructors have made random choices
        self._chance = ChanceWatcher()
        self._holders: dict[TermKey, Any] = {}  # for each mutable value, the object in its first attribute
        self._held: dict[int, Any] = {}  # the objects that constructors have put in attributes, by id
        self._bound: dict[int, Any] = {}  # by id
        self._writes = writes
        self._names = _SparingResolver(live=graph.live)
        budget = Budget(sum(block.nbytes for block in graph.blocks), len(graph.nodes) + len(graph.blocks))
        self._sandbox = Sandbox(budget, writes, meta_shapes(graph))
        self.saved = self._new_decoder()
        self.arguments = self._new_decoder()  # a copy of their own, since constructors may change them

    def close(self) -> None:
        """Take back what constructors wrote into tensors that were there before, and drop the modules."""
        modules = modules_in(list(self.modules.values()))
        self._writes.undo([tensor for module in modules for tensor in own_tensors(module)])
        vars(self).clear()  # so that only the tensors which something else holds are still alive

    def resolve(self, name: Name) -> Any:
        """Return what a name stands for, or None if that would take trust."""
        try:
            return self._names.resolve(name)
        except GraphserError:
            return None

    def _new_decoder(self) -> Decoder:
        store = TensorStore(self.graph, Placement(), self._stand_in)
        return Decoder(self.graph, self._names, store, self._module)

    def _stand_in(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.used_stand_ins = True
        self._sandbox.budget.charge(torch.Size(shape).numel() * dtype.itemsize)
        return torch.ones(shape, dtype=dtype)

    def _module(self, name: str) -> Any:
        if name not in self.modules:
            raise Unresolved(name)
        return self.modules[name]

    # Binding.

    def bind_module(self, name: str, module: Any) -> None:
        self.modules[name] = module
        self._bound[id(module)] = module

    def bind_tensor(self, term: Term, tensor: Tensor) -> None:
        _table_for(self.saved, term)[term] = tensor
        self.tensors[key_of(term)] = tensor
        self._bound[id(tensor)] = tensor

    def is_bound(self, obj: Any) -> bool:
        return id(obj) in self._bound

    # Doing what the script does.

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call something that makes tensors, with private randomness and within the file's budget."""
        with self._sandbox:
            return function(*args, **kwargs)

    def construct(self, name: str, cls: type, call: Call, compared: Container[str]) -> bool:
        """Run a node's constructor on these terms, and tell whether it worked.

        Raises:
            SpoiltByConstructor: It failed after changing a module among its arguments, or it changed one of
                the nodes that are `compared` already, which would go unnoticed.
        """
        given = [] if rules_for(cls).container else nodes_in(self.graph, tuple(call))
        settled = [each for each in branch(self.graph, given) if each in compared]
        given_before = _snapshot(modules_in([self.modules[each] for each in given]))
        settled_before = _snapshot(self.modules[each] for each in settled)
        module: Any = object.__new__(cls)
        try:
            arguments = Call(self.arguments.decode(call.args), self.arguments.decode(call.kwargs))
            budgeted = not self.graph.live
            self._chance.reset()
            with self._chance:
                self._sandbox.construct(module, arguments, seed=name, budgeted=budgeted, result_is_kept=True)
            has_worked = True
        except _NOT_THE_CONSTRUCTORS_FAULT:
            raise
        except Exception:  # as at load, it gives way to a blank
            has_worked = False
        if any(table.has_changed() for table in (settled_before if has_worked else given_before)):
            raise SpoiltByConstructor(self.graph.nodes[name].cls)
        if has_worked:
            self.bind_module(name, module)
            if self._chance.has_seen_a_choice():
                self.made_by_chance.add(self.graph.nodes[name].cls)
        return has_worked

    def construct_config(self, cls: type, keywords: dict[str, Term]) -> Any:
        """Return `cls(**keywords)`, or None if that fails or changes its arguments."""
        try:
            given = self._new_decoder().decode(keywords)
            config = self.run(cls, **given)
        except _NOT_THE_CONSTRUCTORS_FAULT:
            raise
        except Exception:
            return None
        return config if self.matches(keywords, given) else None

    def make_blank(self, name: str, cls: type | None) -> None:
        module: Any = object.__new__(cls or Unknown)
        object.__setattr__(module, "__dict__", blank_state())
        self.bind_module(name, module)
        self.blanks.add(name)

    def set_attribute(self, obj: Any, key: str, term: Term) -> None:
        """Give an object a saved value, unless that takes trust. Then a constructor that reads it fails."""
        with contextlib.suppress(GraphserError):
            vars(obj)[key] = self.saved.decode(term)
            if type(term) in (ValueRef, TensorRef):
                self._holders.setdefault(key_of(term), vars(obj)[key])

    def zero(self, ref: TensorRef) -> None:
        """Give later constructors zeros for this tensor, as the script does."""
        self.arguments.tensors.get(ref).detach().zero_()

    def can_call(self, name: str, method: str) -> bool:
        """Tell whether a method that goes through a branch can be run, although its blanks are unfinished."""
        for blank in self.blanks.intersection(branch(self.graph, [name])):
            cls = type(self.modules[blank])
            if cls is Unknown or getattr(cls, method) is not getattr(nn.Module, method):
                return False
        return True

    # Comparing.

    def attributes(self, name: str) -> dict[str, Any]:
        """Return a module's state as a save would store it."""
        state = stored_state(self.modules[name])
        state.pop(RECORDING, None)
        return state

    def matches(self, term: Term, value: Any) -> bool:
        """Tell whether a value is as it was saved. In doubt it is not, which costs a needless statement."""
        try:
            saved = self.saved.decode(term)
        except FormatError:
            raise
        except GraphserError:
            return False
        if saved is value or type(saved) in ATOMS:
            return same_value(saved, value)
        return type(saved) is type(value) and self._describe(saved) == self._describe(value)

    def _describe(self, value: Any) -> Any:
        return _BoundDescriber(self._bound, self._writes, self._chance).value(value)

    def bind_attribute(self, term: Term, value: Any) -> bool:
        """Bind the mutable value of an attribute, unless it is shared in another way than the saved one.

        That is so if an earlier attribute has another object for this term, or this object for another term.
        """
        if self.is_bound(value):  # `matches` has compared it by identity
            return True
        is_reference = type(term) in (ValueRef, TensorRef)
        if is_reference and key_of(term) in self._holders:
            # The script has one variable where the dry run has two copies.
            copies = [_table_for(decoder, term).get(term) for decoder in (self.saved, self.arguments)]
            first = self._holders[key_of(term)]
            return value is first or {id(value), id(first)} <= set(map(id, copies))
        if id(value) in self._held:
            return False
        self._held[id(value)] = value
        if is_reference:
            self._holders[key_of(term)] = value
        return True

    def without_defaults(self, cls: type, attributes: dict[str, Term]) -> dict[str, Term]:
        """Pick the attributes of a dataclass that its constructor has to be given."""
        given = {}
        for field in dataclasses.fields(cls):
            # Another factory may give something else in the script's process.
            default = field.default_factory() if field.default_factory in (list, dict) else field.default
            if field.init and field.name in attributes and not self.matches(attributes[field.name], default):
                given[field.name] = attributes[field.name]
        return given


def _table_for(decoder: Decoder, term: Term) -> dict[Any, Any]:
    """Return the table in which a decoder keeps what it has made for references of this kind."""
    return decoder.tensors.made if type(term) is TensorRef else decoder.memo


def _snapshot(modules: Iterable[Any]) -> list[Contents]:
    """Note which members these modules have now."""
    snapshot = []
    for module in modules:
        state = vars(module)
        snapshot += [Contents(state), *(Contents(state[table]) for table in TABLES)]
    return snapshot


class _BoundDescriber(Describer):
    """Describes by identity what is bound, and tensors that could be equal by chance."""

    def __init__(self, bound: Container[int], writes: TensorWrites, chance: ChanceWatcher) -> None:
        super().__init__(before_reading=writes.apply)
        self._bound = bound
        self._chance = chance

    def special(self, value: Any) -> Term | None:
        is_integer_tensor = isinstance(value, Tensor) and not value.is_floating_point()
        is_small_mask = is_integer_tensor and value.numel() <= MAY_BE_LUCK  # however it was drawn
        if id(value) in self._bound or is_small_mask or self._chance.is_random(value):
            return self.unknown(value)
        return super().special(value)
