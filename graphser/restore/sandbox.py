"""The conditions under which constructors run at load: private randomness, little work, and a budget."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphser.errors import RestoreError

BYTES_ALLOWED, BYTES_PER_BYTE = 256 << 20, 16
CALLS_ALLOWED, CALLS_PER_ITEM = 20_000, 2_000
_SMALL = 4096  # elements. Smaller tensors are initialised anyway, since constructors may compute with them

_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "zero_", "fill_"}
_SIZED = {"empty", "zeros", "ones", "rand", "randn"}
_FACTORIES = _SIZED | {
    "full",
    "eye",
    "arange",
    "linspace",
    "logspace",
    "randint",
    "randperm",
    "empty_strided",
}
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("rand_like", "randn_like", "randint_like", "_standard_gamma", "_sample_dirichlet", "kaiming_uniform_"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_GROWING = {"repeat", "tile", "repeat_interleave", "outer", "kron", "cartesian_prod", "diag", "diag_embed"}


class OverBudget(RestoreError):
    """Constructors make far more than the file holds."""


class Sandbox(TorchFunctionMode):
    """While it is entered, every torch call of this thread passes through it."""

    def __init__(self, nbytes: int, items: int, *, meta: bool) -> None:
        super().__init__()
        self.generator = torch.Generator()
        self.initialise = False  # whether large weights get their initial values
        self.trusted = False  # whether the caller, not the file, chose the arguments
        self.meta = meta  # the model was saved without values, so its weights may be of any size
        self.bytes_left = BYTES_ALLOWED + BYTES_PER_BYTE * nbytes
        self.calls_left = CALLS_ALLOWED + CALLS_PER_ITEM * items
        self._data: Tensor | None = None  # what `parameter.data` last returned

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            result = func(*args)
            if isinstance(result, Tensor) and isinstance(args[0], nn.Parameter):
                self._data = result
            return result
        self.charge(0)
        if name in _FILLS and not self.initialise:
            target = args[0] if args else kwargs["tensor"]
            if (isinstance(target, nn.Parameter) or target is self._data) and target.numel() > _SMALL:
                return target
        if name in _FACTORIES:
            return self._create(func, name, args, kwargs)
        if name in _GROWING:
            self.charge(_dry_run(func, args, kwargs))
        result = self._call(func, name, args, kwargs)
        if isinstance(result, Tensor) and not result.is_meta and not any(result is arg for arg in args):
            self._check(result.numel() * result.element_size())  # an expanded view may be copied next
        return result

    def charge(self, nbytes: int) -> None:
        self._check(nbytes)
        self.bytes_left -= nbytes * (not self.trusted)
        self.calls_left -= not self.trusted

    def _check(self, nbytes: int) -> None:
        if not self.trusted and (nbytes > self.bytes_left or self.calls_left < 0):
            what = (
                "makes far more tensors" if self.calls_left < 0 else f"allocates far more ({nbytes:,} bytes)"
            )
            raise OverBudget(f"it {what} than the file holds")

    def _create(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        count = _count(func, name, args, kwargs)
        nbytes = count * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if str(kwargs.get("device")) == "meta" or (self.meta and count > _SMALL and not self.initialise):
            return func(*args, **{**kwargs, "device": "meta"})
        self.charge(nbytes)
        kwargs = {**kwargs, "device": "cpu"}
        if name in ("rand", "randn") and count > _SMALL and not self.initialise:
            kwargs.pop("generator", None)
            return torch.empty(*args, **kwargs)
        return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _RANDOM and kwargs.get("generator") is None and not (args and args[-1] is self.generator):
            if name.endswith("_like"):  # before torch 2.10 these take no generator
                func, args, kwargs = _without_like(name, args, kwargs)
            kwargs = {**kwargs, "generator": self.generator}
        elif ("dropout" in name or name == "rrelu") and "training" in kwargs:  # a trial run, to learn a shape
            kwargs = {**kwargs, "training": False}
        return func(*args, **kwargs)


def _count(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
    """Count the elements that a factory would make."""
    if name not in _SIZED and name != "full":
        return _dry_run(func, args, {**kwargs, "device": "meta"}, bound=_bound(args, kwargs)) // 4
    size = kwargs.get(
        "size", args[0] if args and hasattr(args[0], "__len__") and not torch.is_tensor(args[0]) else args
    )
    return math.prod(map(int, size))


def _bound(args: Any, kwargs: dict[str, Any]) -> float:
    """The square of the product of all numbers is more elements than any of these calls makes."""
    flat = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, tuple | list) else [arg])]
    sizes = [
        x.numel() if isinstance(x, Tensor) else abs(x) for x in flat if isinstance(x, Tensor | int | float)
    ]
    return math.prod(max(size, 1 / size, 1) for size in sizes if size) ** 2


def _dry_run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], bound: float | None = None) -> int:
    """Return the bytes that a call would make. Only a call that may be large is tried, on the meta device."""
    if (_bound(args, kwargs) if bound is None else bound) < 1 << 24:
        return 0
    try:
        result = func(*[arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args], **kwargs)
    except (RuntimeError, NotImplementedError):
        return 0
    return int(result.numel() * result.element_size())


def _without_like(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    like, *bounds = args
    options = {"dtype": like.dtype, "device": like.device, **kwargs}
    options.pop("memory_format", None)
    return getattr(torch, name.removesuffix("_like")), (*bounds, like.shape), options
