"""GPyTorch's caches, which are left out of a file and cleared after a transform."""

from typing import Any

import gpytorch

from graphser.libraries.rules import on_change, on_load, on_save
from graphser.libraries.torch.state import require_tensor

_EMPTIED = "prediction_strategy", "distance_module"
_DROPPED = (
    "_memoize_cache",
    "_cached_kernel_mat",
    "_cached_kernel_inv_root",
    "_cached_inv_chol_t_inducing_values",
    "_cached_middle_term",
)
_CACHES = frozenset({*_EMPTIED, *_DROPPED})


@on_save(gpytorch.Module)
def leave_out_caches(module: gpytorch.Module, state: dict[str, Any]) -> None:
    for name in _CACHES.intersection(state):
        if name in _EMPTIED:
            state[name] = None
        else:
            del state[name]
    if state.get("_added_loss_terms"):  # each forward pass computes them anew
        state["_added_loss_terms"] = dict.fromkeys(state["_added_loss_terms"])


@on_change(gpytorch.Module)
def clear_caches(module: gpytorch.Module) -> None:
    leave_out_caches(module, vars(module))


@on_load(gpytorch.Module)
def check_priors_name_tensors(module: gpytorch.Module) -> None:
    """`register_prior` makes functions that look a stored string up as an attribute."""
    for _, *functions in vars(module).get("_priors", {}).values():
        for function in functions:
            if getattr(function, "__qualname__", "").startswith("Module.register_prior.<locals>"):
                for cell in function.__closure__ or ():
                    require_tensor(module, cell.cell_contents, "A prior")
