"""Quantized layers, what accelerate has prepared or offloaded, and the precision that libraries keep."""

import inspect

import pytest
import torch
from helpers import roundtrip, run_code, trusting_roundtrip
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import graphser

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


QUANTIZED = {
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


def test_dtype_leaves_packed_weights_alone():
    model = QUANTIZED["dynamic"][0]()
    assert torch.equal(trusting_roundtrip(model, dtype="bfloat16")(X), model(X))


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
