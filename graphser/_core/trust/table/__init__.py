"""The reviewed names that a file may use without `trust=`: one text file for each library.

A line is one exact dotted name, never a prefix. A file may refer to any of them, and a module class
may be constructed. Only a name followed by `call` may also be called to rebuild some other object,
as `__reduce__` asks. Review an entry as if it were called with arguments of a stranger's choice:
it must not touch files or the network, import, compile or unpickle.
"""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from graphser._core.registry import dotted_name

_TEXT = "\n".join(
    path.read_text(encoding="utf-8") for path in Path(__file__).parent.iterdir() if path.suffix == ".txt"
)
_ENTRIES = re.sub("#.*", "", _TEXT)
TRUSTED_NAMES = frozenset(_ENTRIES.split()) - {"call"}
CALLABLE_NAMES = frozenset(line.split()[0] for line in _ENTRIES.splitlines() if line.endswith(" call"))


def _is_stock_class(cls: type) -> bool:
    """Tell whether a class is in the default table."""
    return dotted_name(cls) in TRUSTED_NAMES


is_stock_class: Callable[[type], bool] = functools.lru_cache(maxsize=4096)(_is_stock_class)


def untrusted(names: Iterable[str], called: Iterable[str]) -> list[str]:
    """List the names that this table does not allow: to be referred to, or to be called."""
    return sorted(map(str, {*names} - TRUSTED_NAMES | {*called} - CALLABLE_NAMES))
