"""Defines `register`. The recording itself is done by the core."""

from typing import TypeVar

from torch import nn

from graphser._core import interruptible, record_always
from graphser.errors import GraphserError

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])


@interruptible
def register(cls: ModuleClass) -> ModuleClass:
    """Always record the constructor calls of a module class and of its subclasses.

    A recorded module accepts `override=`, and gets what a later version of its constructor adds.

    Args:
        cls: A subclass of `torch.nn.Module`.

    Returns:
        The same class.

    Example:
        >>> @graphser.register
        ... class Net(nn.Module): ...
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise GraphserError(f"register decorates a subclass of torch.nn.Module, and got {cls!r}.")
    record_always(cls)
    return cls
