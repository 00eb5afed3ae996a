"""PyTorch Geometric, whose `__setstate__` methods write Python source from the stored state, and run it.

A file must never get that far, so they are passed over.
"""

import functools
import inspect
import types
from typing import Any

from torch_geometric.nn import MessagePassing, Sequential

from graphser.graph.terms import is_dunder
from graphser.rules import Rule, add_rule, replace_pickling

_INTERPRETED = "_graphser_interpreted"


class MessagePassingRule(Rule):
    """A layer's class gets a `propagate` that is generated from the signatures of its methods."""

    def before_save(self, obj: Any, state: dict[str, Any]) -> None:
        generated = getattr(type(obj), "_jinja_propagate", None)
        if generated is not None and getattr(state.get("propagate"), "__func__", None) is generated:
            del state["propagate"]

    def after_load(self, obj: Any) -> None:
        cls: type = type(obj)
        _generate_from_installed_code(cls)


@functools.lru_cache(maxsize=256)
def _generate_from_installed_code(cls: type) -> None:
    """Run the base constructor on a spare instance. Otherwise a class might use its parent's `propagate`."""
    MessagePassing.__init__(object.__new__(cls), aggr=None)


class SequentialRule(Rule):
    """Each instance has a `forward` that is generated from its wiring. A loaded one follows the wiring."""

    def before_save(self, obj: Any, state: dict[str, Any]) -> None:
        function = getattr(state.get("forward"), "__func__", None)
        generated_module = f"{type(obj).__module__}_{type(obj).__name__}_"
        if function is _follow_wiring or getattr(function, "__module__", "").startswith(generated_module):
            del state["forward"]
            state[_INTERPRETED] = True

    def after_load(self, obj: Any) -> None:
        # The class's own `forward` will not do: it is that of whichever instance was built last.
        if vars(obj).pop(_INTERPRETED, False):
            vars(obj)["forward"] = types.MethodType(_follow_wiring, obj)


def _follow_wiring(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Call each child with the variables that it reads, and assign those that it returns."""
    inputs = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        for name in model.signature.param_dict
    ]
    variables = inspect.Signature(inputs).bind(*args, **kwargs).arguments
    for child in model._children:
        if is_dunder(child.name):
            raise AttributeError(f"A Sequential cannot have a layer named {child.name!r}.")
        result = getattr(model, child.name)(*[variables[name] for name in child.param_names])
        results = [result] if len(child.return_names) == 1 else result
        variables.update(zip(child.return_names, results, strict=True))
    outputs = tuple(variables[name] for name in model._children[-1].return_names)
    return outputs[0] if len(outputs) == 1 else outputs


replace_pickling(MessagePassing, Sequential)
add_rule(MessagePassing, MessagePassingRule())
add_rule(Sequential, SequentialRule())
