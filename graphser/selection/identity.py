"""Tells which kernels of a search are the same, by one of three texts.

| name | what it covers | what it is for |
|---|---|---|
| *key* | the structure, and no values | naming a kernel in the ranking and in a repository |
| *identity* | the key, and the values that a fit cannot change, such as a frozen period | finding a fit |
| *form* | the identity, but not which factor of a product has the `ScaleKernel` | trying a model once |

For example:

| two kernels | key | identity | form |
|---|---|---|---|
| `RBF + Linear` and `Linear + RBF`, with any trainable values | same | same | same |
| `Periodic` with its period frozen at 1, and at 7 | same | differs | differs |
| `Scale(RBF * Periodic)` and `Periodic * Scale(RBF)` | differs | differs | same |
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
    identity = release_1_identity_of(kernel)
    if not _has_like_parts_with_unlike_values(kernel):
        return identity
    # Those parts could exchange their fixed values, so add which part has which.
    parts = [release_1_identity_of(part) for part in kernel.modules() if isinstance(part, Kernel)]
    return f"{identity}/{_digest(parts)}"


def release_1_identity_of(kernel: Kernel) -> str:
    """Return the key and a digest of all fixed values, whichever part has each. Release 1 stored this."""
    fixed = []
    for module in kernel.modules():
        for name, value in _fixed_values(module).items():
            fixed.append(f"{type(module).__name__}.{name}={value}")
    return f"{key_for(kernel)}/{_digest(fixed)}"


def form_of(kernel: Kernel) -> Form:
    """Return the form of a kernel: those of its terms or factors in sorted order, or else its identity.

    The text seeds a fit's starting points, so a change here changes the result of every seeded search.
    """
    terms = terms_of(kernel)
    if len(terms) > 1:
        return _joined_form("+", [form_of(term) for term in terms])
    is_composite = any(type(part) in (AdditiveKernel, ProductKernel) for part in kernel.modules())
    if is_composite:  # a lone `Scale(RBF)` is not taken apart
        factors = _factor_forms(kernel)
        if len(factors) > 1:
            return _joined_form("*", factors)
    return _undivided_form(kernel)


def terms_of(kernel: Kernel) -> list[Kernel]:
    """Return the terms of a sum, however they are bracketed, or else the kernel alone."""
    return _flatten(kernel, AdditiveKernel)


def factors_of(kernel: Kernel) -> list[Kernel]:
    """Return the factors of a product, however they are bracketed, or else the kernel alone."""
    return _flatten(kernel, ProductKernel)


def is_plain_scale(kernel: Kernel) -> bool:
    """Tell whether a kernel is a `ScaleKernel` whose amplitude may take any positive value."""
    if not _is_scale_on_same_columns(kernel):
        return False
    default = ScaleKernel(Kernel())  # trainable, with no prior and no constraint of the user's
    return _scale_form(kernel).text == _scale_form(default).text


def _flatten(kernel: Kernel, operation: type[Kernel]) -> list[Kernel]:
    """Open nested sums, or nested products. One that chooses columns is no mere bracket, and stays whole."""
    if type(kernel) is not operation or kernel.active_dims is not None:
        return [kernel]
    return [operand for child in kernel.kernels for operand in _flatten(child, operation)]


def _factor_forms(kernel: Kernel) -> list[Form]:
    """Return the forms of a product's factors, among which each `ScaleKernel` counts as one.

    So `Scale(A * B)` and `B * Scale(A)` both have the three factors Scale, A and B.
    """
    if _is_scale_on_same_columns(kernel):
        return [_scale_form(kernel), *_factor_forms(kernel.base_kernel)]
    factors = factors_of(kernel)
    if len(factors) > 1:
        return [form for factor in factors for form in _factor_forms(factor)]
    is_sum = len(terms_of(kernel)) > 1
    return [form_of(kernel) if is_sum else _undivided_form(kernel)]


def _is_scale_on_same_columns(kernel: Kernel) -> bool:
    """Tell whether a kernel is a `ScaleKernel` with the same `active_dims` as its base."""
    if type(kernel) is not ScaleKernel:
        return False
    own = kernel.active_dims
    of_base = kernel.base_kernel.active_dims
    if own is None or of_base is None:
        return own is of_base
    return own.tolist() == of_base.tolist()


def _scale_form(kernel: ScaleKernel) -> Form:
    """Return the form of a `ScaleKernel` without its base."""
    without_base = copy.deepcopy(kernel)
    without_base.base_kernel = Kernel()
    without_base.active_dims = None
    amplitude = kernel.raw_outputscale
    return Form(identity_of(without_base), [amplitude] if amplitude.requires_grad else [])


def _undivided_form(kernel: Kernel) -> Form:
    """Return the form of a kernel that is neither a sum nor a product."""
    trainable = [parameter for parameter in kernel.parameters() if parameter.requires_grad]
    return Form(identity_of(kernel), trainable)


def _joined_form(operator: str, parts: list[Form]) -> Form:
    """Return the form of a sum or product. The count of parameters tells tied parts from untied ones."""
    parts = sorted(parts, key=lambda part: part.text)
    # A tied parameter is in several parts, and is listed once.
    parameters = dict.fromkeys(parameter for part in parts for parameter in part.parameters)
    text = operator.join(part.text for part in parts)
    return Form(f"({text}):{len(parameters)}", list(parameters))


def _has_like_parts_with_unlike_values(kernel: Kernel) -> bool:
    """Tell whether two parts of a kernel are of one class, but differ in their fixed values."""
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
    fixed: dict[str, object] = {}
    for name, value in members.items():
        if isinstance(value, torch.Tensor) and not value.requires_grad and not name.startswith("_"):
            fixed[name] = value.float().tolist()
    return fixed


def _digest(texts: list[str]) -> str:
    """Hash some texts, whatever their order."""
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(texts)).encode())
