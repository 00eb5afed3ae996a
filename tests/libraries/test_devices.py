"""What was saved on one GPU works on another, or on none."""

import warnings
from unittest import mock

import pytest
import torch
from crafting import Craft
from helpers import roundtrip
from simulated_gpu import needs_cuda
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import graphser
from graphser._core.values.tensors import _generator_device
from graphser.graph import TensorRef
from graphser.libraries.torch import devices


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)


# RNNs.


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}, {"override": {"": {"hidden_size": 5}}}])
def test_an_rnn_is_flattened_with_its_final_weights(monkeypatch, options):
    data = graphser.dumps(nn.GRU(4, 3))
    flattened = {}
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda rnn: flattened.update({rnn: rnn._flat_weights})
    )
    with warnings.catch_warnings(action="ignore"):  # of the newly initialised weights
        loaded = graphser.loads(data, **options)
    assert list(map(id, flattened[loaded])) == list(map(id, loaded.parameters()))


@needs_cuda
@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
def test_cudnn_takes_the_weights_as_they_are(saved_on, bias):
    rnn = nn.LSTM(4, 3, num_layers=2, bias=bias).to(saved_on)
    loaded = roundtrip(rnn, device="cuda", dtype=torch.float64)
    x = torch.rand(5, 2, 4, dtype=torch.float64, device="cuda")
    assert torch.equal(loaded(x)[0], rnn.to("cuda", torch.float64)(x)[0])


# Parallel wrappers.


class Forwarding(nn.DataParallel):
    def extra_repr(self):
        return "a subclass that leaves forward alone"


def as_if_on_gpus(cls, device_ids, output_device, home):
    wrapper = cls(nn.Linear(2, 3)).cpu()
    vars(wrapper).update(dim=0, device_ids=device_ids, output_device=output_device, src_device_obj=home)
    return wrapper


@pytest.mark.parametrize("cls", [nn.DataParallel, Forwarding])
def test_data_parallel_from_gpus_runs_on_the_cpu(cls):
    wrapper = as_if_on_gpus(cls, [2, 3], 2, torch.device("cuda", 2))
    x = torch.rand(4, 2)
    assert torch.equal(roundtrip(nn.Sequential(wrapper), trust=[Forwarding])(x), wrapper.module(x))


@pytest.mark.parametrize(
    ("saved_ids", "saved_output", "home", "ids", "output"),
    [
        ([0, 1], 1, 0, [0, 1], 1),
        ([0, 1], 0, 1, [1, 0], 1),
        ([0, 1, 2, 3], 3, 0, [0, 1], 0),
        ([2, 3], 2, 0, [0], 0),
        ([0], 0, 1, [1], 1),
    ],
)
def test_data_parallel_follows_the_load(request, saved_ids, saved_output, home, ids, output):
    wrapper = as_if_on_gpus(nn.DataParallel, saved_ids, saved_output, torch.device("cuda", home))
    request.getfixturevalue("two_gpus")
    devices.choose_replica_devices(wrapper)
    assert (wrapper.device_ids, wrapper.output_device) == (ids, output)


@needs_cuda
def test_data_parallel_runs_on_the_last_gpu():
    model = nn.Sequential(nn.DataParallel(nn.Linear(2, 3))).cuda()
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.rand(8, 2)
    output = roundtrip(model, device=last)(x)
    assert output.device == last
    torch.testing.assert_close(output.cpu(), model(x).cpu())


def test_a_nested_ddp_does_not_send_inputs_to_the_savers_gpu():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp = DistributedDataParallel(nn.Linear(2, 3))
        vars(ddp).update(device_ids=[0], output_device=0, device_type="cuda", device=torch.device("cuda", 0))
        x = torch.rand(4, 2)
        assert torch.equal(roundtrip(nn.Sequential(ddp), trust=["torch"])(x), ddp.module(x))
    finally:
        torch.distributed.destroy_process_group()

    ddp.device = torch.device("cuda", 3)  # as a load on that rank leaves it
    devices.follow_own_device(ddp)
    assert (ddp.device_ids, ddp.output_device) == ([3], 3)


# Generators.


def file_of_cuda_generator(seed, offset):
    craft = Craft(torch.tensor([seed, offset]).view(torch.uint8))
    return craft.file(craft.value("generator", "cuda:0", TensorRef(0)))


def test_without_a_gpu_generators_that_differed_still_do():
    def draw(seed, offset):
        no_gpu = mock.patch("torch.accelerator.current_accelerator", return_value=None)
        with no_gpu, pytest.warns(UserWarning, match="saved on cuda:0, which is absent"):
            generator = graphser.loads(file_of_cuda_generator(seed, offset))
        return torch.rand((), generator=generator).item()

    assert draw(1, 0) == draw(1, 0)
    assert len({draw(1, 0), draw(2, 0), draw(1, 4)}) == 3


@pytest.mark.parametrize(
    ("saved", "of_load", "chosen"),
    [
        ("cuda:1", "cpu", "cuda:1"),
        ("cuda:1", "cuda:0", "cuda:0"),
        ("cuda:5", "cpu", "cuda"),
        ("cuda", "cpu", "cuda"),
        ("cpu", "cuda:0", "cpu"),
        ("mps:0", "cuda:0", "None"),
    ],
)
def test_a_generator_keeps_its_type_of_device(two_gpus, saved, of_load, chosen):
    assert str(_generator_device(torch.device(saved), torch.device(of_load))) == chosen


@needs_cuda
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_cuda_generator_draws_on(device):
    generator = torch.Generator("cuda").manual_seed(3)
    torch.rand(5, device="cuda", generator=generator)
    loaded = roundtrip(generator, device=device)
    assert torch.equal(*(torch.rand(5, device="cuda", generator=each) for each in (loaded, generator)))
