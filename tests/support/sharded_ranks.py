"""The ranks for test_distributed.py. They are forked from one process, so that torch is imported once."""

import datetime
import json
import os
import resource
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import graphser
from graphser.distributed import load, save

X = torch.rand(6, 5, generator=torch.Generator().manual_seed(1))
CHECKS = {}


def network():
    """It has tied weights, sizes that 2 and 3 do not divide, and a layer with fewer rows than ranks."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(n, 7), nn.BatchNorm1d(7), nn.Tanh()) for n in (5, 7)]
    model = nn.Sequential(*blocks, nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[3].weight = model[2].weight
    return model


def sharded(model, **options):
    for unit in (model[0], model[1], model):
        fully_shard(unit, **options)
    return model


def step(model, optimizer, x=X):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def whole(model):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in model.state_dict().items()}


def outputs(model):
    with torch.no_grad():
        return model(X)


def record(name, values):
    if not dist.get_rank():
        graphser.save(values, f"{name}.gser")


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def on(count):
    def register(check):
        CHECKS.setdefault(count, []).append(check)
        return check

    return register


@on(2)
def saving_leaves_the_model_able_to_train(rank):
    with graphser.GraphManager():
        model = sharded(network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step(model, optimizer, X + rank)  # so that the ranks' statistics differ
    scheduler.step()
    record("expected", {"state": whole(model), "outputs": outputs(model.eval())})
    outputs(model)  # leaves the root's parameters gathered
    for epoch in range(2):
        save(model, "model", metadata={"epoch": epoch})
    assert len(list(Path("model").glob("shards-*"))) == 1
    save({"model": model.train(), "optimizer": optimizer, "scheduler": scheduler}, "training")
    step(model, optimizer)
    record("next", whole(model))


@on(2)
def under_ddp_rank_0_writes_a_file(rank):
    model = nn.parallel.DistributedDataParallel(network())
    model(X + rank).sum().backward()
    save(model, "ddp.gser")
    means = [torch.empty(7), torch.empty(7)]
    dist.all_gather(means, model.module[0][1].running_mean)
    loaded = load("ddp.gser")
    assert torch.equal(loaded[0][1].running_mean, means[0]) and not torch.equal(*means)
    if rank:  # and this is no collective
        graphser.save(model, "local.gser")
        assert torch.equal(graphser.load("local.gser")[0][1].running_mean, means[1])


@on(2)
def a_failure_on_one_rank_is_raised_on_all(rank):
    with pytest.raises(graphser.SaveError, match="does not exist"):
        save(network(), "nowhere/ddp.gser")
    model = sharded(network())
    model.log = open(os.devnull) if rank else None  # noqa: SIM115
    with pytest.raises(graphser.SaveError, match="skip=.*log"):
        save(model, "refused")
    with pytest.raises(graphser.SaveError, match="different models"):
        save(fully_shard(nn.Linear(2, 2 + rank)), "refused")
    with pytest.raises(graphser.SaveError, match="not to a URL"):
        save(model, "memory://refused", skip="log")
    with pytest.raises(graphser.SaveError, match="graphser.distributed.save"):
        graphser.save(model, "refused", skip="log")
    assert not os.path.exists("refused")


@on(2)
def precision_groups_and_ignored_parameters_are_kept(rank):
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model.scale = nn.Parameter(torch.tensor(2.0))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard([model[0], model[1]], mp_policy=policy)
    fully_shard(model, mp_policy=policy, ignored_params={model.scale})
    save(model, "mixed")
    loaded = load("mixed")
    assert outputs(loaded).dtype == torch.bfloat16 and torch.equal(outputs(loaded), outputs(model))
    assert loaded[0]._get_fsdp_state() is loaded[1]._get_fsdp_state()
    assert type(loaded.scale) is nn.Parameter and loaded.scale == 2


@on(2)
def tensor_parallel_models_and_loose_dtensors_are_saved(rank):
    torch.manual_seed(0)
    model = tensor_parallel(nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 2)))
    record("parallel_outputs", [outputs(model) + 0])
    partial = DTensor.from_local(torch.full((2,), rank + 1.0), model[0].weight.device_mesh, [Partial()])
    save({"model": model, "state": model.state_dict(), "sum": partial}, "parallel")


@on(2)
def each_rank_writes_its_part_of_a_large_model(rank):
    model = nn.Sequential(*[nn.Linear(2048, 2048, device="meta") for _ in range(12)])
    for unit in (*model, model):
        fully_shard(unit)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(1)
    save(model, "large")
    sizes = [file.stat().st_size for file in Path("large").glob("*/*")]
    assert len(sizes) == 2 and max(sizes) < 0.51 * 12 * 2048 * 2048 * 4


@on(2)
def a_dying_rank_leaves_the_previous_checkpoint(rank):
    """This ends rank 1, so it comes last."""
    model = sharded(network())
    save(model, "survivor")
    for parameter in model.parameters():
        parameter.detach().zero_()
    if rank:
        os.fsync = lambda descriptor: os._exit(0)  # in the middle of writing its shard
    with pytest.raises(graphser.SaveError, match="died"):
        save(model, "survivor")


@on(1)
@on(3)
def loading_shards_again_and_applies_options(rank):
    expected = graphser.load("expected.gser")
    model = load("model", freeze=True, unlock="4", batchnorm="predict").train()
    assert [isinstance(each, FSDPModule) for each in (model, *model)] == [
        True,
        True,
        True,
        False,
        False,
        False,
    ]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert model[3].weight is model[2].weight
    assert len(model[2].weight.to_local()) == ([3, 3, 1][rank] if dist.get_world_size() == 3 else 7)
    torch.testing.assert_close(whole(model), dict(expected["state"]), rtol=0, atol=0)
    assert torch.equal(outputs(model), expected["outputs"])
    step(model, optimizer)
    changed = [key for key, value in whole(model).items() if not torch.equal(value, expected["state"][key])]
    assert changed == ["4.weight", "4.bias"], changed


@on(1)
@on(3)
def training_resumes(rank):
    loaded = load("training")
    model, optimizer = loaded["model"], loaded["optimizer"]
    assert loaded["scheduler"].optimizer is optimizer
    assert all(isinstance(optimizer.state[p]["exp_avg"], DTensor) for p in model.parameters())
    step(model, optimizer)
    expected = graphser.load("next.gser")
    for key, value in whole(model).items():
        if key not in ("0.0.bias", "1.0.bias"):  # before a batch norm, their gradient is rounding noise
            torch.testing.assert_close(value, expected[key])


@on(3)
def only_dtype_and_override_apply(rank):
    model = load("training", only="model", dtype=torch.float64, override={"model.4": {"out_features": 3}})
    assert model(X.double()).shape == (6, 3)
    assert torch.equal(whole(model)["2.weight"], graphser.load("expected.gser")["state"]["2.weight"].double())


@on(3)
def a_function_shards_otherwise(rank):
    with pytest.raises(graphser.RestoreError, match="Pass shard="):
        load("parallel")
    loaded = load("parallel", shard=lambda saved: tensor_parallel(saved["model"]))
    assert loaded["model"][0].weight.to_local().shape == (4, 5)
    assert loaded["state"]["2.weight"].to_local().shape == (2, 4)
    assert torch.equal(loaded["state"]["2.weight"].full_tensor(), loaded["model"][2].weight.full_tensor())
    torch.testing.assert_close(outputs(loaded["model"]) + 0, graphser.load("parallel_outputs.gser")[0])
    with pytest.raises(graphser.RestoreError, match="replaced modules"):
        load("model", shard=lambda model: fully_shard(nn.SyncBatchNorm.convert_sync_batchnorm(model)))
    with pytest.raises(graphser.RestoreError, match="shard=False"):
        load("model", batchnorm="fold", example_inputs=(X,))
    with pytest.raises(graphser.RestoreError, match="Give the checkpoint's folder"):
        load("model/graph.gser", shard=sharded)
    if rank == 1:  # no collective
        assert type(load("model", shard=False)[2].weight) is nn.Parameter


@on(3)
def the_optimizer_of_an_ordinary_file_follows_the_sharding(rank):
    model = nn.Sequential(*[network()[index] for index in (0, 2, 4)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step(model, optimizer)
    save({"model": model, "optimizer": optimizer}, "whole.gser")
    loaded = load("whole.gser", shard=lambda saved: sharded(saved["model"]))
    step(model, optimizer)
    step(loaded["model"], loaded["optimizer"])
    torch.testing.assert_close(whole(loaded["model"]), dict(model.state_dict()))


@on(3)
def no_rank_holds_a_large_model_when_loading(rank):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = load("large")
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    assert all(parameter.to_local().eq(1).all() for parameter in model.parameters())
    assert (
        sys.platform != "linux" or grown < 0.9 * 12 * 2048 * 2048 * 4
    )  # a third, and the file's mapped pages


@on(3)
def damage_is_raised_on_all(rank):
    if not rank:
        shutil.copytree("model", "flipped")
        shard = sorted(Path("flipped").glob("*/*"))[1]
        shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    dist.barrier()
    with pytest.raises(graphser.FormatError, match="does not match its checksum"):
        load("flipped")


def run(rank, count):
    timeout = datetime.timedelta(seconds=120)
    store = f"file://{Path.cwd()}/store{count}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=timeout)
    for check in CHECKS[count]:
        try:
            check(rank)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        with open("outcomes.jsonl", "a") as file:
            print(json.dumps([count, check.__name__, outcome]), file=file)
        if outcome != "passed":
            break
    os._exit(0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # imports the compiler, once for all ranks
    for count in (2, 1, 3):
        torch.multiprocessing.start_processes(run, (count,), count, start_method="fork")
