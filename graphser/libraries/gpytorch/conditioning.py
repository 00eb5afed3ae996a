"""Reads off an exact GP's prediction strategy what cannot be computed again, and builds one that has it.

A prediction strategy is mostly a cache, of factors of the covariance of the training data. But
`get_fantasy_model` extends these factors with the `noise=` that it is given, and a variational GP starts
them from the covariance of its pseudo-observations. Nothing else in the new model tells of either.
"""

import copy
import dataclasses
import pickle
from collections.abc import Collection
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP, exact_prediction_strategies
from gpytorch.utils.memoize import add_to_cache
from gpytorch.variational._variational_strategy import _BaseExactGP
from linear_operator.operators import DenseLinearOperator, LinearOperator, RootLinearOperator
from torch import Tensor

from graphser._core import signature_of

# Up to so many points the factors are always kept, so that predictions agree to the last bit.
_FEW_POINTS = 128
_ROOTS = "root_decomposition", "root_inv_decomposition"
_WISKI_CACHES = "interp_inner_prod", "interp_response_cache"  # their size is the grid's, not the data's


@dataclasses.dataclass
class Conditioning:
    """What a file holds in place of a prediction strategy. Files name this class and its fields."""

    # The strategy's memoized values, as (name, arguments, value). GPyTorch's own keys hold a pickle, whose
    # bytes depend on the version of Python.
    caches: list[tuple[str, tuple[Any, ...], Any]] = dataclasses.field(default_factory=list)
    roots: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the noisy covariance, by `_ROOTS`
    covariance: Tensor | None = None  # the noisy covariance, if it is not the likelihood's and has no roots
    prior: Any = None  # at the training inputs, if it may depend on further arguments of `forward`
    uses_wiski: bool = False
    is_grad_enabled: bool = False  # when the prior was made; kernels round otherwise with gradients
    has_own_noise: bool = False  # whether the model predicts otherwise without all this


def read_conditioning(model: ExactGP, strategy: Any) -> Conditioning | None:
    """Return the part of a strategy that does not follow from the model, or None if there is none."""
    found = Conditioning(prior=_prior_to_keep(model, strategy))
    found.is_grad_enabled = _was_made_with_gradients(strategy.train_prior_dist)
    if getattr(strategy, "uses_wiski", False):
        found.uses_wiski = True
        found.caches = _memoized(strategy, _WISKI_CACHES)
    elif is_conditioned(model, strategy):
        _read_factors(strategy, found)
    elif type(model) is _BaseExactGP:  # a variational GP's `amortized_exact_gp`
        found.covariance = _dense(strategy.lik_train_train_covar)
        found.caches = _memoized(strategy, ["mean_cache"])
        found.has_own_noise = True
    elif found.prior is None:
        return None
    return found


def is_conditioned(model: ExactGP, strategy: Any) -> bool:
    """Tell whether `get_fantasy_model` has made a strategy. It gives that a likelihood of its own."""
    return strategy.likelihood is not model.likelihood


def takes_only_inputs(model: ExactGP) -> bool:
    """Tell whether the training inputs are all that a model's `forward` can be given."""
    if type(model) is _BaseExactGP:  # it ignores its keywords
        return True
    try:
        parameters = signature_of(model.forward).parameters.values()
    except (TypeError, ValueError):
        return False
    named = [each for each in parameters if each.kind is not each.VAR_POSITIONAL]
    has_keywords = any(each.kind in (each.VAR_KEYWORD, each.KEYWORD_ONLY) for each in named)
    return not has_keywords and len(named) <= len(model.train_inputs)


def build_strategy(model: ExactGP, conditioning: Conditioning | None) -> Any:
    """Make a model's strategy as its first prediction does, and put into it what was kept."""
    inputs = list(model.train_inputs)
    if conditioning is None:
        prior = _train_prior(model, inputs)
        return exact_prediction_strategies.prediction_strategy(
            inputs, prior, model.train_targets, model.likelihood
        )

    with torch.set_grad_enabled(bool(conditioning.is_grad_enabled)):
        prior = _train_prior(model, inputs) if conditioning.prior is None else conditioning.prior
    # The copy shares the parameters. It lets `is_conditioned` know this strategy at the next save.
    was_conditioned = bool(conditioning.caches or conditioning.roots) and conditioning.covariance is None
    likelihood = copy.copy(model.likelihood) if was_conditioned else model.likelihood
    strategy = exact_prediction_strategies.prediction_strategy(inputs, prior, model.train_targets, likelihood)
    if conditioning.uses_wiski:
        strategy.uses_wiski = True
    if conditioning.covariance is not None:
        strategy.lik_train_train_covar = DenseLinearOperator(conditioning.covariance)
    for name, root in conditioning.roots.items():
        add_to_cache(strategy.lik_train_train_covar, name, RootLinearOperator(root))
    for name, arguments, value in conditioning.caches:
        add_to_cache(strategy, name, value, *arguments)
    # Noted, since the test for it fails once the hyperparameters have changed.
    strategy._has_own_noise = conditioning.has_own_noise
    return strategy


