"""transformers and diffusers models come back by a constructor that is inferred from their config."""

import re
from pathlib import Path

import diffusers
import format_one
import pytest
import torch
import transformers
import zoo
from helpers import assert_same, graph_of, roundtrip, run_code
from transformers import BertConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = torch.tensor([[1, 2, 3]])


def classifier():
    return zoo.nudge(BertForSequenceClassification(BertConfig(vocab_size=20, **SMALL))).eval()


def without_calls(model):
    """The graph of a model as release 1 stored it."""
    graph = graph_of(model)
    graph.fingerprints = {}
    for node in graph.nodes.values():
        if node.cls.startswith("transformers."):
            node.origin, node.args = "assembled", ()
    return graph


def recorded(build):
    with graphser.GraphManager():
        return build()


@pytest.mark.parametrize(
    ("build", "store"),
    [(classifier, graph_of), (classifier, without_calls), (lambda: recorded(classifier), graph_of)],
)
def test_a_new_head_on_the_saved_body(build, store):
    model = build()
    with pytest.warns(UserWarning, match="^override: [^:]*: classifier.weight, classifier.bias.$"):
        loaded = graphser.load(store(model), trust=["transformers"], override={"": {"num_labels": 5}})
    assert loaded(TOKENS, labels=torch.tensor([4])).logits.shape == (1, 5)
    assert loaded.config.num_labels == 5 and loaded.bert.encoder.config is loaded.config
    torch.testing.assert_close(loaded.bert.state_dict(), model.bert.state_dict(), rtol=0, atol=0)
    assert_same(roundtrip(loaded, trust=["transformers"]), loaded)


def test_a_setting_reaches_every_layer_and_a_mistaken_one_is_explained():
    loaded = roundtrip(classifier(), trust=["transformers"], override={"": {"hidden_dropout_prob": 0.3}})
    assert loaded.bert.encoder.layer[1].output.dropout.p == loaded.dropout.p == 0.3
    with pytest.raises(graphser.RestoreError, match="Did you mean 'num_labels'"):
        roundtrip(classifier(), trust=["transformers"], override={"": {"num_label": 5}})


def test_hidden_states_in_a_new_process_also_from_a_file_of_release_1(tmp_path):
    graphser.save(classifier(), tmp_path / "bert.gser")
    code = """
        import sys, torch, graphser
        for path in sys.argv[1:]:
            model = graphser.load(path, trust=["transformers"])
            print(len(model(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states))
    """
    assert run_code(code, tmp_path / "bert.gser", format_one.FOLDER / "gpt2.gser").split() == ["3", "3"]


def test_a_pretrained_model_needs_trust_in_transformers_alone(tmp_path):
    LlamaForCausalLM(LlamaConfig(vocab_size=20, **SMALL)).save_pretrained(tmp_path)
    model = LlamaForCausalLM.from_pretrained(tmp_path)
    graph = graph_of(model)
    assert graph.nodes[""].origin == "inferred"
    assert all(name.startswith("transformers.") for name in graph.untrusted)
    assert torch.equal(graphser.load(graph, trust=["transformers"])(TOKENS).logits, model(TOKENS).logits)


def test_layers_that_were_cut_off_stay_so_under_changed_code():
    model = classifier()
    del model.bert.encoder.layer[1], model.bert.pooler
    graph = graph_of(model)
    graph.fingerprints = {name: each._replace(digest="other") for name, each in graph.fingerprints.items()}
    assert_same(graphser.load(graph, trust=["transformers"]), model)


@pytest.fixture
def requests(monkeypatch):
    """Note each attempt to fetch code, and make none."""
    made = []

    def refuse(name, *args, **kwargs):
        made.append(name)
        raise OSError("not in a test")

    monkeypatch.setattr(transformers.modeling_utils, "lazy_import_flash_attention", refuse)
    monkeypatch.setattr(transformers.models.auto.auto_factory, "resolve_trust_remote_code", refuse)
    return made


@pytest.mark.parametrize("override", [None, {"": {"rms_norm_eps": 0.1}}])
def test_the_attention_that_a_file_names_is_not_fetched(requests, override):
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, **SMALL))
    model.config._attn_implementation = "example/attention"
    loaded = roundtrip(model, trust=["transformers"], override=override)
    assert requests == [] and loaded.config._attn_implementation == "example/attention"
    with pytest.raises(OSError):
        LlamaForCausalLM(loaded.config)
    assert requests == ["example/attention"]


def test_nor_is_the_code_that_an_inner_config_maps_to(requests):
    parts = [BertConfig(vocab_size=20, **SMALL) for _ in range(2)]
    model = transformers.EncoderDecoderModel(
        transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    )
    model.config.encoder.auto_map = {"AutoModel": "example/repository--module.Model"}
    assert_same(roundtrip(model, trust=["transformers"]), model)
    assert requests == []
    with pytest.raises(OSError):
        transformers.EncoderDecoderModel(model.config)


