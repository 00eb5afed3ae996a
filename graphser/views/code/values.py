"""Terms as expressions."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from graphser._core import CALLABLE_NAMES, read_tensor
from graphser.graph import Graph, Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.blocks import META, PARAMETER, STAND_IN
from graphser.graph.entries import TensorEntry, entry_of, pairs_of
from graphser.graph.graph import owned, tensor_info
from graphser.views.code.imports import Imports
from graphser.views.code.script import Code, Group, Shared, Unwritable, as_tuple, call, literal, quoted
from graphser.views.code.simulation import Simulation, identity, is_finished_by_load
from graphser.views.reading import STEP, VALUE, mapping

MOST_NUMBERS = 10_000  # in a tensor that is written out
_FEW_NUMBERS = 32  # in one whose values the state_dict has anyway
_MUTABLE = {"list", "dict", "ordered", "set", "deque", "defaultdict", "object", "array", "view", "tensor"}
_UNWRITABLE = {"inner": "a lambda or inner function", "handle": "the handle of a hook"}


class Values:
    """`known` has the code for each object that has been written, so that it is written once."""

    def __init__(
        self, graph: Graph, imports: Imports, simulation: Simulation, node: Callable[[str], Code]
    ) -> None:
        self.graph, self.imports, self.simulation, self.node = graph, imports, simulation, node
        self.known: dict[Any, Code] = {}
        self._open: set[int] = set()

    def code(self, term: Term, hint: str = "value") -> Code:
        kind = type(term)
        if kind is NodePointer:
            return self.node(term.target_id)
        if kind is Name:
            self.simulation.find(term)
            return self.imports.spell(term)
        if kind in (TensorRef, ValueRef, ParamPointer):
            return self._reference(owned(self.graph, term), hint)
        if kind is tuple:
            return as_tuple(self.each(term, hint))
        if kind is list:
            return Group("[", self.each(term, hint), "]")
        if kind is dict:
            return self._dict(term.items())
        if kind is OrderedDict:
            return self._call("collections.OrderedDict", *[self._dict(term.items())] * bool(term))
        return literal(term)

    def each(self, terms: Iterable[Term], hint: str = "value") -> list[Code]:
        return [self.code(term, hint) for term in terms]

    def keywords(self, terms: dict[Any, Term]) -> dict[str, Code]:
        if not all(type(key) is str for key in terms):
            raise Unwritable("it has an attribute whose name is not text")
        return {key: self.code(term, key) for key, term in terms.items()}

    def _reference(self, term: Term, hint: str) -> Code:
        key = identity(term)
        if key not in self.known:
            if type(term) is TensorRef:
                self.known[key] = Shared(self._tensor(term), hint or "value")
            else:
                if term in self._open:
                    raise Unwritable("it holds itself")
                self._open.add(term)
                kind, *fields = self.graph.values[term]
                code = self._entry(term, kind, fields)
                self._open.remove(term)
                self.known[key] = Shared(code, hint or "value") if kind in _MUTABLE else code
        return self.known[key]

    def _entry(self, term: Term, kind: str, fields: list[Term]) -> Code:
        stored: list[Any] = [kind, *fields]
        match stored:
            case ["list", *items]:
                return self.code(items)
            case ["tuple", *items]:
                return self.code(tuple(items))
            case ["dict", *items]:
                return self._dict(pairs_of(items))
            case ["ordered", *items]:
                return self._call(
                    "collections.OrderedDict", *[self._entry(term, "dict", items)] * bool(items)
                )
            case ["defaultdict", factory, *items]:
                return self._call(
                    "collections.defaultdict", self.code(factory), self._entry(term, "dict", items)
                )
            case ["deque", most, *items]:
                return self._call("collections.deque", self.code(items), self.code(most))
            case ["set" | "frozenset", *items]:
                return call(kind, *[self.code(items)] * bool(items))
            case ["complex" | "range" | "slice", *items]:
                return call(kind, *self.each(items))
            case ["ellipsis"]:
                return "..."
            case ["size", *sizes]:
                return call(self.torch("Size"), self.code(sizes))
            case ["torch", name]:
                return self.torch(name)
            case ["device", name]:
                return call(self.torch("device"), self.code(name))
            case ["path", "Path" | "PurePosixPath" | "PureWindowsPath" as flavour, text]:
                return self._call(f"pathlib.{flavour}", self.code(text))
            case ["enum", cls, str(member)]:
                return self.code(Name(cls.module, f"{cls.qualname}.{member}"))
            case ["enum", cls, number]:
                return call(self.code(cls), self.code(number))
            case ["partial", function, tuple(args), pairs, None, ()]:
                named = self.keywords(dict(pairs_of(pairs)))
                return self._call("functools.partial", *self.each([function, *args]), **named)
            case ["method", function, owner]:
                return self._call("types.MethodType", *self.each([function, owner]))
            case ["weak", NodePointer() as target]:
                return self._call("weakref.ref", self.code(target))
            case ["object", cls, (), state, (), ()] if (
                state is None or entry_of(self.graph, state)[0] == "dict"
            ):
                return self._object(cls, mapping(self.graph, term))
            case ["object", cls, (), state, (), ()] if (
                entry_of(self.graph, state)[0] == "list"
            ):  # for __setstate__
                return call(self.imports.helper("instance"), *self.each([cls, state]))
            case ["call", function, tuple(args), None, (), ()] if function in CALLABLE_NAMES:
                return call(self.code(function), *self.each(args))
            case ["new", cls, tuple(args), None, (), ()]:
                return call((self.code(cls), ".__new__"), *self.each([cls, *args]))
            case ["array" | "view" | "scalar" | "dtype", *_]:
                return self._numpy(term)
            case ["tensor", *_]:
                tensor = TensorEntry(*stored)
                layout, *parts = tensor.data
                is_bare = not (
                    own_attributes(tensor.attributes) or tensor.state or tensor.reduction is not None
                )
                if layout == "strided" and len(parts) == 1 and is_bare:
                    data = self._tensor(parts[0], self.simulation.in_state_dict(term))
                    return (
                        call(self.code(tensor.cls), data, literal(tensor.requires_grad))
                        if tensor.cls
                        else data
                    )
        which = f" ({fields[0]})" if fields and type(fields[0]) is Name and "<live>" not in fields[0] else ""
        raise Unwritable(f"it holds {_UNWRITABLE.get(kind, f'a value of the kind {kind!r}')}{which}")

    def _object(self, cls: Name, state: dict[str, Term]) -> Code:
        if cls in (STEP, VALUE):  # their first fields go by position, and the empty ones are defaults
            first, *others = state
            given = {k: state[k] for k in others if state[k] is not None and state[k] is not False}
            given = {k: t for k, t in given.items() if t != () and entry_of(self.graph, t) != ("dict",)}
            return call(self.code(cls), self.code(state[first]), **self.keywords(given))
        if is_finished_by_load(self.simulation.find(cls)):
            raise Unwritable(f"it holds a {cls}, which has state that only its constructor can make")
        return call(self.imports.helper("instance"), self.code(cls), **self.keywords(state))

    def _tensor(self, ref: TensorRef, in_state_dict: bool = False) -> Code:
        block, flags, _ = self.graph.tensors[ref]
        dtype, shape, trains = tensor_info(self.graph, ref) or ("", (), False)
        options: dict[str, Code] = {} if dtype == "float32" else {"dtype": self.torch(dtype)}
        if block in (META, STAND_IN):
            where: dict[str, Code] = {"device": '"meta"'} if block == META else {}
            code = call(self.torch("ones"), self.code(shape), **options, **where)
        elif (in_state_dict or self.simulation.in_state_dict(ref)) and math.prod(shape) > _FEW_NUMBERS:
            self.simulation.zero(ref)
            code = call(self.torch("zeros"), self.code(shape), **options)
        else:
            _check_size(shape)
            code = call(self.torch("tensor"), _numbers(read_tensor(self.graph, ref)), **options)
            code = call((code, ".reshape"), self.code(shape)) if 0 in shape else code
        if flags & PARAMETER:
            frozen: dict[str, Code] = {} if trains else {"requires_grad": "False"}
            return call(f"{self.imports.module('torch.nn')}.Parameter", code, **frozen)
        return (code, ".requires_grad_()") if trains else code

    def _numpy(self, term: Term) -> Code:
        value, numpy = self.simulation.saved.decode(term), self.imports.module("numpy")
        dtype = value if isinstance(value, np.dtype) else value.dtype
        if dtype.kind not in "biufcU" or dtype.char in "gG":
            raise Unwritable(f"it holds NumPy values of the type {dtype}")
        spelt = quoted(str(dtype))
        if value is dtype:
            return call(f"{numpy}.dtype", spelt)
        _check_size(value.shape)
        code = call(f"{numpy}.array", self.code(value.tolist()), dtype=spelt)
        if isinstance(value, np.generic):
            return call(f"{numpy}.{type(value).__name__}", literal(value.item()))
        return call((code, ".reshape"), self.code(value.shape)) if 0 in value.shape else code

    def _dict(self, pairs: Iterable[tuple[Term, Term]]) -> Code:
        return Group("{", [(self.code(k), ": ", self.code(v, str(k))) for k, v in pairs], "}")

    def _call(self, dotted: str, /, *args: Code, **kwargs: Code) -> Code:
        return call(self.imports.spell(Name(*dotted.split("."))), *args, **kwargs)

    def torch(self, name: str) -> str:
        if name not in vars(torch):
            raise Unwritable(f"torch has no {name!r}")
        return f"{self.imports.module('torch')}.{name}"


def own_attributes(pairs: tuple[Term, ...]) -> tuple[Term, ...]:
    """Return a tensor's names and values in turn, without the marks that `torch.compile` leaves on it."""
    return sum((pair for pair in pairs_of(pairs) if not str(pair[0]).startswith("_dynamo_")), ())


def _check_size(shape: tuple[int, ...]) -> None:
    if (count := math.prod(max(size, 1) for size in shape)) > MOST_NUMBERS:
        raise Unwritable(f"it holds {count:,} numbers that are not in the state_dict, as a buffer's would be")


def _numbers(tensor: torch.Tensor) -> Code:
    """Write the fewest digits that give the same values again."""

    def nested(value: Any) -> Code:
        if isinstance(value, list):
            return Group("[", [nested(item) for item in value], "]")
        if tensor.dtype is torch.float32 and np.float32(short := float(str(np.float32(value)))) == value:
            return literal(short)
        return literal(value)

    return nested(tensor.tolist())
