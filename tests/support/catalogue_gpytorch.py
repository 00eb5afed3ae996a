"""A case for every module class of GPyTorch, or the reason why there is none.

Each case is given every prior and constraint that its class takes, unless it names its own.
"""

import importlib
import inspect
import pkgutil

import gpytorch
import torch
import torch.nn.functional as F
from catalogue import Case, data, parameters_of
from gpytorch import constraints as C
from gpytorch import kernels as K
from gpytorch import likelihoods as L
from gpytorch import means as M
from gpytorch import mlls, models
from gpytorch import priors as P
from gpytorch import variational as V
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import noise_models
from gpytorch.models import deep_gps, gplvm
from gpytorch.models.deep_gps import dspp
from gpytorch.priors import wishart_prior
from torch import nn

HAS_KEOPS_KERNELS = hasattr(K.keops, "PeriodicKernel")  # older releases cannot build them without KeOps
CLASSES = {
    cls
    for found in pkgutil.walk_packages(gpytorch.__path__, "gpytorch.")
    if not found.name.startswith("gpytorch.test") and (HAS_KEOPS_KERNELS or ".keops" not in found.name)
    for name, cls in vars(importlib.import_module(found.name)).items()
    if isinstance(cls, type) and issubclass(cls, nn.Module) and cls.__module__ == found.name
    if not name.startswith("_")
}
CASES = []
BASES = """
    AbstractDeepGP AbstractDeepGPLayer AbstractModelList AbstractVariationalGP ApproximateGP BayesianGPLVM
    DSPP DSPPLayer DeepGP DeepGPLayer ExactGP GP KeOpsKernel Kernel LatentVariable Likelihood
    MarginalLogLikelihood Mean Module Noise Prior PyroGP PyroVariationalGP
"""
NO_CASE = {
    **dict.fromkeys(BASES.split(), "a base class, whose `forward` is the user's to write"),
    "MultiDeviceKernel": "it needs GPUs",
    "NNUtil": "a part of NNVariationalStrategy",
    "Distance": "a deprecated cache inside kernels",
    "DeepLikelihood": "deprecated, and it cannot be called",
}
ASSEMBLED = {
    "NNVariationalStrategy": "its constructor searches all the data for neighbours",
    "NNUtil": "a part of NNVariationalStrategy",
    "WishartPrior": "it keeps only the inverse of its matrix",
}
NOT_VARIED = {
    *("dtype", "num_dimensions", "offset_prior", "eps"),  # the last three: unused by older kernels
    *("mixture_scales_prior", "mixture_means_prior", "mixture_weights_prior"),  # taken, and ignored
}

X, Y, TEST, BATCH = data(10, 2), data(10, seed=2), data(4, 2, seed=3), torch.Size([2])


def gamma():
    return P.GammaPrior(2.0, 0.3)


def interval():
    return C.Interval(0.01, 9.0, initial_value=2.5)


def lkj(n=3):
    return P.LKJCovariancePrior(n, 1.5, gamma())


def case(package, names, make, probe=None):
    for cls in [getattr(package, name) for name in names.split() if hasattr(package, name)]:
        takes = [name for name in parameters_of(cls.__init__) if name not in NOT_VARIED]
        if cls.__name__ == "PolynomialKernel":
            takes.append("offset_prior")
        if getattr(cls, "has_lengthscale", False):
            takes += ["lengthscale_prior", "lengthscale_constraint"]

        def extra(takes=takes):
            priors = {name: gamma() for name in takes if name.endswith("_prior")}
            return priors | {name: interval() for name in takes if name.endswith("_constraint")}

        CASES.append(Case(cls, make, probe and (lambda m: [probe(m), *log_priors(m)]), extra))


def log_priors(model):
    if not isinstance(model, gpytorch.Module):
        return []
    values = [(prior, closure(owner)) for _, owner, prior, closure, _ in model.named_priors()]
    # MultitaskGaussianLikelihood hands its task prior a method in place of that method's result.
    return [prior.log_prob(value() if inspect.ismethod(value) else value) for prior, value in values]


# --- constraints and priors ----------------------------------------------------------------------


def constraint(names, make):
    case(C, names, make, lambda m: m.transform(Y))


