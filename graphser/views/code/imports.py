"""How a script spells classes and functions, and what it needs at its top for that."""

import builtins
import sys

from graphser._core import MISSING, TRUSTED_NAMES, follow_name
from graphser.graph import Name
from graphser.views.code.script import Script, Unwritable, is_identifier

# The modules that have a customary name, which no variable may take.
_CUSTOMARY = {
    "torch.nn": ("nn", "from torch import nn"),
    "torch": ("torch", "import torch"),
    "torch.nn.functional": ("F", "import torch.nn.functional as F"),
    "numpy": ("np", "import numpy as np"),
    **{name: (name, f"import {name}") for name in ("gpytorch", "graphser", "operator", "math")},
}
_HELPERS = {
    "blank": '''
def blank(cls, /, **attributes):
    """Make an empty module without running the constructor of its class."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module
''',
    "instance": '''
def instance(cls, state=None, /, **attributes):
    """Make an object from its state, without running the constructor of its class."""
    obj = cls.__new__(cls)
    if hasattr(obj, "__setstate__"):
        obj.__setstate__(attributes if state is None else state)
    else:
        vars(obj).update(attributes)
    return obj
''',
}
RESERVED = {*dir(builtins), *_HELPERS, *[alias for alias, _ in _CUSTOMARY.values()], "model", "module", "key"}


class Imports:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._lines: set[str] = set()
        self._aliases: dict[tuple[str, str], str] = {}
        self._helpers: set[str] = set()

    def module(self, name: str) -> str:
        alias, line = _CUSTOMARY[name]
        self._lines.add(line)
        return alias

    def helper(self, name: str) -> str:
        self._helpers.add(name)
        return name

    def spell(self, name: Name) -> str:
        if "<" in name:
            raise Unwritable(f"{name.qualname.partition('@')[0]} cannot be imported by its name")
        if not all(map(is_identifier, [*name.module.split("."), *name.qualname.split(".")])):
            raise Unwritable(f"{str(name)!r} is not a name that Python can import")
        if name.module == "builtins":
            return name.qualname
        if name.startswith(("torch._C.TensorBase.", "torch._tensor.Tensor.")):
            return f"{self.module('torch')}.Tensor.{name.rpartition('.')[2]}"
        home = _public_home(name) if name in TRUSTED_NAMES else name.module
        package, dot, rest = home.partition(".")
        if home in _CUSTOMARY:
            return f"{self.module(home)}.{name.qualname}"
        if package == "gpytorch" and "." not in rest:  # it imports its subpackages
            return f"{self.module(package)}.{rest}.{name.qualname}"
        top, dot, rest = name.qualname.partition(".")
        if (home, top) not in self._aliases:
            alias = self._aliases[home, top] = self._script.claim(top)
            self._lines.add(f"from {home} import {top}" + f" as {alias}" * (alias != top))
        return self._aliases[home, top] + dot + rest

    def header(self) -> list[str]:
        lines = sorted(self._lines, key=lambda line: (line.startswith("from"), line))
        helpers = [f"\n{_HELPERS[name]}" for name in sorted(self._helpers)]
        return ["\n".join(lines), "\n", *helpers, "\n" * (1 + bool(helpers))]


def _public_home(name: Name) -> str:
    """Find the shortest way to a stock object, such as torch.nn for Linear, among the loaded modules."""
    parts, steps = name.qualname.split("."), name.module.lstrip("_").split(".")
    thing = follow_name(sys.modules.get(name.module), parts)
    homes = [".".join(steps[:count]) for count in range(1, len(steps) + 1)]
    for home in [*[home for home in homes if "._C" not in home], "torch.nn.functional"]:
        if thing is not MISSING and follow_name(sys.modules.get(home), parts) is thing:
            return home
    return name.module
