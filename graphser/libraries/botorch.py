"""BoTorch: what its models and their transforms derive from the training data, and `PairwiseGP`'s copies.

A model keeps its targets transformed. It keeps its inputs as they were given in train mode, and transformed
in eval mode, where `_original_train_inputs` has the given ones.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from botorch.models import MultiTaskGP, PairwiseGP
from botorch.models.model import Model
from botorch.models.transforms.input import AffineInputTransform, Normalize
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import nn

from graphser._core import Undo, join_path, signature_of
from graphser.errors import RestoreError
from graphser.rules import (
    OverrideEffects,
    around_filling,
    around_override,
    incidental,
    on_fill,
    on_save,
    own_data,
)

_COPIES_PLAINLY = "_graphser_copies_plainly"


@on_save(PairwiseGP)
def leave_out_deepcopy(model: PairwiseGP, state: dict[str, Any]) -> None:
    """Its `__deepcopy__` leaves itself as an attribute of the original, and None as one of the copy.

    A file may set no such attribute. The first does what the class does, and the second is marked.
    """
    if "__deepcopy__" not in state:
        return
    if state["__deepcopy__"] is None:
        state[_COPIES_PLAINLY] = True
        del state["__deepcopy__"]
    elif state["__deepcopy__"] == type(model).__deepcopy__.__get__(model):
        del state["__deepcopy__"]


@on_fill(PairwiseGP)
@incidental
def switch_off_deepcopy(model: nn.Module) -> None:
    if vars(model).pop(_COPIES_PLAINLY, False):
        vars(model)["__deepcopy__"] = None


@own_data(PairwiseGP)
def comparisons_and_utilities(model: PairwiseGP) -> list[str]:
    return list(model._buffer_names)


@own_data(MultiTaskGP)
def numbering_of_tasks(model: MultiTaskGP) -> list[str]:
    return ["_task_mapper"] if model._buffers.get("_task_mapper") is not None else []


with contextlib.suppress(ImportError):  # older releases lack it
    from botorch.models.likelihoods.sparse_outlier_noise import SparseOutlierNoise

    @own_data(SparseOutlierNoise)
    def variances_of_outliers(noise: SparseOutlierNoise) -> list[str]:
        """Each belongs to one training point."""
        return ["raw_rho"]


@own_data(Model)
def statistics_of_transforms(model: Model) -> Iterator[str]:
    """Yield the buffers that scale a model's inputs and outcomes."""
    for path, transform in _modules_under(model, "input_transform"):
        # Bounds that were given to `Normalize` describe the new model's data as much as learnt ones do.
        if isinstance(transform, Normalize) or _learns_from_data(transform):
            yield from (join_path(path, name) for name in ("_coefficient", "_offset"))
    for path, transform in _modules_under(model, "outcome_transform"):
        if getattr(transform, "_is_trained", False):  # otherwise the model was built without outcomes
            yield from (join_path(path, name) for name in transform._buffers)


@around_filling(Model)
@contextlib.contextmanager
def keep_training_data(model: Model) -> Iterator[None]:
    """Undo what BoTorch's `load_state_dict` does beside loading, and follow an input transform's new values.

    It rounds the targets, by transforming them back and forth, and puts the transforms in eval mode.
    """
    modes = [(module, module.training) for module in model.modules()]
    # An outcome transform with values to load makes other targets, which BoTorch's method computes.
    keeps_targets = isinstance(model, ExactGP) and not _has_values_to_load(model, "outcome_transform")
    targets: Any = vars(model).get("_train_targets")
    likelihood: Any = model._modules.get("likelihood")
    noise = likelihood.noise_covar.noise if isinstance(likelihood, FixedNoiseGaussianLikelihood) else None
    with _without_retransforming(model):
        yield
    for module, training in modes:
        module.training = training
    if keeps_targets:
        model.train_targets = targets
        if noise is not None:
            likelihood.noise_covar.noise = noise
    if isinstance(model, ExactGP) and model._has_transformed_inputs:
        model._revert_to_original_inputs()
        model._set_transformed_inputs()
    if isinstance(model, PairwiseGP):
        _update_utilities(model)


