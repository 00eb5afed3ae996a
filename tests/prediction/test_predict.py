import dataclasses

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
import zoo
from sklearn.preprocessing import LabelBinarizer
from torch import nn

import graphser
from graphser import GraphserError, predict

X = np.random.default_rng(0).normal(size=(11, 3))


class Ends(nn.Module):
    def __init__(self, end, width=4):
        super().__init__()
        self.fc, self.end = nn.Linear(3, width), end

    def forward(self, x):
        return self.end(self.fc(x))


def direct(module, x=X):
    return module(torch.tensor(x, dtype=torch.float32)).detach()


def close(found, expected):
    assert found.shape == tuple(expected.shape)
    np.testing.assert_allclose(found, np.asarray(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 5, 11, 128])
def test_batches_join_to_the_whole(batch_size):
    model = zoo.mlp()
    close(predict(model, X, batch_size=batch_size), direct(model))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x[::-1].copy()[::-1],
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: np.broadcast_to(x, x.shape),
        np.ndarray.tolist,
        pd.DataFrame,
        torch.tensor,
    ],
)
@pytest.mark.filterwarnings("error")
def test_forms_of_input(form):
    model = zoo.mlp()
    close(predict(model, form(X), batch_size=4), direct(model))


def test_whole_numbers_are_indices_or_features_as_the_model_needs():
    ids, embedding, model = np.array([[0, 2, 1], [3, 3, 0]]), nn.Embedding(4, 2), zoo.mlp()
    close(predict(embedding, ids), embedding.weight.detach()[ids])
    close(predict(model, ids, batch_size=1), direct(model, ids))


def test_several_inputs_keywords_and_nested_results():
    class Two(nn.Module):
        def forward(self, a, b):
            return {"sum": a + b, "pair": (a, b * 2)}

    for result in predict(Two(), X, -X, batch_size=4), predict(Two(), {"b": -X, "a": X}, batch_size=4):
        assert not result["sum"].any()
        close(result["pair"][1], -2 * X)


def test_eval_mode_without_gradients_and_modes_come_back_even_after_an_error():
    seen = []
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Dropout().eval())
    model.register_forward_pre_hook(lambda m, x: seen.append((m[2].training, torch.is_grad_enabled())))
    predict(model, X)
    with pytest.raises(RuntimeError):
        predict(model, X[:, :2])
    assert seen == [(False, False)] * 2
    assert [m.training for m in model.modules()] == [True, True, True, True, False]
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("depth", [500, 2000], ids=["too deep to run", "too deep to walk"])
def test_a_model_too_deep_for_python_names_the_remedy_and_keeps_its_mode(depth):
    layers = [nn.Linear(3, 1)]
    for _ in range(depth):
        layers.append(nn.Sequential(layers[-1]))
    with pytest.raises(GraphserError, match="nested too deeply.*setrecursionlimit"):
        predict(layers[-1], X)
    with pytest.raises(RecursionError, match="nested too deeply"):
        graphser.evaluate(layers[-1], X, targets=X[:, :1], loss=nn.MSELoss())
    assert all(layer.training for layer in layers)


def test_the_input_is_not_changed_by_a_model_that_works_in_place():
    x = X.copy()
    assert predict(nn.ReLU(inplace=True), x).min() == 0
    assert (x == X).all()


@pytest.mark.parametrize("dtype, expected", [(torch.float64, np.float64), (torch.bfloat16, np.float32)])
def test_the_models_dtype_is_used(dtype, expected):
    assert predict(zoo.mlp().to(dtype), X.astype(np.float32)).dtype == expected


def test_empty_input():
    assert predict(zoo.mlp(), X[:0]).shape == (0, 2)
    assert predict(zoo.mlp(), X[:0], output="probabilities").shape == (0, 2)
    assert predict(zoo.mlp(), X[:0], output="labels", labels=["a", "b"]).shape == (0,)
    assert predict(zoo.mlp(), []).shape == (0,)
    mean, variance = predict(zoo.exact_gp_after_predicting()[0], np.empty((0, 2)))
    assert mean.shape == variance.shape == (0,)


