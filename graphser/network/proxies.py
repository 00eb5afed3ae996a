"""The proxies that flow through `forward` in place of tensors, and the patches that record what they miss.

An fx proxy reports each operation on it to its tracer, here the `Recorder`. That alone misses three things:

- writes in place, which `TracedValue` adds;
- calls of torch that involve no proxy, such as `torch.randn(3)`, which `RecordEveryCall` adds;
- functions that do not ask their arguments, such as `math.sqrt` and `len`, which `patch_for_proxies` adds.
"""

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
from graphser.network.steps import items_in

Namespace = dict[str, Any]
"""The globals of a Python module."""

_MATH_FUNCTION_IDS = {id(function) for function in vars(math).values() if callable(function)}
# The fields of torch's named tuples, such as the `values` and `indices` of `torch.max`.
_RESULT_FIELDS = {name for cls in torch.return_types.all_return_types for name in vars(cls)["__match_args__"]}
# Questions about a real tensor whose answer neither training nor `.to()` changes.
_STATIC = {"shape", "size", "dim", "ndim", "numel", "nelement", "is_floating_point", "__len__", "__hash__"}
# What is recorded for NumPy's functions of a size, as in `np.sqrt(x.size(-1))`, and its scalars' operators.
_UFUNCS: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "log2": math.log2,
    "log10": math.log10,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class TracedValue(fx.Proxy):
    """Stands for a node's value while `forward` is recorded.

    It is closer to a tensor than fx's own proxy, which turns `a += b` into `a + b`, has every attribute, and
    forgets what is assigned to it.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (name in _RESULT_FIELDS or hasattr(torch.Tensor, name)):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return _TracedAttribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(torch.Tensor, name):
            raise TraceError(f"it assigns to a tensor's `{name}`")
        super().__setattr__(name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        _record_call(ops.set_item, self, key, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """Record a NumPy function of a size. NumPy would call the method of that name, which a size lacks."""
        if method != "__call__" or kwargs or ufunc.__name__ not in _UFUNCS:
            raise TraceError(f"it calls NumPy's `{ufunc.__name__}` on a traced value; use torch or math")
        return _record_call(_UFUNCS[ufunc.__name__], *args)


class _TracedAttribute(TracedValue, fx.proxy.Attribute):
    """Stands for `value.name`, which is recorded as a method once it is called, or else once it is used."""

    def __hash__(self) -> int:
        # `x.dtype in {torch.float16}` would be false, with no comparison to notice.
        raise TraceError(f"it looks a tensor's `{self.attr}` up in a set or dict")


def _record_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Record a call that has a proxy among its arguments, and return the proxy for its result."""
    tracer = items_in((args, kwargs), TracedValue)[0].tracer
    return tracer.create_proxy("call_function", function, args, kwargs)


def _operator_method(function: Callable[[Any, Any], Any]) -> Callable[[TracedValue, Any], Any]:
    """Make a method such as `__iadd__`, which records a call of its operator."""
    return lambda self, other: _record_call(function, self, other)


for _operator in ops.IN_PLACE_OPERATORS:
    setattr(TracedValue, f"__{_operator.__name__}__", _operator_method(_operator))


