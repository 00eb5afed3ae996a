"""GPyTorch's state that is not stored as it is: caches, priors registered by name, and search trees."""

from collections import OrderedDict
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.mlls import InducingPointKernelAddedLossTerm
from gpytorch.mlls.kl_gaussian_added_loss_term import KLGaussianAddedLossTerm
from gpytorch.utils.nearest_neighbors import NNUtil
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D

from graphser._core import TABLES
from graphser.graph.terms import is_dunder
from graphser.libraries.torch.lookups import fault_in_tensor_name
from graphser.rules import Call, checks, costs, incidental, on_change, on_load, on_save

# An exact GP's `prediction_strategy` is more than a cache, so `prediction_strategies.py` sees to it.
_EMPTIED = ("distance_module",)
_DROPPED = (
    "_memoize_cache",
    "_cached_kernel_mat",
    "_cached_kernel_inv_root",
    "_cached_inv_chol_t_inducing_values",
    "_cached_middle_term",
)
_CACHES = frozenset({*_EMPTIED, *_DROPPED})
_RENEWED = InducingPointKernelAddedLossTerm, KLGaussianAddedLossTerm  # by each forward pass
_BUFFERED = "_buffered_"  # GPyTorch's `BUFFERED_PREFIX`


@on_save(gpytorch.Module)
def leave_out_caches(module: gpytorch.Module, state: dict[str, Any]) -> None:
    for name in _CACHES.intersection(state):
        if name in _EMPTIED:
            state[name] = None
        else:
            del state[name]
    if terms := state.get("_added_loss_terms"):
        renewed = {key: None for key, term in terms.items() if type(term) in _RENEWED}
        state["_added_loss_terms"] = _copied(terms) | renewed


def _copied(table: dict[str, Any]) -> dict[str, Any]:
    """Copy one of a module's tables. Older releases of GPyTorch make them `OrderedDict`s."""
    return OrderedDict(table) if type(table) is OrderedDict else dict(table)


@on_change(gpytorch.Module)
def clear_caches(module: gpytorch.Module) -> None:
    leave_out_caches(module, vars(module))


def _looked_up_by(function: Any) -> list[Any]:
    """Given a string, `register_prior` makes a getter and a setter that look it up as an attribute."""
    code = getattr(function, "__code__", None)  # a file can rename a function, but not its code
    if code and code.co_qualname.startswith("Module.register_prior.<locals>"):
        return [cell.cell_contents for cell in function.__closure__ or ()]
    return []


@on_save(gpytorch.Module)
def store_priors_by_name(module: gpytorch.Module, state: dict[str, Any]) -> None:
    """Store the string in place of these two functions, which differ from release to release."""
    for key, (prior, getter, setter) in state.get("_priors", {}).items():
        if (names := _looked_up_by(getter)) and names == _looked_up_by(setter):
            state["_priors"] = state["_priors"] | {key: (prior, names[0], None)}


@on_load(gpytorch.Module)
@incidental
def register_priors_by_name(module: gpytorch.Module) -> None:
    if not (priors := vars(module).get("_priors")):
        return
    priors = vars(module)["_priors"] = _copied(priors)  # nothing else in the file may get at the functions
    for key, (prior, getter, _) in priors.items():
        if isinstance(getter, str):  # on a spare module, because registering also replaces a child
            spare = gpytorch.Module()
            vars(spare).setdefault(getter, None)
            spare.register_prior("by name", prior, getter)
            priors[key] = spare._priors["by name"]


@checks(gpytorch.Module)
def check_priors_name_tensors(module: gpytorch.Module) -> str | None:
    """A live prior has the name in its two functions, and a stored one in place of them."""
    for _, getter, setter in dict(vars(module).get("_priors", {})).values():
        for name in [getter] if isinstance(getter, str) else _looked_up_by(getter) + _looked_up_by(setter):
            if fault := fault_in_tensor_name(module, name):
                return f"a prior of it {fault}"
    return None


@checks(gpytorch.priors.Prior)
def check_buffered_names(prior: gpytorch.priors.Prior) -> str | None:
    """A prior copies its member `_buffered_NAME` to the attribute `NAME` of its base distribution."""
    state = vars(prior)
    for table in (state, *(state.get(key, ()) for key in TABLES)):
        for name in table:
            if _BUFFERED in name and is_dunder(name.replace(_BUFFERED, "")):
                return f"its member {name!r} stands for a dunder attribute. Rename it"
    return None


@costs(GaussHermiteQuadrature1D)
def size_of_companion_matrix(quadrature: GaussHermiteQuadrature1D, call: Call) -> int:
    """NumPy finds the locations as its eigenvalues, which takes a few copies of it."""
    count = call.args[0] if call.args else call.kwargs.get("num_locs")
    return 0 if count is None else 32 * int(count) ** 2


@on_save(NNUtil)
def keep_points_of_index(search: NNUtil, state: dict[str, Any]) -> None:
    """In place of scikit-learn's search trees, store the points that they were built from."""
    if trees := state.get("train_neighbors"):
        state["train_neighbors"] = np.stack([tree._fit_X for tree in trees])


@on_load(NNUtil)
def index_points_again(search: NNUtil) -> None:
    if isinstance(points := vars(search).get("train_neighbors"), np.ndarray):
        search.set_nn_idx(torch.tensor(points, device="cpu").view(*search.batch_shape, *points.shape[1:]))
