"""What becomes of an exact GP's `prediction_strategy` in a save, a load and a change of the model.

A file holds None, or the `Conditioning` that cannot be computed again. A loaded GP in eval mode gets a
`DeferredStrategy`, since GPyTorch refuses to condition a model that has no strategy at all.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP, exact_prediction_strategies
from gpytorch.priors import Prior
from torch import nn

from graphser._terminal import warn
from graphser.libraries.gpytorch.conditioning import (
    Conditioning,
    build_strategy,
    is_conditioned,
    read_conditioning,
    takes_only_inputs,
)
from graphser.libraries.gpytorch.state import clear_caches
from graphser.rules import (
    OverrideEffects,
    around_override,
    incidental,
    on_change,
    on_fill,
    on_new_values,
    on_save,
)


class DeferredStrategy:
    """Takes the place of a prediction strategy, and builds it when it is first used.

    Building runs the model's `forward`, which a load must not do: it takes time, and may have side effects.
    """

    def __init__(self, model: ExactGP, conditioning: Conditioning | None) -> None:
        vars(self).update(_model=model, _conditioning=conditioning, _built=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a probe for some protocol, which is no use of the strategy
            raise AttributeError(name)
        return getattr(self._build(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._build(), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None  # as GPyTorch's strategies do

    def __reduce__(self) -> tuple[Any, ...]:
        """Give pickle what GPyTorch itself would have here, so that the pickle does not need graphser."""
        if self._conditioning is None:
            return type(None), ()
        strategy = self._build()
        return object.__new__, (type(strategy),), vars(strategy)

    def _build(self) -> Any:
        if self._built is None:
            vars(self)["_built"] = build_strategy(self._model, self._conditioning)
            # A kernel may have cached a tensor with a graph, on which `get_fantasy_model` fails to copy it.
            for module in self._model.modules():
                if isinstance(module, Kernel):
                    clear_caches(module)
            if self._model.prediction_strategy is self:
                self._model.prediction_strategy = self._built
        return self._built


def _state_to_keep(model: ExactGP) -> Any:
    """Return what a model's strategy holds that cannot be computed again, or None."""
    strategy = vars(model).get("prediction_strategy")
    if isinstance(strategy, DeferredStrategy):
        return strategy._conditioning
    if not isinstance(strategy, exact_prediction_strategies.DefaultPredictionStrategy):
        return None
    is_users_class = type(strategy).__module__ != exact_prediction_strategies.__name__
    if is_users_class:  # there is no telling what its attributes mean
        return strategy if is_conditioned(model, strategy) else None
    return read_conditioning(model, strategy)


def _is_mere_cache(model: ExactGP) -> bool:
    """Tell whether the next prediction would make all that a model's strategy holds."""
    strategy = vars(model).get("prediction_strategy")
    if isinstance(strategy, DeferredStrategy):
        kept = strategy._conditioning
    elif not isinstance(strategy, exact_prediction_strategies.DefaultPredictionStrategy):
        return True
    elif is_conditioned(model, strategy):  # asked first, since reading its factors takes time
        return False
    else:
        kept = _state_to_keep(model)
    return kept is None or not (kept.caches or kept.roots)


def _start_afresh(model: ExactGP) -> None:
    """Drop a model's strategy. If it can be built from the model alone, leave that to its first use."""
    state = vars(model)
    has_data = isinstance(state.get("train_inputs"), tuple | list) and state.get("_train_targets") is not None
    can_be_built = has_data and state.get("training") is False and takes_only_inputs(model)
    state["prediction_strategy"] = DeferredStrategy(model, None) if can_be_built else None


@on_save(ExactGP)
def store_conditioning(model: ExactGP, state: dict[str, Any]) -> None:
    if state.get("prediction_strategy") is not None:
        state["prediction_strategy"] = _state_to_keep(model)


@on_fill(ExactGP)
@incidental
def defer_strategy(model: ExactGP) -> None:
    stored = vars(model).get("prediction_strategy", False)
    if stored is None:
        _start_afresh(model)
    elif isinstance(stored, Conditioning):
        vars(model)["prediction_strategy"] = DeferredStrategy(model, stored)


@on_change(ExactGP)
def clear_strategy_unless_conditioned(model: ExactGP) -> None:
    if vars(model).get("prediction_strategy") is not None and _is_mere_cache(model):
        _start_afresh(model)


@on_new_values(ExactGP)
def drop_conditioning(model: ExactGP) -> None:
    """The factors hold only for the hyperparameters and the data that they were computed from."""
    if vars(model).get("prediction_strategy") is None:
        return
    kept = _state_to_keep(model)
    _start_afresh(model)
    if getattr(kept, "has_own_noise", kept is not None):
        warn(
            f"This {type(model).__name__} was conditioned with noise= or made from a variational GP, which "
            "holds only for the hyperparameters that it had then. These have changed, so all its "
            "observations now have the likelihood's noise. Change the model that it was made from, and "
            "condition that again."
        )


@around_override(ExactGP)
@contextlib.contextmanager
def drop_conditioning_if_overridden(model: ExactGP, path: str, effects: OverrideEffects) -> Iterator[None]:
    """Keep the conditioning if only priors and constraints change, and every hyperparameter stays."""
    changes_posterior = any(_changes_posterior(module, effects) for module in model.modules())
    has_new_data = not {"train_inputs", "_train_targets"}.isdisjoint(effects.changed_in(model))
    remarks_before = len(effects.remarks)
    yield
    has_moved_value = len(effects.remarks) > remarks_before
    if has_new_data:
        _start_afresh(model)  # what it was conditioned on is gone with the old data
    elif changes_posterior or has_moved_value:
        drop_conditioning(model)


def _changes_posterior(module: nn.Module, effects: OverrideEffects) -> bool:
    if isinstance(module, Prior | Interval):
        return False
    harmless = "_prior", "_priors", "_constraint", "_constraints"  # as GPyTorch names these and their tables
    return any(not member.endswith(harmless) for member in effects.changed_in(module))
