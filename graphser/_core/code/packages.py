"""Parts the code behind a class into the default table's, which goes by its release, and the class's own."""

import re
import sys
import types
from typing import Any

from graphser._core.registry import package_of
from graphser._core.trust.table import is_stock_class

_LIBRARY_FOLDER = r"[/\\](site|dist)-packages[/\\]"


def stock_packages(cls: type) -> set[str]:
    """Return the packages of those bases of a class that are in the default table."""
    return {"torch", *(package_of(base) for base in cls.__mro__ if is_stock_class(base))}


class OwnCode:
    """The code that counts as a class's own.

    It is that of the packages of the class and of its bases, unless those are stock. It is also any
    other that is not installed as a library, such as a `utils.py` beside a script.
    """

    def __init__(self, cls: type) -> None:
        self._excluded = {"graphser", *stock_packages(cls)}
        self._packages = {package_of(base) for base in cls.__mro__} - self._excluded

    def has_class(self, cls: type) -> bool:
        return self._has(str(cls.__module__), getattr(sys.modules.get(cls.__module__), "__dict__", {}))

    def has_function(self, function: types.FunctionType) -> bool:
        """Go by the function's globals, since a decorator's wrapper claims the module of what it wraps."""
        return self._has(str(function.__globals__.get("__name__")), function.__globals__)

    def _has(self, module: str, namespace: dict[str, Any]) -> bool:
        package = module.partition(".")[0]
        if package in self._packages:
            return True
        path = namespace.get("__file__")
        is_library = package in sys.stdlib_module_names or not path or re.search(_LIBRARY_FOLDER, str(path))
        return not is_library and package not in self._excluded
