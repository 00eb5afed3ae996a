"""`autoflow`: a method that takes and returns NumPy arrays."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from graphser._core import Undo, interruptible, signature_of
from graphser.errors import GraphserError
from graphser.prediction import compiling
from graphser.prediction.arrays import Placement, as_array, map_tensors, to_numpy, to_tensor

_inside = contextvars.ContextVar("inside an autoflow method", default=False)

Method = Callable[..., Any]
ArgumentSpec = tuple[torch.dtype | None, Sequence[int | None] | None] | torch.dtype | None
"""The `(dtype, shape)` of one argument, or its dtype alone. None leaves either open."""


@overload
def autoflow(*specs: ArgumentSpec, compile: bool = False) -> Callable[[Method], Method]: ...


@overload
def autoflow(method: Method, /, *, compile: bool = False) -> Method: ...


def autoflow(*specs: ArgumentSpec | Method, compile: bool = False) -> Method:
    """Decorate a method so that it takes and returns NumPy arrays. On `build_x`, also provide `compute_x`.

    The method runs in the module's present mode, without gradients. Called with a tensor, or from another
    autoflow method, it is the plain method: tensors out, with gradients. `compute_x` always returns arrays.

    Args:
        *specs: For each argument after `self`, its `(dtype, shape)`, with None for any size. Without a
            spec, arrays and lists of numbers become tensors on the module's device, floats in its dtype.
        compile: Whether to record the tensor operations of the first call with each signature, and replay
            them in later calls. That pays for GP posteriors. Keep Python side effects out of such a method.

    Returns:
        The decorator, or the decorated method if written as a bare `@autoflow`.

    Raises:
        GraphserError: A spec cannot be read, or there are more specs than arguments. The decorated method
            raises it for an argument that does not fit its spec.

    Example:
        >>> class Model(nn.Module):
        ...     @graphser.autoflow((torch.float64, [None, 2]))
        ...     def build_mean(self, x):
        ...         return self(x).mean
        >>> Model().compute_mean(np.zeros((5, 2)))
    """
    if len(specs) == 1 and callable(specs[0]) and not isinstance(specs[0], type):
        return _Flow(specs[0], [], compile)
    parsed = [_Spec.parse(spec) for spec in specs]
    return lambda method: _Flow(method, parsed, compile)


class _Spec(NamedTuple):
    dtype: torch.dtype | None = None
    shape: Sequence[int | None] | None = None

    @classmethod
    def parse(cls, spec: Any) -> "_Spec":
        match spec if isinstance(spec, tuple | list) else [spec]:
            case [torch.dtype() | None as dtype] | [torch.dtype() | None as dtype, None]:
                return cls(dtype)
            case [torch.dtype() | None as dtype, [*shape]] if all(isinstance(n, int | None) for n in shape):
                return cls(dtype, shape)
        raise GraphserError(f"autoflow cannot read {spec!r}. Write a spec as (torch.float64, [None, 2]).")

    def convert(self, value: Any, what: str, placement: Placement) -> torch.Tensor:
        tensor = to_tensor(value if isinstance(value, torch.Tensor) else as_array(value, what), what)
        if self.shape is not None and not (
            len(self.shape) == tensor.ndim and all(a in (None, b) for a, b in zip(self.shape, tensor.shape))
        ):
            raise GraphserError(f"{what} must have the shape {self.shape}, not {list(tensor.shape)}.")
        if self.dtype is None:
            return placement.put(tensor)
        converted = tensor.to(self.dtype)
        exact = self.dtype.is_floating_point or self.dtype.is_complex or converted.long().equal(tensor.long())
        if not (torch.can_cast(tensor.dtype, self.dtype) and exact):
            raise GraphserError(f"{what} must be {self.dtype}, which cannot hold its {tensor.dtype} values.")
        return converted.to(placement.device)


class _Flow:
    """A decorated method, until its class exists: then plain functions take its place."""

    def __init__(self, method: Callable[..., Any], specs: list[_Spec], compile: bool) -> None:
        self.method, self.compile, self.signature = method, compile, signature_of(method)
        names = list(self.signature.parameters)[1:]
        if len(specs) > len(names):
            raise GraphserError(
                f"autoflow has {len(specs)} specs for the {len(names)} arguments of {method.__qualname__}. "
                "Give at most one for each argument after `self`."
            )
        self.specs = {name: spec for name, spec in zip(names, specs) if spec != _Spec()}
        functools.update_wrapper(self, method, updated=())

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _inside.get() or any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
            return self.method(instance, *args, **kwargs)  # torch code is calling, and wants tensors
        return self.run(self.method, instance, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        @functools.wraps(self.method)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(instance, *args, **kwargs)

        @functools.wraps(self.method)
        def compute(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            latest = getattr(type(instance), name)  # a subclass may have overridden it
            return self.run(self.method if latest is method else latest, instance, args, kwargs)

        setattr(owner, name, method)
        twin = "compute_" + name.removeprefix("build_")
        present = getattr(owner, twin, None)
        if name.startswith("build_") and (
            present is None or (twin not in vars(owner) and hasattr(present, "_provided"))
        ):
            compute.__name__, compute.__qualname__ = twin, f"{owner.__qualname__}.{twin}"
            vars(compute)["_provided"] = True
            setattr(owner, twin, compute)

    @interruptible
    def run(self, method: Callable[..., Any], instance: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        placement = Placement.of(instance)
        bound = self.signature.bind(instance, *args, **kwargs)
        for name, value in list(bound.arguments.items())[1:]:
            convert = functools.partial(self._convert, name, placement)
            match self.signature.parameters[name].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(map(convert, value))
                case inspect.Parameter.VAR_KEYWORD:
                    bound.arguments[name] = {key: convert(item) for key, item in value.items()}
                case _:
                    bound.arguments[name] = convert(value)
        with Undo() as undo:
            undo.add(_inside.set, _inside.get())
            _inside.set(True)
            with torch.no_grad():
                if self.compile:
                    result = compiling.run(method, instance, bound.args[1:], bound.kwargs)
                else:
                    compiling.refresh(instance)
                    result = method(*bound.args, **bound.kwargs)
                return map_tensors(to_numpy, result)

    def _convert(self, name: str, placement: Placement, value: Any) -> Any:
        what = f"The argument {name!r} of {self.method.__qualname__}"
        if value is None or not (name in self.specs or _is_array(value)):
            return value
        return self.specs.get(name, _Spec()).convert(value, what, placement)


def _is_array(value: Any) -> bool:
    """Arrays and lists of numbers become tensors. Text, tuples and single numbers are passed as they are."""
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], int | float | np.number) or _is_array(value[0]))
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "SUT"
    return hasattr(value, "__array__") and not isinstance(value, np.generic)
