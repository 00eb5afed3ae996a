import copy
import itertools

import pytest
import torch
import zoo
from torch import nn, optim
from torch.optim import lr_scheduler

import graphser
from graphser import DynamicOptimizer, GraphserError

X = zoo.data(6, 3)


def train(model, optimizer, steps=4, scheduler=None, before=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(X.to(model[0].weight.dtype)).square().sum().backward()
        before()
        optimizer(model.named_parameters()) if callable(optimizer) else optimizer.step()
        if scheduler:
            scheduler.step()


def twins():
    model = zoo.mlp()
    return model, copy.deepcopy(model)


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=tolerance, atol=tolerance)


def by_name(name):
    return {"lr": 0.1 if name.endswith("bias") else 0.01}


@pytest.mark.parametrize(
    "cls, args",
    [
        (optim.SGD, {"lr": 0.01, "momentum": 0.9}),
        (optim.Adam, {"lr": 0.1, "amsgrad": True}),
        (optim.AdamW, {"fused": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
        (optim.NAdam, {}),
    ],
)
def test_it_equals_the_plain_optimizer(cls, args):
    a, b = twins()
    dynamic = DynamicOptimizer(cls, args)
    train(a, dynamic)
    train(b, cls(b.parameters(), **args))
    assert_same(a, b)
    assert list(dynamic.state) == ["0.weight", "0.bias", "2.weight", "2.bias"]


@pytest.mark.parametrize("args", [{"lr": 0.1, "lrd": 0.5}, lambda name: {"lr": 0.1, "lrd": 0.5}])
def test_an_optimizer_that_decays_its_own_rate(args):
    from pyro.optim.clipped_adam import ClippedAdam

    a, b = twins()
    for model, each in (
        (a, DynamicOptimizer(ClippedAdam, args)),
        (b, ClippedAdam(b.parameters(), 0.1, lrd=0.5)),
    ):
        train(model, each, scheduler=lr_scheduler.ExponentialLR(each, 0.9))
    assert_same(a, b, 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 3),
        lambda o: lr_scheduler.OneCycleLR(o, 0.5, total_steps=9),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 3, eta_min=0.01),
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers(make):
    a, b = twins()
    for model, each in (a, DynamicOptimizer(optim.Adam, {"lr": 0.1})), (b, optim.Adam(b.parameters(), 0.1)):
        train(model, each, scheduler=make(each))
    assert_same(a, b)


def test_settings_by_name_are_batched_and_scheduled():
    made = []

    class Counted(optim.Adam):
        def step(self):
            made.append(len(self.param_groups[0]["params"]))
            super().step()

    a, b = twins()
    plain = optim.Adam([{"params": [p], **by_name(name)} for name, p in b.named_parameters()])
    for model, each in (a, DynamicOptimizer(Counted, by_name)), (b, plain):
        train(model, each, scheduler=lr_scheduler.StepLR(each, 1, 0.5))
    assert_same(a, b)
    assert made == [2, 2] * 4


def test_clipping():
    def clip():
        for layer in b[0], b[2]:
            nn.utils.clip_grad_norm_(layer.weight, 0.1)
        nn.utils.clip_grad_value_(b[0].bias, 0.05)

    a, b = twins()
    limits = {"0.weight": {"clip_norm": 0.1}, "2.weight": {"clip_norm": 0.1}, "0.bias": {"clip_value": 0.05}}
    train(a, DynamicOptimizer(optim.SGD, {"lr": 0.1}, limits.get))
    train(b, optim.SGD(b.parameters(), 0.1), before=clip)
    assert_same(a, b)


def test_sparse_gradients_are_clipped_as_a_whole():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    table(torch.tensor([1, 1, 1])).sum().backward()
    DynamicOptimizer(optim.SGD, {"lr": 1}, {"clip_value": 2})(table.named_parameters())
    assert table.weight.flatten().tolist() == [0, -2, 0]


def test_lazy_unlocked_added_and_grown_parameters():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2).requires_grad_(False))
    optimizer = DynamicOptimizer(optim.Adam, {})
    optimizer(model.named_parameters())
    train(model, optimizer, 2)
    model[1].requires_grad_(True)
    train(model, optimizer, 2)
    model.append(nn.Linear(2, 2))
    train(model, optimizer, 2)
    model[2] = nn.Linear(2, 5)
    train(model, optimizer, 1)
    assert [optimizer.state[f"{i}.weight"]["step"] for i in range(3)] == [7, 5, 1]


