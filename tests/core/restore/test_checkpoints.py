import contextlib
import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import resuming
import torch
from helpers import ROOT
from torch import nn, optim
from torch.optim import lr_scheduler

import graphser
from graphser import ParamPointer, SaveError, UntrustedError

top_level_lambda = lambda step: 1.0  # noqa: E731


def again(obj, **options):
    return graphser.loads(graphser.dumps(obj), **options)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Five steps here, and five more in one new process."""
    folder = tmp_path_factory.mktemp("runs")
    for case in resuming.CASES:
        run = resuming.start(case)
        resuming.train(run, 5)
        graphser.save(run | {"rng": torch.default_generator}, folder / f"{case}.gser", durable=False)
    subprocess.run([sys.executable, resuming.__file__, folder], check=True)
    return folder


@pytest.mark.parametrize("case", resuming.CASES)
def test_five_steps_and_five_in_a_new_process_equal_ten(resumed, case):
    expected = resuming.train(resuming.start(case), 10)
    torch.testing.assert_close(graphser.load(resumed / f"{case}.result"), expected, rtol=0, atol=0)
    own = {"LambdaLR": ["resuming.decay"], "MultiplicativeLR": ["resuming.slightly"]}
    if case != "pyro-autoguide":
        assert graphser.inspect(resumed / f"{case}.gser").untrusted == own.get(case, [])


def test_every_scheduler_is_tried():
    assert set(lr_scheduler.__all__) - {"LRScheduler"} <= set(resuming.SCHEDULERS)


@pytest.mark.parametrize("case", ["Adam", "LBFGS", "CyclicLR", "fused", "DynamicOptimizer"])
def test_saving_changes_nothing_and_saving_again_loses_nothing(case):
    run = resuming.start(case)
    resuming.train(run, 2)
    attributes = list(vars(run["optimizer"]))
    data = graphser.dumps(run)
    assert list(vars(run["optimizer"])) == attributes
    loaded = graphser.loads(data)
    assert set(vars(loaded["optimizer"])) == set(attributes)
    assert graphser.dumps(loaded) == data


def test_an_optimizer_points_to_parameters_by_name():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optimizer = optim.Adam([{"params": model[1].weight, "lr": 0.5}, {"params": model[0].weight}], lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    run = {"optimizer": optimizer, "model": model, "step": 10}
    node = graphser.inspect(io.BytesIO(graphser.dumps(run))).nodes["optimizer"]
    assert (node.origin, node.kwargs["lr"]) == ("inferred", 0.1)
    assert node.args[0] == [
        {"params": [ParamPointer("model.1", "weight")], "lr": 0.5},
        {"params": [ParamPointer("model.0", "weight")]},
    ]
    loaded = again(run)
    assert loaded["step"] == 10
    for old, new in zip(model.parameters(), loaded["model"].parameters()):
        assert loaded["optimizer"].state[new]["exp_avg"].equal(optimizer.state[old]["exp_avg"])


@pytest.mark.filterwarnings("error")
def test_a_scheduler_saved_before_the_first_step_does_not_warn():
    resuming.train(again(resuming.start("StepLR")), 2)
    with pytest.raises(UserWarning, match="before `optimizer.step"):
        again(resuming.start("StepLR"))["scheduler"].step()


def test_a_schedulers_function_needs_trust():
    run = resuming.start("LambdaLR")
    with pytest.raises(UntrustedError, match="resuming.decay"):
        again(run)
    run["scheduler"].lr_lambdas = [top_level_lambda]
    with pytest.raises(UntrustedError, match="test_checkpoints.<lambda>"):
        again(run)


def test_a_scaler_in_the_middle_of_a_step_is_refused_with_the_reason():
    run = resuming.start("GradScaler")
    run["scaler"].scale(run["model"](torch.arange(2)).sum()).backward()
    run["scaler"].step(run["optimizer"])
    with pytest.raises(SaveError, match=r"scaler.update\(\)"):
        graphser.dumps(run)


def test_only_reads_and_trusts_one_entry():
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(data := super().read(size))
            return data

        def readinto(self, buffer):
            self.count += (size := super().readinto(buffer))
            return size

    model = nn.Linear(512, 512)
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    scheduler = lr_scheduler.LambdaLR(optimizer, resuming.decay)
    file = Counting(graphser.dumps({"model": model, "optimizer": optimizer, "scheduler": scheduler}))
    assert graphser.load(file, only="model").weight.equal(model.weight)
    assert model.weight.nbytes < file.count < 1.2 * model.weight.nbytes


def test_pyro_state_that_is_not_yet_consumed_survives():
    import pyro

    expected = resuming.train(resuming.start("pyro-Adam"), 10)
    run = resuming.start("pyro-Adam")
    resuming.train(run, 5)
    fresh = pyro.optim.Adam({})
    fresh.set_state(run["optimizer"].get_state())
    assert not fresh.get_state()
    waiting = again(fresh, dtype=torch.float16)._state_waiting_to_be_consumed
    assert waiting["loc"]["state"][0]["step"].dtype == torch.float32
    torch.testing.assert_close(
        resuming.train(run | {"optimizer": again(again(fresh))}, 5), expected, rtol=0, atol=0
    )


def test_an_unlocked_parameter_stays_out_of_pyros_optimizers():
    run = resuming.start("pyro-autoguide")
    resuming.train(run, 1)
    run["guide"].extra = nn.Parameter(torch.ones(1), requires_grad=False)
    loaded = again(run, unlock=True, trust=["pyro", "resuming"])
    assert [len(each.param_groups[0]["params"]) for each in loaded["optimizer"].optim_objs.values()] == [1, 1]


@pytest.mark.parametrize("context", [contextlib.nullcontext, graphser.GraphManager])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_bayesian_layer_keeps_its_class_and_prior(context):
    from pyro.distributions import Normal
    from pyro.nn import PyroModule, PyroSample

    with context():
        net = PyroModule[nn.Sequential](PyroModule[nn.Linear](2, 2), nn.Tanh())
    net[0].bias = PyroSample(Normal(0.0, 1.0).expand([2]).to_event(1))
    random_state = torch.get_rng_state()
    loaded = again(again(net, trust=["pyro"]), trust=["pyro"])
    assert torch.get_rng_state().equal(random_state)
    assert list(map(type, loaded.modules())) == list(map(type, net.modules()))
    results = []
    for each in net, loaded:
        torch.manual_seed(1)
        results.append(each(torch.ones(2)))
    assert results[0].equal(results[1])


@pytest.mark.parametrize("dtype", [str, object])
def test_scikit_learn_encoders_need_no_trust(dtype):
    import pandas as pd
    from sklearn.preprocessing import LabelEncoder, StandardScaler

    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [0.0, 1.0, 1.0]})
    scaler = StandardScaler().fit(frame)
    loaded = again({"labels": LabelEncoder().fit(np.array(["dög", "cat"], dtype=dtype)), "scaler": scaler})
    assert loaded["labels"].inverse_transform([1, 0]).tolist() == ["dög", "cat"]
    np.testing.assert_array_equal(loaded["scaler"].transform(frame), scaler.transform(frame))


def test_hugging_face_tokenizers(tmp_path, capsys):
    import tokenizers
    import transformers

    from graphser.cli import main

    texts = ["the cat sat", "a dög [PAD] barks, loudly"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(special_tokens=["[PAD]", "[UNK]"], show_progress=False)
    )
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(core), pad_token=tokenizers.AddedToken("[PAD]")
    )
    core.enable_padding()
    core.encode_special_tokens = True
    ids = [each.ids for each in core.encode_batch(texts)]
    assert [each.ids for each in again(core).encode_batch(texts)] == ids
    assert again(fast, trust=[type(fast)])(texts, padding=True) == fast(texts, padding=True)

    config = transformers.BertConfig(
        vocab_size=99, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    bert = transformers.BertForSequenceClassification(config).eval()
    graphser.save({"bert": bert, "fast": fast, "core": core, "plain": nn.Identity()}, tmp_path / "m.gser")
    (tmp_path / "in.csv").write_text(
        'id,text\n1,the cat sat\n2,"a dög [PAD] barks, loudly"\n', encoding="utf-8"
    )
    command = ["predict", f"{tmp_path}/m.gser", f"{tmp_path}/in.csv", "--text", "--columns", "text"]
    command += ["-o", f"{tmp_path}/out.npy"]
    assert main([*command, "--model", "plain", "--encoder", "core"]) == 0
    assert np.load(tmp_path / "out.npy").tolist() == ids
    assert (
        main([*command, "--model=bert", "--encoder=fast", "--trust=transformers", "--output=probabilities"])
        == 0
    )
    expected = bert(**fast(texts, padding=True, return_tensors="pt")).logits.softmax(1).detach()
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=1e-5)


def test_the_example_resumes_exactly_and_predicts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import text_classifier

    whole, interrupted = tmp_path / "whole.gser", tmp_path / "interrupted.gser"
    text_classifier.train(whole)
    text_classifier.train(interrupted, stop_after=25)
    assert graphser.load(interrupted, only="step") == 20
    text_classifier.train(interrupted)
    states = [graphser.load(path, only="model").state_dict() for path in (whole, interrupted)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    texts = ["Heavy rain tomorrow", "a late goal", "simmer the soup"]
    assert text_classifier.predict(interrupted, texts).tolist() == ["weather", "sport", "cooking"]
