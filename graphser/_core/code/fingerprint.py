"""The fingerprint of a class: a digest of the code that its constructor reaches.

It covers the base classes, and the methods, functions and classes that a constructor names, as far as
they are the class's own code. Classes of the default table go by their release instead.

It leaves out values: globals, class attributes and defaults. These may differ between two runs of the
same code, and the same code must give the saved model. So a change can be missed, and then the load
keeps the saved model and warns of what it discarded.
"""

import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from graphser._core.code.assignments import assignments_of
from graphser._core.code.bytecode import Op, definitions, dotted_names, functions_behind, look_up, steps_of
from graphser._core.code.packages import OwnCode
from graphser.graph import Fingerprint

_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


class Reach(NamedTuple):
    """What a class's constructor may run."""

    code: set[types.CodeType]  # of the class's own
    seeds_torch: bool  # it sets the state of torch's global generator


def fingerprint_of(cls: type) -> Fingerprint:
    digests = sorted(set(map(code_digest, reach_of(cls).code)))
    assignments = assignments_of(cls)
    return Fingerprint(
        digest=xxh3_64_hexdigest(" ".join(digests).encode()),
        possible=tuple(sorted(assignments.possible)),
        certain=tuple(sorted(assignments.certain)),
    )


def code_digest(code: types.CodeType) -> str:
    """Return a digest of what a function's code says, whatever its layout."""
    return _summary(code).digest


def reach_of(cls: type) -> Reach:
    """Follow the names in a class's constructor, and in what those name in turn.

    Any attribute that this code uses is taken for a method of any class that it names.
    """
    own = OwnCode(cls)
    code: set[types.CodeType] = set()
    seeds_torch = False
    classes: set[type] = set()
    attributes = set(_CONSTRUCTORS)
    seen: set[int] = set()
    pending: list[Any] = [cls]
    while pending:
        for thing in _unseen(pending, seen):
            if issubclass(type(thing), type):
                classes.update(base for base in thing.__mro__ if own.has_class(base))
            functions = functions_behind(thing)
            seeds_torch |= any(map(_seeds_torch, functions))
            for function in filter(own.has_function, functions):
                code.update(each.__code__ for each in functions)  # with its decorators, from any package
                summary = _summary(function.__code__)
                attributes |= summary.attributes
                pending += [named for names in summary.globals for named in look_up(function, names)]
        methods = [
            method
            for each in classes
            for name in vars(each).keys() & attributes
            for method in definitions([each], name)
        ]
        pending = [method for method in methods if id(method) not in seen]
    return Reach(code, seeds_torch)


def _unseen(pending: list[Any], seen: set[int]) -> Iterator[Any]:
    """Take things off a list that may still grow, each only the first time."""
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen.add(id(thing))
            yield thing


def _seeds_torch(function: types.FunctionType) -> bool:
    return function.__module__ == "torch.random" and function.__name__ in ("manual_seed", "set_rng_state")


class _Summary(NamedTuple):
    """What a function's code says, with that of the functions that it defines."""

    digest: str
    globals: set[tuple[str, ...]]  # each with its attributes, such as ("nn", "Linear")
    attributes: set[str]


@functools.lru_cache(maxsize=8192)
def _summary(code: types.CodeType) -> _Summary:
    steps = steps_of(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    text: list[Any] = [parameters]
    global_names = set()
    attributes = set()
    for index, step in enumerate(steps):
        value = step.value
        if step.op is Op.GLOBAL:
            global_names.add(tuple(dotted_names(steps, index)))
        elif step.op in (Op.ATTRIBUTE, Op.SUPER_ATTRIBUTE, Op.SET_ATTRIBUTE):  # the last may run a setter
            attributes.add(value)
        elif isinstance(value, types.CodeType):
            inner = _summary(value)
            global_names |= inner.globals
            attributes |= inner.attributes
            value = inner.digest
        elif isinstance(value, frozenset):  # its order differs between processes
            value = sorted(map(ascii, value))
        text.append((getattr(step.op, "name", step.op), value))
    return _Summary(xxh3_64_hexdigest(ascii(text).encode()), global_names, attributes)
