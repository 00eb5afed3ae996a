"""Computes a model's automatic key: a label for people, `@`, and a digest of its structure.

The digest is made bottom-up. That of a module covers its class, its settings (settings.py), the shapes of its
parameters, and the digests of its children. The operands of a sum or product of kernels are flattened and
sorted first, so `a + (b + c)` and `c + b + a` agree. The label names the kernels that were met on the way.

A lambda or inner function among the settings can count in two ways, so a model that has one is walked twice:

| digest | a function counts by | why |
|---|---|---|
| after `@` | its *outline*: only its names and numbers (outlines.py) | it is the key of release 1 |
| after `-fn` | its source and defaults | `x + 1` and `x - 1` have the same outline |

Users' repositories hold these keys, so what is hashed, and in what order, can never change.
"""

import hashlib
import json
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from graphser._core import bytecode_hashes, closure_of, source_hashes
from graphser.errors import InvalidTypeError, InvalidValueError
from graphser.repository.outlines import outline_of
from graphser.repository.schema import FUNCTIONS_MARK
from graphser.repository.settings import DescribeFunction, as_plain_data, settings_of
from graphser.rules import rules_for

_MODULE_OR_CONTAINER = nn.Module | Mapping | list | tuple
# By name, so that the key of a plain torch model does not import GPyTorch.
_KERNEL = "gpytorch.kernels.kernel.Kernel"
_OPERATORS = {"gpytorch.kernels.kernel.AdditiveKernel": "+", "gpytorch.kernels.kernel.ProductKernel": "*"}
_LONGEST_LABEL = 100
_DIGITS = 8  # of a digest in a key


class _Key(NamedTuple):
    label: str
    digest: str


class _Structure(NamedTuple):
    """What one module or container adds to the key. Operands are sorted by these fields, in this order."""

    label: str  # such as "Scale(RBF)"; empty for a cycle, or a container that holds no module
    digest: str
    kernel_labels: tuple[str, ...] = ()  # for the parent's label: its own if a kernel, else its children's
    operator: str = ""  # "+" or "*", of a sum or product of kernels


def key_for(model: Any) -> str:
    """Return the key of a module, or of a dict, list or tuple of modules and other values."""
    if not isinstance(model, _MODULE_OR_CONTAINER):
        raise InvalidTypeError(
            f"A key needs a module, or a dict, list or tuple of them, not a {type(model).__name__}."
        )
    functions_met = []

    def describe_outline(function: types.FunctionType) -> list[Any]:
        functions_met.append(function)
        return [*outline_of(function), closure_of(function)]

    by_outline = _compute_key(model, describe_outline)
    if not functions_met:
        return f"{by_outline.label}@{by_outline.digest}"
    by_source = _compute_key(model, _describe_source)
    return f"{by_outline.label}@{by_outline.digest}{FUNCTIONS_MARK}{by_source.digest}"


def _compute_key(model: Any, describe: DescribeFunction) -> _Key:
    """Walk a model once. `describe` gives the facts by which a lambda or inner function counts."""
    walker = _StructureWalker(describe)
    try:
        structure = walker.structure_of(model)
    except RecursionError:
        raise InvalidValueError(
            "The model is nested too deeply for an automatic key. Store it under a key of your own."
        ) from None
    label = structure.label
    if len(label) > _LONGEST_LABEL:
        label = label[: _LONGEST_LABEL - 3] + "..."
    # Tying two parameters changes no shape, only the number of distinct parameters.
    digest = _digest(structure.digest, len(walker.parameter_ids))
    return _Key(label, digest[:_DIGITS])


def _describe_source(function: types.FunctionType) -> list[Any]:
    """List a hash of a function's code, and the values that it holds. Without source, its bytecode counts."""
    code = function.__code__
    hashes = source_hashes(code, function.__globals__) or bytecode_hashes(code, function.__globals__)
    return [hashes[0], function.__defaults__, function.__kwdefaults__, closure_of(function)]