@contextlib.contextmanager
def _without_retransforming(model: Model) -> Iterator[None]:
    """Have `load_state_dict` leave the targets alone, unless the outcome transform gets other values.

    Transforming them back and forth is needless then, and fails for variational and Kronecker models.
    """
    has_option = "keep_transforms" in signature_of(model.load_state_dict).parameters
    is_needless = not _has_values_to_load(model, "outcome_transform")
    if not (has_option and is_needless) or "load_state_dict" in vars(model):
        yield
        return
    method: Any = model.load_state_dict
    with Undo() as undo:
        undo.patch(vars(model), "load_state_dict", functools.partial(method, keep_transforms=False))
        yield


@around_override(Model)
@contextlib.contextmanager
def transform_data_anew(model: Model, path: str, effects: OverrideEffects) -> Iterator[None]:
    """Bring a model's inputs into the form that its mode asks for, if they or their transform are new."""
    changed = effects.changed_in(model)
    has_new_inputs = "train_inputs" in changed
    transforms = [transform for _, transform in _modules_under(model, "input_transform")]
    has_new_transform = "input_transform" in changed or any(map(effects.changed_in, transforms))
    batch_dimensions = _batch_dimensions(model)
    yield
    if _batch_dimensions(model) != batch_dimensions and "_input_batch_shape" not in changed:
        raise RestoreError(
            f"override: {path or 'the model'} is a batch of fantasy models, which cannot take other data. "
            "Build a model on the new data, and fill it with graphser.load_into."
        )
    if has_new_inputs and "input_transform" not in changed:
        _learn_input_scaling(model, effects)
    if isinstance(model, PairwiseGP):
        _update_utilities(model)
    elif isinstance(model, ExactGP) and (has_new_inputs or has_new_transform):
        if model._has_transformed_inputs and not has_new_inputs:
            model.train_inputs = (model._original_train_inputs,)
        vars(model).pop("_has_transformed_inputs", None)  # the class has the values for a new model
        vars(model).pop("_original_train_inputs", None)
        if not model.training:
            strategy = model.prediction_strategy  # GPyTorch's rule decides what becomes of it
            model._set_transformed_inputs()
            model.prediction_strategy = strategy


def _learn_input_scaling(model: Any, effects: OverrideEffects) -> None:
    """Show the new inputs to a transform that was given to the constructor in eval mode, as it was saved."""
    transforms = [transform for _, transform in _modules_under(model, "input_transform")]
    if not any(_learns_from_data(each) and not effects.changed_in(each) for each in transforms):
        return
    modes = [transform.training for transform in transforms]
    model.input_transform.train()
    with torch.no_grad():
        model.transform_inputs(model.train_inputs[0])
    for transform, training in zip(transforms, modes):
        transform.training = training


def _update_utilities(model: PairwiseGP) -> None:
    """Find the most probable utilities again, which depend on the data and on the hyperparameters."""
    if model.datapoints is not None and model.comparisons is not None:
        model._update(model.transform_inputs(model.datapoints))


def _batch_dimensions(model: Model) -> int | None:
    """Return how many dimensions the targets have, in a model that also notes its batch shape."""
    targets = vars(model).get("_train_targets")
    return targets.ndim if targets is not None and "_input_batch_shape" in vars(model) else None


def _modules_under(model: Model, name: str) -> list[tuple[str, nn.Module]]:
    """List a child of the model and all under it, with their paths. A transform may be a chain of others."""
    child = model._modules.get(name)
    return [] if child is None else list(child.named_modules(prefix=name))


def _learns_from_data(transform: nn.Module) -> bool:
    return isinstance(transform, AffineInputTransform) and transform.learn_coefficients


def _has_values_to_load(model: Model, name: str) -> bool:
    child = model._modules.get(name)
    keys = child.state_dict(prefix=f"{name}.").keys() if child is not None else set()
    return bool(keys - set(statistics_of_transforms(model)))