def test_only_the_parameters_given_move_and_a_tied_one_moves_once():
    a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = DynamicOptimizer(optim.SGD, {"lr": 1})
    (a + b).backward()
    optimizer({"a": a, "b": b})
    optimizer({"a": a, "alias": a})
    assert (a.item(), b.item()) == (-2, -1)
    optimizer.zero_grad()
    assert a.grad is b.grad is None


def through_a_state_dict(optimizer):
    new = DynamicOptimizer(optim.Adam, by_name)
    new.load_state_dict(optimizer.state_dict())
    return new


def through_a_file(optimizer):
    return graphser.loads(graphser.dumps(optimizer), trust=[by_name])


@pytest.mark.parametrize("move", [through_a_file, through_a_state_dict, copy.deepcopy])
def test_state_waits_for_its_parameter_and_survives_another_save(move):
    models = twins()
    for model, carry in zip(models, [move, lambda optimizer: optimizer]):
        optimizer = DynamicOptimizer(optim.Adam, by_name)
        train(model, optimizer)
        model[0].requires_grad_(False).zero_grad()
        model.zero_grad()
        train(model, optimizer := carry(optimizer))
        model.requires_grad_(True).zero_grad()
        train(model, optimizer := carry(optimizer))
        assert [optimizer.state[f"{i}.bias"]["step"] for i in (0, 2)] == [8, 12]
    assert_same(*models)


def test_waiting_state_follows_its_parameters_dtype():
    model, optimizer = zoo.mlp(), DynamicOptimizer(optim.Adam, by_name)
    train(model, optimizer)
    train(model.double(), optimizer := through_a_state_dict(optimizer))
    state = optimizer.state["0.bias"]
    assert (state["exp_avg"].dtype, state["step"].dtype, state["step"]) == (torch.float64, torch.float32, 8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda a, b: DynamicOptimizer(optim.Adam, {"rate": 1}), "Adam does not accept.*rate"),
        (lambda a, b: DynamicOptimizer(optim.Adam, 0.1), "must be a dict"),
        (lambda a, b: DynamicOptimizer(optim.LBFGS, {}), "state for each parameter"),
        (lambda a, b: DynamicOptimizer(optim.Adam, {}, {"max_norm": 1}), "clip_norm"),
        (lambda a, b: DynamicOptimizer(optim.Adam, {}).step(), "no parameters yet"),
        (lambda a, b: DynamicOptimizer(optim.Adam, {})(a.parameters()), "named_parameters"),
        (lambda a, b: DynamicOptimizer(optim.Adam, lambda name: None)(a.named_parameters()), "0.weight"),
        (
            lambda a, b: DynamicOptimizer(optim.Adam, {})(
                itertools.chain(a.named_parameters(), b.named_parameters())
            ),
            "Two parameters are named '0.weight'",
        ),
    ],
)
def test_mistakes_are_explained(call, message):
    a, b = twins()
    (a(X) + b(X)).sum().backward()
    with pytest.raises(GraphserError, match=message):
        call(a, b)


def test_state_that_was_loaded_onto_the_cpu_goes_back_to_its_parameters_device():
    model, optimizer = nn.Linear(2, 2, device="meta"), DynamicOptimizer(optim.Adam, {})
    model.bias.grad = torch.empty_like(model.bias)
    optimizer(model.named_parameters())
    saved = optimizer.state_dict()
    saved["state"]["bias"].update(exp_avg=torch.ones(2), exp_avg_sq=torch.ones(2))  # as a GPU's state loads
    optimizer.load_state_dict(saved)
    optimizer(model.named_parameters())
    assert optimizer.state["bias"]["exp_avg"].is_meta and optimizer.state["bias"]["step"] == 2
