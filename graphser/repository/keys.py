"""Automatic keys: a label for people, and a digest of the structure."""

import hashlib
import json
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from graphser._core import bytecode_hashes, closure_of, source_hashes
from graphser.errors import InvalidTypeError, InvalidValueError
from graphser.repository.former_keys import FUNCTIONS_MARK
from graphser.repository.outlines import outline_of
from graphser.repository.settings import Describe, plain, settings_of
from graphser.rules import rules_for

_KERNEL = "gpytorch.kernels.kernel.Kernel"
_OPERATORS = {"gpytorch.kernels.kernel.AdditiveKernel": "+", "gpytorch.kernels.kernel.ProductKernel": "*"}
_LONGEST_LABEL = 100


class _Structure(NamedTuple):
    label: str
    digest: str
    kernels: tuple[str, ...] = ()  # the labels of the outermost kernels at or under this place
    operator: str = ""


def key_for(model: Any) -> str:
    """Return the key of a module, or of a dict, list or tuple of modules and other values.

    Its first digest is that of release 1, which knew only the outline of a lambda or inner function. A model
    with such a function gets a second one, which covers all that the function says.
    """
    if not isinstance(model, nn.Module | Mapping | list | tuple):
        raise InvalidTypeError(
            f"A key needs a module, or a dict, list or tuple of them, not a {type(model).__name__}."
        )
    outlined = []

    def outline(function: types.FunctionType) -> list[Any]:
        outlined.append(function)
        return [*outline_of(function), closure_of(function)]

    label, digest = _label_and_digest(model, outline)
    if not outlined:
        return f"{label}@{digest}"
    _, whole_digest = _label_and_digest(model, _whole_function)
    return f"{label}@{digest}{FUNCTIONS_MARK}{whole_digest}"


def _label_and_digest(model: Any, describe: Describe) -> tuple[str, str]:
    walk = _Walk(describe)
    try:
        label, digest, *_ = walk.structure(model)
    except RecursionError:
        raise InvalidValueError(
            "The model is nested too deeply for an automatic key. Store it under a key of your own."
        ) from None
    if len(label) > _LONGEST_LABEL:
        label = label[: _LONGEST_LABEL - 3] + "..."
    return label, _digest(digest, len(walk.parameters))[:8]  # the count tells tied from untied


def _whole_function(function: types.FunctionType) -> list[Any]:
    """List a hash of a function's code, and the values that it holds. Without source, its bytecode counts."""
    code = function.__code__
    hashes = source_hashes(code, function.__globals__) or bytecode_hashes(code, function.__globals__)
    return [hashes[0], function.__defaults__, function.__kwdefaults__, closure_of(function)]


def is_kernel(cls: type) -> bool:
    return any(_dotted(base) == _KERNEL for base in cls.__mro__)


class _Walk:
    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self.parameters: set[int] = set()
        self._above: set[int] = set()

    def structure(self, value: Any) -> _Structure:
        if id(value) in self._above:
            return _Structure("", "cycle")
        self._above.add(id(value))
        try:
            return self._module(value) if isinstance(value, nn.Module) else self._container(value)
        finally:
            self._above.remove(id(value))

    def _container(self, value: Any) -> _Structure:
        """Values beside the modules, such as an epoch or an optimizer's state, are training's: left out."""
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        kinds = (nn.Module, Mapping, list, tuple)
        parts = {
            repr(plain(name, self._describe)): self.structure(part)
            for name, part in items
            if isinstance(part, kinds)
        }
        parts = {name: part for name, part in sorted(parts.items()) if part.label}
        if not parts and len(self._above) > 1:
            return _Structure("", "")
        label = f"[{','.join(part.label for part in parts.values())}]"
        return _Structure(label, _digest({name: part.digest for name, part in parts.items()}))

    def _module(self, module: Any) -> _Structure:
        for unwrap in rules_for(module.__class__).unwrap if len(self._above) == 1 else ():
            module = unwrap(module)
        cls = rules_for(module.__class__).stored_class
        own = {name: value for name, value in module._parameters.items() if value is not None}
        self.parameters.update(map(id, own.values()))
        shapes = {name: None if nn.parameter.is_lazy(value) else value.shape for name, value in own.items()}
        operator = _OPERATORS.get(_dotted(cls), "")
        children = {
            name: self.structure(child)
            for name, child in module._modules.items()
            if child is not None and name != "distance_module" and not (operator and name == "kernels")
        }
        digests = [(name, child.digest) for name, child in children.items()]
        if not isinstance(module, nn.Sequential):  # elsewhere the order of registration means nothing
            digests.sort()
        facts = [_dotted(cls), settings_of(module, cls, self._describe), shapes, digests]
        if operator:
            terms = sorted(map(self.structure, _terms(module)))
            label = operator.join(f"({term.label})" if term.operator else term.label for term in terms)
            return _Structure(label, _digest(facts, [term.digest for term in terms]), (label,), operator)
        kernels = tuple(label for name in sorted(children) for label in children[name].kernels)
        label = (cls.__name__.removesuffix("Kernel") or "Kernel") if is_kernel(cls) else cls.__name__
        label += f"({','.join(kernels)})" if kernels else ""
        return _Structure(label, _digest(facts), (label,) if is_kernel(cls) else kernels)


def _terms(kernel: Any) -> list[nn.Module]:
    """Return the terms of a sum or the factors of a product, however they were bracketed."""
    terms: list[nn.Module] = []
    for term in kernel.kernels:
        bracket = type(term) is type(kernel) and term.active_dims is None and len(term._modules) == 1
        terms += _terms(term) if bracket else [term]
    return terms


def _dotted(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # as a spawned worker has it
    return f"{module}.{cls.__qualname__}"


def _digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
