"""Runs single constructors for a load, and supplies the tensors that the file does not hold."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from graphser._core.names import name_of
from graphser._core.reconcile.budget import Budget
from graphser._core.reconcile.sandbox import Sandbox
from graphser._core.registry import Call
from graphser._core.trust.table import TRUSTED_NAMES
from graphser.graph import Graph
from graphser.graph.blocks import META


class Runner:
    def __init__(self, graph: Graph, *, other_stand_ins: bool) -> None:
        self.graph, self.other_stand_ins = graph, other_stand_ins
        self.used_stand_ins = False

    @functools.cached_property
    def sandbox(self) -> Sandbox:
        graph = self.graph
        budget = Budget(sum(block.nbytes for block in graph.blocks), len(graph.nodes) + len(graph.blocks))
        return Sandbox(budget, meta=any(spec.block == META for spec in graph.tensors))

    def call(self, seed: str, obj: Any, call: Call, *, initialise: bool, chosen: bool = False) -> None:
        """Run `obj`'s constructor. What it draws follows from `seed` and from `torch.initial_seed()`."""
        self.sandbox.initialise = initialise
        self.sandbox.generator.manual_seed(xxh3_64_intdigest(ascii((torch.initial_seed(), seed)).encode()))
        self.sandbox.construct(obj, call, stock=name_of(type(obj)) in TRUSTED_NAMES, chosen=chosen)

    def stand_in(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Stand for an argument that was not stored. A second kind of values shows what depends on it."""
        self.used_stand_ins = True
        self.sandbox.budget.charge(math.prod(shape) * dtype.itemsize)
        if not self.other_stand_ins:
            return torch.ones(shape, dtype=dtype, device="cpu")
        values = torch.rand(shape, generator=torch.Generator(), device="cpu")
        return (values * 7 - 5 if dtype.is_floating_point else (values * 4).floor() * 2).to(dtype)
