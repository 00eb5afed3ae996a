"""Runs an `autoflow(compile=True)` method by replaying a program of its tensor operations.

Programs are kept for each instance and signature: the method, its arguments without the values in their
tensors, and the global settings. One signature may have several programs, one for each path through the
method's branches. A call tries these in turn. If none applies, the method is traced, and the new program is
kept if it reproduces the eager result. A method that cannot be replayed runs eagerly from then on.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphser._terminal import warn
from graphser.prediction import caches
from graphser.prediction.arrays import map_leaves, map_tensors
from graphser.prediction.tracing import Diverged, Program, Trace

_MAX_SIGNATURES = 64  # for one instance; the oldest is dropped
_MAX_PROGRAMS = 4  # for one signature; inputs that take yet another path run eagerly


class _Call:
    """One call of a method, as a function of its tensor arguments alone."""

    def __init__(
        self, method: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.method = method
        self.instance = instance
        self._positions = range(len(args))
        self._arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs  # by position or by keyword
        self._tensors = {key: value for key, value in self._arguments.items() if isinstance(value, Tensor)}

    def __call__(self, *tensors: Tensor) -> Any:
        """Call the method with these tensors in the places of the given ones."""
        arguments = self._arguments | dict(zip(self._tensors, tensors))
        positional = [arguments.pop(position) for position in self._positions]
        result = self.method(self.instance, *positional, **arguments)
        # This computes a distribution's mean and variance now, so that a trace includes them.
        return map_tensors(lambda tensor: tensor, result)

    def inputs(self) -> list[Tensor]:
        """Return new copies of the tensor arguments, since each run may change its own in place."""
        return [tensor.clone() for tensor in self._tensors.values()]

    def signature(self) -> tuple[Any, ...]:
        """Describe all that a program takes for granted about a call, apart from the instance."""
        arguments = [(key, _describe_argument(value)) for key, value in self._arguments.items()]
        return self.method, *arguments, _global_settings()


class _Compilation(NamedTuple):
    """A call's eager result, with a program that reproduces it or else the reason why there is none."""

    result: Any
    program: Program | None = None
    obstacle: str | None = None


class _OpaqueResult(Exception):
    """A result holds an object that is made anew in each call, and is not a known container."""


def call_compiled(
    method: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a method through a program that is compiled for these arguments, if one can be."""
    call = _Call(method, instance, args, kwargs)
    cache = caches.current_cache(instance)
    programs = cache.programs.setdefault(call.signature(), [])
    if len(cache.programs) > _MAX_SIGNATURES:
        oldest = next(iter(cache.programs))
        del cache.programs[oldest]

    for program in programs:
        # After an error of an operation the method has to run, since it may handle or explain that.
        with contextlib.suppress(Diverged, RuntimeError):
            return program(*call.inputs())

    if method in cache.eager_methods or len(programs) >= _MAX_PROGRAMS:
        result = call(*call.inputs())
    else:
        compilation = _compile(call)
        result = compilation.result
        if compilation.program is not None:
            programs.append(compilation.program)
        else:
            cache.eager_methods.add(method)
            warn(f"{method.__qualname__} runs eagerly, because {compilation.obstacle}.")
    cache.snapshot = caches.Snapshot(instance)  # only now: the method itself may have set attributes
    return result


def _compile(call: _Call) -> _Compilation:
    """Trace a call, and check the program against an eager run."""
    # The first run fills a GP's caches. It is traced so as to find side effects before they happen twice.
    trace = Trace.record(call, call.inputs())
    if trace.obstacle:
        return _Compilation(trace.result, obstacle=trace.obstacle)
    expected = call(*call.inputs())

    # A change of a watched tensor drops the programs, so what follows from those alone need not be replayed.
    trace = Trace.record(call, call.inputs(), fixed=caches.watched_tensors(call.instance))
    if trace.obstacle:  # the method may have written into a tensor that was taken for fixed
        trace = Trace.record(call, call.inputs())
    if trace.obstacle:
        return _Compilation(expected, obstacle=trace.obstacle)

    try:
        program = trace.to_program()
        map_leaves(_require_same_leaf, program(*call.inputs()), expected)
    except _OpaqueResult as error:
        return _Compilation(expected, obstacle=f"it returns a {error}, whose contents cannot be replayed")
    except Exception:
        obstacle = "its compiled result differs from the eager one (does it draw random numbers?)"
        return _Compilation(expected, obstacle=obstacle)
    return _Compilation(expected, program)


def _require_same_leaf(replayed: Any, expected: Any) -> None:
    """Raise an error unless a leaf of a program's result equals that of the eager one."""
    if isinstance(expected, Tensor):
        torch.testing.assert_close(replayed, expected, equal_nan=True)
    elif replayed is not expected and type(expected) not in caches.PLAIN_TYPES:
        raise _OpaqueResult(type(expected).__name__)  # a replay would return it with the old tensors in it
    elif replayed != expected:
        raise Diverged


def _describe_argument(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    return caches.describe(value)


def _global_settings() -> tuple[Any, ...]:
    """Return the switches of torch and GPyTorch that change what a method computes."""
    found = [torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
    if gpytorch_settings := sys.modules.get("gpytorch.settings"):
        for name in gpytorch_settings.__all__:
            attributes = vars(getattr(gpytorch_settings, name))  # a setting keeps its value on its class
            found += [value for value in attributes.values() if type(value) in caches.PLAIN_TYPES]
    return tuple(found)