@pytest.mark.parametrize(
    "end", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), lambda x: x.exp() / x.exp().sum(1, True)]
)
def test_softmax_is_applied_exactly_once(end):
    model = Ends(end)
    close(predict(model, X, output="probabilities", batch_size=5), direct(model.fc).softmax(1))


def test_logits_that_look_like_probabilities_are_still_logits():
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    close(predict(model, [[1.0, 0.0]], output="probabilities"), torch.tensor([[1.0, 0.0]]).softmax(1))


@pytest.mark.parametrize("end", [torch.squeeze, lambda x: x.sigmoid().squeeze()])
def test_one_score_is_a_binary_classifier(end):
    model = Ends(end, width=1)
    logits = direct(model.fc)[:, 0]
    close(predict(model, X, output="probabilities", batch_size=5), logits.sigmoid())
    found = predict(model, X, output="labels", labels=["no", "yes"], batch_size=5)
    assert found.tolist() == ["yes" if logit > 0 else "no" for logit in logits]
    assert len(set(found)) == 2


def test_the_class_axis_is_found_for_pixels_and_for_tokens():
    x = np.random.default_rng(0).normal(size=(2, 3, 3))
    for model, axis in (nn.Conv1d(3, 3, 1), 1), (nn.Linear(3, 3), 2):
        close(predict(model, x, output="probabilities"), direct(model, x).softmax(axis))
        close(predict(model, x, output="labels"), direct(model, x).argmax(axis))


def test_labels_are_decoded_by_lists_dicts_and_encoders():
    from sklearn.preprocessing import LabelEncoder

    class Decoder:
        def decode(self, number):
            return names[number]

    names, model = ["a", "b", "c", "d"], Ends(nn.Identity())
    expected = [names[i] for i in direct(model).argmax(1)]
    by_name = {name: names.index(name) for name in reversed(names)}
    for labels in (
        names,
        np.array(names),
        dict(enumerate(names)),
        by_name,
        LabelEncoder().fit(names),
        Decoder(),
    ):
        assert predict(model, X, output="labels", labels=labels).tolist() == expected


@pytest.mark.parametrize("case", ["exact_gp_after_predicting", "multitask_gp", "variational_gp_with_a_cycle"])
def test_a_gp_gives_mean_and_variance(case):
    model, _ = zoo.CASES[case]()
    mean, variance = predict(model, X[:, :2], batch_size=5)
    posterior = model(torch.tensor(X[:, :2]).float())
    close(mean, posterior.mean.detach())
    close(variance, posterior.variance.detach())


def test_a_batch_of_gps_keeps_its_dimension_first():
    model = zoo.Exact(zoo.data(5, 12, 2), zoo.data(5, 12), gpytorch.likelihoods.GaussianLikelihood()).eval()
    close(predict(model, X[:, :2], batch_size=5).mean, model(torch.tensor(X[:, :2]).float()).mean.detach())


def test_a_gp_classifies_through_its_likelihood():
    model, _ = zoo.variational_gp_with_a_cycle()
    model.likelihood = gpytorch.likelihoods.BernoulliLikelihood()
    expected = model.likelihood(model(zoo.TEST)).probs.detach()
    close(predict(model, zoo.TEST.numpy(), output="probabilities", batch_size=3), expected)


def test_progress_is_reported(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("graphser._terminal._PATIENCE", -1)
    monkeypatch.setenv("TERM", "xterm")
    graphser.predict(zoo.mlp(), X, batch_size=2)
    assert "Predicting" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: predict({"model": m}, X), "model entry"),
        (lambda m: predict(m), "got none"),
        (lambda m: predict(m, X, X[:3]), r"\(11, 3\), \(3, 3\)"),
        (lambda m: predict(m, [[1.0], [1.0, 2.0]]), "different lengths"),
        (lambda m: predict(m, X, batch_size=0), "batch_size"),
        (lambda m: predict(m, X, output="label"), "Did you mean 'labels'"),
        (lambda m: predict(m, X, output="labels", labels=["a"]), "2 classes, but there are 1"),
        (lambda m: predict(m, X, output="labels", labels="ab"), "must be a list"),
        (lambda m: predict(m, np.vstack([X, [np.nan] * 3]), output="labels", batch_size=5), "Row 11"),
        (lambda m: predict(Ends(torch.sum), X), "cannot be joined"),
        (lambda m: predict(zoo.exact_gp_after_predicting()[0], X[:, :2], output="labels"), "no classes"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(GraphserError, match=message):
        call(zoo.mlp())


def mean_of_two(scores):
    return torch.stack([scores.sigmoid(), (2 * scores).sigmoid()]).mean(0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script], ids=["eager", "TorchScript"])
