"""Scripts for transformers and PEFT models: short for a live one, and member by member for a file."""

import io
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import graphser

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.tensor([[1, 2, 3]])
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def pretrained(model, folder, **options):
    model.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder, **options)
    for parameter in loaded.parameters():  # mapped weights are not aligned, and then MKL rounds otherwise
        parameter.data = parameter.data.clone()
    return loaded


def llama(folder, **options):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=8)
    return pretrained(transformers.LlamaForCausalLM(config), folder, **options)


def bert(folder):
    config = transformers.BertConfig(**SIZES, intermediate_size=8)
    return pretrained(transformers.BertForMaskedLM(config), folder)


def mixture_of_experts(folder):
    config = transformers.MixtralConfig(**SIZES, intermediate_size=8, num_key_value_heads=2)
    return pretrained(transformers.MixtralForCausalLM(config), folder)


def edited(folder):
    model = llama(folder)
    model.resize_token_embeddings(24)
    model.config.rms_norm_eps = 0.5  # too late for the layers
    model.generation_config.repetition_penalty = 1.5
    return model


def with_lora(folder):
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(folder, dtype=torch.bfloat16), config).eval()


def results(model):
    output = model(TOKENS, output_hidden_states=True)
    trains = {key: parameter.requires_grad for key, parameter in model.named_parameters()}
    return output.logits, output.hidden_states, trains


def settings(model):
    return model.config.to_dict(), model.can_generate() and model.generation_config.to_dict()


@pytest.mark.parametrize("build", [llama, bert, mixture_of_experts, edited, with_lora])
def test_live_and_stored(build, tmp_path):
    model = build(tmp_path)
    expected = results(model)  # which leaves hooks on it
    short = graphser.to_python(model)
    assert "blank(" not in short and "instance(" not in short and len(short.splitlines()) < 60
    for source in (short, graphser.to_python(io.BytesIO(graphser.dumps(model)))):
        exec(source, script := {})
        script["model"].load_state_dict(model.state_dict())
        torch.testing.assert_close(results(script["model"]), expected, rtol=0, atol=0)
        assert settings(script["model"]) == settings(model)


def test_a_config_whose_constructor_resets_those_inside_it():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes | {"vocab_size": 20}, vision_config=sizes)
    model = transformers.CLIPModel(config)
    model.set_attn_implementation({"text_config": "eager"})
    exec(graphser.to_python(model), script := {})
    built = script["model"]
    assert built.text_model.config._attn_implementation == "eager"
    assert built.vision_model.config._attn_implementation == "sdpa"


IN_A_NEW_PROCESS = """
import sys, torch, graphser
source = graphser.to_python("model.gser")
assert "transformers" not in sys.modules
exec(source)
model.load_state_dict(graphser.state_dict("model.gser"))
torch.save(model(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states, "states.pt")
"""


def test_a_file_is_written_without_importing_and_runs_in_a_new_process(tmp_path):
    model = llama(tmp_path)
    graphser.save(model, tmp_path / "model.gser")
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "states.pt"), results(model)[1])
