"""A rank's device suits the backend, and is selected before the first collective."""

import types

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from simulated_gpu import needs_cuda
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import graphser
from graphser.distributed import devices, load, save


@pytest.fixture
def group(request):
    backend = getattr(request, "param", "gloo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def machine(group, monkeypatch):
    """The group claims to be NCCL's, on four GPUs. `events` lists selected devices and collectives."""
    machine = types.SimpleNamespace(backend="cuda:nccl", has_used_cuda=False, events=[])
    gather = dist.all_gather_object

    def noted_gather(*args, **kwargs):
        machine.events.append("collective")
        gather(*args, **kwargs)

    accelerator = types.SimpleNamespace(
        current_accelerator=lambda check_available: torch.device("cuda"),
        device_count=lambda: 4,
        set_device_index=machine.events.append,
    )
    cuda = types.SimpleNamespace(is_initialized=lambda: machine.has_used_cuda)
    monkeypatch.setattr(
        devices, "torch", types.SimpleNamespace(accelerator=accelerator, get_device_module=lambda kind: cuda)
    )
    monkeypatch.setattr(dist, "get_backend_config", lambda: machine.backend)
    monkeypatch.setattr(dist, "all_gather_object", noted_gather)
    monkeypatch.setenv("LOCAL_RANK", "2")
    return machine


def sharded_layer(device_type):
    return fully_shard(nn.Linear(3, 2), mesh=init_device_mesh(device_type, (1,)))


@pytest.mark.parametrize(
    ("backend", "device_type"),
    [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_the_backend_decides_the_type_of_device(machine, backend, device_type):
    machine.backend = backend
    assert devices.group_device_type() == device_type


def test_the_gpu_is_selected_before_the_first_collective(machine, tmp_path):
    model = nn.Linear(2, 2)
    save(model, tmp_path / "model.gser")
    assert machine.events[:2] == [2, "collective"]
    machine.events.clear()
    assert_same(load(tmp_path / "model.gser"), model)
    assert machine.events == [2, "collective"]


def test_what_the_caller_has_chosen_comes_first(machine, monkeypatch):
    devices.select_device("cuda", torch.device("cuda", 3))
    devices.select_device("cuda", torch.device("cuda", 9))  # absent, which the load reports
    monkeypatch.delenv("LOCAL_RANK")
    monkeypatch.setattr(dist, "get_rank", lambda: 5)
    devices.select_device("cuda", None)
    machine.has_used_cuda = True
    devices.select_device("cuda", None)  # keeps the current one
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    devices.select_device("cuda", torch.device("cuda", 3))
    assert machine.events == [3, 2, 1, 0]


def test_gloo_stays_on_the_cpu_beside_a_gpu(machine, tmp_path):
    machine.backend = "cpu:gloo,cuda:gloo"
    model = sharded_layer("cpu")
    save(model, tmp_path / "checkpoint")
    assert torch.equal(load(tmp_path / "checkpoint").weight.full_tensor(), model.weight.full_tensor())
    assert set(machine.events) == {"collective"}


def test_a_device_that_the_backend_does_not_serve_is_refused(machine, tmp_path):
    save(sharded_layer("cpu"), tmp_path / "checkpoint")
    with pytest.raises(graphser.RestoreError, match="no backend for cpu.*Leave out device="):
        load(tmp_path / "checkpoint", device="cpu")
    with pytest.raises(graphser.RestoreError, match="Cannot use the device 'gpu'"):
        load(tmp_path / "checkpoint", device="gpu")


@needs_cuda
@pytest.mark.parametrize("group", ["nccl"], indirect=True)
def test_under_nccl_everything_comes_back_on_the_gpu(group, tmp_path):
    model = sharded_layer("cuda")
    save({"model": model, "whole": nn.BatchNorm1d(2).cuda()}, tmp_path / "checkpoint")
    loaded = load(tmp_path / "checkpoint")
    x = torch.rand(4, 3, device="cuda")
    assert torch.equal(loaded["model"](x), model(x))
    assert loaded["whole"].running_mean.is_cuda
