"""The modules of `to_random_module` and `pyro_sample_from_prior`, whose classes are made at run time.

A file names the class that such a module was made from, and marks the module.
"""

import functools
from typing import Any

import gpytorch
from gpytorch.module import RandomModuleMixin

from graphser.rules import incidental, on_load, on_save, stored_as

_MARK = "_graphser_random_module"


def _is_made_at_run_time(cls: type) -> bool:
    bases = cls.__bases__
    return len(bases) == 2 and bases[0] is RandomModuleMixin and cls.__name__ == f"_Random{bases[1].__name__}"


@stored_as(RandomModuleMixin)
def class_before_mixing(cls: type) -> type:
    return cls.__bases__[1] if _is_made_at_run_time(cls) else cls


@on_save(RandomModuleMixin)
def mark_as_random(module: RandomModuleMixin, state: dict[str, Any]) -> None:
    if _is_made_at_run_time(type(module)):
        state[_MARK] = True


@on_load(gpytorch.Module)
@incidental
def mix_again(module: gpytorch.Module) -> None:
    if vars(module).pop(_MARK, False):
        base: type = type(module)
        module.__class__ = _random_class(base)


@functools.cache
def _random_class(base: type) -> type:
    return type(f"_Random{base.__name__}", (RandomModuleMixin, base), {"__module__": "gpytorch.module"})
