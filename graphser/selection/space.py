"""A kernel's hyperparameters as a point in an unbounded space, and its covariance matrix there.

A positive value is measured by its logarithm, so a step means the same in any units. The last
coordinate is the logarithm of the noise variance.
"""

import copy
import functools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor, nn

from graphser._core import cached_property


@dataclass(eq=False)
class Slot:
    """One trainable parameter."""

    parameter: nn.Parameter
    columns: slice
    places: list[tuple[Any, str]] = field(default_factory=list)  # several if it is tied

    @property
    def owner(self) -> nn.Module:
        return self.places[0][0]

    @property
    def name(self) -> str:
        return self.places[0][1].removeprefix("raw_")

    @cached_property
    def constraint(self) -> Any:
        return self.owner._modules.get(f"{self.places[0][1]}_constraint")

    @cached_property
    def limits(self) -> tuple[Tensor | None, Tensor | None]:
        low, high = self.constraint or (torch.tensor(-torch.inf), torch.tensor(torch.inf))
        return low if low.isfinite().all() else None, high if high.isfinite().all() else None

    def coordinate(self, value: Tensor) -> Tensor:
        """Return where a value lies: NaN or infinite if its constraint forbids it."""
        low, high = self.limits
        if low is None:
            return value.asinh() if high is None else -(high - value).log()
        return (value - low).log() if high is None else ((value - low) / (high - low)).logit()

    def current(self) -> Tensor:
        return self.coordinates_of_raw(self.parameter.detach())

    def coordinates_of_raw(self, raw: Tensor) -> Tensor:
        """Return where the parameter lies when it holds this raw value."""
        return self.coordinate(raw if self.constraint is None else self.constraint.transform(raw)).flatten()

    def put(self, coordinates: Tensor) -> None:
        """Stand a tensor in for the parameter. Leading dimensions become a batch."""
        at = coordinates.reshape(coordinates.shape[:-1] + self.parameter.shape)
        low, high = self.limits
        if low is None:
            value = at.sinh() if high is None else high - (-at).exp()
        else:
            value = low + (at.exp() if high is None else at.sigmoid() * (high - low))
        raw = value if self.constraint is None else self.constraint.inverse_transform(value)
        for module, name in self.places:
            module._parameters[name] = raw


class Space:
    """Works on a copy of the kernel, which it moves from point to point."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = copy.deepcopy(kernel).train()  # in eval mode, some kernels cache their matrix
        slots: dict[int, Slot] = {}
        size = 0
        for module in self.kernel.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if parameter.requires_grad:
                    if id(parameter) not in slots:
                        slots[id(parameter)] = Slot(parameter, slice(size, size := size + parameter.numel()))
                    slots[id(parameter)].places.append((module, name))
        self.slots = list(slots.values())
        self.size = size + 1
        self._kernels = [module for module in self.kernel.modules() if isinstance(module, Kernel)]
        self._takes_batches: bool | None = None

    def move(self, points: Tensor) -> None:
        for slot in self.slots:
            slot.put(points[..., slot.columns])
        for kernel in self._kernels:
            kernel.batch_shape = points.shape[:-1]

    def covariance(self, point: Tensor, x: Tensor) -> Tensor:
        """Return the covariance of the noisy observations at x, for one point or a batch."""
        self.move(point)
        matrix = gram(self.kernel, x.expand(*point.shape[:-1], *x.shape))
        if matrix.shape[-2:] != (len(x), len(x)) or matrix.ndim > point.ndim + 1:
            raise ValueError(f"it gives a matrix of shape {tuple(matrix.shape)} for {len(x)} points")
        return matrix + point[..., -1, None, None].exp() * torch.eye(len(x), dtype=x.dtype)

    def covariances(self, points: Tensor, x: Tensor) -> Tensor:
        """Evaluate in one batch if the kernel gives the same that way; not every user's class does."""
        if self._takes_batches is None and len(points) > 1:
            singly = torch.stack([self.covariance(point, x[:4]) for point in points[:3]])
            try:
                self._takes_batches = torch.allclose(self.covariance(points[:3], x[:4]), singly, atol=0)
            except Exception:
                self._takes_batches = False
        if self._takes_batches:
            return self.covariance(points, x)
        return torch.stack([self.covariance(point, x) for point in points])

    def settle(self, point: Tensor) -> Kernel:
        """Return an ordinary kernel with the values of this point."""
        with torch.no_grad():
            self.move(point)
            for slot in self.slots:
                for module, name in slot.places:
                    module._parameters[name] = slot.parameter.copy_(module._parameters[name])
        return self.kernel


def gram(kernel: Kernel, x: Tensor) -> Tensor:
    """Return `kernel(x).to_dense()`, without the lazy operators, which are slow and set global flags."""
    return _forward(kernel, x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims))


def _forward(kernel: Kernel, x: Tensor) -> Tensor:
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise ValueError(f"it has ard_num_dims={kernel.ard_num_dims}, but x has {x.shape[-1]} columns")
    if type(kernel) in (AdditiveKernel, ProductKernel):
        combine = operator.add if type(kernel) is AdditiveKernel else operator.mul
        return functools.reduce(combine, (gram(part, x) for part in kernel.kernels))
    if type(kernel) is ScaleKernel:
        return kernel.outputscale[..., None, None] * _forward(kernel.base_kernel, x)
    return to_dense(kernel.forward(x, x))