EXP = {"transform": torch.exp, "inv_transform": torch.log}
constraint("Interval", lambda c: c(0.1, 2.0, torch.tanh, torch.atanh, initial_value=1.0))
constraint("Interval", lambda c: c(Y, Y + 1, initial_value=Y + 0.5))
constraint("GreaterThan", lambda c: c(0.1, initial_value=1.0, **EXP))
constraint("GreaterThan", lambda c: c(0.1, transform=None, initial_value=1.0))
constraint("LessThan", lambda c: c(2.0, initial_value=1.0, **EXP))
constraint("Positive", lambda c: c(initial_value=1.0, **EXP))
constraint("Positive", lambda c: c(transform=F.softplus))
constraint("Positive", lambda c: c())


def prior(names, make, value=Y, package=P):
    case(package, names, make, lambda m: m.log_prob(value))


CHECKED = {"validate_args": True, "transform": torch.exp}
MATRIX = torch.tensor([[1.0, 0.3], [0.3, 1.0]])
prior("GammaPrior LogNormalPrior NormalPrior UniformPrior", lambda c: c(0.1, 3.0, **CHECKED))
prior("GammaPrior LogNormalPrior NormalPrior UniformPrior", lambda c: c(Y / 2, Y + 1))
prior("HalfCauchyPrior HalfNormalPrior HorseshoePrior", lambda c: c(0.7, **CHECKED))
prior("SmoothedBoxPrior", lambda c: c(0.1, 3.0, 0.2, **CHECKED))
prior("SmoothedBoxPrior", lambda c: c(Y / 2, Y + 1))
for form in ("covariance_matrix", "precision_matrix"):
    prior("MultivariateNormalPrior", lambda c, form=form: c(Y[:2].clone(), **{form: MATRIX.clone()}), X)
prior("MultivariateNormalPrior", lambda c: c(Y[:2].clone(), scale_tril=MATRIX.tril(), **CHECKED), X)
prior("LKJCholeskyFactorPrior", lambda c: c(2, 1.5, True, torch.tril), torch.linalg.cholesky(MATRIX))
prior("LKJPrior", lambda c: c(2, 1.5, transform=torch.abs), MATRIX)
prior("LKJCovariancePrior", lambda c: c(2, 1.5, gamma()), MATRIX)
case(P, "LKJPrior", lambda c: c(2, 1.5, validate_args=True))  # validation rejects the factor it computes
case(P, "LKJCovariancePrior", lambda c: c(2, 1.5, gamma(), validate_args=True))
prior("WishartPrior InverseWishartPrior", lambda c: c(4, MATRIX.clone(), True), MATRIX, wishart_prior)

# --- kernels and means ---------------------------------------------------------------------------


def kernel(names, make, x=TEST, package=K):
    case(package, names, make, lambda m: m(x).to_dense())


ARD = {"ard_num_dims": 2, "batch_shape": BATCH, "active_dims": (1, 0)}
DIMS = {"active_dims": [1, 0]}
BATCHED = data(2, 4, 2)
kernel("RBFKernel RQKernel PeriodicKernel LinearKernel", lambda c: c(**ARD))
kernel("RBFKernelGrad RBFKernelGradGrad Matern52KernelGrad", lambda c: c(**ARD), BATCHED)
kernel("MaternKernel", lambda c: c(1.5, **ARD))
kernel("PiecewisePolynomialKernel", lambda c: c(3, **ARD))
if HAS_KEOPS_KERNELS:
    kernel("RBFKernel PeriodicKernel", lambda c: c(**ARD), package=K.keops)
    kernel("MaternKernel", lambda c: c(0.5, **ARD), package=K.keops)
