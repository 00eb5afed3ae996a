"""The fingerprint of a class: a digest of the code that its constructor reaches.

It covers the base classes, and the methods, functions and classes that a constructor names, as far as
they belong to the packages of those classes. Classes of the default table go by their release instead.

It leaves out values: globals, class attributes and defaults. These may differ between two runs of the
same code, and the same code must give the saved model. So a change can be missed, and then the load
keeps the saved model and warns of what it discarded.
"""

import functools
import types
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from graphser._core.code.assignments import assignments_of
from graphser._core.code.bytecode import Op, definitions, dotted_names, functions_behind, look_up, steps_of
from graphser._core.code.packages import own_packages, package_of_function
from graphser._core.registry import package_of
from graphser.graph import Fingerprint

_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


class Reach(NamedTuple):
    """What a class's constructor may run."""

    code: set[types.CodeType]  # within the packages of the class and its bases
    seeds_torch: bool  # it sets the state of torch's global generator


def fingerprint_of(cls: type) -> Fingerprint:
    digests = sorted({_summary(code).digest for code in reach_of(cls).code})
    assigned = sorted(assignments_of(cls).possible)
    return Fingerprint(xxh3_64_hexdigest(" ".join(digests).encode()), tuple(assigned))


def reach_of(cls: type) -> Reach:
    """Follow the names in a class's constructor, and in what those name in turn."""
    packages = own_packages(cls)
    code: set[types.CodeType] = set()
    seeds_torch = False
    pending: list[tuple[Any, type]] = [(cls, cls)]  # each with the class in which to look for methods
    seen = set()
    while pending:
        thing, owner = pending.pop()
        is_class = issubclass(type(thing), type)
        if is_class:
            owner = thing
        if (id(thing), owner) in seen:
            continue
        seen.add((id(thing), owner))
        if is_class and package_of(thing) in packages:
            pending += [(method, owner) for method in _methods(owner, _CONSTRUCTORS)]
        functions = functions_behind(thing)
        seeds_torch |= any(map(_seeds_torch, functions))
        for function in functions:
            if package_of_function(function) in packages:
                code.update(each.__code__ for each in functions)  # with its decorators, from any package
                pending += [(named, owner) for named in _named_by(function, owner)]
    return Reach(code, seeds_torch)


def _named_by(function: types.FunctionType, owner: type) -> list[Any]:
    """List what a function names. Any attribute that it fetches is taken for a method of `owner`."""
    summary = _summary(function.__code__)
    named = _methods(owner, summary.attributes)
    for names in summary.globals:
        named += look_up(function, names)
    return named


def _methods(cls: type, names: Any) -> list[Any]:
    bases = [base for base in cls.__mro__ if not vars(base).keys().isdisjoint(names)]
    return [method for name in names for method in definitions(bases, name)]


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
        elif step.op in (Op.ATTRIBUTE, Op.SUPER_ATTRIBUTE):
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
