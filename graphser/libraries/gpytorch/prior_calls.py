"""How to read the constructor call off GPyTorch's priors and constraints.

`WishartPrior` is assembled, because it keeps only the inverse of its matrix.
"""

from typing import Any

import torch
from gpytorch import constraints, priors
from gpytorch.priors import wishart_prior

from graphser.libraries.gpytorch.readers import number, number_at
from graphser.libraries.torch.signatures import Reader, at, held, of, present, reads


def _validate_args(prior: priors.Prior) -> bool | None:
    return vars(prior).get("_validate_args")


def _priors(names: str, package: Any = priors, **readers: Any) -> None:
    shared: dict[str, Any] = {"validate_args": _validate_args, "transform": at("_transform")}
    reads(present(package, names), convention=number_at, **shared | readers)


def _of_base(name: str) -> Reader:
    """A transformed distribution computes with its base's numbers, whatever its own buffers say."""
    return lambda prior: number(getattr(prior.base_dist, name))


def _of_box(name: str) -> Reader:
    """The constructor makes a vector of one element from a number."""

    def read(prior: priors.SmoothedBoxPrior) -> Any:
        value = held(prior, name)
        single = number(value[0]) if value.shape == (1,) else None
        return single if isinstance(single, float) else value

    return read


_priors("GammaPrior HorseshoePrior LKJCholeskyFactorPrior LKJPrior NormalPrior")
_priors("HalfCauchyPrior HalfNormalPrior LogNormalPrior", loc=_of_base("loc"), scale=_of_base("scale"))
_priors("InverseWishartPrior", wishart_prior)
_priors("UniformPrior", a=number_at("low"), b=number_at("high"))
_priors("SmoothedBoxPrior", a=_of_box("a"), b=_of_box("b"), sigma=_of_box("sigma"))
_priors(
    "MultivariateNormalPrior",
    covariance_matrix=None,
    precision_matrix=None,
    scale_tril=at("_unbroadcasted_scale_tril"),
)
_priors(
    "LKJCovariancePrior",
    n=at("correlation_prior.n"),
    eta=of("correlation_prior", number_at("eta")),
    validate_args=of("correlation_prior", _validate_args),
)


def _initial_value(constraint: constraints.Interval) -> Any:
    """The constraint keeps it in raw form only."""
    raw = held(constraint, "_initial_value")
    if raw is None:
        return None
    with torch.no_grad():
        value = constraint.transform(raw)
    return value.item() if value.ndim == 0 else value


reads(
    present(constraints, "Interval GreaterThan LessThan Positive"),
    convention=number_at,
    transform=at("_transform"),
    inv_transform=at("_inv_transform"),
    initial_value=_initial_value,
)
