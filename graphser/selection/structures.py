"""The kernels to try, as private copies of the user's candidates."""

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser._core import Undo, cached_property
from graphser.repository.keys import key_for
from graphser.selection.identity import Form, form_of, identity_of
from graphser.selection.space import gram

_AMPLITUDES = ("raw_outputscale", "raw_variance", "raw_constant", "raw_mixture_weights")


class ParentFit(NamedTuple):
    """The fit of the kernel from which a candidate was grown."""

    values: dict[nn.Parameter, torch.Tensor]  # the fitted raw value of each parameter that it inherits
    noise: float


@dataclass
class Candidate:
    """A private copy of a kernel, unfitted and in double precision."""

    kernel: Kernel
    parent_fit: ParentFit | None = None
    key: str = field(init=False)
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_for(self.kernel)
        self.identity = identity_of(self.kernel)

    @cached_property
    def form(self) -> Form:
        return form_of(self.kernel)


def make_keys_distinct(candidates: list[Candidate], taken: Iterable[str] = ()) -> None:
    """Add `-2`, `-3` and so on to each key that is taken, or that an earlier candidate has."""
    used = set(taken)
    for candidate in candidates:
        plain_key, number = candidate.key, 1
        while candidate.key in used:
            number += 1
            candidate.key = f"{plain_key}-{number}"
        used.add(candidate.key)


def working_copy(kernel: Kernel) -> Kernel:
    """Return a copy in double precision on the CPU."""
    return converted(copy.deepcopy(kernel), torch.device("cpu"), torch.float64)


def prepared(kernel: Kernel) -> Kernel:
    """Return a copy to work on, in which each term has an amplitude."""
    return _scaled(working_copy(kernel))


def primed(kernel: Kernel, x: torch.Tensor) -> Kernel:
    """Let a kernel make what it makes on first use, such as random features, so that its copies agree."""
    with Undo() as undo, torch.no_grad(), contextlib.suppress(Exception):  # the fit reports it
        undo.add(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        gram(kernel.train(), x)
    return kernel


def is_tied_to_columns(kernel: Kernel) -> bool:
    """Tell whether a kernel, or a part of it, chooses its columns or is built for several."""
    parts = [part for part in kernel.modules() if isinstance(part, Kernel)]
    return any(part.active_dims is not None or part.ard_num_dims not in (None, 1) for part in parts)


def on_column(kernel: Kernel, column: int) -> Kernel:
    """Return a copy that sees one column, as if each of its parts had been built with `active_dims`."""
    kernel = working_copy(kernel)
    _restrict(kernel, column)
    return kernel


def amplitude_of(kernel: Any) -> tuple[nn.Module, str] | None:
    """Return the owner and name of a parameter to which the whole kernel is proportional."""
    if isinstance(kernel, ProductKernel):
        return next(filter(None, map(amplitude_of, kernel.kernels)), None)
    names = [name for name in _AMPLITUDES if isinstance(kernel, Kernel) and name in kernel._parameters]
    return (kernel, names[0]) if names else None


def converted(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Like `kernel.to`, but also for tensors that a user's kernel keeps as plain attributes."""
    for module in kernel.modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                vars(module)[name] = value.to(device, dtype)
    return kernel.to(device, dtype)


def _scaled(kernel: Kernel) -> Kernel:
    if isinstance(kernel, AdditiveKernel):
        kernel.kernels = nn.ModuleList(map(_scaled, kernel.kernels))
        return kernel
    return kernel if amplitude_of(kernel) else ScaleKernel(kernel).double()


def _restrict(kernel: Kernel, column: int) -> None:
    if type(kernel) in (AdditiveKernel, ProductKernel):
        for part in kernel.kernels:
            _restrict(part, column)
    elif type(kernel) is ScaleKernel:
        _restrict(kernel.base_kernel, column)
        # It calls its base's `forward`, which chooses no columns, so its constructor copies the choice.
        kernel.active_dims = kernel.base_kernel.active_dims
    else:
        kernel.active_dims = torch.tensor([column], device="cpu")