FETCHES = re.compile(
    r"from_pretrained|get_kernel$|load_\w*kernels?$|download|create_model|create_timm|import_module"
)
REVIEWED = {
    "modeling_mra": "it calls get_kernel, at which the guard stops it",
    "modeling_rwkv": "likewise",
    "modeling_yoso": "likewise",
    "modeling_timm_backbone": "the guard refuses all but a plain name",
    "modeling_timm_wrapper": "likewise",
    "ltx2_diffusion_decoder": "an attention processor that only the user sets, and no model's constructor",
}


def test_the_constructors_that_fetch_something_are_those_that_were_reviewed():
    files = [
        *(Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"),
        *(Path(diffusers.__file__).parent / "models").rglob("*.py"),
    ]
    fetching = set()
    for path in files:
        for body in re.findall(r"^    def __init__\(.*?(?=^    def |^\S|\Z)", path.read_text(), re.M | re.S):
            calls = re.findall(r"^[^#\"`\n]*?([\w.]+)\(", body, re.M)
            fetching.update(path.stem for call in calls if FETCHES.search(call))
    assert fetching == set(REVIEWED)


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return diffusers.UNet2DModel(
        8, layers_per_block=1, norm_num_groups=2, attention_head_dim=2, **blocks
    ).eval()


def test_a_diffusers_model():
    model = unet()
    node = graph_of(model).nodes[""]
    assert (node.origin, node.kwargs["sample_size"]) == ("inferred", 8)
    assert_same(roundtrip(model, trust=["diffusers"]), model)
    with pytest.warns(UserWarning, match="^override: [^:]*: conv_out.weight, conv_out.bias.$"):
        loaded = roundtrip(model, trust=["diffusers"], override={"": {"out_channels": 5}})
    assert loaded(zoo.data(1, 3, 8, 8), 1).sample.shape == (1, 5, 8, 8) and loaded.config.out_channels == 5
    assert torch.equal(loaded.conv_in.weight, model.conv_in.weight)


def test_a_route_to_a_download_that_no_setting_shows_is_stopped(monkeypatch):
    made = []
    monkeypatch.setattr(
        transformers.integrations.hub_kernels, "get_kernel", lambda *a, **k: made.append(a) or 1 / 0
    )
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, **SMALL))
    model.config.alias = "example/attention"
    model.config.attribute_map = {"_attn_implementation": "alias"}
    assert_same(roundtrip(model, trust=["transformers"]), model)
    with pytest.raises(graphser.RestoreError, match="makes the constructor fetch something"):
        roundtrip(model, trust=["transformers"], override={"": {"rms_norm_eps": 0.1}})
    assert made == []
    with pytest.raises(Exception, match="division by zero"):
        LlamaForCausalLM(model.config)


@pytest.mark.parametrize("build", [lambda make: make(), recorded])
def test_edits_outlive_an_override(build):
    model = build(classifier)
    model.resize_token_embeddings(30, mean_resizing=False)
    model.config.id2label = {0: "no", 1: "yes"}
    del model.bert.encoder.layer[1]
    loaded = roundtrip(model, trust=["transformers"], override={"": {"hidden_dropout_prob": 0.3}})
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.config.vocab_size, loaded.config.id2label[1], loaded.dropout.p) == (30, "yes", 0.3)
    assert loaded.bert.encoder.config is loaded.config


def test_new_layers_give_their_hidden_states_too():
    model = classifier()
    model(TOKENS, output_hidden_states=True)
    with pytest.warns(UserWarning, match="newly initialised: bert.encoder.layer.2"):
        loaded = roundtrip(model, trust=["transformers"], override={"": {"num_hidden_layers": 3}})
    assert len(loaded(TOKENS, output_hidden_states=True).hidden_states) == 4


def test_a_head_that_was_replaced_by_hand_is_not_passed_over_in_silence():
    model = classifier()
    model.classifier = torch.nn.Linear(8, 7)
    with pytest.warns(
        UserWarning, match="num_labels is what the module was built with.*classifier.out_features"
    ):
        roundtrip(model, trust=["transformers"], override={"": {"num_labels": 2}})
    model.classifier = torch.nn.Sequential(model.classifier)
    with pytest.warns(UserWarning, match="now as the constructor makes them: classifier."):
        roundtrip(model, trust=["transformers"], override={"": {"num_labels": 5}})


def test_a_pooler_can_be_added():
    model = transformers.BertModel(BertConfig(vocab_size=20, **SMALL), add_pooling_layer=False)
    with pytest.warns(UserWarning, match="newly initialised: pooler.dense.weight"):
        assert roundtrip(model, trust=["transformers"], override={"": {"add_pooling_layer": True}}).pooler
