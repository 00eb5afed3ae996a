"""The compiled programs of each instance. They are kept beside it, so that no save or copy meets them."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphser.prediction import snapshots
from graphser.prediction.arrays import map_leaves, map_tensors
from graphser.prediction.tracing import Diverged, Trace

_MOST_SIGNATURES = 64  # for one instance; the oldest gives way
_MOST_PATHS = 4  # through one method's branches; inputs that take yet another run eagerly


@dataclass
class _Cache:
    snapshot: snapshots.Snapshot | None = None
    programs: dict[Any, list[Callable[..., Any]]] = field(default_factory=dict)
    refused: set[Callable[..., Any]] = field(default_factory=set)


_caches: dict[int, _Cache] = {}


def run(method: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method through a program that is compiled for these arguments, if one can be."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    inputs = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}

    def call(*tensors: torch.Tensor) -> Any:
        named = given | dict(zip(inputs, tensors))
        positional = [named.pop(index) for index in range(len(args))]
        return map_tensors(lambda tensor: tensor, method(instance, *positional, **named))

    def fresh() -> list[torch.Tensor]:  # each attempt may change its inputs in place
        return [tensor.clone() for tensor in inputs.values()]

    cache = _current(instance)
    described = [(key, _describe(value)) for key, value in given.items()]
    signature = (method, *described, snapshots.settings())
    programs = cache.programs.setdefault(signature, [])
    if len(cache.programs) > _MOST_SIGNATURES:
        del cache.programs[next(iter(cache.programs))]
    for program in programs:
        with contextlib.suppress(Diverged, RuntimeError):  # the method itself may handle or explain an error
            return program(*fresh())
    if method in cache.refused or len(programs) >= _MOST_PATHS:
        result = call(*fresh())
    else:
        result, outcome = _compile(instance, call, fresh)
        if isinstance(outcome, str):
            cache.refused.add(method)
            warnings.warn(f"{method.__qualname__} runs eagerly, because {outcome}.", stacklevel=5)
        else:
            programs.append(outcome)
    cache.snapshot = snapshots.Snapshot(instance)
    return result


def refresh(instance: Any) -> None:
    """Before an eager call, clear the caches of a GP that has changed since the last one."""
    if isinstance(instance, torch.nn.Module) and snapshots.have_caches(instance.modules()):
        cache = _current(instance)
        cache.snapshot = cache.snapshot or snapshots.Snapshot(instance)


def _current(instance: Any) -> _Cache:
    if id(instance) not in _caches:
        weakref.finalize(instance, _caches.pop, id(instance), None)
        _caches[id(instance)] = _Cache()
    cache = _caches[id(instance)]
    if cache.snapshot is None or not cache.snapshot.holds(instance):
        if cache.snapshot is not None:
            cache.snapshot.drop_outdated_state()
        cache.snapshot = None
        cache.programs.clear()
        cache.refused.clear()
        snapshots.clear_caches(instance)
    return cache


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device
    return snapshots.tokens(value)


def _compile(
    instance: Any, call: Callable[..., Any], fresh: Callable[[], list[torch.Tensor]]
) -> tuple[Any, Callable[..., Any] | str]:
    """Return the eager result, with a program that reproduces it or the reason why there is none."""
    trace = Trace(call, fresh())  # finds side effects before they can happen twice, and fills caches
    if trace.obstacle:
        return trace.result, trace.obstacle
    expected = call(*fresh())
    trace = Trace(call, fresh(), fixed=snapshots.watched(instance))
    if trace.obstacle:  # it may have written into a tensor that was taken for fixed
        trace = Trace(call, fresh())
    if trace.obstacle:
        return expected, trace.obstacle
    try:
        program = trace.program()
        map_leaves(_assert_same, program(*fresh()), expected)
    except _Opaque as error:
        return expected, f"it returns a {error}, whose contents cannot be replayed"
    except Exception:
        return expected, "its compiled result differs from the eager one (does it draw random numbers?)"
    return expected, program


class _Opaque(Exception):
    """A result holds an object that is made anew in each call, and is not a known container."""


def _assert_same(found: Any, expected: Any) -> None:
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, equal_nan=True)
    elif found is not expected and not snapshots.is_plain(expected):  # tensors in it would go stale
        raise _Opaque(type(expected).__name__)
    elif found != expected:
        raise Diverged
