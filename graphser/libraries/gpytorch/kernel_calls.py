"""How to read the constructor call off GPyTorch's kernels and means.

`MultiDeviceKernel` is assembled, because its constructor claims GPUs.
"""

from typing import Any

from gpytorch import kernels, means

from graphser.libraries.gpytorch.readers import batch_of, child, children_of, reads, size
from graphser.libraries.torch.signatures import DEFAULT, Reader, at, has, held, of, present
from graphser.rules import Call, infers


def _active_dims(kernel: kernels.Kernel) -> Any:
    dims = held(kernel, "active_dims")
    if dims is None or dims.ndim != 1 or dims.is_meta or not dims.dtype.is_signed:
        return dims
    return tuple(dims.tolist())


def _kernels(names: str, package: Any = kernels, **readers: Reader | None) -> None:
    reads(
        present(package, names),
        passes_on=(kernels.Kernel,),
        batch_shape=lambda kernel: kernel._batch_shape or DEFAULT,
        active_dims=_active_dims,
        **readers,
    )


_kernels("""
    AdditiveStructureKernel ConstantKernel CosineKernel CylindricalKernel DistributionalInputKernel
    GaussianSymmetrizedKLKernel HammingIMQKernel InducingPointKernel Matern52KernelGrad MaternKernel
    NewtonGirardAdditiveKernel PeriodicKernel PiecewisePolynomialKernel PolynomialKernel PolynomialKernelGrad
    ProductStructureKernel RBFKernel RBFKernelGrad RBFKernelGradGrad RQKernel ScaleKernel
""")
_kernels("MaternKernel PeriodicKernel RBFKernel", kernels.keops)
_kernels("LinearKernel", num_dimensions=None)
_kernels("SpectralDeltaKernel", num_deltas=size("raw_Z", -2))
_kernels(  # its constructor ignores priors
    "SpectralMixtureKernel", mixture_scales_prior=None, mixture_means_prior=None, mixture_weights_prior=None
)
_kernels(
    "ArcKernel",
    delta_func=lambda arc: DEFAULT if arc.delta_func == arc.default_delta_func else arc.delta_func,
)
_kernels(
    "RFFKernel",
    num_dims=lambda rff: held(rff, "randn_weights").shape[-2] if has("randn_weights")(rff) else None,
)
_kernels("GridKernel", grid=lambda kernel: kernel.grid)
_kernels(
    "GridInterpolationKernel",
    grid_size=at("grid_sizes"),
    grid_bounds=lambda kernel: None if kernel.grid_is_dynamic else kernel.grid_bounds,
)

_rank, _task_prior = size("covar_factor", -1), child("IndexKernelPrior")
_task_rank, _task_covar_prior = of("task_covar_module", _rank), of("task_covar_module", _task_prior)
_terms = children_of("covar_module_list")

_kernels("IndexKernel", num_tasks=size("covar_factor", -2), rank=_rank, prior=_task_prior)
_kernels("MultitaskKernel", rank=_task_rank, task_covar_prior=_task_covar_prior)
_kernels(
    "LCMKernel",
    base_kernels=lambda lcm: [term.data_covar_module for term in _terms(lcm)],
    num_tasks=at("covar_module_list.0.num_tasks"),
    rank=lambda lcm: [_task_rank(term) for term in _terms(lcm)],
    task_covar_prior=lambda lcm: _task_covar_prior(_terms(lcm)[0]),
)


@infers(kernels.AdditiveKernel, kernels.ProductKernel)
def _sum_or_product(kernel: kernels.Kernel) -> Call:
    return Call(tuple(children_of("kernels")(kernel)), {})


reads(
    present(means, "ZeroMean ConstantMean ConstantMeanGrad ConstantMeanGradGrad"),
    constant_prior=child("mean_prior"),
    prior=child("mean_prior"),
)
reads(
    present(means, "LinearMean LinearMeanGrad LinearMeanGradGrad"),
    input_size=size("weights", -2),
    batch_shape=batch_of("weights", 2),
    bias=has("bias"),
)
reads([means.MultitaskMean], base_means=children_of("base_means"))