kernel("ConstantKernel CosineKernel", lambda c: c(batch_shape=BATCH, **DIMS), BATCHED)
kernel("PolynomialKernel", lambda c: c(3, batch_shape=BATCH))
kernel("PolynomialKernelGrad", lambda c: c(3, offset_prior=gamma()))
kernel("ScaleKernel", lambda c: c(K.RBFKernel(**ARD), batch_shape=BATCH))
kernel("ScaleKernel", lambda c: c(K.RBFKernel(**ARD)))
kernel("AdditiveKernel ProductKernel", lambda c: c(K.RBFKernel(), K.LinearKernel(), K.RQKernel()))
kernel("AdditiveStructureKernel ProductStructureKernel", lambda c: c(K.RBFKernel(), 2, **DIMS))
kernel("NewtonGirardAdditiveKernel", lambda c: c(K.RBFKernel(), 2, max_degree=1, **DIMS))
kernel("ArcKernel", lambda c: c(K.MaternKernel(), ard_num_dims=2))
kernel("ArcKernel", lambda c: c(K.MaternKernel(), delta_func=torch.ones_like))
kernel("CylindricalKernel", lambda c: c(3, K.MaternKernel(), eps=1e-4), TEST / 2)
kernel("DistributionalInputKernel", lambda c: c(torch.cdist))
kernel("GaussianSymmetrizedKLKernel", lambda c: c())
kernel("HammingIMQKernel", lambda c: c(2, batch_shape=torch.Size([1])), torch.eye(2).repeat(1, 2, 2))
kernel("GridKernel", lambda c: c(K.RBFKernel(), [torch.linspace(0, 1, 3), torch.linspace(0, 2, 4)], **DIMS))
kernel("GridKernel", lambda c: c(K.RBFKernel(), data(2, 2), interpolation_mode=True))
kernel("GridInterpolationKernel", lambda c: c(K.RBFKernel(), 8, num_dims=2, **DIMS))
kernel("GridInterpolationKernel", lambda c: c(K.RBFKernel(), [8, 9], grid_bounds=[(0, 1), (-1, 2)]))
kernel("IndexKernel", lambda c: c(3, 2, P.NormalPrior(0, 2), batch_shape=BATCH), torch.tensor([[0], [2]]))
kernel("InducingPointKernel", lambda c: c(K.RBFKernel(), X[:3].clone(), L.GaussianLikelihood(), **DIMS))
kernel("MultitaskKernel", lambda c: c(K.RBFKernel(), 3, rank=2, task_covar_prior=lkj()))
kernel("LCMKernel", lambda c: c([K.RBFKernel(), K.MaternKernel()], 3, [1, 2], task_covar_prior=lkj()))
kernel("RFFKernel", lambda c: c(5, num_dims=2, **ARD))
kernel("RFFKernel", lambda c: c(5))
kernel("SpectralDeltaKernel", lambda c: c(2, num_deltas=5, batch_shape=BATCH))
kernel("SpectralMixtureKernel", lambda c: c(3, **ARD), BATCHED)


def mean(names, make):
    case(M, names, make, lambda m: m(BATCHED))


mean("ZeroMean ConstantMean", lambda c: c(batch_shape=BATCH))
mean("ConstantMeanGrad ConstantMeanGradGrad", lambda c: c(P.NormalPrior(0.0, 2.0), BATCH))
mean("LinearMean LinearMeanGrad LinearMeanGradGrad", lambda c: c(2, BATCH, bias=False))
mean("LinearMean", lambda c: c(2))
mean("MultitaskMean", lambda c: c(M.ConstantMean(), 3))
case(gpytorch.utils.grid, "ScaleToBounds", lambda c: c(-1.0, 2.0), lambda m: m(X))
case(gpytorch.utils.quadrature, "GaussHermiteQuadrature1D", lambda c: c(7), lambda m: m.weights)

# --- models, which users write -------------------------------------------------------------------


class Exact(models.ExactGP):
    def __init__(self, likelihood):
        super().__init__(X.clone(), Y.clone(), likelihood)
        self.mean, self.covar = M.ConstantMean(), K.RBFKernel()

    def forward(self, x):
        return MultivariateNormal(self.mean(x), self.covar(x))


class Approximate(models.ApproximateGP):
    def __init__(self, strategy_for):
        super().__init__(strategy_for(self))
        self.mean, self.covar = M.ConstantMean(), K.RBFKernel()

    def forward(self, x):
        return MultivariateNormal(self.mean(x), self.covar(x))


def whitened(gp, batch=()):
    return V.VariationalStrategy(gp, X[:4], V.CholeskyVariationalDistribution(4, torch.Size(batch)))


