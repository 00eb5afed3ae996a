"""Writes terms as expressions."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphser._core import CALLABLE_NAMES, read_tensor
from graphser.graph import Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.blocks import META, STAND_IN
from graphser.graph.entries import ObjectEntry, TensorEntry, entry_of, pairs_of
from graphser.graph.graph import TensorInfo, owned, tensor_info, within
from graphser.views.code import libraries
from graphser.views.code.dry_run import DryRun, is_finished_by_load
from graphser.views.code.errors import Unwritable
from graphser.views.code.imports import Imports
from graphser.views.code.script import Code, Group, Script, Shared, as_tuple, call, literal, quoted
from graphser.views.code.stored import (
    TermKey,
    is_attribute_object,
    is_parameter,
    is_plain_data,
    key_of,
    state_dict_tensors,
)
from graphser.views.reading import STEP, VALUE, mapping

MOST_NUMBERS = 10_000  # in a tensor that is written out
_FEW_NUMBERS = 32  # so many are written out, even if the state_dict has them or they follow a pattern
_MUTABLE = {"list", "dict", "ordered", "set", "deque", "defaultdict", "array", "view"}
_UNWRITABLE = {"inner": "a lambda or inner function", "handle": "the handle of a hook"}
_WIRING_CLASSES = STEP, VALUE, "graphser.network.steps.ConditionalStep"
_USUAL_DTYPES = {"bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}


class Expressions:
    """Writes the values of one script. `module_code` gives the expression for a node's module."""

    def __init__(
        self, dry_run: DryRun, script: Script, imports: Imports, module_code: Callable[[str], Code]
    ) -> None:
        self.dry_run = dry_run
        self.graph = dry_run.graph
        self.script = script
        self.imports = imports
        self.known: dict[TermKey, Code] = {}  # each object that has been written, so that it stays one
        self._module_code = module_code
        self._state_dict = state_dict_tensors(self.graph)
        # What a checkpoint holds in entries of its own, beside its modules.
        self.beside_modules = {
            key_of(owned(self.graph, term)) for term in within(self.graph, self.graph.root)
        }
        # An argument that has become a parameter's memory gets its values with the state_dict too.
        self._parameter_blocks = {
            self.graph.tensors[term].block
            for kind, term in self._state_dict
            if kind is TensorRef and is_parameter(self.graph, term)
        }
        self._in_progress: set[ValueRef] = set()

    def code(self, term: Term, hint: str = "value") -> Code:
        """Return the expression for a term. If it needs a variable, that is named after the hint."""
        kind = type(term)
        if kind is NodePointer:
            return self._module_code(term.target_id)
        if kind is Name:
            self.dry_run.resolve(term)  # imports a stock name's module, so that its public home is found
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
            return self._ordered_dict(list(term.items()))
        return literal(term)

    def each(self, terms: Iterable[Term], hint: str = "value") -> list[Code]:
        return [self.code(term, hint) for term in terms]

    def keywords(self, terms: dict[Any, Term]) -> dict[str, Code]:
        if not all(type(key) is str for key in terms):
            raise Unwritable("it has an attribute whose name is not text")
        return {key: self.code(term, key) for key, term in terms.items()}

    def torch(self, name: str) -> str:
        """Spell something that torch has at its top, such as a dtype."""
        if name not in vars(torch):
            raise Unwritable(f"torch has no {name!r}")
        return f"{self.imports.module('torch')}.{name}"

    def is_in_state_dict(self, term: Term) -> bool:
        return key_of(term) in self._state_dict

    def _reference(self, term: Term, hint: str) -> Code:
        key = key_of(term)
        if key in self.known:
            return self.known[key]
        if type(term) is TensorRef:
            self.known[key] = Shared(self._plain_tensor(term), hint)
            return self.known[key]
        if term in self._in_progress:
            raise Unwritable("it holds itself")
        self._in_progress.add(term)
        code = self._entry(term, hint)
        self._in_progress.remove(term)
        self.known[key] = Shared(code, hint) if self.graph.values[term][0] in _MUTABLE else code
        return self.known[key]

    def _entry(self, term: ValueRef, hint: str) -> Code:
        entry: list[Any] = list(self.graph.values[term])
        kind, *fields = entry
        match entry:
            case ["list", *items]:
                return self.code(items)
            case ["tuple", *items]:
                return self.code(tuple(items))
            case ["dict", *items]:
                return self._dict(pairs_of(items))
            case ["ordered", *items]:
                return self._ordered_dict(list(pairs_of(items)))
            case ["defaultdict", factory, *items]:
                return self._call("collections.defaultdict", self.code(factory), self._dict(pairs_of(items)))
            case ["deque", most, *items]:
                return self._call("collections.deque", self.code(items), self.code(most))
            case ["set" | "frozenset"]:
                return call(kind)
            case ["set", *items]:
                return Group("{", self.each(items), "}")
            case ["frozenset", *items]:
                return call(kind, self.code(items))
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
            case ["object", cls, *_] if is_attribute_object(self.graph, term):
                return self._object(term, cls, hint)
            case ["object", cls, (), state, (), ()] if entry_of(self.graph, state)[0] == "list":
                return Shared(call(self.imports.helper("instance"), *self.each([cls, state])), hint)
            case ["object", cls, (), None, (), tuple(pairs)]:
                return self._object_with_items(cls, pairs, hint)
            case ["call", function, tuple(args), None, (), ()] if function in CALLABLE_NAMES:
                return call(self.code(function), *self.each(args))
            case ["new", cls, tuple(args), None, (), ()]:
                return call((self.code(cls), ".__new__"), *self.each([cls, *args]))
            case ["array" | "view" | "scalar" | "dtype", *_]:
                return self._numpy(term)
            case ["tensor", *_]:
                return self._unusual_tensor(term, hint)
        what = _UNWRITABLE.get(kind, f"a value of the kind {kind!r}")
        if fields and type(fields[0]) is Name and "<live>" not in fields[0]:
            what += f" ({fields[0]})"
        raise Unwritable(f"it holds {what}")

    def _dict(self, pairs: Iterable[tuple[Term, Term]]) -> Code:
        return Group("{", [(self.code(key), ": ", self.code(term, str(key))) for key, term in pairs], "}")

    def _ordered_dict(self, pairs: list[tuple[Term, Term]]) -> Code:
        arguments = [self._dict(pairs)] if pairs else []
        return self._call("collections.OrderedDict", *arguments)

    def _call(self, dotted: str, /, *args: Code, **kwargs: Code) -> Code:
        """Write a call of something in the standard library."""
        return call(self.imports.spell(Name(*dotted.split("."))), *args, **kwargs)

    # Objects.

    def _object(self, term: ValueRef, name: Name, hint: str) -> Shared:
        """Write an object that consists of its attributes."""
        cls = self.dry_run.resolve(name)
        attributes = mapping(self.graph, term)
        if name in _WIRING_CLASSES:
            keywords = self.keywords(self.dry_run.without_defaults(cls, attributes))
            by_position = [keywords.pop(key) for key in ("kind", "node") if key in keywords]
            hint = str(attributes.get("node", hint))  # a `Value` is named after its step
            return Shared(call(self.code(name), *by_position, **keywords), hint)
        if is_finished_by_load(cls):
            raise Unwritable(f"it holds a {name}, which has state that only its constructor can make")
        if libraries.is_config_class(cls) and is_plain_data(self.graph, term):
            given = self.dry_run.without_defaults(cls, attributes)
            if (config := self.dry_run.construct_config(cls, given)) is not None:
                variable = Shared(call(self.code(name), **self.keywords(given)), _snake_case(cls.__name__))
                variable.edits = self.edits(variable, config, attributes)
                return variable
        code = call(self.imports.helper("instance"), self.code(name), **self.keywords(attributes))
        return Shared(code, hint)

    def _object_with_items(self, name: Name, pairs: tuple[Term, ...], hint: str) -> Shared:
        """Write an object that consists of its keys and values, as one of a subclass of dict does."""
        variable = Shared(call((self.code(name), ".__new__"), self.code(name)), hint)
        for key, term in pairs_of(pairs):
            variable.edits.append((variable, "[", self.code(key), "] = ", self.code(term, str(key))))
        return variable

    def edited_copy(self, term: Term, original: Any, original_code: Code, hint: str) -> Code | None:
        """Write an object as a copy of one that the script has, with edits. Return None if none is like it.

        The original itself stays as it is, since something else may hold it.
        """
        if not is_attribute_object(self.graph, term) or key_of(term) in self.known:
            return None
        cls = self.dry_run.resolve(ObjectEntry(*self.graph.values[term]).builder)
        if type(original) is not cls or not hasattr(original, "__dict__"):
            return None
        if hasattr(cls, "__setstate__") or is_finished_by_load(cls):
            return None
        attributes = mapping(self.graph, term)
        is_mostly_equal = len(self._differing(original, attributes)) < len(attributes) / 2
        if not is_mostly_equal or not is_plain_data(self.graph, term):
            return None
        variable = Shared(self._call("copy.copy", original_code), hint)
        variable.edits = self.edits(variable, original, attributes)
        self.known[key_of(term)] = variable
        return variable

    def edits(self, code: Code, obj: Any, attributes: dict[str, Term]) -> list[Code]:
        """Return the statements that give an object, which the script reaches by `code`, these attributes."""
        statements: list[Code] = []
        if differing := self._differing(obj, attributes):
            statements.append(self._update(code, differing))
        for key in vars(obj):
            if key not in attributes:
                statements.append(("del ", call("vars", code), f"[{literal(key)}]"))
        return statements

    def _differing(self, obj: Any, attributes: dict[str, Term]) -> dict[str, Term]:
        present = vars(obj)
        return {
            key: term
            for key, term in attributes.items()
            if key not in present or not self.dry_run.matches(term, present[key])
        }

    def _update(self, code: Code, attributes: dict[str, Term]) -> Code:
        """Write a statement that sets attributes as a load does, past any property or `__setattr__`."""
        return call((call("vars", code), ".update"), **self.keywords(attributes))

    # Tensors and arrays.

    def _plain_tensor(self, ref: TensorRef) -> Code:
        data = self._tensor_data(ref, self.is_in_state_dict(ref))
        return self._with_gradient_setting(data, ref)

    def _unusual_tensor(self, term: ValueRef, hint: str) -> Shared:
        """Write a tensor that is of a subclass, or has attributes or hooks."""
        entry = TensorEntry(*self.graph.values[term])
        layout, *parts = entry.data
        if layout != "strided" or len(parts) != 1:
            raise Unwritable(f"it holds a tensor of the layout {layout!r}")
        if entry.state or entry.reduction is not None:
            raise Unwritable("it holds a tensor whose class has its own way to be pickled")
        data = self._tensor_data(parts[0], self.is_in_state_dict(term))
        if entry.cls is None or is_parameter(self.graph, term):
            code = self._with_gradient_setting(data, term)
        else:  # its constructor may take any arguments
            make = f"{self.torch('Tensor')}._make_subclass"
            code = call(make, self.code(entry.cls), data, literal(entry.requires_grad))
        variable = Shared(code, hint)
        if attributes := tensor_attributes(entry):
            variable.edits = [self._update(variable, attributes)]
        return variable

    def _with_gradient_setting(self, data: Code, term: Term) -> Code:
        trains = self._info(term).requires_grad
        if is_parameter(self.graph, term):
            options: dict[str, Code] = {} if trains else {"requires_grad": "False"}
            return call(f"{self.imports.module('torch.nn')}.Parameter", data, **options)
        return (data, ".requires_grad_()") if trains else data

    def _info(self, term: Term) -> TensorInfo:
        info = tensor_info(self.graph, term)
        if info is None:
            raise Unwritable("it holds a damaged tensor")
        return info

    def _tensor_data(self, ref: TensorRef, is_in_state_dict: bool) -> Code:
        """Write a tensor of the saved shape and dtype, with the values that no state_dict brings."""
        dtype, shape, _ = self._info(ref)
        block = self.graph.tensors[ref].block
        is_default_dtype = dtype == "float32" and torch.get_default_dtype() is torch.float32
        options: dict[str, Code] = {} if is_default_dtype else {"dtype": self.torch(dtype)}
        if block == META:
            return call(self.torch("ones"), self.code(shape), **options, device='"meta"')
        if block == STAND_IN:
            return call(self.torch("ones"), self.code(shape), **options)
        count = math.prod(shape)
        has_become_parameter = block in self._parameter_blocks and key_of(ref) not in self.beside_modules
        if (is_in_state_dict or has_become_parameter) and count > _FEW_NUMBERS:
            self.dry_run.zero(ref)
            return call(self.torch("zeros"), self.code(shape), **options)
        # An expanded tensor may be far larger than what the file holds, so that is not read.
        may_follow_rule = _FEW_NUMBERS < count <= self.graph.blocks[block].nbytes and dtype in _USUAL_DTYPES
        if may_follow_rule and (code := self._pattern(read_tensor(self.graph, ref), options)):
            return code
        _check_size(shape)
        code = call(self.torch("tensor"), _numbers(read_tensor(self.graph, ref)), **options)
        return call((code, ".reshape"), self.code(shape)) if 0 in shape else code

    def _pattern(self, tensor: Tensor, options: dict[str, Code]) -> Code | None:
        """Write a tensor by its rule if it is a constant, a range of positions, or a causal mask."""
        shape = self.code(tuple(tensor.shape))
        flat = tensor.flatten()
        if tensor.is_floating_point() and flat[flat == 0].signbit().unique().numel() > 1:
            return None  # it has both 0.0 and -0.0, which compare as equal
        if (flat == flat[0]).all():
            return call(self.torch("full"), shape, literal(flat[0].item()), **options)
        if tensor.dtype is torch.int64 and torch.equal(flat, torch.arange(len(flat))):
            return call((call(self.torch("arange"), literal(len(flat))), ".reshape"), shape)
        if tensor.ndim >= 2 and torch.equal(tensor, torch.ones_like(tensor).tril()):
            return call(self.torch("ones"), shape, **options), ".tril()"
        return None

    def _numpy(self, term: Term) -> Code:
        value = self.dry_run.saved.decode(term)
        numpy = self.imports.module("numpy")
        dtype = value if isinstance(value, np.dtype) else value.dtype
        if dtype.kind not in "biufcU" or dtype.char in "gG":  # the last two are long doubles
            raise Unwritable(f"it holds NumPy values of the type {dtype}")
        if value is dtype:
            return call(f"{numpy}.dtype", quoted(str(dtype)))
        if isinstance(value, np.generic):
            return call(f"{numpy}.{type(value).__name__}", literal(value.item()))
        _check_size(value.shape)
        code = call(f"{numpy}.array", self.code(value.tolist()), dtype=quoted(str(dtype)))
        return call((code, ".reshape"), self.code(value.shape)) if 0 in value.shape else code


def tensor_attributes(entry: TensorEntry) -> dict[str, Term]:
    """Return those attributes of a stored tensor that a script sets."""
    return {key: term for key, term in pairs_of(entry.attributes) if not libraries.is_tensor_mark(key)}


def _snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()


def _check_size(shape: tuple[int, ...]) -> None:
    if (count := math.prod(max(size, 1) for size in shape)) > MOST_NUMBERS:
        raise Unwritable(
            f"it holds {count:,} numbers outside the state_dict, and at most {MOST_NUMBERS:,} are written out"
        )


def _numbers(tensor: Tensor) -> Code:
    """Write a tensor's values as nested lists, with the fewest digits that give the same values again."""

    def nested(value: Any) -> Code:
        if isinstance(value, list):
            return Group("[", [nested(item) for item in value], "]")
        if tensor.dtype is torch.float32:
            short = float(str(np.float32(value)))
            if np.float32(short) == value:
                return literal(short)
        return literal(value)

    return nested(tensor.tolist())
