"""Turns the user's kernels into candidates: private copies, each with an amplitude and a key of its own.

An *amplitude* is a parameter to which a whole kernel is proportional. Without one, a kernel could not match
the scale of y.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser._core import Undo, cached_property
from graphser._terminal import warn
from graphser.repository.keys import key_for
from graphser.selection.data import Data
from graphser.selection.identity import Form, form_of, identity_of
from graphser.selection.space import ParameterPlace, gram_matrix

_AMPLITUDES = ("raw_outputscale", "raw_variance", "raw_constant", "raw_mixture_weights")


class ParentFit(NamedTuple):
    """The fit of the kernel from which a candidate was grown."""

    values: dict[nn.Parameter, torch.Tensor]  # the fitted raw value of each parameter that it inherits
    noise: float


@dataclass
class Candidate:
    """A kernel to fit: a private copy, unfitted, in double precision and on the CPU.

    identity.py explains its key, its identity and its form.
    """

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


def make_candidates(kernels: list[Kernel], data: Data) -> list[Candidate]:
    """Make a candidate of the first kernel of each identity."""
    by_identity: dict[str, Candidate] = {}
    for kernel in kernels:
        scaled = copy_with_amplitudes(kernel)
        _initialise_lazy_members(scaled, data.x)
        candidate = Candidate(scaled)
        by_identity.setdefault(candidate.identity, candidate)
    candidates = list(by_identity.values())
    make_keys_distinct(candidates)
    return candidates


def make_keys_distinct(candidates: list[Candidate], taken: Iterable[str] = ()) -> None:
    """Add `-2`, `-3` and so on to each key that is taken, or that an earlier candidate has."""
    used = set(taken)
    for candidate in candidates:
        plain_key = candidate.key
        number = 1
        while candidate.key in used:
            number += 1
            candidate.key = f"{plain_key}-{number}"
        used.add(candidate.key)


@contextlib.contextmanager
def fixed_randomness() -> Iterator[None]:
    """Give the block the same random numbers each time, and leave torch's generator as it was."""
    with Undo() as undo:
        undo.add(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        yield


def _initialise_lazy_members(kernel: Kernel, x: torch.Tensor) -> None:
    """Let a kernel make what it makes on first use, such as random features, so that its copies agree."""
    with fixed_randomness(), torch.no_grad(), contextlib.suppress(Exception):  # the fit reports it
        gram_matrix(kernel.train(), x)


# Copies.


def working_copy(kernel: Kernel) -> Kernel:
    """Return a copy in double precision on the CPU."""
    return convert(copy.deepcopy(kernel), torch.device("cpu"), torch.float64)


def convert(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Convert a kernel in place as `kernel.to` does, but also tensors that it keeps as plain attributes."""
    for module in kernel.modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                vars(module)[name] = value.to(device, dtype)
    return kernel.to(device, dtype)


# Amplitudes.


def amplitude_of(module: nn.Module) -> ParameterPlace | None:
    """Find a kernel's amplitude. That of a product is the first that any factor has."""
    if isinstance(module, ProductKernel):
        for factor in module.kernels:
            if amplitude := amplitude_of(factor):
                return amplitude
    elif isinstance(module, Kernel):
        for name in _AMPLITUDES:
            if name in module._parameters:
                return ParameterPlace(module, name)
    return None


def copy_with_amplitudes(kernel: Kernel) -> Kernel:
    """Return a working copy in which each term that had no amplitude is in a `ScaleKernel`."""
    return _add_amplitudes(working_copy(kernel))


def _add_amplitudes(kernel: Kernel) -> Kernel:
    if isinstance(kernel, AdditiveKernel):
        kernel.kernels = nn.ModuleList(map(_add_amplitudes, kernel.kernels))
        return kernel
    return kernel if amplitude_of(kernel) else ScaleKernel(kernel).double()


# One column at a time.


def copy_for_each_column(kernels: list[Kernel], data: Data) -> list[Kernel]:
    """Return a copy of each kernel for each column of x. One that is tied to its columns stays as it is."""
    columns = range(data.x.shape[1])
    if len(columns) == 1:
        return kernels
    copies = []
    left_alone = []
    for index, kernel in enumerate(kernels):
        if _is_tied_to_columns(kernel):
            copies.append(kernel)
            left_alone.append(f"  candidate {index}: {key_for(kernel)}")
            continue
        for column in columns:
            restricted = working_copy(kernel)
            _restrict_to_column(restricted, column)
            copies.append(restricted)
    if left_alone:
        warn(
            "per_dimension=True leaves these as they are, because they have active_dims or ard_num_dims. "
            "To try one on each column, build it without:",
            *left_alone,
        )
    return copies


def _is_tied_to_columns(kernel: Kernel) -> bool:
    """Tell whether a kernel, or a part of it, chooses its columns or is built for several."""
    parts = [part for part in kernel.modules() if isinstance(part, Kernel)]
    return any(part.active_dims is not None or part.ard_num_dims not in (None, 1) for part in parts)


def _restrict_to_column(kernel: Kernel, column: int) -> None:
    """Make a kernel see one column, as if each of its parts had been built with `active_dims`."""
    if type(kernel) in (AdditiveKernel, ProductKernel):
        for part in kernel.kernels:
            _restrict_to_column(part, column)
    elif type(kernel) is ScaleKernel:
        _restrict_to_column(kernel.base_kernel, column)
        # It calls its base's `forward`, which chooses no columns, so its constructor copies the choice.
        kernel.active_dims = kernel.base_kernel.active_dims
    else:
        kernel.active_dims = torch.tensor([column], device="cpu")
