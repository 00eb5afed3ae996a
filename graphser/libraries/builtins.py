"""Checks for Python's own classes. `object` is among them, so this module is imported for any class."""

from collections import ChainMap
from typing import Any

from torch import nn

from graphser._core import is_stock_class
from graphser.rules import checks, rules_for


@checks(object)
def check_class_to_become(obj: Any) -> str | None:
    """A lazy module or tensor takes `cls_to_become` as its class, and a file can give its hook any object."""
    target = getattr(obj, "__dict__", {}).get("cls_to_become")
    if not isinstance(target, type):
        return None
    cls = type(obj)
    if target is getattr(cls, "cls_to_become", None) or target in cls.__mro__:
        return None
    is_users_choice = not (is_stock_class(cls) and is_stock_class(target))
    escapes_checks = not set(rules_for(target).checks) <= set(rules_for(cls).checks)
    if is_users_choice and not escapes_checks:
        return None
    return f"its cls_to_become would turn it into a {target.__name__}. Set that on a subclass instead"


@checks(ChainMap)
def check_chained_maps(chain: ChainMap[Any, Any]) -> str | None:
    """Each map is asked for the keys of the others, and a `ParameterDict` answers with any attribute."""
    maps = vars(chain).get("maps")
    if type(maps) is not list or any(isinstance(each, nn.ParameterDict) for each in maps):
        return "its maps are no list, or include a ParameterDict. Chain a dict of the parameters instead"
    return None
