"""Lets the libraries' rules mend what depends on the members that `override=` changes.

A comparison of constructors sees only what they make. It cannot know that a GP's raw parameter means
another value under another constraint, or that a model has transformed its data since.
"""

import contextlib
from collections.abc import Iterator

import torch

from graphser._core.registry import OverrideEffects, rules_for
from graphser._core.restore.assemble import Assembly
from graphser._core.restore.construction import Construction, MemberOf
from graphser._core.state import descendants, join_path


@contextlib.contextmanager
def following_override_rules(model: Assembly, made: Construction) -> Iterator[None]:
    """Enter the `around_override` rules of each node that is changed, or that holds one which is."""
    changed = {
        id(model.instances[name]): {*patch.replaced, *patch.removed, *patch.settings}
        for name, patch in made.patches.items()
        if patch.follows_override()
    }
    if not changed:
        yield
        return
    effects = OverrideEffects(changed, given=made.borrowed.keys(), remarks=made.findings.without_effect)
    kept_values = {member: _parameter(model, member).clone() for member in made.findings.start_otherwise}
    with contextlib.ExitStack() as stack:
        for name in model.plan.held:
            module = model.instances[name]
            rules = rules_for(type(module)).around_override
            if rules and any(id(each) in changed for each in descendants(module)):
                for rule in rules:
                    stack.enter_context(rule(module, name, effects))
        yield
    _excuse_data(model, made)
    # A rule may have given such a parameter another value on purpose, as for a new constraint.
    made.findings.start_otherwise = [
        member for member, value in kept_values.items() if _is_unchanged(_parameter(model, member), value)
    ]


def _parameter(model: Assembly, member: MemberOf) -> torch.Tensor:
    parameter = vars(model.instances[member.node]).get("_parameters", {}).get(member.member)
    return torch.empty(0) if parameter is None else parameter.detach()


def _is_unchanged(now: torch.Tensor, before: torch.Tensor) -> bool:
    is_comparable = not now.is_meta and (now.dtype, now.shape) == (before.dtype, before.shape)
    return not is_comparable or torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)


def _excuse_data(model: Assembly, made: Construction) -> None:
    """Do not call a tensor newly initialised if the constructor has computed it from the new data."""
    data_paths = {
        join_path(name, path)
        for name in model.plan.held
        for rule in rules_for(type(model.instances[name])).own_data
        for path in rule(model.instances[name])
    }
    made.findings.initialised = [path for path in made.findings.initialised if path not in data_paths]
