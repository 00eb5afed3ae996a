"""What torch's modules need to run on the device of a load, which may not be the one that they were saved on.

A stored `torch.device` follows the load by itself. The indices that the parallel wrappers keep do not.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from graphser.libraries.torch.state import alias_weights
from graphser.rules import incidental, on_load

_WITHOUT_REPLICAS = "cpu", "meta", "mps"


@on_load(nn.RNNBase)
@incidental
def flatten_weights(module: nn.RNNBase) -> None:
    """Lay the weights in one buffer as `to` does, or cuDNN copies them at each call. Only a GPU needs it."""
    alias_weights(module)
    if not any(map(_is_from_another_process, module._flat_weights)):
        type(module).flatten_parameters(module)  # the class's method, which no stored attribute can replace


def _is_from_another_process(weight: Any) -> bool:
    """Tell GPU memory that came with a `portable` model. Its sender shares it, so it has to stay in place."""
    return isinstance(weight, Tensor) and weight.is_cuda and not weight.untyped_storage().resizable()


@on_load(nn.DataParallel)
@incidental
def choose_replica_devices(module: nn.DataParallel[Any]) -> None:
    """Put the device of the weights first, as `forward` demands, and drop those that this machine lacks."""
    has_own_forward = type(module).forward is not nn.DataParallel.forward
    if has_own_forward or not module.device_ids:
        return
    home = vars(module).get("src_device_obj")
    if home is None or home.type in _WITHOUT_REPLICAS:
        module.device_ids = []  # so that it calls its module directly
        return
    saved_home = module.device_ids[0]
    swapped = {saved_home: home.index, home.index: saved_home}
    wanted = [swapped.get(index, index) for index in module.device_ids]
    module.device_ids = [index for index in wanted if index < torch.accelerator.device_count()]
    output = swapped.get(module.output_device, module.output_device)
    module.output_device = output if output < torch.accelerator.device_count() else home.index


def follow_own_device(module: DistributedDataParallel) -> None:
    """Send the inputs to this rank's device, and not to that of the rank which saved."""
    index = module.device.index
    module.device_type = module.device.type
    if module.device_ids:
        module.device_ids = None if index is None else [index]
        module.output_device = index
