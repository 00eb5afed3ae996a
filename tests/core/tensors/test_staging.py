"""Saves from a GPU and loads to one: on a simulated device, and on a real one where there is any."""

import io
import sys
import threading

import pytest
import torch
from helpers import assert_same
from simulated_gpu import needs_cuda, simulated_gpu
from torch import nn

import graphser
from graphser._core.storage import threads
from graphser._core.storage.positional import DescriptorFile
from graphser.graph import CHUNK

FLOATS_PER_CHUNK = CHUNK // 4


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 3)
    with simulated_gpu() as gpu:
        yield gpu


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_cuda)])
def gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated")


def tensors(device="cpu"):
    """Tensors of every layout, in more chunks than there are buffers."""
    torch.manual_seed(0)

    def random(*shape, dtype=torch.float32):
        return (100 * torch.rand(shape)).to(device, dtype)

    shared = random(6, 5)
    pool = random(12)
    return {
        "large": random(9 * FLOATS_PER_CHUNK + 7),
        "transposed": random(1100, 2001).t(),
        "channels_last": random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "column": random(7, 3)[:, 1],
        "expanded": random(3, 1).expand(3, 4),
        "overlapping": [shared, shared[1:3], shared.t()],
        "side_by_side": [pool[:5], pool[5:]],
        "dtypes": [
            random(3, dtype=dtype) for dtype in (torch.bfloat16, torch.int8, torch.bool, torch.cdouble)
        ],
        "scalar": random(),
        "empty": random(0, 3),
        "generator": torch.Generator().manual_seed(1),  # its state stays on the CPU
        "small": [random(n) for n in range(1, 12)],
    }


def assert_on_gpu(loaded, expected):
    """Compare values and strides, and check that they lie on the GPU."""
    if isinstance(expected, dict):
        assert loaded.keys() == expected.keys()
        assert_on_gpu(list(loaded.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(loaded, expected, strict=True):
            assert_on_gpu(*pair)
    elif isinstance(expected, torch.Generator):
        assert torch.equal(loaded.get_state(), expected.get_state())
    else:
        assert loaded.is_cuda and (loaded.dtype, loaded.stride()) == (expected.dtype, expected.stride())
        assert torch.equal(loaded.cpu(), expected)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("staging") / "tensors.gser"
    graphser.save(tensors(), path, durable=False)
    return path


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}, {"mmap": True}, {"only": "large"}])
def test_a_load_to_a_gpu_gives_what_one_to_the_cpu_does(gpu, path, options):
    assert_on_gpu(graphser.load(path, device="cuda", **options), graphser.load(path, **options))


def test_every_kind_of_source_reaches_the_gpu(gpu, path, tmp_path):
    expected = graphser.load(path)
    assert_on_gpu(graphser.loads(path.read_bytes(), device="cuda"), expected)
    assert_on_gpu(graphser.rebuild(tensors(), device="cuda"), expected)
    assert_on_gpu(graphser.rebuild(tensors("cuda"), device="cuda"), expected)

    expected |= {"twin": expected["large"].clone(), "own": torch.rand(5)}
    graphser.save(expected, tmp_path / "tuned.gser", base=path, durable=False)
    assert_on_gpu(graphser.load(tmp_path / "tuned.gser", base=path, device="cuda"), expected)


def test_a_save_from_a_gpu_writes_the_same_bytes(gpu, path, tmp_path):
    on_gpu = tensors("cuda")
    graphser.save(on_gpu, tmp_path / "gpu.gser", durable=False)
    assert (tmp_path / "gpu.gser").read_bytes() == path.read_bytes()

    with open(tmp_path / "stream.gser", "wb") as stream:  # which is not rewritten, so the data is read twice
        graphser.save(on_gpu, stream)
    assert (tmp_path / "stream.gser").read_bytes() == path.read_bytes()


def test_a_save_from_a_gpu_borrows_from_a_base(gpu, path, tmp_path):
    own = torch.rand(FLOATS_PER_CHUNK + 1)
    graphser.save([tensors("cuda"), own.cuda()], tmp_path / "tuned.gser", base=path, durable=False)
    assert (tmp_path / "tuned.gser").stat().st_size < 2 * CHUNK
    assert_same(graphser.load(tmp_path / "tuned.gser", base=path), [graphser.load(path), own])


def test_a_background_save_has_its_copy_when_it_returns(gpu, path, tmp_path):
    on_gpu = tensors("cuda")
    saving = graphser.save_async(on_gpu, tmp_path / "gpu.gser", durable=False)
    on_gpu["large"].zero_()
    on_gpu["small"][-1].zero_()
    saving.result()
    assert (tmp_path / "gpu.gser").read_bytes() == path.read_bytes()


def test_a_load_reads_on_threads_into_few_buffers_and_waits_for_the_last_copy(simulated, path, monkeypatch):
    reads = []
    read_at = DescriptorFile.read_at

    def spy(file, position, buffers):
        reads.append((threading.current_thread(), torch.frombuffer(buffers[0], dtype=torch.uint8).data_ptr()))
        return read_at(file, position, buffers)

    monkeypatch.setattr(DescriptorFile, "read_at", spy)
    large = graphser.load(path, only="large", device="cuda")
    assert not simulated.stream.queue
    assert simulated.bytes_in_background == large.nbytes and simulated.stream.most_queued > 1
    readers, addresses = map(set, zip(*reads))
    assert threading.current_thread() not in readers
    assert addresses == {buffer.data_ptr() for buffer in simulated.pinned}
    assert len(simulated.pinned) == 6 < len(reads)  # for three readers, one waiting job and two copies


def test_a_save_copies_ahead_across_tensors_into_few_buffers(simulated):
    graphser.dumps([torch.rand(100).cuda() for _ in range(20)])
    assert simulated.bytes_in_background == 20 * 400
    assert len(simulated.pinned) == simulated.stream.most_queued == 4


def test_a_damaged_chunk_stops_the_load_with_no_copy_in_flight(simulated, path, tmp_path):
    data = bytearray(path.read_bytes())
    data[7 * CHUNK] ^= 1
    (tmp_path / "damaged.gser").write_bytes(data)
    with pytest.raises(graphser.FormatError, match="'large' does not match its checksum"):
        graphser.load(tmp_path / "damaged.gser", device="cuda")
    assert 0 < simulated.bytes_in_background < 7 * CHUNK and not simulated.stream.queue


def test_the_cpu_does_without_the_staging(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphser._core.tensors.staging", None)  # importing it now fails
    model = nn.Linear(2, 3)
    stream = io.BytesIO()
    graphser.save_async(model, stream).result()
    assert stream.getvalue() == graphser.dumps(model)
    assert_same(graphser.loads(stream.getvalue(), device="cpu", dtype=torch.float64), model.double())


@needs_cuda
def test_a_save_follows_the_kernels_of_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(5 * FLOATS_PER_CHUNK, device="cuda")
        torch.cuda._sleep(200_000_000)
        values.fill_(1)
        assert graphser.loads(graphser.dumps(values)).eq(1).all()


@needs_cuda
def test_a_load_on_a_busy_stream_is_whole_for_any_other(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        large = graphser.load(path, only="large", device="cuda")
    assert torch.equal(large.cpu(), graphser.load(path, only="large"))