class Layer(dspp.DSPPLayer):
    def __init__(self):
        super().__init__(whitened(self), 2, None, num_quad_sites=3)
        self.mean, self.covar = M.ConstantMean(), K.RBFKernel()

    forward = Approximate.forward


class Deep(dspp.DSPP):
    def __init__(self):
        super().__init__(3)
        self.layer = Layer()

    def forward(self, x):
        return self.layer(x)


USER_CLASSES = [Exact, Approximate, Layer, Deep]
assert issubclass(Deep, deep_gps.DeepGP)


def moments(distribution):
    return [distribution.mean, distribution.variance]


def gaussian():
    return Exact(L.GaussianLikelihood())


case(
    models,
    "IndependentModelList",
    lambda c: c(gaussian(), gaussian()),
    lambda m: [moments(out) for out in m.eval()(TEST, TEST)],
)
case(gplvm, "PointLatentVariable", lambda c: c(10, 2, nn.Parameter(X.clone())), lambda m: m())
case(gplvm, "MAPLatentVariable", lambda c: c(10, 2, nn.Parameter(X.clone()), gamma()), lambda m: m())
case(gplvm, "VariationalLatentVariable", lambda c: c(10, 3, 2, X.clone(), P.NormalPrior(X, 1)), lambda m: m())

# --- likelihoods ---------------------------------------------------------------------------------


def latent(n=10):
    return MultivariateNormal(Y[:n], torch.eye(n))


def _spread(marginal):
    return marginal.covariance_matrix if isinstance(marginal, MultivariateNormal) else marginal.sample()


def likelihood(names, make, *inputs, f=latent):
    case(L, names, make, lambda m: _spread(m(f(), *inputs)))


def tasks():
    return MultitaskMultivariateNormal(data(2, 3), torch.eye(6))


def noise_model(names, make, *inputs):
    case(noise_models, names, make, lambda m: m(*inputs).to_dense())


NOISE = {"noise_prior": gamma, "noise_constraint": interval}


def noisy():
    return {name: make() for name, make in NOISE.items()}


likelihood("BernoulliLikelihood PoissonLikelihood", lambda c: c())
likelihood("GaussianLikelihood", lambda c: c(batch_shape=BATCH))
likelihood("BetaLikelihood LaplaceLikelihood StudentTLikelihood", lambda c: c(torch.Size([1])))
likelihood("GaussianLikelihoodWithMissingObs", lambda c: c(batch_shape=BATCH, **noisy()))
likelihood("FixedNoiseGaussianLikelihood", lambda c: c(Y + 0.1))
likelihood("FixedNoiseGaussianLikelihood", lambda c: c(Y + 0.1, True, BATCH, **noisy()))
likelihood("DirichletClassificationLikelihood", lambda c: c((3 * Y).long(), 0.1, True, BATCH, **noisy()))
likelihood(
    "HadamardGaussianLikelihood",
    lambda c: c(3, batch_shape=torch.Size([1]), task_feature_index=1),
    [(3 * X).floor()],
)
case(L, "NegativeBinomialLikelihood", lambda c: c(BATCH, num_failures_param=True), lambda m: m.probs)
likelihood("MultitaskGaussianLikelihood", lambda c: c(3, task_prior=None, has_global_noise=False), f=tasks)
likelihood("MultitaskGaussianLikelihood", lambda c: c(3, task_prior=None, has_task_noise=False), f=tasks)
likelihood(
    "MultitaskGaussianLikelihood", lambda c: c(3, 2, batch_shape=torch.Size([1]), task_prior=lkj()), f=tasks
)
likelihood("SoftmaxLikelihood", lambda c: c(3, 4, mixing_weights_prior=P.NormalPrior(0, 1)), f=tasks)
likelihood("SoftmaxLikelihood", lambda c: c(num_classes=3, mixing_weights=False), f=tasks)
case(
    L,
    "LikelihoodList",
    lambda c: c(L.GaussianLikelihood(), L.GaussianLikelihood(noise_prior=gamma())),
    lambda m: [moments(out) for out in m(latent(), latent(4))],
)
noise_model("HomoskedasticNoise", lambda c: c(batch_shape=BATCH), X)
noise_model("MultitaskHomoskedasticNoise", lambda c: c(3, batch_shape=BATCH), X)
noise_model("FixedGaussianNoise", lambda c: c(Y + 0.1), X)
noise_model("HeteroskedasticNoise", lambda c: c(gaussian()), TEST)
case(noise_models, "HeteroskedasticNoise", lambda c: c(gaussian(), noise_indices=[0]))

