"""The `freeze=` and `unlock=` options."""

from typing import Any, NamedTuple

from torch import nn

from graphser.errors import RestoreError
from graphser.transforms.patterns import Index


class Claim(NamedTuple):
    """One pattern. Of two claims on a parameter, the one whose `width` is less wins."""

    width: tuple[float, int]
    trains: bool
    pattern: object


def decide(index: Index, freeze: Any, unlock: Any) -> dict[int, tuple[Any, bool]]:
    """Return each module and parameter that the options speak of, by id, with whether it is to train."""
    claims: dict[int, tuple[Any, list[Claim]]] = {}
    frozen, unlocked = _patterns(freeze), _patterns(unlock)
    for pattern in frozen:
        if any(pattern is other or (type(pattern) is str and pattern == other) for other in unlocked):
            raise RestoreError(
                f"freeze and unlock are both {pattern!r}. Give one of them a narrower pattern."
            )
    for option, patterns in (("freeze", frozen), ("unlock", unlocked)):
        for pattern in patterns:
            covered, width = _reach(index, pattern, option)
            for key, thing in covered.items():
                claims.setdefault(key, (thing, []))[1].append(Claim(width, option == "unlock", pattern))
    return {key: (thing, _narrowest(found)) for key, (thing, found) in claims.items()}


def apply(decisions: dict[int, tuple[Any, bool]]) -> None:
    for thing, trains in decisions.values():
        if isinstance(thing, nn.Parameter):
            set_trainable(thing, trains)


def set_trainable(parameter: nn.Parameter, trains: bool) -> None:
    parameter.requires_grad = trains and (parameter.is_floating_point() or parameter.is_complex())


def _patterns(option: Any) -> list[Any]:
    if option is None or option is False:
        return []
    return list(option) if isinstance(option, list | tuple | set | frozenset) else [option]


def _reach(index: Index, pattern: Any, option: str) -> tuple[dict[int, Any], tuple[float, int]]:
    """A claim is as wide as the number of its parameters. Among equals, the longer name is narrower."""
    if pattern is True:
        return index.everything(), (float("inf"), 0)
    if type(pattern) is int and option == "freeze":
        covered, depth = _first(index, pattern), 0
    else:
        covered = index.covered(pattern, option)
        depth = min(name.count(".") + bool(name) for name in index.matches(pattern, option))
    return covered, (sum(isinstance(thing, nn.Parameter) for thing in covered.values()), -depth)


def _first(index: Index, count: int) -> dict[int, Any]:
    owners = [module for module in index.modules.values() if list(module.parameters(recurse=False))]
    if not 0 <= count <= len(owners):
        raise RestoreError(
            f"freeze={count} is out of range: {len(owners)} modules have parameters of their own."
        )
    return {
        id(thing): thing for module in owners[:count] for thing in (module, *module.parameters(recurse=False))
    }


def _narrowest(claims: list[Claim]) -> bool:
    best = min(claims, key=lambda claim: claim.width)
    for claim in claims:
        if claim.width == best.width and claim.trains != best.trains:
            raise RestoreError(
                f"The patterns {best.pattern!r} and {claim.pattern!r} of freeze and unlock overlap, "
                "and neither is narrower. Name the parameters more closely."
            )
    return best.trains
