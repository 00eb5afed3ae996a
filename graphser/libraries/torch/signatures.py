"""The generic inference rule: each parameter of a constructor is read off the attribute of its name."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from graphser._core import cached_property, signature_of
from graphser.rules import Call, infers

Reader = Callable[[Any], Any]

DEFAULT: Any = object()
"""What a reader returns for an argument that the constructor works out by itself."""


def held(module: nn.Module, name: str) -> Any:
    """An attribute, child, parameter or buffer. No property runs, so a parametrized one is a KeyError."""
    for table in (vars(module), module._modules, module._parameters):
        if name in table:
            return table[name]
    return module._buffers[name]


def at(path: str) -> Reader:
    """Read what is held under another name, or by a child: `at("norm1.eps")`."""
    names = path.split(".")
    return lambda module: functools.reduce(held, names, module)


def has(name: str) -> Reader:
    """Tell whether there is such a tensor or child, be it pruned or parametrized."""

    def read(module: nn.Module) -> bool:
        if name in module._parameters:
            return module._parameters[name] is not None
        try:
            return held(module, name) is not None
        except KeyError:
            lists = module._modules.get("parametrizations")
            return lists is not None and name in lists._modules

    return read


def of(child: str, read: Reader) -> Reader:
    """Apply a reader to a child."""
    return lambda module: read(held(module, child))


def present(package: Any, names: str) -> list[type]:
    """Those of the named classes that the installed version has."""
    return [getattr(package, name) for name in names.split() if hasattr(package, name)]


def reads(
    classes: Iterable[type],
    /,
    *,
    passes_on: tuple[type, ...] = (),
    convention: Callable[[str], Reader | None] | None = None,
    **readers: Reader | None,
) -> None:
    """Infer the calls of these classes from their signatures.

    A parameter is read by the reader given under its name (None leaves it out), else by the one that
    `convention(name)` gives, else off what the module holds under that name. `passes_on` names the
    classes whose parameters a constructor takes through `**kwargs`. A parameter that cannot be read,
    as one that a new release adds may not be, makes the rule raise: the module is then assembled.
    """
    readers = {"device": None, "dtype": None, **readers}
    for cls in classes:
        infers(cls)(_Rule(cls, passes_on, convention, readers))


class _Rule:
    def __init__(
        self,
        cls: type,
        passes_on: tuple[type, ...],
        convention: Callable[[str], Reader | None] | None,
        readers: dict[str, Reader | None],
    ) -> None:
        self.cls, self.passes_on, self.convention, self.readers = cls, passes_on, convention, readers

    @cached_property
    def plan(self) -> list[tuple[str, Reader | None, Any, bool]]:
        """For each parameter: its name, its reader, its default, and whether it goes by position."""
        plan = []
        positional = True
        for name, parameter in _parameters(self.cls, self.passes_on).items():
            read = self.readers.get(name, self.convention and self.convention(name))
            if name in self.readers and read is None:
                continue
            default = parameter.default
            positional &= default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY
            # A default that is a module is shared by the whole process; a loaded model gets its own.
            plan.append((name, read, DEFAULT if isinstance(default, nn.Module) else default, positional))
        return plan

    def __call__(self, module: nn.Module) -> Call:
        state = vars(module)
        args, kwargs = [], {}
        for name, read, default, positional in self.plan:
            value = read(module) if read else state[name] if name in state else held(module, name)
            if positional:
                args.append(value)
            elif value is default or value is DEFAULT:
                continue
            elif type(value) is not type(default) or value != default:
                kwargs[name] = value
        return Call(tuple(args), kwargs)


def _parameters(cls: type, passes_on: tuple[type, ...]) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    _, *own = signature_of(cls.__init__).parameters.values()  # type: ignore[misc]
    for parameter in own:
        if parameter.kind is parameter.VAR_KEYWORD:
            for base in passes_on:
                for name, passed in _parameters(base, ()).items():
                    found.setdefault(name, passed)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            found[parameter.name] = parameter
    return found
