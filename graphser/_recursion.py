"""Explains the `RecursionError` of a model that torch cannot run."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from graphser.errors import GraphserError

P = ParamSpec("P")
T = TypeVar("T")


class _TooDeep(GraphserError, RecursionError):
    """torch cannot walk or run a model within Python's recursion limit."""


def explains_recursion_error(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function that runs a model name the remedy if it meets Python's recursion limit.

    A model of any depth can be saved and loaded, but torch's `forward`, `eval` and `modules` all recurse.
    """

    @functools.wraps(function)
    def explaining(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RecursionError as error:
            raise _TooDeep(
                "The model is nested too deeply to run within Python's recursion limit of "
                f"{sys.getrecursionlimit()}, or calls itself without end. Nest its modules less deeply, or "
                "raise the limit with sys.setrecursionlimit."
            ) from error

    return explaining
