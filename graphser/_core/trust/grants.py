"""What one call trusts, beyond the default table."""

import types
from typing import Any

from graphser._core.names import home_of, name_of
from graphser.errors import UntrustedError


class Trust:
    """Dotted names, each with all that lies under it, and the objects that the caller gave for some."""

    def __init__(self, entries: Any) -> None:
        self.names: set[str] = set()
        self.objects: dict[str, Any] = {}
        several = isinstance(entries, list | tuple | set | frozenset)
        for entry in entries if several else () if entries is None else [entries]:
            self.add(entry)

    def add(self, entry: Any) -> str:
        if isinstance(entry, types.ModuleType):
            name = entry.__name__
        elif callable(entry) and home_of(entry):
            name = defining_name(entry)
            self.objects[name] = getattr(entry, "__func__", entry)
        elif isinstance(entry, str) and entry and "*" not in entry:
            name = entry
        else:
            raise UntrustedError(
                f"trust takes classes, functions, dotted names and package names, not {entry!r}. "
                "Nothing trusts everything: graphser.inspect(file).untrusted lists what a file needs."
            )
        self.names.add(str(name))
        return name

    def covers(self, name: str) -> bool:
        while name and name not in self.names:
            name = name.rpartition(".")[0]
        return bool(name)


def defining_name(thing: Any) -> str:
    """Return the name under which a class or function was defined. An instance goes by its class."""
    if not isinstance(getattr(thing, "__qualname__", None), str) and not name_of(thing):
        thing = type(thing)
    return name_of(thing) or f"{home_of(thing)}.{thing.__qualname__}"
