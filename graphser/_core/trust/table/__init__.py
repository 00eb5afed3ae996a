"""The reviewed names that a file may use without `trust=`: one text file for each library.

A line is one exact dotted name, never a prefix. A file may refer to any of them, and a module class
may be constructed. Only a name followed by `call` may also be called to rebuild some other object,
as `__reduce__` asks. Review an entry as if it were called with arguments of a stranger's choice:
it must not touch files or the network, import, compile or unpickle.
"""

from collections.abc import Iterable
from pathlib import Path

from graphser._core.registry import dotted_name

_LINES = [
    words
    for path in Path(__file__).parent.glob("*.txt")
    for line in path.read_text(encoding="utf-8").splitlines()
    if (words := line.partition("#")[0].split())
]
TRUSTED_NAMES = frozenset(words[0] for words in _LINES)
CALLABLE_NAMES = frozenset(words[0] for words in _LINES if words[1:] == ["call"])


def is_stock_class(cls: type) -> bool:
    """Tell whether a class is in the default table."""
    return dotted_name(cls) in TRUSTED_NAMES


def untrusted(names: Iterable[str], called: Iterable[str]) -> list[str]:
    """List the names that this table does not allow: to be referred to, or to be called."""
    return sorted(map(str, {*names} - TRUSTED_NAMES | {*called} - CALLABLE_NAMES))