class _StructureWalker:
    """Computes the structure of one model, and collects its distinct parameters on the way."""

    def __init__(self, describe: DescribeFunction) -> None:
        self.parameter_ids: set[int] = set()
        self._describe = describe
        self._ancestors: set[int] = set()  # the ids of the values that are being walked, to notice a cycle

    def structure_of(self, value: Any) -> _Structure:
        """Return the structure of a module or a container."""
        if id(value) in self._ancestors:
            return _Structure(label="", digest="cycle")
        is_root = not self._ancestors
        self._ancestors.add(id(value))
        try:
            if isinstance(value, nn.Module):
                return self._of_module(_unwrapped(value) if is_root else value)
            return self._of_container(value, is_root)
        finally:
            self._ancestors.remove(id(value))

    def _of_container(self, container: Any, is_root: bool) -> _Structure:
        """Combine the modules in a container. Other values, such as an epoch, do not count."""
        items = container.items() if isinstance(container, Mapping) else enumerate(container)
        parts = {}
        for name, item in items:
            if isinstance(item, _MODULE_OR_CONTAINER):
                name_text = repr(as_plain_data(name, self._describe))
                parts[name_text] = self.structure_of(item)
        parts = {name: part for name, part in sorted(parts.items()) if part.label}
        if not parts and not is_root:
            return _Structure(label="", digest="")
        labels = ",".join(part.label for part in parts.values())
        digests = {name: part.digest for name, part in parts.items()}
        return _Structure(f"[{labels}]", _digest(digests))

    def _of_module(self, module: nn.Module) -> _Structure:
        """Hash a module's class, settings, shapes and children. Label it with the kernels under it."""
        cls = rules_for(module.__class__).stored_class
        operator = _OPERATORS.get(_dotted_name(cls))
        shapes = self._parameter_shapes(module)
        children = self._children(module, without_operands=operator is not None)
        child_digests = [(name, child.digest) for name, child in children.items()]
        if not isinstance(module, nn.Sequential):  # elsewhere the order of registration means nothing
            child_digests.sort()
        facts = [_dotted_name(cls), settings_of(module, cls, self._describe), shapes, child_digests]
        if operator is not None:
            return self._of_sum_or_product(module, operator, facts)

        inner_labels: tuple[str, ...] = ()
        for name in sorted(children):
            inner_labels += children[name].kernel_labels
        label = _short_name(cls)
        if inner_labels:
            label += f"({','.join(inner_labels)})"
        return _Structure(label, _digest(facts), kernel_labels=(label,) if _is_kernel(cls) else inner_labels)

    def _of_sum_or_product(self, kernel: nn.Module, operator: str, facts: list[Any]) -> _Structure:
        """Add the sorted operands to the `facts` that the kernel has as a module."""
        operands = sorted(map(self.structure_of, _unbracketed_operands(kernel)))
        label = operator.join(f"({each.label})" if each.operator else each.label for each in operands)
        digest = _digest(facts, [each.digest for each in operands])
        return _Structure(label, digest, kernel_labels=(label,), operator=operator)

    def _parameter_shapes(self, module: nn.Module) -> dict[str, Any]:
        """Return the shapes of a module's own parameters, and count the parameters."""
        shapes = {}
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameter_ids.add(id(parameter))
                shapes[name] = None if nn.parameter.is_lazy(parameter) else parameter.shape
        return shapes

    def _children(self, module: nn.Module, without_operands: bool) -> dict[str, _Structure]:
        """Return the structure of each child. A sum or product keeps its operands in the child `kernels`."""
        left_out = {"distance_module"}  # some releases of GPyTorch add it when a kernel is first called
        if without_operands:
            left_out.add("kernels")
        children = {}
        for name, child in module._modules.items():
            if child is not None and name not in left_out:
                children[name] = self.structure_of(child)
        return children


def _unwrapped(model: nn.Module) -> nn.Module:
    """Take off a wrapper such as that of `torch.compile`.

    A wrapper inside that one stays, although a save takes it off too: stored keys were computed so.
    """
    for unwrap in rules_for(model.__class__).unwrap:
        model = unwrap(model)
    return model


def _unbracketed_operands(kernel: Any) -> list[nn.Module]:
    """Return the terms of a sum or the factors of a product, however they were bracketed."""
    operands: list[nn.Module] = []
    for part in kernel.kernels:
        # A nested sum that chooses columns, or has a further child such as a prior, is more than a bracket.
        is_bracket = type(part) is type(kernel) and part.active_dims is None and len(part._modules) == 1
        operands += _unbracketed_operands(part) if is_bracket else [part]
    return operands


def _is_kernel(cls: type) -> bool:
    return any(_dotted_name(base) == _KERNEL for base in cls.__mro__)


def _short_name(cls: type) -> str:
    """Return the name of a class in a label: "RBF" for `RBFKernel`."""
    if _is_kernel(cls):
        return cls.__name__.removesuffix("Kernel") or "Kernel"
    return cls.__name__


def _dotted_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # as a spawned worker has it
    return f"{module}.{cls.__qualname__}"


def _digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
