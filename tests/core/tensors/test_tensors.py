import io

import numpy as np
import pytest
import safetensors.torch
import torch
import zoo
from helpers import assert_same_tensor, roundtrip
from torch import nn

import graphser

DTYPES = sorted(
    {
        value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
    }
    | {
        torch.bool,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.uint16,
        torch.uint64,
    },
    key=str,
)


def grid(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def checked(value):
    """Round trip, with safetensors as the judge of the file, and the same bytes the second time."""
    data = graphser.dumps(value)
    safetensors.deserialize(data)
    loaded = graphser.loads(data)
    assert graphser.dumps(loaded) == data
    return loaded


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_every_bit(dtype):
    raw = torch.randint(0, 2 if dtype is torch.bool else 256, (6, 48), dtype=torch.uint8)
    tensor = raw.view(dtype)
    odd, loaded = checked([torch.ones(3, dtype=torch.uint8), tensor])
    assert loaded.dtype == dtype and torch.equal(loaded.view(torch.uint8), raw)
    assert torch.equal(checked(tensor.t()).t().view(torch.uint8), raw)


def test_nan_payloads():
    payloads = torch.tensor([0x7FC00001, 0x7F800001, -1, -(2**31)], dtype=torch.int32)
    assert torch.equal(checked(payloads.view(torch.float32)[::2]).view(torch.int32), payloads[::2])


SHAPES = {
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.empty(0, 3),
    "empty_transposed": lambda: torch.empty(0, 3).t(),
    "expanded": lambda: grid(3, 1).expand(2, 3, 1000),
    "transposed": lambda: grid(3, 4).t(),
    "permuted_and_expanded": lambda: grid(2, 3, 1).permute(1, 2, 0).expand(3, 5, 2),
    "channels_last": lambda: grid(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "channels_last_1x1": lambda: grid(2, 3, 1, 1).to(memory_format=torch.channels_last),
    "windows": lambda: grid(20).unfold(0, 5, 1),
    "conjugated": lambda: torch.complex(grid(2, 3), grid(2, 3) + 1).conj().t(),
    "meta": lambda: torch.empty(10**6, 10**5, device="meta").t(),
    "leaf_with_grad": lambda: grid(3).requires_grad_(),
    "large_transposed": lambda: torch.randn(1100, 2100).t(),
}


@pytest.mark.parametrize("name", SHAPES)
def test_strides_survive(name):
    tensor = SHAPES[name]()
    loaded = checked(tensor)
    assert_same_tensor(loaded, tensor)
    assert (loaded.stride(), loaded.is_conj()) == (tensor.stride(), tensor.is_conj())


def test_negative_bit():
    tensor = torch.complex(grid(4), grid(4) + 1).conj().imag
    assert tensor.is_neg()
    assert torch.equal(checked(tensor), -grid(4) - 1)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc", "uncoalesced"])
def test_sparse(layout):
    if layout == "uncoalesced":
        tensor = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,))
    else:
        blocks = {"blocksize": (2, 2)} if layout[0] == "b" else {}
        tensor = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    assert_same_tensor(checked(tensor), tensor)
    assert roundtrip(tensor, dtype=torch.float64).dtype == torch.float64
    if tensor.is_sparse:
        assert checked(nn.Parameter(tensor)).is_coalesced() == tensor.is_coalesced()


@pytest.mark.filterwarnings("ignore")
def test_quantized():
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    for tensor in (
        torch.quantize_per_tensor(grid(2, 3), 0.1, 3, torch.quint8),
        torch.quantize_per_channel(grid(2, 3), scales, zeros, 0, torch.qint8),
    ):
        assert torch.equal(checked(tensor), tensor)


def test_attributes_on_a_parameter():
    model = nn.Linear(2, 2)
    model.weight.lr_scale, model.weight.partner = 0.5, model.bias
    model.bias.partner = model.weight
    loaded = checked(model)
    assert loaded.weight.lr_scale == 0.5
    assert loaded.weight.partner is loaded.bias and loaded.bias.partner is loaded.weight
    assert set(safetensors.torch.load(graphser.dumps(model))) == {"weight", "bias"}


@pytest.mark.parametrize(
    "pick",
    [
        lambda big: [big[500:510]],
        lambda big: [big[::100_000]],
        lambda big: [big[:10], big[-10:]],
        lambda big: [big.view(10, -1)[:, 0], big.view(10, -1)[:, 1]],
    ],
)
def test_slices_leave_their_storage_behind(pick):
    slices = pick(grid(10**6))
    assert len(graphser.dumps(slices)) < 1000
    assert all(torch.equal(a, b) for a, b in zip(checked(slices), slices, strict=True))


def test_shared_storage_is_written_once_and_stays_shared():
    base = grid(100, 100)
    saved = [base[10:].t(), base[:50, 3], base.view(torch.uint8)[2, 1:], base[5].numpy(), base]
    assert len(graphser.dumps(saved)) < 1.1 * base.nbytes
    for count in (4, 5):
        loaded = checked(saved[:count])
        assert all((a == b).all() for a, b in zip(loaded, saved))
        loaded[1].fill_(-1)
        assert loaded[0][3, 0] == loaded[3][3] == -1


def test_neighbours_come_back_in_one_storage():
    first, second = checked(list(grid(10).split([4, 6])))
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    assert torch.equal(torch.cat([first, second]), grid(10))


def test_tensors_stay_ordinary(tmp_path):
    model = nn.Linear(1024, 1024)
    graphser.save(model, tmp_path / "m.gser")
    for weight in (model.weight, graphser.load(tmp_path / "m.gser").weight):
        assert weight.untyped_storage().resizable() and weight.untyped_storage().nbytes() == weight.nbytes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_safetensors_alone_reads_the_weights(layout, tmp_path):
    model = zoo.trained_resnet().to(memory_format=layout)
    graphser.save(model, tmp_path / "m.gser")
    other = zoo.ResNet([4, 8], 5)
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "m.gser"))
    assert all(torch.equal(other.state_dict()[key], value) for key, value in model.state_dict().items())


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}])
def test_many_chunks_on_the_direct_and_the_plain_path(options, tmp_path, monkeypatch):
    tensors = [torch.randn(5_000_001), torch.randn(7), torch.randn(1 << 20)]
    graphser.save(tensors, tmp_path / "m.gser", durable=False)
    results = [graphser.load(tmp_path / "m.gser", **options)]
    results.append(graphser.load(io.BytesIO((tmp_path / "m.gser").read_bytes()), **options))
    monkeypatch.delattr("os.preadv")
    monkeypatch.delattr("os.posix_fallocate")
    monkeypatch.setattr("graphser._core.tensors.memory.sys.platform", "plain")
    graphser.save(tensors, tmp_path / "m.gser", durable=False)
    results.append(graphser.load(tmp_path / "m.gser", **options))
    for loaded in results:
        assert all(torch.equal(a, b.to(**options)) for a, b in zip(loaded, tensors, strict=True))
