"""The one place where a name from a file is renamed, audited, and turned into an object."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import MISSING, enclosing_parts, follow_name, is_obtainable
from graphser._core.trust import table as trusted
from graphser._core.trust.grants import Trust, defining_name
from graphser.errors import FormatError, RestoreError, Unresolved, UntrustedError, suggest
from graphser.graph import Name

# Refused whatever is trusted: a file never unpickles, nor runs text as code.
NEVER = Trust(
    [
        *("pickle", "_pickle", "marshal", "dill", "cloudpickle", "joblib.numpy_pickle", "shelve"),
        *("builtins.eval", "builtins.exec", "builtins.compile"),
        *("torch.serialization", "torch.storage._load_from_bytes"),
    ]
)


class Resolver:
    def __init__(self, trust: Any = (), rename: Mapping[Any, Any] | None = None) -> None:
        self.trust = Trust(trust)
        self._live: Mapping[Name, Any] = {}
        self._resolved: dict[tuple[str, str], Any] = {}
        if not isinstance(rename, Mapping | None):
            raise RestoreError('rename takes a dict, such as {"old.module.Net": "new.module.Net"}.')
        self._renames = {self._old(old): self._new(new) for old, new in (rename or {}).items()}

    def vouch_for(self, objects: Mapping[Name, Any]) -> None:
        """These names were taken from live objects in this process, so they need no trust."""
        self._live = objects

    def audit(self, names: Iterable[Name], called: Iterable[Name]) -> None:
        """Refuse, before anything is imported, unless every name is trusted."""
        for old in self._renames:
            if not any(Trust([old]).covers(name) for name in names):
                raise RestoreError(f"rename: the file does not name {old!r}. {suggest(old, sorted(names))}")
        groups = [
            [self.renamed(name) for name in group if not self._is_live(name)] for group in (names, called)
        ]
        if never := sorted(name for name in {*groups[0]} - trusted.TRUSTED_NAMES if NEVER.covers(name)):
            raise UntrustedError(f"The file names {', '.join(never)}. graphser never unpickles or runs text.")
        if missing := [name for name in trusted.untrusted(*groups) if not self.trust.covers(name)]:
            raise _untrusted(missing)
        if dunders := sorted(name for name in groups[0] if "<" not in name and not is_obtainable(name)):
            raise UntrustedError(f"The file names {dunders[0]}, but may not obtain a dunder attribute.")
        for name in sorted(name for name in names if not self.is_stock(name) and "<" not in name):
            with contextlib.suppress(Unresolved):  # what a package only imports is refused before any call
                self.resolve(name)

    def is_stock(self, name: Name) -> bool:
        """Tell whether any file may use this name."""
        return self.renamed(name) in trusted.TRUSTED_NAMES

    def check_call(self, name: Name, args: Any) -> None:
        """The default table's constructors get plain data, and nothing vast."""
        if type(args) is not tuple:
            raise FormatError(f"The file calls {name} with arguments that are not a tuple.")
        if self.is_stock(name):
            check_expansion_limit(args, f"an argument of {name}")
            spelled = name == "fractions.Fraction" and {*map(type, args)} - {int}  # such as "1e999999999"
            if spelled or any(map(callable, args)):
                raise FormatError(f"The file calls {name} with arguments that no saved value has.")

    def renamed(self, name: Name) -> Name:
        """Apply the longest matching entry of `rename`."""
        if not self._renames:
            return name
        matches = [old for old in self._renames if name == old or name.startswith(f"{old}.")]
        if not matches:
            return name
        old = max(matches, key=len)
        new, rest = self._renames[old], name[len(old) :]
        if isinstance(new, Name):
            return Name(new.module, new.qualname + rest)
        module, *qualname = (new + rest).rsplit(".", name.qualname.count(".") + 1)
        return Name(module, ".".join(qualname))

    def resolve(self, name: Name) -> Any:
        key = name.module, name.qualname
        if key not in self._resolved:
            if self._is_live(name):
                return self._live[name]
            new = self.renamed(name)
            if not is_obtainable(new):
                raise UntrustedError(f"The file names {new}, but may not obtain a dunder attribute.")
            self._resolved[key] = self._find(new, new.qualname.split("."))
        return self._resolved[key]

    def resolve_callable(self, name: Name) -> Any:
        """Resolve a name that the file is about to call."""
        new = self.renamed(name)
        if not (self._is_live(name) or new in trusted.CALLABLE_NAMES or self.trust.covers(new)):
            raise _untrusted([new])
        return self.resolve(name)

    def resolve_enclosing(self, name: Name) -> Any:
        """Resolve the function or class in which an inner function is defined."""
        if self._is_live(name):
            return self._live[name]
        new = self.renamed(name)
        if not is_obtainable(Name(new.module, "")):
            raise UntrustedError(f"The file names {new}, but may not import a dunder module.")
        return self._find(new, enclosing_parts(new.qualname))

    def _is_live(self, name: Name) -> bool:
        return name in self._live and self.renamed(name) is name

    def _find(self, name: Name, parts: list[str]) -> Any:
        reviewed, listed = name in trusted.TRUSTED_NAMES, name in self.trust.names
        if not reviewed and (NEVER.covers(name) or not self.trust.covers(name)):
            raise _untrusted([name])
        found = self._look_up(name, parts)
        if found is MISSING or isinstance(found, types.ModuleType):
            raise _moved(name, f"{name.module} has no {'.'.join(parts)}")
        if reviewed:
            return found
        home = defining_name(found.fget if isinstance(found, property) else found)
        if NEVER.covers(home) or not (listed or self.trust.covers(home)):
            raise UntrustedError(
                f"The file names {name}, which {name.module} only imports: it is {home}. "
                f"If you trust the file with that, add {home!r} to trust."
            )
        return found

    def _look_up(self, name: Name, parts: list[str]) -> Any:
        for count in range(len(parts), 0, -1) if self.trust.objects else ():
            given = self.trust.objects.get(".".join([name.module, *parts[:count]]))
            if given is not None and (count == len(parts) or isinstance(given, type)):
                return follow_name(given, parts[count:])
        if parts and (found := follow_name(sys.modules.get(name.module), parts)) is not MISSING:
            return found
        try:
            return follow_name(importlib.import_module(name.module), parts)
        except Exception as error:
            raise _moved(name, f"importing {name.module} failed with {error!r}") from error

    def _old(self, old: Any) -> str:
        if not isinstance(old, str):
            raise RestoreError(f"The keys of rename are the dotted names that the file holds, not {old!r}.")
        return old

    def _new(self, new: Any) -> str:
        """Who hands over a class or a function trusts it."""
        if isinstance(new, types.ModuleType):
            return new.__name__
        if isinstance(new, str):
            return str(new)
        if not callable(new):
            raise RestoreError(f"rename maps to a dotted name, a class or a function, not to {new!r}.")
        name = self.trust.add(new)
        return name if isinstance(name, Name) else Name(*name.rsplit(".", 1))


def _untrusted(names: list[str]) -> UntrustedError:
    return UntrustedError(
        f"The file uses names that are not trusted by default: {', '.join(names)}.\n"
        f"Loading imports them and may call them. If you trust them, pass trust={list(map(str, names))!r}"
    )


def _moved(name: Name, reason: str) -> Unresolved:
    known = ".".join([name.module, name.qualname.partition(".")[0]])
    return Unresolved(
        f"Cannot find {name}: {reason}. Install or define it; if it has moved, pass "
        f"rename={{{known!r}: 'new.module.{known.rpartition('.')[2]}'}}."
    )