# --- variational inference -----------------------------------------------------------------------


def strategy(names, make, x=TEST):
    case(V, names, lambda c: Approximate(lambda gp: make(c, gp)), lambda m: moments(m.eval()(x)))


def cholesky(n=4, batch=()):
    return V.CholeskyVariationalDistribution(n, torch.Size(batch))


strategy(
    "CholeskyVariationalDistribution DeltaVariationalDistribution MeanFieldVariationalDistribution "
    "NaturalVariationalDistribution TrilNaturalVariationalDistribution",
    lambda c, gp: V.VariationalStrategy(gp, X[:4], c(4, BATCH, mean_init_std=0.1)),
)
for learn in (True, False):
    strategy(
        "VariationalStrategy UnwhitenedVariationalStrategy CiqVariationalStrategy "
        "LargeBatchVariationalStrategy",
        lambda c, gp, learn=learn: c(gp, X[:4], cholesky(), learn, jitter_val=0.1),
    )
strategy("BatchDecoupledVariationalStrategy", lambda c, gp: c(gp, X[:4], cholesky(), False, -1, 0.1))
strategy("BatchDecoupledVariationalStrategy", lambda c, gp: c(gp, X[:4], cholesky()))
strategy("GridInterpolationVariationalStrategy", lambda c, gp: c(gp, 6, [(0, 1), (-1, 2)], cholesky(36)))
strategy(
    "AdditiveGridInterpolationVariationalStrategy",
    lambda c, gp: c(gp, 8, [(-1, 2)], 2, cholesky(8, [2]), mixing_params=True, sum_output=False),
)
strategy("IndependentMultitaskVariationalStrategy", lambda c, gp: c(whitened(gp, [3]), 3, task_dim=0))
strategy("MultitaskVariationalStrategy", lambda c, gp: c(whitened(gp, [3]), 3, task_dim=0))
strategy("LMCVariationalStrategy", lambda c, gp: c(whitened(gp, [2, 1]), 3, 2, -2, jitter_val=0.1))
strategy(
    "OrthogonallyDecoupledVariationalStrategy",
    lambda c, gp: c(whitened(gp), X[4:], V.DeltaVariationalDistribution(6), **c.if_taken(jitter_val=0.1)),
)
strategy(
    "NNVariationalStrategy",
    lambda c, gp: c(
        gp,
        X.clone(),
        V.MeanFieldVariationalDistribution(10),
        3,
        5,
        **c.if_taken(jitter_val=0.1, compute_full_kl=True),
    ),
)

# --- marginal likelihoods ------------------------------------------------------------------------


def objective(names, make):
    case(mlls, names, make, lambda m: m(m.model(X), Y))


def exact(new):
    model = gaussian()
    return new(model.likelihood, model)


def summed(new):
    model = models.IndependentModelList(gaussian(), gaussian())
    return new(model.likelihood, model, mlls.LeaveOneOutPseudoLikelihood)


def variational(new, **arguments):
    return new(L.GaussianLikelihood(), Approximate(whitened), num_data=10, beta=0.5, **arguments)


objective("ExactMarginalLogLikelihood LeaveOneOutPseudoLikelihood", exact)
objective(
    "VariationalELBO PredictiveLogLikelihood VariationalELBOEmpirical VariationalMarginalLogLikelihood",
    lambda c: variational(c, combine_terms=False),
)
objective("GammaRobustVariationalELBO", lambda c: variational(c, gamma=1.2))
objective("DeepApproximateMLL", lambda c: c(variational(mlls.VariationalELBO)))
objective("DeepPredictiveLogLikelihood", lambda c: c(L.GaussianLikelihood(), Deep(), 10, beta=0.5))
case(mlls, "SumMarginalLogLikelihood", summed, lambda m: m(m.model(X, X), [Y, Y]))
