"""The conditions under which constructors run at load: private randomness, little work, and a budget."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphser._core.expansion import check_expansion_limit
from graphser._core.reconcile.budget import FACTORIES, Budget
from graphser._core.registry import Call, rules_for
from graphser._core.state import descendants
from graphser.graph.terms import ATOMS

_SMALL = 4096  # elements. Smaller tensors are initialised anyway, since constructors may compute with them
_FEW = 2000  # a call whose numbers and modules multiply to no more cannot loop for long

_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "zero_", "fill_"}
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("rand_like", "randn_like", "randint_like", "_standard_gamma", "_sample_dirichlet", "kaiming_uniform_"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_RANDOM_IN_TRAINING = "dropout", "rrelu", "multi_head_attention"


class Sandbox(TorchFunctionMode):
    """While it is entered, every torch call of this thread passes through it."""

    def __init__(self, budget: Budget, *, meta: bool) -> None:
        super().__init__()
        self.budget = budget
        self.generator = torch.Generator()
        self.initialise = False  # whether large weights get their initial values
        self.meta = meta  # the model was saved without values, so its weights may be of any size
        self._strict = False
        self._data: Tensor | None = None  # what `parameter.data` last returned

    def construct(self, obj: Any, call: Call, *, stock: bool, chosen: bool) -> None:
        """Run a constructor. Any file may ask for a `stock` one, so all that it does is counted.

        Nothing is counted if the caller has `chosen` the arguments.
        """
        self.budget.waived, self._strict = chosen, stock and not chosen
        counted = self._strict and self._admit(obj, call)
        try:
            with self, self.budget.counting_steps() if counted else contextlib.nullcontext():
                obj.__init__(*call.args, **call.kwargs)
        finally:
            self.budget.waived = False

    def _admit(self, obj: Any, call: Call) -> bool:
        """Check the arguments, and tell whether they could make the constructor loop for long."""
        cls: type = type(obj)
        rules, arguments = rules_for(cls), [*call.args, *call.kwargs.values()]
        if not ATOMS.issuperset(map(type, arguments)):
            check_expansion_limit(arguments, f"an argument of {cls.__name__}")
        for rule in rules.costs:
            self.budget.charge(rule(obj, call))
        if rules.container:
            return False
        largest, modules = 1, 1
        for value in [x for arg in arguments for x in (arg if isinstance(arg, tuple | list) else [arg])]:
            if type(value) is int:
                largest = max(largest, abs(value))
            elif isinstance(value, nn.Module):
                modules += sum(1 for _ in descendants(value))
            elif (
                type(value) not in ATOMS
                and not isinstance(value, Tensor | torch.dtype)
                and not callable(value)
            ):
                return True
        return largest * modules > _FEW

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            result = func(*args)
            if isinstance(result, Tensor) and isinstance(args[0], nn.Parameter):
                self._data = result
            return result
        self.budget.charge(0, calls=1)
        if name in _FILLS and not self.initialise:
            target: Tensor = args[0] if args else kwargs["tensor"]
            if (isinstance(target, nn.Parameter) or target is self._data) and target.numel() > _SMALL:
                return target
        if name in FACTORIES:
            return self._create(func, name, args, kwargs)
        if not self.budget.waived:
            self.budget.foresee(func, name, args, kwargs)
        result = self._call(func, name, args, kwargs)
        if self._strict and _is_new(result, (*args, *kwargs.values())):
            self.budget.charge(result.numel() * result.itemsize)
        return result

    def _create(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        nbytes = self.budget.planned_size(func, name, args, kwargs)
        skips = nbytes > 4 * _SMALL and not self.initialise
        if str(kwargs.get("device")) == "meta" or (self.meta and skips):
            return func(*args, **{**kwargs, "device": "meta"})
        self.budget.charge(nbytes)
        kwargs = {**kwargs, "device": "cpu"}
        if name in ("rand", "randn") and skips:
            kwargs.pop("generator", None)
            return torch.empty(*args, **kwargs)
        result = self._call(func, name, args, kwargs)
        self.budget.charge(result.numel() * result.itemsize - nbytes)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _RANDOM and kwargs.get("generator") is None and not (args and args[-1] is self.generator):
            if name.endswith("_like"):  # before torch 2.10 these take no generator
                func, args, kwargs = _without_like(name, args, kwargs)
            kwargs = {**kwargs, "generator": self.generator}
        elif "training" in kwargs and any(part in name for part in _RANDOM_IN_TRAINING):
            kwargs = {**kwargs, "training": False}  # it is a trial run, to learn a shape
        return func(*args, **kwargs)


def _is_new(result: Any, arguments: tuple[Any, ...]) -> bool:
    """Tell whether a result has memory of its own."""
    if not _has_memory(result):
        return False
    address = result.untyped_storage().data_ptr()
    return not any(_has_memory(x) and x.untyped_storage().data_ptr() == address for x in arguments)


def _has_memory(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta


def _without_like(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    like, *bounds = args
    options = {"dtype": like.dtype, "device": like.device, **kwargs}
    options.pop("memory_format", None)
    return getattr(torch, name.removesuffix("_like")), (*bounds, like.shape), options
