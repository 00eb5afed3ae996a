"""The kernels to try: the user's candidates, and sums and products grown from the best."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser.repository.keys import key_for
from graphser.selection.space import gram

_AMPLITUDES = ("raw_outputscale", "raw_variance", "raw_constant", "raw_mixture_weights")


@dataclass
class Candidate:
    """A private copy of a kernel, in double precision."""

    kernel: Kernel
    added: Kernel | None = None  # of a grown kernel, the part that has not been fitted yet
    noise: float | None = None  # and the noise that the rest was fitted with
    key: str = field(init=False)
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_for(self.kernel)
        self.identity = f"{self.key}/{_fixed_values(self.kernel)}"


def prepared(kernel: Kernel) -> Kernel:
    """Return a copy to work on, in which each term has an amplitude."""
    return _scaled(_copy(kernel))


def primed(kernel: Kernel, x: torch.Tensor) -> Kernel:
    """Let a kernel make what it makes on first use, such as random features, so that its copies agree."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        contextlib.suppress(Exception),
    ):  # the fit reports it
        torch.default_generator.manual_seed(0)
        gram(kernel.train(), x)
    return kernel


def grown(best: Kernel, noise: float, bases: list[Kernel]) -> Iterator[Candidate]:
    """Yield the best kernel plus each base, times each base, and with one of its terms times each base."""
    for base in bases:
        added = _copy(base)
        yield Candidate(AdditiveKernel(*_parts(_copy(best)), *_parts(added)), added, noise)
        factor = base.base_kernel if type(base) is ScaleKernel else base  # one amplitude is enough
        added = _copy(factor)
        yield Candidate(_times(_copy(best), added), added, noise)
        for index in range(len(_parts(best)) if len(_parts(best)) > 1 else 0):
            terms, added = _parts(_copy(best)), _copy(factor)
            terms[index] = _times(terms[index], added)
            yield Candidate(AdditiveKernel(*terms), added, noise)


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


def _copy(kernel: Kernel) -> Kernel:
    return converted(copy.deepcopy(kernel), torch.device("cpu"), torch.float64)


def _parts(kernel: Kernel, kind: Any = AdditiveKernel) -> list[Kernel]:
    return list(kernel.kernels) if type(kernel) is kind and kernel.active_dims is None else [kernel]


def _times(first: Kernel, second: Kernel) -> Kernel:
    return ProductKernel(*_parts(first, ProductKernel), *_parts(second, ProductKernel))


def _fixed_values(kernel: Kernel) -> str:
    """Digest what a key leaves out but a fit cannot change, such as a frozen period."""
    fixed = []
    for module in kernel.modules():
        if isinstance(module, Kernel):
            for name, value in (vars(module) | module._buffers | module._parameters).items():
                if isinstance(value, torch.Tensor) and not value.requires_grad and name[0] != "_":
                    fixed.append(f"{type(module).__name__}.{name}={value.float().tolist()}")
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(fixed)).encode())
