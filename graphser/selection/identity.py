"""Tell which kernels of a search are the same.

A *key* leaves out all values. An *identity* adds those that a fit cannot change, such as a frozen period.
A *form* is an identity that also ignores which factor of a product carries the `ScaleKernel`.
"""

import copy
from typing import NamedTuple

import torch
import xxhash
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser.repository.keys import key_for


class Form(NamedTuple):
    """What all spellings of a kernel share, such as `Scale(A * B)` and `B * Scale(A)`."""

    text: str
    parameters: list[nn.Parameter]  # the trainable ones, in an order that is the same for every spelling


def identity_of(kernel: Kernel) -> str:
    """Return a text that two kernels share if they differ only in values that a fit sets.

    Repositories store it beside each fit, so a change here makes their searches start again.
    """
    identity = short_identity_of(kernel)
    if not _can_swap_fixed_values(kernel):
        return identity
    parts = [short_identity_of(part) for part in kernel.modules() if isinstance(part, Kernel)]
    return f"{identity}/{_digest(parts)}"


def short_identity_of(kernel: Kernel) -> str:
    """Return the key and a digest of the fixed values, which does not say which part has which value."""
    fixed = [
        f"{type(module).__name__}.{name}={value}"
        for module in kernel.modules()
        for name, value in _fixed_values(module).items()
    ]
    return f"{key_for(kernel)}/{_digest(fixed)}"


def form_of(kernel: Kernel) -> Form:
    """Return the form of a kernel."""
    if len(terms := parts_of(kernel, AdditiveKernel)) > 1:
        return _joined("+", [form_of(term) for term in terms])
    is_composite = any(type(part) in (AdditiveKernel, ProductKernel) for part in kernel.modules())
    if is_composite and len(factors := _factor_forms(kernel)) > 1:
        return _joined("*", factors)
    return _whole(kernel)


def parts_of(kernel: Kernel, kind: type[Kernel]) -> list[Kernel]:
    """Return the terms of a sum or the factors of a product, or else the kernel alone."""
    if type(kernel) is kind and kernel.active_dims is None:
        return [part for child in kernel.kernels for part in parts_of(child, kind)]
    return [kernel]


def is_plain_scale(kernel: Kernel) -> bool:
    """Tell whether a kernel is a `ScaleKernel` whose amplitude may take any positive value."""
    return _only_scales(kernel) and _scale_form(kernel).text == _scale_form(ScaleKernel(Kernel())).text


def _factor_forms(kernel: Kernel) -> list[Form]:
    """Return the forms of a product's factors, among which each `ScaleKernel` counts as one."""
    if _only_scales(kernel):
        return [_scale_form(kernel), *_factor_forms(kernel.base_kernel)]
    if len(factors := parts_of(kernel, ProductKernel)) > 1:
        return [form for factor in factors for form in _factor_forms(factor)]
    is_sum = len(parts_of(kernel, AdditiveKernel)) > 1
    return [form_of(kernel) if is_sum else _whole(kernel)]


def _only_scales(kernel: Kernel) -> bool:
    """Tell whether a kernel is a `ScaleKernel` that chooses no other columns than its base does."""
    if type(kernel) is not ScaleKernel:
        return False
    own, of_base = kernel.active_dims, kernel.base_kernel.active_dims
    if own is None or of_base is None:
        return own is of_base
    return own.tolist() == of_base.tolist()


def _scale_form(kernel: ScaleKernel) -> Form:
    """Return the form of a `ScaleKernel` without its base."""
    shell = copy.deepcopy(kernel)
    shell.base_kernel = Kernel()
    shell.active_dims = None
    amplitude = kernel.raw_outputscale
    return Form(identity_of(shell), [amplitude] if amplitude.requires_grad else [])


def _whole(kernel: Kernel) -> Form:
    trainable = [parameter for parameter in kernel.parameters() if parameter.requires_grad]
    return Form(identity_of(kernel), trainable)


def _joined(operator: str, parts: list[Form]) -> Form:
    parts = sorted(parts, key=lambda part: part.text)
    # A tied parameter is in several parts, and is listed once.
    parameters = dict.fromkeys(parameter for part in parts for parameter in part.parameters)
    text = operator.join(part.text for part in parts)
    return Form(f"({text}):{len(parameters)}", list(parameters))


def _can_swap_fixed_values(kernel: Kernel) -> bool:
    """Tell whether two parts of one class differ in fixed values, so that it matters which is where."""
    first_of_class: dict[type, dict[str, object]] = {}
    for module in kernel.modules():
        fixed = _fixed_values(module)
        fixed.pop("active_dims", None)  # the key already says where these are
        if first_of_class.setdefault(type(module), fixed) != fixed:
            return True
    return False


def _fixed_values(module: nn.Module) -> dict[str, object]:
    """Return a module's own values that a fit cannot change, in single precision as a key has them."""
    members: dict[str, object] = dict(module._parameters)
    if isinstance(module, Kernel):  # the buffers of priors and constraints are part of the key
        members = vars(module) | module._buffers | members
    return {
        name: value.float().tolist()
        for name, value in members.items()
        if isinstance(value, torch.Tensor) and not value.requires_grad and not name.startswith("_")
    }


def _digest(texts: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(texts)).encode())
