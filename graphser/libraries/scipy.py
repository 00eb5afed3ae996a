"""SciPy's distributions, stored by name and arguments: their `__setstate__` would run text from the file."""

import functools
from typing import Any

import numpy as np
from scipy import stats
from scipy.stats._distn_infrastructure import rv_continuous_frozen, rv_discrete_frozen, rv_generic

from graphser.rules import Unstorable, on_save, reduces

_FAMILIES = {name: value for name, value in vars(stats).items() if isinstance(value, rv_generic)}
_NOT_A_FAMILY = "it is a distribution that is not one of scipy.stats' own. Keep its parameters instead"


@reduces(*map(type, _FAMILIES.values()))
def family_by_name(family: Any) -> str:
    name = family.name
    if _FAMILIES.get(name) is not family:
        raise Unstorable(_NOT_A_FAMILY)
    return name


@reduces(rv_continuous_frozen, rv_discrete_frozen)
def freeze_again(frozen: Any) -> tuple[Any, ...]:
    """A frozen distribution has a copy of its family, which differs only in its random state."""
    family = _FAMILIES.get(frozen.dist.name)
    if type(family) is not type(frozen.dist):
        raise Unstorable(_NOT_A_FAMILY)
    has_own_generator = frozen.random_state is not np.random.mtrand._rand
    state = (None, {"random_state": frozen.random_state}) if has_own_generator else None
    return functools.partial(rv_generic.freeze, **frozen.kwds), (family, *frozen.args), state


@on_save(rv_generic)
def refuse_other_families(family: rv_generic, state: dict[str, Any]) -> None:
    raise Unstorable(_NOT_A_FAMILY)
