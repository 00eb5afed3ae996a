"""The time of a DynamicOptimizer's step as a ratio to the plain optimizer's, in one run."""

import copy
import statistics
import time

import torch
from torch import nn

import graphser

MODELS = {
    "transformer, 48 tensors": lambda: nn.Sequential(
        *(nn.TransformerEncoderLayer(128, 4, 512) for _ in range(4))
    ),
    "MLP 256 wide, 8 tensors": lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))),
    "MLP 16 wide, 200 tensors": lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(100))),
}
OPTIMIZERS = {"Adam": (torch.optim.Adam, {}), "SGD, momentum": (torch.optim.SGD, {"momentum": 0.9})}


def by_name(name):
    return {"lr": 1e-4 if name.endswith("bias") else 1e-3}


def medians(steps, rounds=200):
    """Take turns, so that a busy moment of the machine hits all alike."""
    times = [[] for _ in steps]
    for _ in range(rounds):
        for step, found in zip(steps, times):
            start = time.perf_counter()
            step()
            found.append(time.perf_counter() - start)
    return [statistics.median(found) for found in times]


def compare(model, cls, args):
    models = [copy.deepcopy(model) for _ in range(4)]
    for parameter in nn.ModuleList(models).parameters():
        parameter.grad = torch.randn_like(parameter)
    plain = cls(models[0].parameters(), **args)
    from_dict, walking = (graphser.DynamicOptimizer(cls, args) for _ in range(2))
    from_function = graphser.DynamicOptimizer(cls, lambda name: args | by_name(name))
    named = [dict(each.named_parameters()) for each in models]
    return medians(
        [
            plain.step,
            lambda: from_dict(named[1]),
            lambda: from_function(named[2]),
            lambda: walking(models[3].named_parameters()),
        ]
    )


def main():
    print("| model | optimizer | plain step | dict of args | function of args | with named_parameters() |")
    print("|---|---|---|---|---|---|")
    for model_name, build in MODELS.items():
        for name, (cls, args) in OPTIMIZERS.items():
            plain, *others = compare(build(), cls, args)
            ratios = " | ".join(f"{other / plain:.2f}×" for other in others)
            print(f"| {model_name} | {name} | {plain * 1e3:.2f} ms | {ratios} |")


if __name__ == "__main__":
    main()
