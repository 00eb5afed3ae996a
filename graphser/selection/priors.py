"""The prior of each coordinate of a Space: the kernel's own, or a default scaled to the data.

Each is held as a table of quantiles. Drawing is then the same for every prior, whatever constraint
cuts it short, and the sampler can work in the unit cube, where the prior's density is 1.
"""

import math
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from graphser._core import Undo
from graphser.selection import scales
from graphser.selection.data import Data
from graphser.selection.space import Slot, Space, gram
from graphser.selection.structures import amplitude_of

_LEVELS = torch.linspace(0, 1, 513, dtype=torch.float64)
_GRID = torch.linspace(-30, 30, 6001, dtype=torch.float64)
_DRAWS = 20_000
_LEEWAY = 12.0  # how far beyond its prior's range a fit may take a coordinate


class Priors:
    def __init__(self, kernel: Kernel, data: Data) -> None:
        self.space = space = Space(kernel)
        noise = math.log(data.y.var())
        self.current = torch.cat([*(slot.current() for slot in space.slots), torch.tensor([noise - 3])])
        self.current = self.current.nan_to_num(0.0).clamp(-100, 100)
        self.table = self.current + 3 * (2 * _LEVELS[:, None] - 1)
        self.table[:, -1] = noise + math.log(1e-4) * (1 - _LEVELS)
        self.undrawable: list[str] = []  # the kernel's priors that are on no single hyperparameter
        self.likely: dict[Slot, Tensor] = {}
        self.inputs: dict[Slot, Tensor] = {}  # the columns of x that reach each
        self._own: set[Slot] = set()
        self._floors: dict[Slot, Tensor] = {}
        self._bounded: list[Slot] = []
        for name, module, prior, closure, _ in space.kernel.named_priors():
            self._adopt(name, module, prior, closure)
        with torch.no_grad():
            for module, x in scales.inputs_of(space.kernel, data.x):
                for slot in space.slots:
                    if slot.owner is module:
                        self.inputs[slot] = x
                        self._scale_to_inputs(slot, x, data.y)
                self._scale_to_outputs(module, x, data.y)

    def at(self, cube: np.ndarray) -> np.ndarray:
        """Return the points at these quantiles."""
        return np.column_stack(
            [np.interp(part, _LEVELS, column) for part, column in zip(cube.T, self.table.T)]
        )

    def levels(self, point: np.ndarray) -> np.ndarray:
        """Return the quantiles at which a point lies."""
        return np.array([np.interp(value, column, _LEVELS) for value, column in zip(point, self.table.T)])

    def bounds(self) -> np.ndarray:
        """Return the lowest and highest value that a fit may give each coordinate."""
        bounds = torch.stack([self.table[0] - _LEEWAY, self.table[-1] + _LEEWAY])
        for slot in self._bounded:
            bounds[:, slot.columns] = self.table[[0, -1], slot.columns]
        for slot, floor in self._floors.items():
            bounds[0, slot.columns] = floor
        return np.from_dlpack(bounds)

    def _adopt(self, name: str, module: Any, prior: Any, closure: Any) -> None:
        """Tabulate one of the kernel's priors, which may be on any monotonic function of a parameter."""
        point = self.current.clone()
        self.space.move(point)
        with torch.enable_grad():
            moved = [slot for slot in self.space.slots if self._moves(slot, module, closure)]
        if len(moved) != 1:
            self.undrawable += [name] if moved else []
            return
        slot, shape = moved[0], moved[0].parameter.shape
        try:
            slot.put(_GRID[:, None].expand(-1, shape.numel()))
            curves = closure(module).detach()
            curves = (prior.transform(curves) if hasattr(prior, "_transform") else curves).reshape(
                len(_GRID), -1
            )
            with Undo() as undo:
                undo.add(torch.set_rng_state, torch.get_rng_state())
                torch.default_generator.manual_seed(0)
                draws = prior.sample(torch.Size([_DRAWS])).double().reshape(_DRAWS, -1)
            draws = draws.repeat(1, shape.numel() // draws.shape[1])
            columns = [_quantiles(curve, drawn) for curve, drawn in zip(curves.T, draws.T, strict=True)]
            self.table[:, slot.columns] = torch.stack(columns, 1)
        except (RuntimeError, ValueError, IndexError):
            self.undrawable.append(name)
            return
        self._own.add(slot)
        if hasattr(prior.support, "upper_bound"):
            self._bounded.append(slot)

    def _moves(self, slot: Slot, module: Any, closure: Any) -> bool:
        slot.put(self.current[slot.columns].clone().requires_grad_())
        moves = closure(module).requires_grad
        slot.put(self.current[slot.columns])
        return moves

    def _scale_to_inputs(self, slot: Slot, x: Tensor, y: Tensor) -> None:
        shape = slot.parameter.shape
        if (values := scales.likely_values(slot, x, y)) is not None:
            self.likely[slot] = torch.stack([slot.coordinate(row.expand(shape)).flatten() for row in values])
        if slot in self._own or (ends := scales.default_range(slot, x)) is None:
            return
        low, high = (slot.coordinate(end.expand(shape)).flatten() for end in ends)
        if slot.name == "period_length" and low.isfinite().all():
            self._floors[slot] = low  # a shorter period only aliases a longer one
        if slot.limits[1] is not None:  # the user's interval says more than the data's scales do
            low, high = torch.full_like(low, -4), torch.full_like(high, 4)
            self._floors.pop(slot, None)
        high = torch.where(high.isfinite(), high, self.current[slot.columns] + 3)
        low = torch.where(low.isfinite() & (low < high), low, high - 6)
        self.table[:, slot.columns] = low + (high - low) * _LEVELS[:, None]

    def _scale_to_outputs(self, module: Any, x: Tensor, y: Tensor) -> None:
        """Centre the range of a kernel's amplitude where its draws vary as much as y does."""
        amplitude = amplitude_of(module)
        slot = next((slot for slot in self.space.slots if amplitude in slot.places), None)
        if slot is None or slot in self._own or slot.limits[0] is None or slot.limits[1] is not None:
            return
        self.space.move(self.table[len(_LEVELS) // 2])
        dims, module.active_dims = module.active_dims, None  # x holds only those columns already
        matrix = gram(module, x[:: len(x) // 100 + 1])
        module.active_dims = dims
        size = matrix.diagonal().mean()
        spread = size - matrix.mean() if size - matrix.mean() > 1e-12 * size else size
        if (shift := (y.var() / spread).log()).isfinite():
            middle = self.table[len(_LEVELS) // 2, slot.columns] + shift
            self.table[:, slot.columns] = middle + math.log(100) * (2 * _LEVELS[:, None] - 1)


def _quantiles(curve: Tensor, draws: Tensor) -> Tensor:
    """Return the quantiles of the coordinate at which `curve`, a function on the grid, equals a draw."""
    grid = _GRID[curve.isfinite()]
    curve = curve[curve.isfinite()]
    if curve[0] > curve[-1]:
        curve, grid = curve.flip(0), grid.flip(0)
    draws = draws[(curve[0] < draws) & (draws < curve[-1])]
    if len(draws) < 20 or (curve.diff() < -1e-9 * curve[1:].abs()).any():
        raise ValueError("the prior lies outside the constraint, or is on a function that is not monotonic")
    return torch.from_numpy(np.interp(draws.tolist(), curve.tolist(), grid.tolist())).quantile(_LEVELS)
