"""The `override=` option: other arguments for a constructor, and what follows from them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from graphser._core.registry import Call
from graphser._core.restore.likeness import Likeness
from graphser._core.state import Place, descendants, members
from graphser.errors import RestoreError, suggest
from graphser.graph import Graph, NodeDescriptor
from graphser.graph.graph import tensor_info

Overrides = dict[str, dict[str, Any]]


def checked(override: Any, graph: Graph, names: list[str], prefix: str) -> Overrides:
    if override is None:
        return {}
    if not isinstance(override, Mapping) or not all(isinstance(v, Mapping) for v in override.values()):
        raise RestoreError('override takes arguments by node, such as {"fc": {"out_features": 3}}.')
    result = {}
    for given, arguments in override.items():
        name = given if given in names else f"{prefix}.{given}".strip(".")
        if name not in names:
            raise RestoreError(f"override: there is no node {given!r}. {suggest(str(given), names)}")
        if "param_groups" in graph.nodes[name].attributes:
            raise RestoreError(
                f"override: {name!r} is an optimizer, whose settings change as it runs. "
                "Load it as it is, and set them in its param_groups."
            )
        if graph.nodes[name].origin == "assembled":
            raise RestoreError(
                f"override: the node {name!r} ({graph.nodes[name].cls}) was saved without its constructor's "
                "arguments. To record them, build the model inside `with graphser.GraphManager():` or "
                "decorate its class with @graphser.register, and save it again."
            )
        result[name] = dict(arguments)
    return result


def overridden(cls: type, call: Call, changes: dict[str, Any]) -> Call:
    """Replace arguments by name, wherever the call passes them."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    args, kwargs = list(call.args), dict(call.kwargs)
    for key, value in changes.items():
        if key in positional[: len(args)]:
            args[positional.index(key)] = value
        elif key in (accepted := _keywords(cls)) or key in kwargs or "**" in accepted:
            kwargs[key] = value
        else:
            raise RestoreError(
                f"override: {cls.__name__} takes no argument {key!r}. {suggest(key, accepted)}"
            )
    return Call(tuple(args), kwargs)


def lacking(cls: type, call: Call, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the changes without which the saved call fails: arguments that the class has come to need."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return {
        p.name: changes[p.name]
        for position, p in enumerate(parameters)
        if p.name in changes.keys() - call.kwargs.keys() and p.default is p.empty
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and position >= len(call.args))
    }


def _keywords(cls: type) -> list[str]:
    """A constructor with **kwargs is taken to hand them to its base, or else to accept anything."""
    names = []
    for base in cls.__mro__:
        if "__init__" in vars(base) and base not in (nn.Module, object):
            parameters = list(inspect.signature(base.__init__).parameters.values())[1:]  # type: ignore[misc]
            names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                return names
    return [*names, "**"]


@dataclass
class Effect:
    """What an override does to one node."""

    fresh: list[str] = field(default_factory=list)  # members to take from the new constructor
    gone: list[str] = field(default_factory=list)  # members that it no longer makes
    untied: list[str] = field(default_factory=list)  # fresh members that were shared, and keep their values


class Comparison:
    """The old call made twice and the new call made once. What differs between the first two is chance."""

    def __init__(self, graph: Graph, twins: list[Any], new: Any, changes: dict[str, Any]) -> None:
        self.graph, self.twins, self.changes, self.top = graph, twins, changes, new
        first, second = twins
        self.given = {id(m) for value in changes.values() for m in modules_in(value)}
        self.steady = Likeness((first, second))
        self.unchanged = Likeness((first, new), unique=self.given)
        self.retied = _retied(first, new)

    def corresponds(self, child: Any, counterparts: list[Any]) -> bool:
        """Tell whether the old call made a child of the same class in the same place."""
        return id(child) not in self.given and {type(c).__name__ for c in counterparts} == {
            type(child).__name__
        }

    def effect(self, node: NodeDescriptor, twins: list[Any], new: Any, adopted: set[str]) -> Effect:
        before, again, after = map(_values, (*twins, new))
        effect = Effect(gone=[name for name in before if name not in after])
        for name, value in after.items():
            named = new is self.top and name in self.changes
            if name not in adopted and (id(new), name) in self.retied:
                effect.fresh.append(name)
                effect.untied.append(name)
            elif name not in adopted and self._is_fresh(node, name, named, before, again, value):
                effect.fresh.append(name)
        return effect

    def _is_fresh(
        self,
        node: NodeDescriptor,
        name: str,
        named: bool,
        before: dict[str, Any],
        again: dict[str, Any],
        value: Any,
    ) -> bool:
        old = before.get(name)
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            term = node.parameters.get(name, node.buffers.get(name, node.attributes.get(name)))
            saved = tensor_info(self.graph, term)
            if isinstance(old, nn.Parameter) and node.parameters.get(name) is None:
                if old.shape != value.shape and _is_computed(node, name):
                    raise RestoreError(
                        f"override: the {name} of a {node.cls} cannot change its shape, since it is pruned "
                        "or parametrized. Load the model as it is, and replace that module."
                    )
                return False  # the user has taken it away
            if not isinstance(old, Tensor) or old.shape != value.shape:
                return saved is None or saved.shape != value.shape
            if named and name not in node.parameters:
                return True
        elif named or name not in before:
            return True
        if self.unchanged(old, value):
            return False
        return isinstance(value, nn.Module) or self.steady(old, again.get(name))


def _is_computed(node: NodeDescriptor, name: str) -> bool:
    """Tell whether something else stands for what was a parameter."""
    return name not in node.parameters and (
        name in node.attributes or name in node.buffers or "parametrizations" in node.children
    )


def _retied(old: Any, new: Any) -> set[tuple[int, str]]:
    """Find the parameters and children that `new` shares otherwise than `old`, by their holder's id."""
    found, pending = set(), [("", None, old, new)]
    firsts: tuple[dict[int, Any], dict[int, Any]] = {}, {}
    while pending:
        key, holder, *pair = pending.pop()
        place = id(holder), key
        first_old, first_new = (first.setdefault(id(each), place) for first, each in zip(firsts, pair))
        if first_old != first_new:
            found.add(place)
        elif first_new == place and all(isinstance(each, nn.Module) for each in pair):
            before, after = (each._parameters | each._modules for each in pair)
            common = [key for key in after if after[key] is not None and before.get(key) is not None]
            pending += [(key, pair[1], before[key], after[key]) for key in reversed(common)]
    return found


def require_in_place(built: Mapping[str, Any], held: list[str], graph: Graph, overrides: Overrides) -> None:
    """Refuse to lose the override of a node, because that of a node above it has replaced the node."""
    for parent in held if len(overrides) > 1 else ():
        for key, child in graph.nodes[parent].children.items():
            if child is not None and built[parent]._modules.get(key) is not built[child.target_id]:
                for name in overrides:
                    if f"{name}.".startswith(f"{child.target_id}."):
                        raise RestoreError(
                            f"override: {name!r} is also changed by the arguments of a node above it. Load "
                            "with those first, and pass the rest to graphser.rebuild(model, override=...)."
                        )


def _values(obj: Any) -> dict[str, Any]:
    places: dict[str, Place] = members(vars(obj))
    return {name: place.get(vars(obj)) for name, place in places.items()}


def modules_in(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return list(descendants(value))
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [module for item in items for module in modules_in(item)]
