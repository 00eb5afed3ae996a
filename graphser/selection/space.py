"""Maps a kernel's hyperparameters to a point in an unbounded space, and a point to a covariance matrix.

A point has one *coordinate* for each trainable value, and a last one for the logarithm of the noise variance.
Every point meets the kernel's constraints. Under a lower bound a coordinate is a logarithm, so a step means
the same in any units of the data. That is not so for GPyTorch's raw values, which go through a softplus.
"""

import copy
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor, nn

from graphser._core import cached_property

NOISE = -1  # the index of the noise's coordinate
_LARGEST_COORDINATE = 100


class ParameterPlace(NamedTuple):
    """Where a parameter is registered."""

    module: nn.Module
    name: str

    def read(self) -> Any:
        return self.module._parameters[self.name]

    def write(self, tensor: Any) -> None:
        """Put any tensor there. `setattr` would take only a parameter, which passes no gradient on."""
        self.module._parameters[self.name] = tensor


@dataclass(eq=False)
class TrainableParameter:
    """One parameter of a kernel, with the map between its values and its coordinates."""

    raw: nn.Parameter
    indices: slice  # of its coordinates in a point
    places: list[ParameterPlace] = field(default_factory=list)  # several if it is tied

    @property
    def owner(self) -> nn.Module:
        """The module that has the parameter, or the first of them."""
        return self.places[0].module

    @property
    def name(self) -> str:
        """The name of the constrained value: "lengthscale" for `raw_lengthscale`."""
        return self.places[0].name.removeprefix("raw_")

    @cached_property
    def constraint(self) -> Interval | None:
        return self.owner._modules.get(f"{self.places[0].name}_constraint")

    @cached_property
    def lower_bound(self) -> Tensor | None:
        return None if self.constraint is None else _if_finite(self.constraint.lower_bound)

    @cached_property
    def upper_bound(self) -> Tensor | None:
        return None if self.constraint is None else _if_finite(self.constraint.upper_bound)

    def coordinates_of(self, value: Tensor) -> Tensor:
        """Return the coordinates of a constrained value: NaN or infinite if the constraint forbids it."""
        value = value.expand(self.raw.shape)
        lower, upper = self.lower_bound, self.upper_bound
        if lower is not None and upper is not None:
            coordinates = ((value - lower) / (upper - lower)).logit()
        elif lower is not None:
            coordinates = (value - lower).log()
        elif upper is not None:
            coordinates = -(upper - value).log()
        else:
            coordinates = value.asinh()
        return coordinates.flatten()

    def coordinates_of_raw(self, raw: Tensor) -> Tensor:
        """Return the coordinates that the parameter has when it holds this raw value."""
        return self.coordinates_of(raw if self.constraint is None else self.constraint.transform(raw))

    def move_to(self, coordinates: Tensor) -> None:
        """Replace the parameter with a tensor at these coordinates. Leading dimensions become a batch.

        The tensor is computed from the coordinates, so gradients flow back to them.
        """
        value = self._value_at(coordinates.reshape(coordinates.shape[:-1] + self.raw.shape))
        raw = value if self.constraint is None else self.constraint.inverse_transform(value)
        for place in self.places:
            place.write(raw)

    def _value_at(self, coordinates: Tensor) -> Tensor:
        """Invert `coordinates_of`."""
        lower, upper = self.lower_bound, self.upper_bound
        if lower is not None and upper is not None:
            return lower + coordinates.sigmoid() * (upper - lower)
        if lower is not None:
            return lower + coordinates.exp()
        if upper is not None:
            return upper - (-coordinates).exp()
        return coordinates.sinh()


