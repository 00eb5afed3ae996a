"""A GP's training data, and what GPyTorch derives from them, under `override=` and `load_into`."""

import contextlib
from collections.abc import Iterator

from gpytorch.kernels import GridInterpolationKernel
from gpytorch.models import ExactGP

from graphser.errors import RestoreError
from graphser.rules import OverrideEffects, around_override, own_data


@own_data(ExactGP)
def training_data(model: ExactGP) -> Iterator[str]:
    """No state dict has these, but the report of `load_into` is to name them."""
    if model.train_inputs is not None:
        yield from ("train_inputs", "train_targets")


@own_data(GridInterpolationKernel)
def grid_around_data(kernel: GridInterpolationKernel) -> Iterator[str]:
    """Without `grid_bounds`, the kernel lays its grid over whatever inputs it is given."""
    if kernel.grid_is_dynamic:
        yield from (name for name in kernel._buffers if name != "active_dims")


@around_override(ExactGP)
@contextlib.contextmanager
def require_matching_data(model: ExactGP, path: str, effects: OverrideEffects) -> Iterator[None]:
    """Refuse new inputs for the saved targets, or the reverse, if their number is another."""
    before = _sizes(model)
    yield
    after = _sizes(model)
    if before is None or after is None:
        return
    inputs_resized, targets_resized = (old != new for old, new in zip(before, after))
    points, target_shape = after
    if inputs_resized != targets_resized and points not in target_shape:
        raise RestoreError(
            f"override: {path or 'the model'} would have {points} training inputs, and targets of the shape "
            f"{target_shape}. Override the inputs and the targets together."
        )


def _sizes(model: ExactGP) -> tuple[int, tuple[int, ...]] | None:
    """Return the number of training inputs and the shape of the targets, if the model has both."""
    if not model.train_inputs or model.train_targets is None:
        return None
    return model.train_inputs[0].shape[-2], tuple(model.train_targets.shape)
