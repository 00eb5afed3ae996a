from collections import OrderedDict

import gpytorch
import pytest
import torch
import zoo
from gpytorch import kernels, priors
from helpers import assert_same, graph_of, roundtrip
from torch import nn
from torch.nn.utils import prune

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def classifier():
    return nn.Sequential(OrderedDict(body=nn.Linear(3, 4000), drop=nn.Dropout(0.5), fc=nn.Linear(4000, 2)))


def overridden(model, override, initialised, **options):
    with pytest.warns(UserWarning) as caught:
        loaded = roundtrip(model, override=override, trust=["zoo", __name__], **options)
    assert len(caught) == 1
    assert set(str(caught[0].message).rpartition(": ")[2].rstrip(".").split(", ")) == initialised
    assert_same(roundtrip(loaded, trust=["zoo", __name__]), loaded)
    return loaded


def test_a_new_head_and_dropout():
    model = classifier().double().eval()
    model.fc.note = "mine"
    state = torch.get_rng_state()
    loaded = overridden(model, {"drop": {"p": 0.1}, "fc": {"out_features": 3}}, {"fc.weight", "fc.bias"})
    assert torch.equal(torch.get_rng_state(), state)
    assert (loaded.drop.p, loaded.fc.out_features, loaded.fc.note, loaded.fc.training) == (
        0.1,
        3,
        "mine",
        False,
    )
    assert torch.equal(loaded.body.weight, model.body.weight)
    assert loaded(zoo.data(1, 3).double()).shape == (1, 3)
    bound = 4000**-0.5
    assert loaded.fc.weight.abs().max() <= bound and loaded.fc.weight.std() > bound / 2


def test_values_that_fit_are_kept():
    model = nn.Linear(3, 2)
    assert torch.equal(overridden(model, {"": {"in_features": 5}}, {"weight"}).bias, model.bias)
    without = roundtrip(model, override={"": {"bias": False}})
    assert without.bias is None and torch.equal(without.weight, model.weight)
    assert overridden(without, {"": {"bias": True}}, {"bias"}).bias.shape == (2,)


def test_derived_attributes_follow_and_edits_do_not_undo_it():
    with graphser.GraphManager():
        conv, norm = nn.Conv1d(1, 1, 3, padding_mode="reflect"), nn.BatchNorm1d(2)
    norm.eps, norm.momentum = 0.5, 0.7
    assert roundtrip(conv, override={"": {"padding": 1}})(torch.ones(1, 1, 5)).shape == (1, 1, 5)
    loaded = roundtrip(norm, override={"": {"eps": 1e-5}})
    assert (loaded.eps, loaded.momentum) == (1e-5, 0.7)


def test_a_recorded_parent_passes_it_on():
    with graphser.GraphManager():
        model = zoo.trained_resnet()
    loaded = overridden(model, {"": {"classes": 7}}, {"fc.weight", "fc.bias"}, freeze="body")
    assert loaded.fc.out_features == 7 and loaded(zoo.data(2, 3, 8, 8)).shape == (2, 7)
    assert all(torch.equal(v, model.body.state_dict()[k]) for k, v in loaded.body.state_dict().items())
    nodes = graph_of(loaded).nodes
    assert (nodes[""].args, nodes["fc"].args) == (([4, 8], 7), (8, 7))
    shallow = overridden(model, {"": {"widths": [4]}}, {"fc.weight"})
    assert len(shallow.body) == 1 and torch.equal(shallow.body[0].conv1.weight, model.body[0].conv1.weight)


def test_a_child_of_a_recorded_parent():
    with graphser.GraphManager():
        model = zoo.trained_resnet()
    assert overridden(model, {"fc": {"out_features": 3}}, {"fc.weight", "fc.bias"}).fc.weight.shape == (3, 8)


def test_a_closure_follows():
    with graphser.GraphManager():
        model = zoo.Scaled(3, 2.0)
    loaded = roundtrip(model, trust="zoo", override={"": {"gain": 4.0}})
    assert torch.equal(loaded(zoo.data(2, 3)), 2 * model(zoo.data(2, 3)))


def test_more_layers_of_an_rnn():
    model = nn.GRU(2, 3)
    new = {f"{kind}_{side}_l1" for kind in ("weight", "bias") for side in ("ih", "hh")}
    loaded = overridden(model, {"": {"num_layers": 2}}, new)
    expected = nn.GRU(2, 3, 2)
    expected.load_state_dict(loaded.state_dict())
    assert torch.equal(loaded.weight_ih_l0, model.weight_ih_l0)
    assert torch.equal(loaded(torch.ones(4, 2))[0], expected(torch.ones(4, 2))[0])


def test_children_of_a_stock_layer():
    model = nn.TransformerEncoderLayer(4, 2, 8)
    new = {"linear1.weight", "linear1.bias", "linear2.weight"}
    loaded = overridden(model, {"": {"dim_feedforward": 6, "dropout": 0.3}}, new)
    assert loaded.dropout1.p == loaded.self_attn.dropout == 0.3
    assert torch.equal(loaded.self_attn.in_proj_weight, model.self_attn.in_proj_weight)


