"""What one call trusts, beyond the default table."""

import types
from typing import Any

from graphser._core.names import home_of, name_of
from graphser.errors import UntrustedError


class Grants:
    """Dotted names, each of which covers all that lies under it."""

    def __init__(self, entries: Any) -> None:
        """Take what `trust=` takes: one entry, or a collection of them."""
        self.names: set[str] = set()
        self.objects: dict[str, Any] = {}  # those that the caller gave in person, which need no import
        if not isinstance(entries, list | tuple | set | frozenset):
            entries = [] if entries is None else [entries]
        for entry in entries:
            self.add(entry)

    def add(self, entry: Any) -> str:
        """Trust a module, a class, a function or a dotted name, and return its name."""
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
