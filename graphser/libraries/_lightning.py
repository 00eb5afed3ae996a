"""The rules for Lightning, which is published twice: as `lightning` and as `pytorch_lightning`."""

from typing import Any

from graphser.rules import incidental, on_load, on_save, replace_pickling, unwraps

_OF_THE_RUN = "_trainer", "_fabric", "_device_mesh", "_current_fx_name", "_metric_attributes", "_compiler_ctx"
_REDIRECTED = "forward", "training_step", "validation_step", "test_step", "predict_step"


def state_rules(module_class: type, fabric_wrapper: type) -> None:
    replace_pickling(module_class)
    on_save(module_class)(leave_out_the_run)
    on_save(module_class)(leave_out_implied_dtype)
    on_load(module_class)(incidental(imply_dtype))  # a script sets the dtype itself
    unwraps(fabric_wrapper)(lambda wrapper: wrapper.module)


def leave_out_the_run(module: Any, state: dict[str, Any]) -> None:
    """The trainer holds loggers, data and processes, and attaches itself again in the next run."""
    for name in state.keys() & _REDIRECTED:  # a strategy leaves the class's own method on the instance
        if state.get("_compiler_ctx") or getattr(state[name], "__func__", None) is getattr(
            type(module), name
        ):
            del state[name]
    state.update({name: None for name in _OF_THE_RUN if name in state})
    if "_fabric_optimizers" in state:
        state["_fabric_optimizers"] = []


def leave_out_implied_dtype(module: Any, state: dict[str, Any]) -> None:
    """So that `module.dtype` follows the parameters when they are loaded with `dtype=`."""
    if "_dtype" in state and state["_dtype"] == _dtype_of_parameters(module):
        state["_dtype"] = None


def imply_dtype(module: Any) -> None:
    if vars(module).get("_dtype") is None:
        module._dtype = _dtype_of_parameters(module)


def _dtype_of_parameters(module: Any) -> Any:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