class Space:
    """Evaluates a kernel at points. It works on a copy of the kernel, which it moves from point to point."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = copy.deepcopy(kernel).train()  # in eval mode, some kernels cache their matrix
        self.parameters = _trainable_parameters(self.kernel)
        self.size = sum(parameter.raw.numel() for parameter in self.parameters) + 1  # one is the noise
        self._parts = [module for module in self.kernel.modules() if isinstance(module, Kernel)]
        self._takes_batches: bool | None = None  # None until the first batch

    def move_to(self, points: Tensor) -> None:
        """Give the kernel the values of one point, or make it a batch of kernels for several."""
        for parameter in self.parameters:
            parameter.move_to(points[..., parameter.indices])
        for part in self._parts:
            part.batch_shape = points.shape[:-1]

    def covariance(self, point: Tensor, x: Tensor) -> Tensor:
        """Return the covariance of the noisy observations at x, for one point or a batch."""
        self.move_to(point)
        matrix = gram_matrix(self.kernel, x.expand(*point.shape[:-1], *x.shape))
        if matrix.shape[-2:] != (len(x), len(x)) or matrix.ndim > point.ndim + 1:
            raise ValueError(f"it gives a matrix of shape {tuple(matrix.shape)} for {len(x)} points")
        noise = point[..., NOISE, None, None].exp()
        return matrix + noise * torch.eye(len(x), dtype=x.dtype)

    def covariances(self, points: Tensor, x: Tensor) -> Tensor:
        """Return the covariance at each of several points, in one batch if the kernel can take one."""
        if self._takes_batches is None and len(points) > 1:
            self._takes_batches = self._agrees_in_a_batch(points[:3], x[:4])
        if self._takes_batches:
            return self.covariance(points, x)
        return self._covariances_singly(points, x)

    @torch.no_grad()
    def kernel_at(self, point: Tensor) -> Kernel:
        """Return the space's kernel with the values of this point, and with ordinary parameters again."""
        self.move_to(point)
        for parameter in self.parameters:
            for place in parameter.places:
                parameter.raw.copy_(place.read())
                place.write(parameter.raw)
        return self.kernel

    def _covariances_singly(self, points: Tensor, x: Tensor) -> Tensor:
        return torch.stack([self.covariance(point, x) for point in points])

    def _agrees_in_a_batch(self, points: Tensor, x: Tensor) -> bool:
        """Tell whether a batch gives what single points do. A user's class may know nothing of batches."""
        singly = self._covariances_singly(points, x)
        try:
            return torch.allclose(self.covariance(points, x), singly, atol=0)
        except Exception:
            return False


def finite_coordinates(coordinates: Tensor) -> Tensor:
    """Make coordinates finite. Those of a value that was rounded onto the edge of its constraint are not."""
    return coordinates.nan_to_num(0.0).clamp(-_LARGEST_COORDINATE, _LARGEST_COORDINATE)


def modules_with_inputs(
    module: nn.Module, x: Tensor, parent: nn.Module | None = None
) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each module of a kernel, children first, with the columns of x that reach it, in their order."""
    if isinstance(module, Kernel) and module.active_dims is not None and not _chooses_for(parent, module):
        x = x.index_select(1, module.active_dims)
    for child in module.children():
        yield from modules_with_inputs(child, x, parent=module)
    yield module, x


def _chooses_for(parent: nn.Module | None, kernel: Kernel) -> bool:
    """Tell whether a parent chooses a kernel's columns in its place, so that the kernel's choice is idle.

    A `ScaleKernel` copies its base's `active_dims` and calls the base's `forward`, which chooses nothing.
    Any other wrapper that has its base's `active_dims` is taken to do the same.
    """
    if not isinstance(parent, Kernel):  # the parts of a sum or product lie in a `ModuleList`
        return False
    if isinstance(parent, ScaleKernel):
        return True
    return parent.active_dims is not None and parent.active_dims.tolist() == kernel.active_dims.tolist()


def gram_matrix(kernel: Kernel, x: Tensor) -> Tensor:
    """Return `kernel(x).to_dense()`, without the lazy operators, which are slow and set global flags."""
    if kernel.active_dims is not None:
        x = x.index_select(-1, kernel.active_dims)
    return dense_forward(kernel, x)


def dense_forward(kernel: Kernel, x: Tensor) -> Tensor:
    """Return the Gram matrix of inputs that have only the kernel's own columns left."""
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise ValueError(f"it has ard_num_dims={kernel.ard_num_dims}, but x has {x.shape[-1]} columns")
    if type(kernel) in (AdditiveKernel, ProductKernel):
        combine = operator.add if type(kernel) is AdditiveKernel else operator.mul
        return functools.reduce(combine, (gram_matrix(part, x) for part in kernel.kernels))
    if type(kernel) is ScaleKernel:
        return kernel.outputscale[..., None, None] * dense_forward(kernel.base_kernel, x)
    return to_dense(kernel.forward(x, x))


def _trainable_parameters(kernel: Kernel) -> list[TrainableParameter]:
    """List each parameter that is not frozen once, and give it the next free coordinates."""
    found: dict[nn.Parameter, TrainableParameter] = {}
    start = 0
    for module in kernel.modules():
        for name, raw in module.named_parameters(recurse=False, remove_duplicate=False):
            if not raw.requires_grad:
                continue
            if raw not in found:
                found[raw] = TrainableParameter(raw, slice(start, start + raw.numel()))
                start += raw.numel()
            found[raw].places.append(ParameterPlace(module, name))
    return list(found.values())


def _if_finite(bound: Tensor) -> Tensor | None:
    return bound if bound.isfinite().all() else None
