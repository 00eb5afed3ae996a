"""accelerate: its wrappers belong to one run, and are taken off. See also `torch/mixed_precision.py`."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import OffloadedWeightsLoader

from graphser.rules import Unstorable, on_save, unwraps


@unwraps(AcceleratedOptimizer)
def inner_optimizer(wrapper: AcceleratedOptimizer) -> Any:
    return wrapper.optimizer


@unwraps(AcceleratedScheduler)
def inner_scheduler(wrapper: AcceleratedScheduler) -> Any:
    return wrapper.scheduler


@on_save(OffloadedWeightsLoader)
def refuse_weights_on_disk(loader: OffloadedWeightsLoader, state: dict[str, Any]) -> None:
    if loader.index.keys() - loader.state_dict.keys():
        raise Unstorable(
            "the model's weights are offloaded to disk, and the file would lack them. Bring them back with "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True), or save before offloading",
            skippable=False,
        )
