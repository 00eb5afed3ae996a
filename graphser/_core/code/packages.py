"""Parts the code behind a class into the default table's, which goes by its release, and the class's own."""

import types

from graphser._core.registry import package_of
from graphser._core.trust.table import TRUSTED_NAMES


def is_stock_class(cls: type) -> bool:
    """Tell whether a class is in the default table."""
    return f"{cls.__module__}.{cls.__qualname__}" in TRUSTED_NAMES


def stock_packages(cls: type) -> set[str]:
    """Return the packages of those bases of a class that are in the default table."""
    return {"torch", *(package_of(base) for base in cls.__mro__ if is_stock_class(base))}


def own_packages(cls: type) -> set[str]:
    """Return the packages of a class and of its other bases."""
    return {package_of(base) for base in cls.__mro__} - stock_packages(cls)


def package_of_function(function: types.FunctionType) -> str:
    """Go by the function's globals, since a decorator's wrapper claims the module of what it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0]
