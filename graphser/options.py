"""The options of a load, which every function that loads takes as keywords."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    import torch

Patterns = str | Iterable[str]
"""The name of a module, parameter or attribute, or a glob, or several of them."""

Pattern = str | type
"""For `freeze`, `unlock` and `batchnorm`: the name of a module or parameter, a glob, or a class."""

Trusted = str | Callable[..., Any] | ModuleType
"""A class, a function, a module or package, or the dotted name of one."""

Trust = Trusted | Iterable[Trusted] | None
"""What `trust=` takes: one thing to trust, or several."""


class OptionsWithoutTrust(TypedDict, total=False):
    """The options but `trust`, for a function that spells that one out in its signature."""

    only: Hashable | list[Any] | None
    device: "torch.device | str | int | None"
    dtype: "torch.dtype | str | None"
    mmap: bool
    verify: bool | None
    freeze: bool | int | Pattern | Iterable[Pattern] | None
    unlock: bool | Pattern | Iterable[Pattern] | None
    batchnorm: str | Mapping[Any, str] | None
    dense: bool
    example_inputs: tuple[Any, ...] | None
    override: Mapping[Any, Mapping[str, Any]] | None
    rename: Mapping[str, Trusted] | None
    base: "str | os.PathLike[str] | IO[bytes] | None"
    storage_options: dict[str, Any] | None


class LoadOptions(OptionsWithoutTrust, total=False):
    """The keywords of `graphser.load`, whose docstring explains each.

    Example:
        >>> options: LoadOptions = {"trust": [Net], "freeze": True, "unlock": "fc"}
        >>> model = graphser.load("model.gser", **options)
    """

    trust: Trust


def changes_the_model(options: LoadOptions) -> bool:
    """Tell whether any option is given that acts on the model once it is restored."""
    is_given = [options.get(key) is not None for key in ("freeze", "unlock", "batchnorm")]
    return any(is_given) or bool(options.get("dense"))
