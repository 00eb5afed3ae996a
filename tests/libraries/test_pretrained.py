"""The examples on real weights. They skip where the model hub cannot be reached."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT

import graphser

EXAMPLES = ROOT / "examples"


def need(repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def output_of(example):
    done = subprocess.run([sys.executable, EXAMPLES / example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_resnet18_reloads_and_fine_tunes():
    need("timm/resnet18.a1_in1k")
    output = output_of("resnet18.py")
    assert "new process: True" in output and "moved: ['fc.weight', 'fc.bias']" in output


def test_resnet18_traces_and_all_its_batch_norms_fold(monkeypatch):
    need("timm/resnet18.a1_in1k")
    monkeypatch.syspath_prepend(EXAMPLES)
    from resnet18 import pretrained

    model, x = pretrained(), torch.randn(2, 3, 64, 64)
    data = graphser.dumps(graphser.trace(model, (x,)))
    net = graphser.loads(data, freeze=True, unlock=["fc"])
    assert torch.equal(net(x), model(x))
    assert [name for name, p in net.named_parameters() if p.requires_grad] == ["fc.weight", "fc.bias"]
    options = {"batchnorm": "fold", "example_inputs": (x,)}
    for folded in (graphser.loads(data, **options), graphser.rebuild(model, **options)):
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
        torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)


def test_distilgpt2_reloads():
    pytest.importorskip("transformers")
    need("distilbert/distilgpt2")
    output = output_of("distilgpt2.py")
    assert "new process: True" in output and "embedding: True" in output


def test_lora_on_distilgpt2_is_under_a_megabyte(monkeypatch, tmp_path):
    peft = pytest.importorskip("peft")
    need("distilbert/distilgpt2")
    from transformers import AutoModelForCausalLM

    monkeypatch.syspath_prepend(EXAMPLES)
    from lora_distilgpt2 import NAME, TRUST

    model, tokens = AutoModelForCausalLM.from_pretrained(NAME), torch.tensor([[1, 2, 3]])
    # As transformers maps them the weights are misaligned, which changes how some builds of torch round.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    graphser.save(model, tmp_path / "base.gser", durable=False)
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    graphser.save(model, tmp_path / "tuned.gser", base=tmp_path / "base.gser")
    assert (tmp_path / "tuned.gser").stat().st_size < 1_000_000
    assert torch.equal(
        graphser.load(tmp_path / "tuned.gser", trust=TRUST)(tokens).logits, model(tokens).logits
    )
