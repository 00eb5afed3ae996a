"""Quantized layers, what accelerate has prepared or offloaded, and the precision that libraries keep."""

import inspect

import pytest
import torch
from crafting import Craft
from helpers import roundtrip, run_code, trusting_roundtrip
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import graphser
from graphser.libraries.torch import packing

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(deprecated|reduce_range)")
X = torch.linspace(-1, 1, 32).reshape(2, 4, 4)
INDICES = torch.tensor([[0, 2], [1, 3]])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)
        self.cell = nn.GRUCell(4, 4)

    def forward(self, x):
        return self.cell(self.lstm(x)[0][0])


def embedding(config):
    return quantization.quantize_dynamic(nn.Sequential(nn.EmbeddingBag(4, 4)), {nn.EmbeddingBag: config})


def through_fx():
    model = nn.Sequential(nn.Conv1d(4, 3, 2), nn.ReLU(), nn.Linear(3, 2)).eval()
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(model, mapping, (X,))
    prepared(X)
    return quantize_fx.convert_fx(prepared)


def statically(*layers, x=X, fuse=()):
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    if fuse:
        quantization.fuse_modules(model, fuse, inplace=True)
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    for layer in layers:
        if isinstance(layer, nn.modules.conv._ConvTransposeNd):  # which cannot have a scale for each channel
            layer.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(x)
    return quantization.convert(model)


def convolutions():
    forward = nn.Conv1d(4, 6, 2, stride=2, padding=1, dilation=2, groups=2, bias=False)
    back = nn.ConvTranspose1d(6, 4, 3, stride=2, output_padding=1, groups=2)
    return statically(forward, nn.Hardswish(), back, nn.LayerNorm(6), nn.Linear(6, 2))


def volumes():
    layers = nn.Conv3d(1, 2, (1, 2, 3)), nn.BatchNorm3d(2), nn.ReLU(), nn.ConvTranspose3d(2, 1, 2)
    return statically(*layers, x=X[None, None], fuse=["1", "2", "3"])


QUANTIZED = {
    "static convolutions": (convolutions, X),
    "static, fused, over volumes": (volumes, X[None, None]),
    "dynamic": (lambda: quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2))), X),
    "half": (lambda: quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)), dtype=torch.float16), X),
    "recurrent": (lambda: quantization.quantize_dynamic(Recurrent()), X),
    "8-bit embedding": (lambda: embedding(quantization.float_qparams_weight_only_qconfig), INDICES),
    "4-bit embedding": (lambda: embedding(quantization.float_qparams_weight_only_qconfig_4bit), INDICES),
    "static, through fx": (through_fx, X),
}


def test_quantized_models_give_the_same_outputs_in_a_new_process(tmp_path):
    models = {name: build() for name, (build, _) in QUANTIZED.items()}
    graphser.save(models, tmp_path / "models.gser")
    code = """
        import sys, graphser, test_quantized_and_prepared as tests
        models = graphser.load(sys.argv[1], trust=["torch", tests.Recurrent])
        print({name: model(tests.QUANTIZED[name][1]).tolist() for name, model in models.items()})
    """
    expected = {name: model(QUANTIZED[name][1]).tolist() for name, model in models.items()}
    assert run_code(code, tmp_path / "models.gser").strip() == str(expected)


@pytest.mark.parametrize("name", sorted(QUANTIZED.keys() - {"static, through fx", "recurrent"}))
def test_quantized_layers_need_no_trust(name):
    build, x = QUANTIZED[name]
    model = build()
    assert torch.equal(roundtrip(model)(x), model(x))


def test_a_model_with_observers_goes_on_calibrating():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 2), quantization.DeQuantStub())
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(X)
    loaded = roundtrip(model)
    for each in (model, loaded):
        each(2 * X)
    assert torch.equal(quantization.convert(loaded)(X), quantization.convert(model)(X))


def test_dtype_leaves_packed_weights_alone():
    model = QUANTIZED["dynamic"][0]()
    assert torch.equal(roundtrip(model, dtype="bfloat16")(X), model(X))


