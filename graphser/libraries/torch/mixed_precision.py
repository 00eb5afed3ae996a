"""What accelerate's `prepare` leaves on a model. None of accelerate's classes shows it, so it is here."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphser.rules import on_save


class MixedPrecisionForward:
    """Runs a `forward` under autocast and gives its outputs in single precision, as accelerate has it run.

    It takes the place of accelerate's closures, which would tie a file to the source of two libraries.
    Files name this class and its attributes.
    """

    def __init__(self, forward: Callable[..., Any], autocast: torch.autocast) -> None:
        self.forward = forward
        self.device_type = autocast.device
        self.dtype = autocast.fast_dtype
        self.enabled = autocast._enabled
        self.cache_enabled = autocast._cache_enabled

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, and for accelerate's `unwrap_model`."""
        return self.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import convert_to_fp32

        with torch.autocast(self.device_type, self.dtype, self.enabled, self.cache_enabled):
            outputs = self.forward(*args, **kwargs)
        return convert_to_fp32(outputs)


@on_save(nn.Module)
def store_prepared_model(module: nn.Module, state: dict[str, Any]) -> None:
    # The mark is that of one run. With it, the next run's `prepare` would leave the model as it is.
    if state.pop("_is_accelerate_prepared", False) and "_original_forward" in state:
        autocast = _autocast_around(state.get("forward"))
        if autocast is not None:
            state["forward"] = MixedPrecisionForward(state["_original_forward"], autocast)


def _autocast_around(forward: Any) -> torch.autocast | None:
    """Find the context in `convert_outputs_to_fp32(autocast(forward))`, if that is what a forward is."""
    function = getattr(forward, "__func__", forward)
    converter = getattr(function, "__wrapped__", None)
    if type(converter).__module__ != "accelerate.utils.operations":
        return None
    variables = inspect.getclosurevars(vars(converter)["model_forward"]).nonlocals
    return next((value for value in variables.values() if isinstance(value, torch.autocast)), None)
