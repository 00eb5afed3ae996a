"""Models from libraries that are built on torch and GPyTorch, and torch's own wrappers."""

import contextlib
import copy

import lightning
import pyro
import pytest
import torch
import zoo
from helpers import assert_same, graph_of, roundtrip
from torch import nn

import graphser

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CASES = {}
X, TEST = zoo.X.double(), zoo.TEST.double()
Y = torch.stack([zoo.Y, zoo.Y.sin()], 1).double()
TOKENS = torch.tensor([[1, 2, 3, 4]])
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def case(*trust):
    def register(build):
        CASES[build.__name__] = build, [*trust, __name__]

    return register


def posterior(model, x=TEST):
    out = model.posterior(x)
    return [out.mean, out.variance, *zoo.log_priors(model)]


@case("botorch")
def single_task_after_fitting():
    import botorch
    from botorch.models import transforms
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warp = transforms.ChainedInputTransform(scale=transforms.Normalize(2), warp=transforms.Warp(2, [0, 1]))
    log = transforms.ChainedOutcomeTransform(log=transforms.Log(), scale=transforms.Standardize(1))
    model = botorch.models.SingleTaskGP(X, Y[:, :1], input_transform=warp, outcome_transform=log)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    botorch.fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 2}})
    return model, posterior


@case("botorch")
def multi_output_with_known_noise():
    from botorch.models import SingleTaskGP

    return SingleTaskGP(X, Y, 0.1 * Y), posterior


@case("botorch")
def multi_task():
    from botorch.models import MultiTaskGP

    tasks = (torch.arange(12) % 2)[:, None]
    return MultiTaskGP(torch.cat([X, tasks], 1), Y[:, :1], task_feature=-1), posterior


@case("botorch")
def kronecker_multi_task():
    from botorch.models import KroneckerMultiTaskGP

    return KroneckerMultiTaskGP(X, Y), posterior


@case("botorch")
def model_list():
    from botorch.models import ModelListGP, SingleTaskGP, SingleTaskVariationalGP

    model = ModelListGP(SingleTaskGP(X, Y[:, :1]), SingleTaskGP(X, Y[:, 1:]))
    model.variational = SingleTaskVariationalGP(X, Y[:, :1], inducing_points=4)
    return model, lambda m: [*posterior(m), m.variational.posterior(TEST).variance]


@case("transformers")
def encoder():
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(vocab_size=20, **SMALL))
    return model, lambda m: [m(TOKENS, output_hidden_states=True).hidden_states[-1], m(TOKENS).logits]


def generate(model, inputs=TOKENS):
    return [model.generate(inputs, max_new_tokens=3, do_sample=False)]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=20, pad_token_id=0, **SMALL))


@case("transformers")
def decoder():
    model = llama()
    model.gradient_checkpointing_enable()
    return model, lambda m: [*generate(m), m(TOKENS).logits]


@case("transformers")
def encoder_decoder():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return T5ForConditionalGeneration(config), generate


@case("transformers")
def vision():
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, **SMALL))
    return model, lambda m: [m(zoo.data(1, 3, 8, 8)).logits]


@case("transformers")
def audio():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    convolutions = {
        "conv_dim": [4],
        "conv_stride": [2],
        "conv_kernel": [3],
        "num_conv_pos_embedding_groups": 2,
    }
    return Wav2Vec2ForCTC(Wav2Vec2Config(**convolutions, **SMALL)), lambda m: [m(zoo.data(1, 40)).logits]


@case("transformers")
def speech_to_text():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=8, max_source_positions=10, **both))
    return model, lambda m: generate(m, zoo.data(1, 80, 20))


@case("transformers", "peft")
def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    return get_peft_model(llama(), config), lambda m: [*generate(m), m(TOKENS).logits]


class Lit(lightning.LightningModule):
    def __init__(self, width, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.fc = nn.Linear(width, 1)

    def forward(self, x):
        return self.fc(x) * self.hparams.rate


@case("lightning")
def lightning_module():
    return Lit(3), zoo.forward(zoo.data(2, 3))


@case("pyro")
def pyro_module():
    import pyro.distributions as dist
    from pyro.nn import PyroModule, PyroParam, PyroSample

    model = PyroModule[nn.Sequential](PyroModule[nn.Linear](3, 2))
    model[0].weight = PyroSample(dist.Normal(0.0, 1.0).expand([2, 3]).to_event(2))
    model[0].bias = PyroParam(torch.ones(2), constraint=dist.constraints.positive)

    def probe(m):
        pyro.clear_param_store()
        return [m(zoo.data(2, 3))]

    return model, probe


def outputs(model, probe):
    torch.manual_seed(0)
    return probe(model)


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_exact_after_use(name, record, recwarn):
    build, trust = CASES[name]
    with graphser.GraphManager() if record else contextlib.nullcontext():
        model, probe = build()
    outputs(zoo.nudge(model).eval(), probe)
    expected = outputs(model, probe)
    data = graphser.dumps(model)
    state = torch.get_rng_state()
    loaded = graphser.loads(data, trust=trust)
    assert torch.equal(torch.get_rng_state(), state)
    assert not [str(w.message) for w in recwarn if "constructor" in str(w.message)]
    assert_same(loaded, model)
    assert all(torch.equal(a, b) for a, b in zip(outputs(loaded, probe), expected, strict=True))


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


WRAPPERS = [compiled, nn.DataParallel, nn.parallel.DistributedDataParallel]


@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda module: compiled(nn.DataParallel(module))])
def test_a_wrapper_around_the_whole_model_is_taken_off(wrap, process_group):
    model = zoo.mlp()
    assert_same(roundtrip(wrap(model)), model)
    assert list(graph_of({"model": wrap(model)}).nodes) == ["model", "model.0", "model.1", "model.2"]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_nested_wrapper_is_a_node(wrap, process_group):
    model, x = nn.Sequential(wrap(zoo.mlp())), zoo.data(2, 3)
    expected = model(x)
    loaded = roundtrip(model, trust=["torch"])
    assert type(loaded[0]) is type(model[0]) and list(loaded.state_dict()) == list(model.state_dict())
    for candidate in (loaded, copy.deepcopy(loaded), graphser.rebuild(loaded)):
        assert torch.equal(candidate(x), expected)


def test_a_nested_ddp_runs_without_a_process_group(process_group):
    inner = zoo.mlp()
    data = graphser.dumps(nn.Sequential(nn.parallel.DistributedDataParallel(inner)))
    torch.distributed.destroy_process_group()
    with pytest.warns(UserWarning, match="does not synchronise"):
        loaded = graphser.loads(data, trust=["torch"])
    assert torch.equal(loaded(zoo.data(2, 3)), inner(zoo.data(2, 3)))


def test_compiled_code_is_left_out():
    model = zoo.mlp()
    model.compile(backend="eager")
    assert roundtrip(model)._compiled_call_impl is None
