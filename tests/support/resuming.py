"""Experiments to save and resume. As a script, it trains each file in a folder five steps further."""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import graphser


def decay(step):
    return 0.9**step


def slightly(step):
    return 0.95


OPTIMIZERS = {
    name: cls
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and optim.Optimizer in cls.__mro__[1:]
}
SCHEDULERS = {
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=7),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 8),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: lr.LambdaLR(o, decay),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=8),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 7]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, slightly),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, "max", patience=2),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 1)], [7]),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.001),
}
PYRO = ["Adam", "ClippedAdam", "AdagradRMSProp", "DCTAdam", "clipped", "scheduled", "autoguide"]
CASES = [
    *OPTIMIZERS,
    *SCHEDULERS,
    "GradScaler",
    "fused",
    "DynamicOptimizer",
    *(f"pyro-{name}" for name in PYRO),
]


def start(case):
    torch.manual_seed(0)
    if case.startswith("pyro-"):
        return start_pyro(case.removeprefix("pyro-"))
    table = nn.Embedding(9, 4, sparse=case == "SparseAdam")
    model = nn.Sequential(table, nn.Dropout(0.2), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    parameters = {"SparseAdam": [table.weight], "Muon": [model[2].weight]}.get(case, model.parameters())
    if case in OPTIMIZERS:
        optimizer = OPTIMIZERS[case](parameters, lr=0.01, **{"max_iter": 2} if case == "LBFGS" else {})
    elif case == "fused":
        optimizer = optim.AdamW(model.named_parameters(), lr=torch.tensor(0.01), fused=True)
    elif case == "DynamicOptimizer":
        optimizer = graphser.DynamicOptimizer(optim.Adam, {"lr": 0.01}, {"clip_norm": 0.1})
    else:
        optimizer = optim.SGD(parameters, lr=0.05, momentum=0.9)
    run = {"optimizer": optimizer, "model": model}
    run["scheduler"] = SCHEDULERS.get(case, SCHEDULERS["StepLR"])(optimizer)
    if case == "GradScaler":
        run["scaler"] = torch.amp.GradScaler("cpu", growth_interval=3, growth_factor=1.7)
    return run


def train(run, steps):
    """Return the parameters afterwards."""
    if "params" in run:
        return train_pyro(run, steps)
    model, optimizer, scheduler, scaler = map(run.get, ("model", "optimizer", "scheduler", "scaler"))

    def closure():
        optimizer.zero_grad()
        loss = (model(torch.arange(9)) - 1).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
        return loss.item()

    for _ in range(steps):
        if scaler:
            loss = closure()
            scaler.step(optimizer)
            scaler.update()
        elif callable(optimizer):
            loss = closure()
            optimizer(model.named_parameters())
        else:
            loss = optimizer.step(closure)
        scheduler.step(*[loss] if isinstance(scheduler, lr.ReduceLROnPlateau) else [])
    return dict(model.state_dict()) | ({"scale": torch.tensor(scaler.get_scale())} if scaler else {})


def pyro_model():
    import pyro
    import pyro.distributions as D

    pyro.sample("x", D.Normal(pyro.sample("mean", D.Normal(0.0, 1.0)), 1.0), obs=torch.tensor(3.0))


def pyro_guide():
    import pyro
    import pyro.distributions as D

    loc = pyro.param("loc", torch.tensor(0.1))
    scale = pyro.param("scale", torch.tensor(0.7), constraint=D.constraints.softplus_positive)
    factor = pyro.param("factor", torch.tensor(0.9), constraint=D.constraints.interval(0.3, 1.7))
    pyro.sample("mean", D.Normal(loc, scale * factor))


def start_pyro(case):
    import pyro
    from pyro.infer.autoguide import AutoNormal

    pyro.clear_param_store()
    if case == "scheduled":
        optimizer = pyro.optim.ExponentialLR(
            {"optimizer": optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.8}
        )
    elif case in ("clipped", "autoguide"):
        optimizer = pyro.optim.SGD({"lr": 0.1, "momentum": 0.9}, {"clip_norm": 0.1})
    else:
        optimizer = getattr(pyro.optim, case)({"lrd": 0.9} if case in ("ClippedAdam", "DCTAdam") else {})
    guide = {"guide": AutoNormal(pyro_model)} if case == "autoguide" else {}
    return {"optimizer": optimizer, "params": pyro.get_param_store(), **guide}


def train_pyro(run, steps):
    import pyro
    from pyro.infer import SVI, Trace_ELBO

    svi = SVI(pyro_model, run.get("guide", pyro_guide), run["optimizer"], Trace_ELBO())
    for _ in range(steps):
        svi.step()
        if hasattr(run["optimizer"], "step"):
            run["optimizer"].step()
    return {name: value.detach() for name, value in pyro.get_param_store().items()}


def resume(path):
    own = ["resuming.decay", "resuming.slightly"]
    run = graphser.load(path, trust=["pyro", "resuming"] if "autoguide" in path.name else own)
    if "params" in run:
        import pyro

        pyro.clear_param_store()
        pyro.get_param_store().set_state(run["params"].get_state())
    torch.set_rng_state(run["rng"].get_state())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return train(run, 5)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for path in Path(sys.argv[1]).glob("*.gser"):
        graphser.save(resume(path), path.with_suffix(".result"), durable=False)
