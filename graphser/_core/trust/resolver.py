"""The one place where a name from a file is renamed, audited, and turned into an object."""

import contextlib
import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any, TypeVar

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import MISSING, enclosing_parts, follow_name, is_obtainable
from graphser._core.trust.computed_names import names_that_reach_attributes
from graphser._core.trust.grants import Grants, defining_name
from graphser._core.trust.table import CALLABLE_NAMES, TRUSTED_NAMES, untrusted
from graphser.errors import FormatError, RestoreError, Unresolved, UntrustedError, suggest
from graphser.graph import Graph, Name
from graphser.graph.parts import Part

# Refused whatever is trusted: a file never unpickles, nor runs text as code.
NEVER = Grants(
    [
        *("pickle", "_pickle", "marshal", "dill", "cloudpickle", "joblib.numpy_pickle", "shelve"),
        *("builtins.eval", "builtins.exec", "builtins.compile"),
        *("torch.serialization", "torch.storage._load_from_bytes"),
    ]
)


def is_never_loaded(name: str) -> bool:
    """Tell whether a name is refused whatever is trusted. A save asks this too."""
    return name not in TRUSTED_NAMES and NEVER.covers(name)


class Resolver:
    """Resolves the names of one load. Each method takes a name as the file has it, before `rename=`."""

    def __init__(self, trust: Any = (), rename: Any = None, live: Mapping[Name, Any] | None = None) -> None:
        """Take the options `trust` and `rename`. Names in `live` are this process's own, and trusted."""
        if not isinstance(rename, Mapping | None):
            raise RestoreError('rename takes a dict, such as {"old.module.Net": "new.module.Net"}.')
        self._grants = Grants(trust)
        self._live = live or {}
        self._renames = {_old_name(old): self._new_name(new) for old, new in (rename or {}).items()}
        self._resolved: dict[tuple[str, str], Any] = {}

    def audit(self, graph: Graph, part: Part) -> None:
        """Refuse, before anything is imported, unless every name is trusted for the file's use of it."""
        names = part.names
        for old in self._renames:
            if not any(Grants([old]).covers(name) for name in names):
                raise RestoreError(f"rename: the file does not name {old!r}. {suggest(old, sorted(names))}")
        used = self._as_loaded(names)
        unlisted = sorted(used - TRUSTED_NAMES)
        if refused := list(filter(is_never_loaded, unlisted)):
            message = f"The file names {', '.join(refused)}. graphser never unpickles or runs text."
            raise UntrustedError(message, names=refused)
        to_call = self._as_loaded(part.called)
        need_trust = {*untrusted(unlisted, to_call), *names_that_reach_attributes(graph, used)}
        if missing := sorted(name for name in need_trust if not self._grants.covers(name)):
            raise self._untrusted(missing)
        for name in unlisted:
            if not _is_inner(name) and not is_obtainable(name):
                raise _dunder(name)
        # A trusted package may only import a name. That is found out here, before anything is called.
        for name in sorted(name for name in names if not self.is_stock(name) and not _is_inner(name)):
            with contextlib.suppress(Unresolved):
                self.resolve(name)

    def _as_loaded(self, names: set[Name]) -> set[Name]:
        """Return the names that a load will look up: renamed, and without the live ones."""
        if not (self._renames or self._live):
            return names
        return {self.renamed(name) for name in names if not self.is_live(name)}

    def is_stock(self, name: Name) -> bool:
        """Tell whether a name is in the default table, so that any file may use it."""
        return (self.renamed(name) if self._renames else name) in TRUSTED_NAMES  # each load asks often

    def is_live(self, name: Name) -> bool:
        """Tell whether a name was taken from an object in this process, as in `rebuild`."""
        return name in self._live and self.renamed(name) is name

    def renamed(self, name: Name) -> Name:
        """Apply the longest matching entry of `rename`."""
        if not self._renames:
            return name
        matches = [old for old in self._renames if name == old or name.startswith(f"{old}.")]
        if not matches:
            return name
        old = max(matches, key=len)
        new = self._renames[old]
        rest = name[len(old) :]
        if isinstance(new, Name):
            return Name(new.module, new.qualname + rest)
        module, *qualname = (new + rest).rsplit(".", name.qualname.count(".") + 1)
        return Name(module, ".".join(qualname))

    def resolve(self, name: Name) -> Any:
        """Return the class, function or constant that a name stands for."""
        key = name.module, name.qualname
        if key not in self._resolved:
            if self.is_live(name):
                return self._live[name]
            new = self.renamed(name)
            if not is_obtainable(new):
                raise _dunder(new)
            self._resolved[key] = self._find(name, new.qualname.split("."))
        return self._resolved[key]

    def resolve_callable(self, name: Name) -> Any:
        """Resolve a name that the file is about to call."""
        new = self.renamed(name)
        if not (self.is_live(name) or new in CALLABLE_NAMES or self._grants.covers(new)):
            raise self._untrusted([new])
        return self.resolve(name)

    def resolve_enclosing(self, name: Name) -> Any:
        """Resolve the function, class or module in which an inner function is defined."""
        if self.is_live(name):
            return self._live[name]
        new = self.renamed(name)
        if not is_obtainable(Name(new.module, "")):
            raise UntrustedError(f"The file names {new}, but may not import a dunder module.", names=[new])
        return self._find(name, enclosing_parts(new.qualname))

    def check_call(self, name: Name, args: Any, keywords: dict[Any, Any]) -> None:
        """Check the arguments of a call. The default table's callables get plain data, and nothing vast."""
        if type(args) is not tuple:
            raise FormatError(f"The file calls {name} with arguments that are not a tuple.")
        if self.is_stock(name):
            check_expansion_limit(args, f"an argument of {name}")
            is_text_fraction = name == "fractions.Fraction" and {*map(type, args)} - {int}  # "1e999999999"
            sets_attributes = name == "types.SimpleNamespace" and args  # from a dict, since Python 3.13
            if keywords or is_text_fraction or sets_attributes or any(map(callable, args)):
                raise FormatError(f"The file calls {name} with arguments that no saved value has.")

    def _find(self, saved: Name, parts: list[str]) -> Any:
        """Follow `parts` from the module of a name, checking the trust of both the name and the result."""
        name = self.renamed(saved)
        is_stock = name in TRUSTED_NAMES
        if not is_stock and (NEVER.covers(name) or not self._grants.covers(name)):
            raise self._untrusted([name])
        found = self._look_up(saved, parts)
        if not parts and found is not MISSING:  # the module in which a lambda stands at the top level
            return found
        if found is MISSING or isinstance(found, types.ModuleType):
            class_exists = len(parts) > 1 and isinstance(self._look_up(saved, parts[:1]), type)
            raise _not_found(saved, name, f"{name.module} has no {'.'.join(parts)}", class_exists)
        if is_stock:
            return found
        # The class of a sentinel or a type variable says nothing of its home.
        is_inert = type(found) is object or isinstance(found, TypeVar)
        home = name if is_inert else defining_name(found.fget if isinstance(found, property) else found)
        if NEVER.covers(home) or not (name in self._grants.names or self._grants.covers(home)):
            raise UntrustedError(
                f"The file names {name}, which {name.module} only imports: it is {home}. "
                f"If you trust the file with that, add {home!r} to trust.",
                names=[home],
            )
        return found

    def _look_up(self, saved: Name, parts: list[str]) -> Any:
        """Look among the objects that the caller gave, then among the imported modules, and then import."""
        name = self.renamed(saved)
        for count in range(len(parts), 0, -1) if self._grants.objects else ():
            given = self._grants.objects.get(".".join([name.module, *parts[:count]]))
            if given is not None and (count == len(parts) or isinstance(given, type)):
                return follow_name(given, parts[count:])
        if (found := follow_name(sys.modules.get(name.module, MISSING), parts)) is not MISSING:
            return found
        try:
            return follow_name(importlib.import_module(name.module), parts)
        except Exception as error:
            raise _not_found(saved, name, f"importing {name.module} failed with {error!r}", False) from error

    def _new_name(self, new: Any) -> str:
        """Check a value of `rename`. Who hands over a class or a function trusts it."""
        if isinstance(new, types.ModuleType):
            return new.__name__
        if isinstance(new, str):
            return str(new)
        if not callable(new):
            raise RestoreError(f"rename maps to a dotted name, a class or a function, not to {new!r}.")
        name = self._grants.add(new)
        return name if isinstance(name, Name) else Name(*name.rsplit(".", 1))

    def _untrusted(self, names: list[str]) -> UntrustedError:
        condition = (
            "If you trust them, then beside what you trust already,"
            if self._grants.names
            else "If you trust them,"
        )
        return UntrustedError(
            f"The file uses names that are not trusted by default: {', '.join(names)}.\n"
            f"Loading imports them and may call them. {condition} pass trust={list(map(str, names))!r}",
            names=names,
        )


def _old_name(old: Any) -> str:
    if not isinstance(old, str):
        raise RestoreError(f"The keys of rename are the dotted names that the file holds, not {old!r}.")
    return old


def _is_inner(name: str) -> bool:
    """Tell a name such as `Net.__init__.<locals>.<lambda>`, which is not looked up as it stands."""
    return "<" in name


def _dunder(name: str) -> UntrustedError:
    return UntrustedError(f"The file names {name}, but may not obtain a dunder attribute.", names=[name])


def _not_found(saved: Name, sought: Name, reason: str, class_exists: bool) -> Unresolved:
    """The advice goes by the file's own name, since that is what the keys of `rename` are."""
    if class_exists and not _is_inner(saved):  # so one of its methods is gone
        old, new = str(saved), f"{sought.rpartition('.')[0]}.new_name"
    else:
        outermost = saved.qualname.partition(".")[0]
        old, new = f"{saved.module}.{outermost}", f"new.module.{outermost}"
    return Unresolved(
        f"Cannot find {sought}: {reason}. Install or define it; if it has moved, pass rename={ {old: new}!r}."
    )