@pytest.mark.parametrize("engine", torch.backends.quantized.supported_engines)
def test_each_engine_packs_the_weights_again(engine, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    model = statically(nn.Conv1d(4, 4, 2, groups=2), nn.Linear(3, 2))
    assert torch.equal(roundtrip(model)(X), model(X))


def test_recorded_quantized_layers_survive_an_upgrade(monkeypatch):
    with graphser.GraphManager():
        model = convolutions()
    data = graphser.dumps(model)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert torch.equal(graphser.loads(data)(X), model(X))


def integers(*shape):
    return torch.quantize_per_tensor(torch.ones(shape), 1.0, 0, torch.qint8)


def short_of_scales():
    return torch._empty_per_channel_affine_quantized(
        (3, 2), scales=torch.ones(2), zero_points=torch.zeros(2), axis=0, dtype=torch.quint8
    )


def convolution(**changes):
    settings = {
        "stride": (1, 1),
        "padding": (0, 0),
        "output_padding": (0, 0),
        "dilation": (1, 1),
        "groups": 1,
    }
    return packing.pack_convolution, integers(2, 2, 1, 1), None, *(settings | changes).values(), False


MALFORMED = {
    "stride is out of range": lambda: convolution(stride=(1, 0)),
    "padding is out of range": lambda: convolution(padding=(-1, 0)),
    "dilation is out of range": lambda: convolution(dilation=(1, 2**32)),
    "groups is out of range": lambda: convolution(groups=0),
    "groups do not divide": lambda: convolution(groups=3),
    "groups or direction": lambda: convolution(groups=(1, 1)),
    "padding has wrong axes": lambda: convolution(padding=(0,)),
    "weight is no plain tensor": lambda: (packing.pack_linear, [1.0], None),
    "weight is not dense": lambda: (packing.pack_linear, torch.ones(2, 2, device="meta"), None),
    "weight has a wrong shape": lambda: (packing.pack_linear, torch.ones(2, 2, 0), None),
    "weight is not contiguous": lambda: (packing.pack_linear, torch.ones(1).expand(3, 3), None),
    "bias is of torch.uint8": lambda: (packing.pack_linear, integers(2, 2), torch.ones(2).byte()),
    "bias has a wrong length": lambda: (packing.pack_linear, torch.ones(2, 2), torch.ones(1)),
    "scales are not one for each": lambda: (packing.pack_embedding, short_of_scales()),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_an_engine_gets_no_malformed_layer(fault):
    function, *arguments = MALFORMED[fault]()
    c = Craft(tuple(arguments))
    with pytest.raises(graphser.FormatError, match=fault):
        graphser.loads(c.file(c.call(function, *c.graph.root)))


def test_save_refuses_an_empty_layer_as_load_would():
    with pytest.raises(graphser.SaveError, match="without weights"):
        graphser.dumps(torch.ao.nn.quantized.Linear(0, 2))


def test_an_engine_gets_no_malformed_layer_through_a_constructor():
    c = Craft()
    root = c.node(torch.ao.nn.quantized.Conv2d, 1, 1, 1, dilation=(1, 0), origin="recorded")
    c.graph.versions["torch"] = "1.0"
    with pytest.raises(graphser.FormatError, match="dilation is out of range"):
        graphser.loads(c.file(root))


def test_a_file_can_neither_make_nor_change_a_torchscript_object():
    c = Craft(torch.ones(2, 2))
    with pytest.raises(graphser.FormatError, match="change packed weights"):
        graphser.loads(c.file(c.call(packing.pack_linear, c.graph.root, None, state=(1, "name"))))
    c = Craft()
    with pytest.raises(graphser.UntrustedError, match="torch.ScriptObject"):
        graphser.loads(c.file(c.object(torch.ScriptObject, (1, "name"))))


@pytest.fixture
def accelerate():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(model, optimizer, scheduler):
    optimizer.zero_grad()
    outputs = model(X)
    outputs.square().sum().backward()
    optimizer.step()
    scheduler.step()
    return outputs.dtype, outputs.tolist()


def test_a_prepared_run_goes_on_in_mixed_precision(accelerate):
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    run = accelerator.prepare(model, optimizer, scheduler)
    train(*run)
    loaded = roundtrip(roundtrip(run, trust="torch"), trust="torch")
    assert [train(*loaded) for _ in range(3)] == [train(*run) for _ in range(3)]
    assert type(loaded[1]) is torch.optim.Adam and list(inspect.signature(loaded[0].forward).parameters) == [
        "input"
    ]

    assert isinstance(accelerator.prepare(loaded[1]), accelerate.optimizer.AcceleratedOptimizer)
    in_full_precision = accelerator.unwrap_model(loaded[0], keep_fp32_wrapper=False)
    assert torch.equal(in_full_precision(X), model[0](X))


def test_weights_on_disk_are_refused_and_the_remedy_works(accelerate, tmp_path):
    model = nn.Sequential(nn.Linear(4, 2))
    expected = model(X)
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    with pytest.raises(graphser.SaveError, match="remove_hook_from_module") as caught:
        graphser.dumps(model)
    assert "skip=" not in str(caught.value)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(trusting_roundtrip(model)(X), expected)


def test_weights_that_are_offloaded_to_memory_are_stored(accelerate):
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(4, 2)), execution_device="cpu")
    assert torch.equal(trusting_roundtrip(model)(X), model(X))


def test_a_diffusers_scheduler_keeps_its_precision():
    diffusers = pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler()
    loaded = trusting_roundtrip([scheduler, nn.Linear(2, 2), torch.ones(2)], dtype="bfloat16")
    assert torch.equal(loaded[0].alphas_cumprod, scheduler.alphas_cumprod)
    assert loaded[1].weight.dtype == loaded[2].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["T5", "Llama"])
def test_dtype_converts_what_from_pretrained_converts(family, dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes))
    model.save_pretrained(tmp_path)

    def dtypes(model):
        return {name: each.dtype for name, each in [*model.named_parameters(), *model.named_buffers()]}

    expected = dtypes(type(model).from_pretrained(tmp_path, dtype=dtype))
    assert dtypes(trusting_roundtrip(model, dtype=dtype)) == expected