def _train_prior(model: ExactGP, inputs: list[Tensor]) -> MultivariateNormal:
    if hasattr(model, "_get_train_prior_distribution"):  # since GPyTorch 1.15, for subclasses to replace
        return model._get_train_prior_distribution(inputs)
    return super(ExactGP, model).__call__(*inputs)


def _was_made_with_gradients(prior: MultivariateNormal) -> bool:
    covariance = prior.lazy_covariance_matrix
    covariance = getattr(covariance, "base_linear_op", covariance)  # a batch of fantasies repeats one
    return bool(getattr(covariance, "_is_grad_enabled", prior.loc.requires_grad))


def _prior_to_keep(model: ExactGP, strategy: Any) -> MultivariateNormal | None:
    """Return the strategy's prior without its caches, if arguments of some earlier call may have set it."""
    if takes_only_inputs(model):
        return None
    prior = strategy.train_prior_dist
    covariance = prior.lazy_covariance_matrix
    if not isinstance(covariance, LazyEvaluatedKernelTensor) and not is_conditioned(model, strategy):
        return None  # it may be as large as the cache, and the next prediction brings its own arguments
    kept = copy.copy(prior)
    kept._covar = _without_caches(covariance)
    kept._islazy = True
    for cached in ("lazy_covariance_matrix", "covariance_matrix", "scale_tril", "precision_matrix"):
        vars(kept).pop(cached, None)
    kept._MultivariateNormal__unbroadcasted_scale_tril = None
    return kept


def _read_factors(strategy: Any, found: Conditioning) -> None:
    """Note the factors of a conditioned strategy, unless they are large and the model can make them again."""
    found.caches = _memoized(strategy, ["mean_cache"])
    roots = {name: value.root for name, _, value in _memoized(strategy.lik_train_train_covar, _ROOTS)}
    if type(strategy) is not exact_prediction_strategies.DefaultPredictionStrategy or not roots:
        return  # the other strategies start afresh from the model when they are conditioned
    known = getattr(strategy, "_has_own_noise", None)
    found.has_own_noise = not _follows_from_model(strategy, roots) if known is None else known
    if found.has_own_noise or strategy.num_train <= _FEW_POINTS:
        found.roots = roots
        found.caches += _memoized(strategy, ["covar_cache"])


@torch.no_grad()
def _follows_from_model(strategy: Any, roots: dict[str, Any]) -> bool:
    """Tell whether the root is, but for rounding, that of the kernel plus the likelihood's noise."""
    if "root_decomposition" not in roots:
        return False
    root = _dense(roots["root_decomposition"])
    covariance = _dense(strategy.lik_train_train_covar)
    tolerance = torch.finfo(covariance.dtype).eps ** 0.75 * covariance.abs().max()
    return bool(((root @ root.mT - covariance).abs() <= tolerance).all())


def _memoized(owner: Any, names: Collection[str]) -> list[tuple[str, tuple[Any, ...], Any]]:
    """List what GPyTorch has memoized on an object under these names, for calls without keywords."""
    no_keywords = pickle.dumps({})
    return [
        (key[0], key[1], _without_caches(value))
        for key, value in vars(owner).get("_memoize_cache", {}).items()
        if type(key) is tuple and key[0] in names and key[2] == no_keywords
    ]


def _without_caches(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy a linear operator and those within it, with the same tensors and with nothing memoized."""
    copies = {} if copies is None else copies
    if type(value) in (tuple, list):
        return type(value)(_without_caches(item, copies) for item in value)
    if not isinstance(value, LinearOperator):
        return value
    if id(value) not in copies:
        fresh = copies[id(value)] = object.__new__(type(value))
        for name, attribute in vars(value).items():
            if name != "_memoize_cache":
                vars(fresh)[name] = _without_caches(attribute, copies)
    return copies[id(value)]


@torch.no_grad()
def _dense(operator: Any) -> Tensor:
    """Evaluate a linear operator, which would itself keep the result."""
    return _without_caches(operator).to_dense()