class RecordEveryCall(TorchFunctionMode):
    """Records the calls of torch that involve no proxy too.

    fx would run `torch.randn(3)` or `self.weight.exp()` once, and keep the result as a constant.
    """

    def __init__(self, tracer: fx.proxy.TracerBase) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = _unpatched(func)
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__set__":
            raise TraceError(f"it assigns to a tensor's `{func.__self__.__name__}`")
        if name == "__get__":
            return self._read_attribute(func, args)
        if tensor_method(name) is func or name.startswith("__"):
            return self._call_method(func, args, kwargs)

        if items_in((args, kwargs), torch.Tensor) or items_in((args, kwargs), fx.Proxy):
            if func is torch._C._set_grad_enabled:
                raise TraceError("it sets the grad mode from a traced value")
        else:
            # Only its result tells a factory, which is recorded, from a function such as `torch.device`.
            result = func(*args, **kwargs)
            if not isinstance(result, torch.Tensor):
                return result
        return self.tracer.create_proxy("call_function", func, args, kwargs)

    def _read_attribute(self, getter: Any, args: tuple[Any, ...]) -> Any:
        """Record the reading of a real tensor's attribute, such as `self.weight.T`."""
        name = getter.__self__.__name__
        if name in _STATIC:
            return getter(*args)
        return getattr(self._proxy_for(args[0]), name)

    def _call_method(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call of a real tensor's method or operator."""
        name = method.__name__
        if name in _STATIC:
            return method(*args, **kwargs)
        tensor, *rest = args
        result = getattr(self._proxy_for(tensor), name)(*rest, **kwargs)
        # After `self.count += 1`, the module must still hold its buffer, and not a proxy.
        return tensor if _is_in_place(name) else result

    def _proxy_for(self, tensor: torch.Tensor) -> fx.Proxy:
        node: Any = self.tracer.create_arg(tensor)
        return self.tracer.proxy(node)


def _is_in_place(method_name: str) -> bool:
    """Tell whether a tensor's method overwrites it, as `add_` and `__iadd__` do."""
    if method_name.endswith("__"):
        return getattr(operator, method_name, None) in ops.IN_PLACE_OPERATORS
    return method_name.endswith("_")


def tensor_method(name: str) -> Any:
    """Return torch's own method of `Tensor` by name, also while it is patched, or None if there is none."""
    return _unpatched(getattr(torch.Tensor, name, None))


def patch_for_proxies(undo: Undo, namespaces: Collection[Namespace]) -> None:
    """Make some functions of torch, math and Python take proxies, until `undo` ends.

    Args:
        undo: The block that takes the patches back.
        namespaces: The globals of the files that define the model. Only there are `isinstance`, `len` and
            names imported from math replaced.
    """
    undo.patch(vars(torch), "is_tensor", lambda value: _isinstance(value, torch.Tensor))
    _patch_functions_of_sizes(undo)

    for namespace in (vars(math), *namespaces):
        for name, value in list(namespace.items()):
            if id(value) in _MATH_FUNCTION_IDS:
                undo.patch(namespace, name, _taking_proxies(value))

    # What was given to `torch.fx.wrap`. A function of the user's is traced through, as it needs its source.
    for (_, name), namespace in list(fx._symbolic_trace._wrapped_fns_to_patch.items()):
        function = namespace.get(name, vars(builtins).get(name))
        if callable(function) and not leaves.needs_source(function):
            undo.patch(namespace, name, _taking_proxies(function))

    for namespace in namespaces:
        for name, replacement in (("isinstance", _isinstance), ("len", _len)):
            if name not in namespace:
                undo.patch(namespace, name, replacement)


def _patch_functions_of_sizes(undo: Undo) -> None:
    """Make `zeros(n, 3)` and the like work where n is a proxy. torch then takes only `zeros((n, 3))`."""
    for name in ("zeros", "ones", "empty", "rand", "randn"):
        undo.patch(vars(torch), name, _packing_sizes(getattr(torch, name), first_size=0))
    for name in ("expand", "repeat", "view", "reshape", "new_zeros", "new_ones", "new_empty"):
        if name not in vars(torch.Tensor):
            undo.patch(torch.Tensor, name, _packing_sizes(getattr(torch.Tensor, name), first_size=1))


def _packing_sizes(function: Any, first_size: int) -> Any:
    """Wrap a function so that it gets its arguments from the position `first_size` on as one tuple."""

    @functools.wraps(function)
    def packing(*args: Any, **kwargs: Any) -> Any:
        sizes = args[first_size:]
        if len(sizes) > 1 and isinstance(sizes[0], TracedValue):
            args = (*args[:first_size], sizes)
        return function(*args, **kwargs)

    vars(packing)["packs_sizes"] = True
    return packing


def _unpatched(function: Any) -> Any:
    """Undo `_packing_sizes`, so that a step holds torch's own function."""
    return function.__wrapped__ if hasattr(function, "packs_sizes") else function


def _taking_proxies(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that knows nothing of proxies, such as `math.sqrt`, to record the calls with one."""

    @functools.wraps(function)
    def recording(*args: Any, **kwargs: Any) -> Any:
        if items_in((args, kwargs), TracedValue):
            return _record_call(function, *args, **kwargs)
        return function(*args, **kwargs)

    return recording


def _isinstance(value: Any, classes: Any) -> bool:
    """Let a proxy pass for a tensor, and add a step that checks that its value is one."""
    if not isinstance(value, TracedValue):
        return isinstance(value, classes)
    _record_call(ops.require_tensor, value)
    return issubclass(torch.Tensor, classes)


def _len(value: Any) -> Any:
    """Record the length of a proxy. The builtin allows no answer but an int."""
    return _record_call(len, value) if isinstance(value, TracedValue) else len(value)
