"""The errors that graphser raises. Each message gives the cause and the remedy."""

import difflib
from collections.abc import Iterable

from graphser._terminal import printable


class GraphserError(Exception):
    """The base of every error that graphser raises."""

    def __str__(self) -> str:
        """Spell out control characters: a message may quote a file, and must not steer the terminal."""
        return "\n".join(map(printable, super().__str__().split("\n")))


class SaveError(GraphserError):
    """The object cannot be stored exactly, or the target cannot be written.

    Attributes:
        paths: The attributes that are in the way, as `skip=` names them. Empty for any other cause.

    Example:
        >>> try:
        ...     graphser.save(model, "model.gser")
        ... except graphser.SaveError as error:
        ...     print(error.paths)
        ['encoder.lock']
    """

    def __init__(self, *args: object, paths: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.paths: list[str] = list(paths)


class FormatError(GraphserError):
    """The source is missing, damaged, or not a graphser file."""


class UntrustedError(GraphserError):
    """The file names classes or functions that this call does not trust.

    Attributes:
        names: Their dotted names. Empty if `trust=` itself was at fault.

    Example:
        >>> try:
        ...     graphser.load("model.gser")
        ... except graphser.UntrustedError as error:
        ...     print(error.names)
        ['models.ResNet']
    """

    def __init__(self, *args: object, names: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.names: list[str] = [str(name) for name in names]


class RestoreError(GraphserError):
    """The model cannot be rebuilt from the file with these options."""


class InvalidValueError(GraphserError, ValueError):
    """An argument has a value that cannot be used."""


class InvalidTypeError(GraphserError, TypeError):
    """An argument is of a type that cannot be used."""


class Unstorable(Exception):
    """Internal: a value cannot come back exactly. The text says what it is, and `save` adds where.

    It is not `skippable` if a model without the value would not work, so that `skip=` is no remedy.
    """

    def __init__(self, *args: object, skippable: bool = True) -> None:
        super().__init__(*args)
        self.skippable = skippable


class Unresolved(RestoreError):
    """Internal: a class or function that the file names is not in the installed code."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to a wrong one."""
    names = [name for name in dict.fromkeys(known) if name]
    if near := difflib.get_close_matches(wrong, names, n=3, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There is nothing to choose from."
    return f"The names include {', '.join(map(repr, names[:6]))}."
