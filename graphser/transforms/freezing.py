"""Apply `freeze=` and `unlock=`: decide which parameters train, and set their `requires_grad`.

Several patterns may cover one parameter, as in `freeze=True, unlock="fc"`. The narrowest then decides.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from graphser.errors import RestoreError
from graphser.transforms.patterns import Index, Member


class Decision(NamedTuple):
    """Whether a module or parameter is to train."""

    member: Member
    trainable: bool


class _Width(NamedTuple):
    """How much a pattern covers. Widths compare as tuples, and the lesser is the narrower."""

    parameter_count: float  # infinite for the pattern `True`
    negated_depth: int  # so that among equal counts the deeper name is the narrower


class _Request(NamedTuple):
    """What one pattern of `freeze` or `unlock` asks for."""

    pattern: object
    trainable: bool
    covered: dict[int, Member]
    width: _Width


def decide(index: Index, freeze: Any, unlock: Any) -> dict[int, Decision]:
    """Decide for each module and parameter that the options cover whether it trains. Change nothing.

    Returns:
        The decisions, by the id of the module or parameter.

    Raises:
        RestoreError: A pattern is invalid or matches nothing, or the two options contradict each other.
    """
    freeze_patterns = as_patterns(freeze)
    unlock_patterns = as_patterns(unlock)
    _check_no_pattern_in_both(freeze_patterns, unlock_patterns)
    requests = [_resolve(index, pattern, "freeze") for pattern in freeze_patterns]
    requests += [_resolve(index, pattern, "unlock") for pattern in unlock_patterns]

    requests_by_member: defaultdict[int, list[_Request]] = defaultdict(list)
    for request in requests:
        for member_id in request.covered:
            requests_by_member[member_id].append(request)

    decisions = {}
    for member_id, competing in requests_by_member.items():
        winner = _narrowest(competing)
        decisions[member_id] = Decision(winner.covered[member_id], winner.trainable)
    return decisions


def apply(decisions: dict[int, Decision]) -> None:
    """Set `requires_grad` as decided. The decisions on modules are only for `batchnorm.follow`."""
    for decision in decisions.values():
        if isinstance(decision.member, nn.Parameter):
            set_trainable(decision.member, decision.trainable)


def set_trainable(parameter: nn.Parameter, trainable: bool) -> None:
    """Set a parameter's `requires_grad`. One of integers or booleans stays frozen, as torch demands."""
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    parameter.requires_grad = trainable and differentiable
    if not trainable:
        parameter.grad = None  # an optimizer moves whatever has a gradient, be it old or zero


def as_patterns(option: Any) -> list[Any]:
    """Return the value of `freeze` or `unlock` as a list. `True` and a count are one pattern each."""
    if option is None or option is False:
        return []
    if isinstance(option, list | tuple | set | frozenset):
        return list(option)
    return [option]


def _check_no_pattern_in_both(freeze_patterns: list[Any], unlock_patterns: list[Any]) -> None:
    def identity(pattern: object) -> object:
        """Compare only strings by value, because `True == 1` and the two mean different things."""
        return pattern if type(pattern) is str else id(pattern)

    unlocked = set(map(identity, unlock_patterns))
    for frozen in freeze_patterns:
        if identity(frozen) in unlocked:
            raise RestoreError(f"freeze and unlock are both {frozen!r}. Give one of them a narrower pattern.")


def _resolve(index: Index, pattern: object, option: str) -> _Request:
    """Find what a pattern of the option "freeze" or "unlock" covers, and how wide it is."""
    trainable = option == "unlock"
    if pattern is True:
        return _Request(pattern, trainable, index.everything(), _Width(math.inf, 0))
    if type(pattern) is int and option == "freeze":
        covered = _first_layers(index, pattern)
        depth = 0
    else:
        covered = index.covered(pattern, option)
        depth = min(_depth(name) for name in index.matches(pattern, option))
    parameter_count = sum(isinstance(member, nn.Parameter) for member in covered.values())
    return _Request(pattern, trainable, covered, _Width(parameter_count, -depth))


def _depth(name: str) -> int:
    """Count the parts of a dotted name. The root's has none."""
    return len(name.split(".")) if name else 0


def _first_layers(index: Index, count: int) -> dict[int, Member]:
    """Return the first `count` modules that have parameters of their own, and those parameters, by id."""
    layers = [module for module in index.modules.values() if list(module.parameters(recurse=False))]
    if not 0 <= count <= len(layers):
        raise RestoreError(
            f"freeze={count} is out of range: {len(layers)} modules have parameters of their own."
        )
    covered: dict[int, Member] = {}
    for layer in layers[:count]:
        covered[id(layer)] = layer
        for parameter in layer.parameters(recurse=False):
            covered[id(parameter)] = parameter
    return covered


def _narrowest(requests: list[_Request]) -> _Request:
    """Return the narrowest request. It is an error if one that is as narrow asks for the opposite."""
    narrowest = min(requests, key=lambda request: request.width)
    for request in requests:
        if request.width == narrowest.width and request.trainable != narrowest.trainable:
            raise RestoreError(
                f"The patterns {narrowest.pattern!r} and {request.pattern!r} of freeze and unlock overlap, "
                "and neither is narrower. Name the parameters more closely."
            )
    return narrowest
