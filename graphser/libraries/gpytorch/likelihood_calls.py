"""How to read the constructor call off GPyTorch's likelihoods, noise models and marginal likelihoods."""

from typing import Any

import torch
from gpytorch import likelihoods, mlls, settings
from gpytorch.likelihoods import gaussian_likelihood, noise_models
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D
from torch import nn

from graphser.libraries.gpytorch.readers import batch_of, child, children_of, reads, size
from graphser.libraries.torch.signatures import DEFAULT, Reader, at, has, held, of, present
from graphser.rules import Call, infers

_NOISE = {
    "noise_prior": child("noise_prior"),
    "noise_constraint": child("raw_noise_constraint"),
    "batch_shape": batch_of("raw_noise"),
}


def _noise_in(name: str) -> dict[str, Any]:
    """The arguments that a likelihood hands to its homoskedastic noise model, if it has that child."""

    def through(read: Reader) -> Reader:
        return lambda owner: DEFAULT if held(owner, name) is None else read(held(owner, name))

    return {argument: through(read) for argument, read in _NOISE.items()}


def _fixed_noise(model: nn.Module) -> torch.Tensor:
    noise = held(model, "noise")
    if noise.lt(settings.min_fixed_noise.value(noise.dtype)).any():
        raise ValueError("the constructor would round this noise up")
    return noise


def _multitask_batch(likelihood: nn.Module) -> Any:
    if not likelihood.has_task_noise:
        return batch_of("raw_noise")(likelihood)
    read = batch_of("task_noise_covar_factor", 2) if likelihood.rank else batch_of("raw_task_noises")
    return read(likelihood)


reads(
    present(noise_models, "HomoskedasticNoise MultitaskHomoskedasticNoise"),
    num_tasks=size("raw_noise", -1),
    batch_shape=batch_of("raw_noise"),
)
reads([noise_models.FixedGaussianNoise], noise=_fixed_noise)
reads(
    [noise_models.HeteroskedasticNoise],
    noise_indices=at("_noise_indices"),
    noise_constraint=at("_noise_constraint"),
)

reads([gaussian_likelihood._GaussianLikelihoodBase])
reads(
    present(likelihoods, "GaussianLikelihood GaussianLikelihoodWithMissingObs HadamardGaussianLikelihood"),
    passes_on=(noise_models.HomoskedasticNoise,),
    **_noise_in("noise_covar"),
)
reads(
    [likelihoods.FixedNoiseGaussianLikelihood],
    passes_on=(noise_models.HomoskedasticNoise,),
    noise=of("noise_covar", _fixed_noise),
    learn_additional_noise=has("second_noise_covar"),
    **_noise_in("second_noise_covar"),
)
reads(
    [likelihoods.DirichletClassificationLikelihood],
    passes_on=(noise_models.HomoskedasticNoise,),
    learn_additional_noise=has("second_noise_covar"),
    **_noise_in("second_noise_covar") | {"batch_shape": None},  # always the number of classes
)
reads(
    [likelihoods.MultitaskGaussianLikelihood],
    batch_shape=_multitask_batch,
    task_prior=child("MultitaskErrorCovariancePrior"),
    noise_prior=child("raw_noise_prior", "raw_task_noises_prior"),
    noise_constraint=child("raw_noise_constraint", "raw_task_noises_constraint"),
)

reads(present(likelihoods, "BernoulliLikelihood PoissonLikelihood"))
reads([likelihoods.BetaLikelihood], batch_shape=batch_of("raw_scale"))
reads([likelihoods.LaplaceLikelihood, likelihoods.StudentTLikelihood], batch_shape=batch_of("raw_noise"))
reads(present(likelihoods, "NegativeBinomialLikelihood"), batch_shape=batch_of("raw_probs"))
reads([likelihoods.SoftmaxLikelihood], mixing_weights=has("mixing_weights"))
reads([GaussHermiteQuadrature1D])


@infers(likelihoods.LikelihoodList)
def _likelihood_list(several: nn.Module) -> Call:
    return Call(tuple(children_of("likelihoods")(several)), {})


reads(
    present(
        mlls,
        """
        DeepApproximateMLL DeepPredictiveLogLikelihood ExactMarginalLogLikelihood GammaRobustVariationalELBO
        LeaveOneOutPseudoLikelihood PredictiveLogLikelihood VariationalELBO VariationalELBOEmpirical
        VariationalMarginalLogLikelihood
        """,
    ),
    passes_on=(mlls.VariationalELBO,),
)
reads([mlls.SumMarginalLogLikelihood], mll_cls=lambda total: type(at("mlls.0")(total)))
