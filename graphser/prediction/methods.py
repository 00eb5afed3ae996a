"""`autoflow`: makes a method take and return NumPy arrays.

A call converts each argument to a tensor, by its spec if it has one. It runs the method without gradients,
eagerly or through `compiling.py`, and converts the tensors in the result to arrays.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, overload

import numpy as np
import torch

from graphser._core import Undo, interruptible, signature_of
from graphser.errors import GraphserError
from graphser.prediction.arrays import ModelPlacement, as_array, map_tensors, to_numpy, to_tensor
from graphser.prediction.caches import refresh_gp_caches
from graphser.prediction.compiling import call_compiled

_inside_autoflow = contextvars.ContextVar("inside an autoflow method", default=False)
_PROVIDED = "_provided"  # an attribute of each `compute_x` that autoflow has made
_STRING_KINDS = "SUT"  # NumPy's codes for bytes, and for strings of fixed and of variable width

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
    if len(specs) == 1 and callable(specs[0]) and not isinstance(specs[0], type):  # a bare `@autoflow`
        return _AutoflowMethod(specs[0], [], compile)
    parsed = [_Spec.parse(spec) for spec in specs]
    return lambda method: _AutoflowMethod(method, parsed, compile)


class _Spec(NamedTuple):
    """The dtype and the shape that an argument must have. None leaves either open."""

    dtype: torch.dtype | None = None
    shape: Sequence[int | None] | None = None

    @classmethod
    def parse(cls, spec: Any) -> Self:
        """Read an `ArgumentSpec` as the user wrote it."""
        parts = spec if isinstance(spec, tuple | list) else [spec]
        match parts:
            case [torch.dtype() | None as dtype] | [torch.dtype() | None as dtype, None]:
                return cls(dtype)
            case [torch.dtype() | None as dtype, [*shape]] if all(isinstance(n, int | None) for n in shape):
                return cls(dtype, shape)
        raise GraphserError(f"autoflow cannot read {spec!r}. Write a spec as (torch.float64, [None, 2]).")

    def convert(self, value: Any, what: str, placement: ModelPlacement) -> torch.Tensor:
        """Check an argument against this spec, and return it as a tensor on the model's device."""
        tensor = to_tensor(as_array(value, what), what)
        if not self._allows_shape(tensor.shape):
            raise GraphserError(f"{what} must have the shape {self.shape}, not {list(tensor.shape)}.")
        if self.dtype is None:
            return placement.move(tensor)
        converted = tensor.to(self.dtype)
        is_integer = not (self.dtype.is_floating_point or self.dtype.is_complex)
        has_overflowed = is_integer and not converted.long().equal(tensor.long())
        if has_overflowed or not torch.can_cast(tensor.dtype, self.dtype):
            raise GraphserError(f"{what} must be {self.dtype}, which cannot hold its {tensor.dtype} values.")
        return converted.to(placement.device)

    def _allows_shape(self, shape: torch.Size) -> bool:
        if self.shape is None:
            return True
        if len(self.shape) != len(shape):
            return False
        return all(wanted is None or wanted == size for wanted, size in zip(self.shape, shape))


class _AutoflowMethod:
    """A decorated method. Once its class exists, `__set_name__` puts plain functions in its place."""

    def __init__(self, method: Method, specs: list[_Spec], compile: bool) -> None:
        self._method = method
        self._compile = compile
        self._signature = signature_of(method)
        names = list(self._signature.parameters)[1:]  # without `self`
        if len(specs) > len(names):
            raise GraphserError(
                f"autoflow has {len(specs)} specs for the {len(names)} arguments of {method.__qualname__}. "
                "Give at most one for each argument after `self`."
            )
        self._specs = {name: spec for name, spec in zip(names, specs) if spec != _Spec()}
        functools.update_wrapper(self, method, updated=())

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_tensors = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        if has_tensors or _inside_autoflow.get():  # torch code is calling, and wants tensors back
            return self._method(instance, *args, **kwargs)
        return self._call_with_arrays(self._method, instance, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind to an instance. This serves a method that is assigned to a class which exists already."""
        return self if instance is None else functools.partial(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        """Put the method on its class as a plain function, and beside `build_x` put `compute_x`."""

        @functools.wraps(self._method)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(instance, *args, **kwargs)

        @functools.wraps(self._method)
        def compute(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            build = getattr(type(instance), name)
            is_overridden = build is not method  # by a subclass
            return self._call_with_arrays(build if is_overridden else self._method, instance, args, kwargs)

        setattr(owner, name, method)
        compute_name = "compute_" + name.removeprefix("build_")
        if name.startswith("build_") and not _has_own_method(owner, compute_name):
            compute.__name__ = compute_name
            compute.__qualname__ = f"{owner.__qualname__}.{compute_name}"
            setattr(compute, _PROVIDED, True)
            setattr(owner, compute_name, compute)

    @interruptible
    def _call_with_arrays(self, method: Method, instance: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Convert the arguments, call the method or a subclass's override of it, and convert the result."""
        bound = self._signature.bind(instance, *args, **kwargs)
        self._convert_arguments(bound, ModelPlacement.of(instance))
        with Undo() as undo, torch.no_grad():
            undo.add(_inside_autoflow.set, _inside_autoflow.get())
            _inside_autoflow.set(True)
            if self._compile:
                result = call_compiled(method, instance, bound.args[1:], bound.kwargs)
            else:
                refresh_gp_caches(instance)
                result = method(*bound.args, **bound.kwargs)
            return map_tensors(to_numpy, result)

    def _convert_arguments(self, bound: inspect.BoundArguments, placement: ModelPlacement) -> None:
        """Convert the arguments after `self` in place, those in `*args` and `**kwargs` one by one."""
        for name, value in list(bound.arguments.items())[1:]:
            convert = functools.partial(self._convert_argument, name, placement)
            match self._signature.parameters[name].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(map(convert, value))
                case inspect.Parameter.VAR_KEYWORD:
                    bound.arguments[name] = {key: convert(item) for key, item in value.items()}
                case _:
                    bound.arguments[name] = convert(value)

    def _convert_argument(self, name: str, placement: ModelPlacement, value: Any) -> Any:
        """Convert an argument that has a spec or is an array to a tensor, and leave any other as it is."""
        if value is None or not (name in self._specs or _is_numeric_array(value)):
            return value
        what = f"The argument {name!r} of {self._method.__qualname__}"
        return self._specs.get(name, _Spec()).convert(value, what, placement)


def _has_own_method(owner: type, name: str) -> bool:
    """Tell whether a class has a method, other than one that autoflow provided for a base class."""
    existing = getattr(owner, name, None)
    return existing is not None and (name in vars(owner) or not hasattr(existing, _PROVIDED))


def _is_numeric_array(value: Any) -> bool:
    """Tell whether a value is an array or a list of numbers. Text, tuples and single numbers are not."""
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], int | float | np.number) or _is_numeric_array(value[0]))
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in _STRING_KINDS
    return hasattr(value, "__array__") and not isinstance(value, np.generic)
