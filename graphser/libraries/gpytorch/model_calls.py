"""How to read the constructor call off GPyTorch's variational classes and its concrete models.

`NNVariationalStrategy` is assembled, because its constructor searches all the data for neighbours.
"""

from typing import Any

import torch
from gpytorch import models, variational
from gpytorch.models import gplvm
from gpytorch.utils.grid import ScaleToBounds
from torch import nn

from graphser.libraries.gpytorch.readers import children_of, reads, size
from graphser.libraries.torch.signatures import at, has, held, present
from graphser.rules import Call, infers

reads(
    present(
        variational,
        """
        CholeskyVariationalDistribution DeltaVariationalDistribution MeanFieldVariationalDistribution
        NaturalVariationalDistribution TrilNaturalVariationalDistribution
        """,
    )
)


def _strategies(names: str, **readers: Any) -> None:
    reads(
        present(variational, names),
        variational_distribution=at("_variational_distribution"),
        learn_inducing_locations=lambda strategy: "inducing_points" not in strategy._buffers,
        jitter_val=lambda strategy: vars(strategy).get("_jitter_val", vars(strategy).get("jitter_val")),
        **readers,
    )


def _unstacked_points(strategy: Any) -> torch.Tensor:
    """The constructor stacks two copies of the points: one for the mean and one for the variance."""
    return held(strategy, "inducing_points").detach().select((strategy.mean_var_batch_dim or -1) - 2, 0)


def _grid_bounds(strategy: nn.Module) -> list[tuple[float, float]]:
    """The grid reaches beyond the bounds, on each side by its width over its size."""
    grid = held(strategy, "grid")
    ends = zip(grid[0].tolist(), grid[-1].tolist())
    return [(low + (high - low) / len(grid), high - (high - low) / len(grid)) for low, high in ends]


_strategies("""
    CiqVariationalStrategy IndependentMultitaskVariationalStrategy LMCVariationalStrategy
    LargeBatchVariationalStrategy MultitaskVariationalStrategy UnwhitenedVariationalStrategy
    VariationalStrategy
""")
_strategies("BatchDecoupledVariationalStrategy", inducing_points=_unstacked_points)
_strategies(
    "OrthogonallyDecoupledVariationalStrategy", covar_variational_strategy=at("base_variational_strategy")
)
_strategies(
    "GridInterpolationVariationalStrategy AdditiveGridInterpolationVariationalStrategy",
    grid_size=size("grid", 0),
    grid_bounds=_grid_bounds,
    mixing_params=has("mixing_params"),
)

reads([ScaleToBounds])
reads([gplvm.PointLatentVariable, gplvm.MAPLatentVariable], X_init=at("X"))
reads([gplvm.VariationalLatentVariable], X_init=at("q_mu"))


@infers(models.IndependentModelList)
def _model_list(several: nn.Module) -> Call:
    return Call(tuple(children_of("models")(several)), {})