@pytest.mark.parametrize("end", [nn.Sigmoid(), nn.Hardsigmoid(), mean_of_two], ids=["plain", "hard", "mean"])
def test_what_is_made_of_sigmoids_is_not_squashed_again(end, form, width):
    model = form(Ends(end, width))
    for _ in range(3):  # TorchScript optimizes later runs
        close(predict(model, X, batch_size=4, output="probabilities"), direct(model))


@pytest.mark.parametrize("end", [lambda z: z * z.sigmoid(), lambda z: z.sigmoid().logit()])
def test_logits_behind_a_sigmoid_are_squashed_even_if_they_lie_between_0_and_1(end):
    model = Ends(end, 1)
    nn.init.zeros_(model.fc.weight), nn.init.constant_(model.fc.bias, 0.3)
    close(predict(model, X, output="probabilities"), direct(model).sigmoid())


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("end", [nn.LogSigmoid(), lambda z: z.sigmoid().log()])
def test_log_sigmoids_are_exponentiated(end, width):
    model = Ends(end, width)
    close(predict(model, X, batch_size=4, output="probabilities"), direct(model).exp())


def test_scores_that_only_began_like_probabilities_are_refused():
    model = Ends(lambda z: 4 * z.sigmoid(), 1)
    nn.init.ones_(model.fc.weight)
    with pytest.raises(GraphserError, match="outside 0 to 1"):
        predict(model, np.array([[-9.0] * 3, [9.0] * 3]), batch_size=1, output="probabilities")


@pytest.mark.parametrize("labels", [{"0": "a", "1": "b", "2": "c"}, LabelBinarizer().fit(list("abc"))])
def test_labels_from_json_or_a_binarizer(labels):
    model = Ends(nn.Identity(), 3)
    assert list(predict(model, X, output="labels", labels=labels)) == [
        "abc"[i] for i in direct(model).argmax(1)
    ]


def test_an_index_of_too_many_labels_is_refused():
    with pytest.raises(GraphserError, match="2 classes, but there are 3"):
        predict(Ends(nn.Identity(), 2), X, output="labels", labels=pd.Index(list("abc")))


@dataclasses.dataclass(frozen=True)
class Scored:
    scores: torch.Tensor


def test_a_dataclass_is_joined_field_by_field():
    model = Ends(Scored)
    close(predict(model, X, batch_size=4).scores, direct(model.fc))


@pytest.mark.parametrize(
    "end, message",
    [
        (lambda z: [z] * len(z), "differ in form"),
        (lambda z: z.expand(-1, len(z)), "differ in form"),
        (lambda z: object(), "holds no tensor"),
    ],
)
def test_results_that_cannot_be_joined_are_explained(end, message):
    with pytest.raises(GraphserError, match=message):
        predict(Ends(end, 1), X, batch_size=4)


def test_a_gp_that_was_changed_in_eval_mode_predicts_afresh():
    model = zoo.Exact(zoo.X, zoo.Y, gpytorch.likelihoods.GaussianLikelihood()).eval()
    x = zoo.X.numpy() + 0.1
    before = predict(model, x).mean
    model.likelihood.noise = 0.01
    close(predict(model, x).mean, predict(graphser.rebuild(model), x).mean)
    assert not np.allclose(predict(model, x).mean, before)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(
    "form",
    [
        lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["frozen, so without a mode or parameters", "compiled"],
)
def test_optimized_models(form):
    model = Ends(nn.Sigmoid(), 2)
    close(predict(form(model), X, batch_size=8, output="probabilities"), direct(model))
