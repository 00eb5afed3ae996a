"""Chooses the device of a rank, which has to suit the backend of the default process group."""

import os

import torch
import torch.distributed as dist

_CPU_BACKENDS = "gloo", "mpi"  # they list GPUs too, but lack collectives there or need a special build


def backends() -> dict[str, str]:
    """Return the group's backend for each type of device that it serves, such as `{"cuda": "nccl"}`."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def group_device_type() -> str:
    """Return the type of device that the group is made for: "cuda" under NCCL, and "cpu" under gloo."""
    for device_type, backend in backends().items():
        if backend not in _CPU_BACKENDS and _is_accelerator(device_type):
            return device_type
    return "cpu"


def select_device(device_type: str, in_use: torch.device | None) -> None:
    """Make this rank's device the current one, if `device_type` is the accelerator's.

    NCCL sends objects through the current device, and fails if ranks share one. The choice has to outlast the
    call: FSDP works on the current device, and `DeviceMesh` selects none once a collective has started CUDA.

    Args:
        device_type: The type of device that the rank is going to use.
        in_use: Where the caller has put the model, or wants it.
    """
    if not _is_accelerator(device_type):
        return
    count = torch.accelerator.device_count()
    bound = dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
    for device in (bound, in_use):
        if device is not None and device.type == device_type and device.index in range(count):
            torch.accelerator.set_device_index(device.index)
            return
    # The rest is as `DeviceMesh` does it: a process that has used the accelerator has made its choice.
    if not torch.get_device_module(device_type).is_initialized():
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        torch.accelerator.set_device_index(local_rank % count)


def _is_accelerator(device_type: str) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device_type
