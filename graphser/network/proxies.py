"""The stand-ins that flow through `forward`, and the capture of what fx alone would miss."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import TraceError
from torch.overrides import TorchFunctionMode

from graphser._core import Undo
from graphser.network import leaves, ops
from graphser.network.cutting import IN_PLACE_OPERATORS
from graphser.network.steps import items_in

_MATH = {id(function) for function in vars(math).values() if callable(function)}
_FIELDS = {name for result in torch.return_types.all_return_types for name in vars(result)["__match_args__"]}
# Questions whose answer neither training nor `.to()` changes. They are answered while tracing.
_STATIC = {"shape", "size", "dim", "ndim", "numel", "nelement", "is_floating_point", "__len__", "__hash__"}
# NumPy's functions of a size, as in `np.sqrt(x.size(-1))`, and its scalars' operators, by NumPy's names.
_UFUNCS = {
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10")},
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv},
    **{"floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow},
    **{"less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne},
    **{"greater": operator.gt, "greater_equal": operator.ge},
}


class Traced(fx.Proxy):
    """fx's proxy turns `a += b` into `a + b`, has every attribute, and forgets what is assigned to it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (name in _FIELDS or hasattr(torch.Tensor, name)):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(torch.Tensor, name):
            raise TraceError(f"it assigns to a tensor's `{name}`")
        super().__setattr__(name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", ops.set_item, (self, key, value), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """Without this, NumPy would call the method of its function's name, which a size lacks."""
        if method != "__call__" or kwargs or ufunc.__name__ not in _UFUNCS:
            raise TraceError(f"it calls NumPy's `{ufunc.__name__}` on a traced value; use torch or math")
        return self.tracer.create_proxy("call_function", _UFUNCS[ufunc.__name__], args, {})


class _Attribute(Traced, fx.proxy.Attribute):
    def __hash__(self) -> int:
        """`x.dtype in {torch.float16}` would be false, with no comparison to notice."""
        raise TraceError(f"it looks a tensor's `{self.attr}` up in a set or dict")


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.tracer.create_proxy("call_function", function, (self, *others), {})


for _operator in IN_PLACE_OPERATORS:
    setattr(Traced, f"__{_operator.__name__}__", _recorded(_operator))


class RecordEveryCall(TorchFunctionMode):
    """Records calls that involve no proxy too. fx would run `torch.randn(3)` once, and keep the result."""

    def __init__(self, tracer: fx.proxy.TracerBase) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kwargs = _unpacked(func), kwargs or {}
        name = func.__name__
        if name == "__set__":
            raise TraceError(f"it assigns to a tensor's `{func.__self__.__name__}`")
        if name == "__get__" or tensor_method(name) is func or name.startswith("__"):
            return self._method(func, args, kwargs)
        if not items_in((args, kwargs), torch.Tensor) and not items_in((args, kwargs), fx.Proxy):
            result = func(*args, **kwargs)
            if not isinstance(result, torch.Tensor):
                return result
        elif func is torch._C._set_grad_enabled:
            raise TraceError("it sets the grad mode from a traced value")
        return self.tracer.create_proxy("call_function", func, args, kwargs)

    def _method(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        is_attribute = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_attribute else func.__name__
        if name in _STATIC:
            return func(*args, **kwargs)
        member = getattr(self.tracer.proxy(self.tracer.create_arg(tensor)), name)  # type: ignore[arg-type]
        if is_attribute:
            return member
        result = member(*rest, **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        return tensor if in_place or getattr(operator, name, None) in IN_PLACE_OPERATORS else result


def tensor_method(name: str) -> Any:
    return _unpacked(getattr(torch.Tensor, name, None))


def _unpacked(function: Any) -> Any:
    return function.__wrapped__ if hasattr(function, "packs_sizes") else function


def _packing_sizes(function: Any, skip: int) -> Any:
    """torch takes `zeros((n, 3))` where n is a proxy, but not `zeros(n, 3)`."""

    @functools.wraps(function)
    def packed(*args: Any, **kwargs: Any) -> Any:
        if len(args) > skip + 1 and isinstance(args[skip], Traced):
            args = (*args[:skip], args[skip:])
        return function(*args, **kwargs)

    vars(packed)["packs_sizes"] = True
    return packed


def _isinstance(value: Any, kinds: Any) -> bool:
    """A proxy passes for a tensor, and the Network checks that its value is one."""
    if not isinstance(value, Traced):
        return isinstance(value, kinds)
    _recorded(ops.require_tensor)(value)
    return issubclass(torch.Tensor, kinds)


def _len(value: Any) -> Any:
    return _recorded(len)(value) if isinstance(value, Traced) else len(value)


def _taking_proxies(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record the calls of a function that knows nothing of proxies, such as `math.sqrt`."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if proxies := items_in((args, kwargs), Traced):
            return proxies[0].tracer.create_proxy("call_function", function, args, kwargs)
        return function(*args, **kwargs)

    return recorded


def patch_for_proxies(undo: Undo, namespaces: Collection[dict[str, Any]]) -> None:
    """Make some functions of torch and math take proxies, and `isinstance` and `len` in these globals."""
    undo.patch(vars(torch), "is_tensor", lambda value: _isinstance(value, torch.Tensor))
    for name in ("zeros", "ones", "empty", "rand", "randn"):
        undo.patch(vars(torch), name, _packing_sizes(getattr(torch, name), skip=0))
    for name in ("expand", "repeat", "view", "reshape", "new_zeros", "new_ones", "new_empty"):
        if name not in vars(torch.Tensor):
            undo.patch(torch.Tensor, name, _packing_sizes(getattr(torch.Tensor, name), skip=1))
    for namespace in (vars(math), *namespaces):
        for name, value in list(namespace.items()):
            if id(value) in _MATH:
                undo.patch(namespace, name, _taking_proxies(value))
    # What was given to `torch.fx.wrap`. A function of the user's is traced through, as it needs its source.
    for (_, name), namespace in list(fx._symbolic_trace._wrapped_fns_to_patch.items()):
        function = namespace.get(name, vars(builtins).get(name))
        if callable(function) and leaves.is_portable(function):
            undo.patch(namespace, name, _taking_proxies(function))
    for namespace in namespaces:
        for name, shadow in (("isinstance", _isinstance), ("len", _len)):
            if name not in namespace:
                undo.patch(namespace, name, shadow)
