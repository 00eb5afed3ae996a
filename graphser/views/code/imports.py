"""Spells classes and functions, and gathers the imports and helpers that a script needs for them."""

import builtins
import sys
from collections import defaultdict
from typing import NamedTuple

from graphser._core import MISSING, TRUSTED_NAMES, TYPE_OF, follow_name
from graphser.graph import Name
from graphser.views.code.errors import Unwritable
from graphser.views.code.script import WIDTH, Script, is_identifier


class _Import(NamedTuple):
    alias: str
    statement: str


# The modules that have a customary name, which no variable may take.
_CUSTOMARY = {
    "torch": _Import("torch", "import torch"),
    "torch.nn": _Import("nn", "from torch import nn"),
    "torch.nn.functional": _Import("F", "import torch.nn.functional as F"),
    "numpy": _Import("np", "import numpy as np"),
    **{name: _Import(name, f"import {name}") for name in ("gpytorch", "graphser", "operator", "math")},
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
_OWN_VARIABLES = "model", "module", "parameter", "key"  # the result, and those of loops
RESERVED = {*dir(builtins), *_HELPERS, *_OWN_VARIABLES, *(each.alias for each in _CUSTOMARY.values())}
_TYPE_OF = f".{TYPE_OF}"  # ends the name of a class that is known only by a global instance


class Imports:
    """What one script imports, and which helpers it defines."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._modules: set[str] = set()  # the customary ones
        self._aliases: dict[str, dict[str, str]] = defaultdict(dict)  # by module, then by the name in it
        self._helpers: set[str] = set()

    def module(self, name: str) -> str:
        """Import a module under its customary name, and return that."""
        self._modules.add(name)
        return _CUSTOMARY[name].alias

    def helper(self, name: str) -> str:
        """Have the script define a helper, and return its name."""
        self._helpers.add(name)
        if name == "blank":
            self.module("torch.nn")
        return name

    def spell(self, name: Name) -> str:
        """Import a class or function, and return the expression for it."""
        if name.qualname.endswith(_TYPE_OF):
            return f"type({self.spell(Name(name.module, name.qualname.removesuffix(_TYPE_OF)))})"
        if "<" in name:
            raise Unwritable(f"{name.qualname.partition('@')[0]} cannot be imported by its name")
        if not all(map(is_identifier, name.split("."))):
            raise Unwritable(f"{str(name)!r} is not a name that Python can import")
        if name.module == "builtins":
            return name.qualname
        if name.startswith(("torch._C.TensorBase.", "torch._tensor.Tensor.")):
            return f"{self.module('torch')}.Tensor.{name.rpartition('.')[2]}"
        home = _public_home(name) if name in TRUSTED_NAMES else name.module
        if home in _CUSTOMARY:
            return f"{self.module(home)}.{name.qualname}"
        package, _, subpackage = home.partition(".")
        if package == "gpytorch" and "." not in subpackage:  # it imports its subpackages
            return f"{self.module(package)}.{subpackage}.{name.qualname}"
        outermost, dot, rest = name.qualname.partition(".")
        if outermost not in self._aliases[home]:
            self._aliases[home][outermost] = self._script.claim(outermost)
        return self._aliases[home][outermost] + dot + rest

    def header(self) -> str:
        """Return the imports and the helpers, with the empty lines that follow them."""
        statements = [_CUSTOMARY[name].statement for name in self._modules]
        statements += [_from_import(home, aliases) for home, aliases in self._aliases.items()]
        statements.sort(key=lambda statement: (statement.startswith("from"), statement))
        imports = "".join(f"{statement}\n" for statement in statements)
        helpers = "".join(f"\n{_HELPERS[name]}" for name in sorted(self._helpers))
        return f"{imports}{helpers}\n\n" if helpers else f"{imports}\n"


def _from_import(module: str, aliases: dict[str, str]) -> str:
    names = [name if alias == name else f"{name} as {alias}" for name, alias in sorted(aliases.items())]
    one_line = f"from {module} import {', '.join(names)}"
    if len(one_line) <= WIDTH:
        return one_line
    return "\n".join([f"from {module} import (", *(f"    {name}," for name in names), ")"])


def _public_home(name: Name) -> str:
    """Find the shortest way to a stock object, such as torch.nn for Linear, among the loaded modules."""
    parts = name.qualname.split(".")
    thing = follow_name(sys.modules.get(name.module), parts)
    steps = name.module.lstrip("_").split(".")  # `_operator` is known as `operator`
    packages = [".".join(steps[:count]) for count in range(1, len(steps) + 1)]
    for home in [*packages, "torch.nn.functional"]:
        if "._C" not in home and thing is not MISSING and follow_name(sys.modules.get(home), parts) is thing:
            return home
    return name.module