def test_kernels_priors_and_constraints():
    model = zoo.nudge(
        kernels.ScaleKernel(kernels.MaternKernel(1.5, lengthscale_prior=priors.GammaPrior(2.0, 3.0)))
    )
    prior = priors.GammaPrior(5.0, 1.0)
    loaded = roundtrip(model, override={"base_kernel": {"nu": 0.5, "lengthscale_prior": prior}})
    assert loaded.base_kernel.nu == 0.5 and torch.equal(
        loaded.base_kernel.lengthscale, model.base_kernel.lengthscale
    )
    assert zoo.log_priors(loaded) == [prior.log_prob(model.base_kernel.lengthscale).sum()]
    bounded = roundtrip(gpytorch.constraints.Interval(1.0, 2.0), override={"": {"upper_bound": 9.0}})
    assert (bounded.lower_bound, bounded.upper_bound) == (1.0, 9.0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"": {"classes": 3}}, "GraphManager"),
        ({"fcc": {"bias": False}}, "Did you mean 'fc'"),
        ({"fc": {"out_feature": 3}}, "Did you mean 'out_features'"),
        ({"fc": {"out_features": -1}}, "failed for the node 'fc'"),
        ({"fc": 3}, "arguments by node"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(graphser.RestoreError, match=message):
        roundtrip(zoo.trained_resnet(), trust="zoo", override=override)


class Chain(nn.Sequential):
    def __init__(self, squash=False, p=0.5):
        first = {"first": nn.Linear(3, 3), "drop": nn.Dropout(p)}
        super().__init__(OrderedDict(first | ({"squash": nn.Tanh()} if squash else {}), last=nn.Linear(3, 2)))


class Sharing(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.embed, self.out, self.left = nn.Embedding(5, 3), nn.Linear(3, 5), nn.Linear(3, 3)
        self.right = self.left if shared else nn.Linear(3, 3)
        if shared:
            self.out.weight = self.embed.weight


class NewHead(nn.Module):
    def __init__(self, backbone, classes):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.last.in_features, classes)
        backbone.last = nn.Identity()


def recorded(build):
    with graphser.GraphManager():
        return build()


def test_a_layer_that_an_argument_adds_runs_in_its_place():
    model, x = recorded(Chain).eval(), zoo.data(2, 3)
    loaded = roundtrip(model, override={"": {"squash": True}}, trust=[Chain])
    assert torch.equal(loaded(x), model.last(model.first(x).tanh()))


@pytest.mark.parametrize("shared", [False, True])
def test_an_argument_that_ties_or_unties(shared):
    model = recorded(lambda: Sharing(not shared))
    loaded = roundtrip(model, override={"": {"shared": shared}}, trust=[Sharing])
    assert (loaded.out.weight is loaded.embed.weight, loaded.right is loaded.left) == (shared, shared)
    assert torch.equal(loaded.out.weight, model.embed.weight)
    assert torch.equal(loaded.right.weight, model.left.weight)
    assert torch.equal(loaded.out.bias, model.out.bias)


def test_a_constructor_that_cuts_the_head_off_its_argument():
    model = recorded(lambda: NewHead(Chain(), 2))
    loaded = overridden(model, {"": {"classes": 4}}, {"head.weight", "head.bias"})
    assert_same(loaded.backbone, model.backbone)
    assert loaded.head.weight.shape == (4, 3)


def test_the_override_of_a_child_is_not_lost_to_that_of_its_parent():
    model = recorded(Chain)
    loaded = roundtrip(model, override={"": {"squash": True}, "drop": {"p": 0.2}}, trust=[Chain])
    assert (len(loaded), loaded.drop.p) == (4, 0.2)
    with pytest.raises(graphser.RestoreError, match="'drop' is also changed"):
        roundtrip(model, override={"": {"p": 0.1}, "drop": {"inplace": True}}, trust=[Chain])


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.weight_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_computed_weight_cannot_change_its_shape(wrap):
    with pytest.raises(graphser.RestoreError, match="pruned or parametrized"):
        roundtrip(wrap(nn.Linear(3, 2, bias=False)), override={"": {"out_features": 4}})


def test_a_parameter_that_was_taken_away_stays_away():
    model = recorded(lambda: nn.Linear(3, 2))
    model.bias = None
    assert overridden(model, {"": {"out_features": 4}}, {"weight"}).bias is None


class Settings:
    def __init__(self, widths):
        self.widths = widths


class Tower(nn.Module):
    def __init__(self, settings, classes=2):
        super().__init__()
        widths = getattr(settings, "widths", settings)
        widths.insert(0, 3)
        self.settings = settings
        self.body = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
        self.fc = nn.Linear(widths[-1], classes)


def test_a_configuration_that_was_edited_during_and_after_the_call():
    settings = Settings([4])
    model = recorded(lambda: Tower(settings))
    settings.widths.append(9)
    loaded = roundtrip(roundtrip(model, trust=[__name__]), trust=[__name__])
    assert_same(loaded, model)
    assert loaded.settings.widths == [3, 4, 9]
    assert_same(overridden(model, {"": {"classes": 5}}, {"fc.weight", "fc.bias"}).body, model.body)


def test_a_constructor_that_edits_the_new_argument():
    new = {"body.1.weight", "body.1.bias"}
    assert len(overridden(recorded(lambda: Tower([4])), {"": {"settings": [4, 4]}}, new).body) == 2
