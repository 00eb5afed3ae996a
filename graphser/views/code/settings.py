"""Statements about all else that a module holds: its mode, attributes, hooks and parametrizations."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrizations

from graphser._core import BLANK, NON_PERSISTENT, TABLES, descendants, is_hook_table
from graphser.graph import Name, NodePointer, ParamPointer, Term
from graphser.graph.entries import HooksEntry, WrappedHookEntry, entry_of
from graphser.views.code.script import Code, Unwritable, call, literal
from graphser.views.code.simulation import Unknown
from graphser.views.code.writer_state import WriterState
from graphser.views.reading import children, is_object_of, mapping
from graphser.views.summary import batchnorm_mode

# For each table of hooks: the method that adds to it, and its options with the tables that hold them.
_HOOKS: dict[str, tuple[str, dict[str, str]]] = {
    "_forward_pre_hooks": ("register_forward_pre_hook", {"with_kwargs": "_forward_pre_hooks_with_kwargs"}),
    "_forward_hooks": (
        "register_forward_hook",
        {"with_kwargs": "_forward_hooks_with_kwargs", "always_call": "_forward_hooks_always_called"},
    ),
    "_backward_pre_hooks": ("register_full_backward_pre_hook", {}),
    "_backward_hooks": ("register_full_backward_hook", {}),
    "_state_dict_hooks": ("_register_state_dict_hook", {}),
    "_state_dict_pre_hooks": ("register_state_dict_pre_hook", {}),
    "_load_state_dict_pre_hooks": ("_register_load_state_dict_pre_hook", {}),
    "_load_state_dict_post_hooks": ("register_load_state_dict_post_hook", {}),
}
# For each of torch's parametrizations: the function that applies it, and the arguments that it keeps.
_PARAMETRIZATIONS = {
    "_WeightNorm": ("weight_norm", ["dim"]),
    "_SpectralNorm": ("spectral_norm", ["n_power_iterations", "eps", "dim"]),
    "_Orthogonal": ("orthogonal", []),
}
_CONDITIONING = "graphser.libraries.gpytorch.conditioning.Conditioning"


def branch(writer: WriterState, name: str) -> list[str]:
    """List a node and all under it."""
    found, seen = [name], {name}
    for each in found:
        new = [child for child in children(writer.nodes[each]).values() if child not in seen]
        seen.update(new)
        found += dict.fromkeys(new)
    return found


def is_predictable(writer: WriterState, name: str, method: str) -> bool:
    """Tell whether a method that goes through a branch can be tried out, although blanks are unfinished."""
    blanks = [type(writer.simulation.modules[each]) for each in branch(writer, name) if each in writer.blanks]
    return all(cls is not Unknown and getattr(cls, method) is getattr(nn.Module, method) for cls in blanks)


def set_mode(writer: WriterState, name: str) -> None:
    place, training = writer.places[name], bool(writer.nodes[name].attributes.get("training", True))
    if place.draft.training == training:
        return
    if is_predictable(writer, name, "train"):
        place.call("train" if training else "eval")
        place.draft.train(training)
    if place.draft.training != training:
        writer.script.add("for module in ", place.code, f".modules():\n    module.training = {training}")
        for module in descendants(place.draft):
            vars(module)["training"] = training


def assign(writer: WriterState, name: str) -> None:
    node, place, state = writer.nodes[name], writer.places[name], writer.simulation.state(name)
    for table in _HOOKS:
        if table not in node.skipped:
            with writer.at(name, table):
                _register_hooks(writer, name, table)
    for key, term in node.attributes.items():
        is_flag = key in ("training", NON_PERSISTENT, *TABLES) or is_hook_table(key, BLANK.get(key))
        if is_flag or (name, key) in writer.written:
            continue
        if key in state and writer.simulation.matches(term, state[key]):
            continue
        with writer.at(name, key):
            term = _without_conditioning(writer, term)
            if key == "_priors" and _register_priors(
                writer, name, mapping(writer.graph, term), state.get(key)
            ):
                continue
            code = writer.values.code(term, key)
        registers = type(term) in (NodePointer, ParamPointer)  # as assignment would, and it was not
        writer.script.add(place.raw(None, key) if registers else place.member(None, key), " = ", code)
        writer.simulation.assign(name, key, term)
    if batchnorm_mode(writer.graph, node):
        show_mode = Name("graphser.transforms.modes", "show_mode_in_repr")
        writer.script.add(call(writer.values.code(show_mode), place.code))


def _without_conditioning(writer: WriterState, term: Term) -> Term:
    """Put None in place of a GP's stored factors if it computes them again, and else refuse them."""
    if not is_object_of(writer.graph, term, _CONDITIONING):
        return term
    if mapping(writer.graph, term).get("has_own_noise"):
        raise Unwritable("the GP is conditioned on observations with a noise of their own")
    return None


def _register_priors(writer: WriterState, name: str, saved: dict[str, Term], made: Any) -> bool:
    """Write the priors of a GP's module, some of which are stored with a name in place of two functions."""
    place = writer.places[name]
    if not saved or not all(type(term) is tuple and len(term) == 3 for term in saved.values()):
        return False
    if made is None or list(made) != list(saved)[: len(made)]:
        writer.script.add(place.member(None, "_priors"), " = {}")
        made = {}
    for key, term in saved.items():
        if key in made and writer.simulation.matches(term, made[key]):
            continue
        if type(term[1]) is str:
            place.call("register_prior", literal(key), *writer.values.each(term[:2]))
        else:
            writer.script.add(place.member(None, "_priors"), f"[{literal(key)}] = ", writer.values.code(term))
    return True


def _hooks_of(writer: WriterState, table: Term) -> HooksEntry:
    """Return a stored table of hooks. An empty one is stored as None."""
    return HooksEntry((), ()) if table is None else HooksEntry.of(entry_of(writer.graph, table))


def missing_hooks(writer: WriterState, stored: Term, made: Any) -> list[tuple[int, Term]]:
    """Return the stored hooks, each with its number, that follow those which a constructor registered."""
    numbers, hooks = _hooks_of(writer, stored)
    present = list((made or {}).values())
    if len(present) > len(hooks) or not all(map(writer.simulation.matches, hooks, present)):
        raise Unwritable("a hook that its constructor registers has been removed, changed or preceded")
    return list(zip(numbers, hooks))[len(present) :]


def _register_hooks(writer: WriterState, name: str, table: str) -> None:
    graph, attributes, place = writer.graph, writer.nodes[name].attributes, writer.places[name]
    method, options = _HOOKS[table]
    if table == "_backward_hooks" and not attributes.get("_is_full_backward_hook"):
        method = "register_backward_hook"
    for number, hook in missing_hooks(writer, attributes.get(table), vars(place.draft)[table]):
        flags: dict[str, Code] = {
            option: "True"
            for option, flagged in options.items()
            if _is_flagged(writer, attributes.get(flagged), number)
        }
        if table == "_load_state_dict_pre_hooks":  # torch wraps these
            stored = entry_of(graph, hook)
            if stored[0] != "wrapped":
                raise Unwritable("a hook was put there without torch's method")
            wrapped = WrappedHookEntry(*stored)
            hook = wrapped.hook
            flags = {} if wrapped.module is None else {"with_module": "True"}
        place.call(method, writer.values.code(hook), **flags)


def _is_flagged(writer: WriterState, table: Term, number: int) -> bool:
    """Tell whether a hook has an option, which torch notes in a further table under the hook's id."""
    stored = entry_of(writer.graph, table)
    return stored[0] == "hooks" and number in HooksEntry.of(stored).numbers


def parametrize(writer: WriterState, name: str) -> None:
    """Apply torch's own parametrizations where no constructor has."""
    nodes, place = writer.nodes, writer.places[name]
    lists = children(nodes[name]).get("parametrizations")
    saved = children(nodes[lists]) if lists and nodes[lists].cls.startswith("torch.") else {}
    saved = {key: each for key, each in saved.items() if nodes[each].cls.endswith(".ParametrizationList")}
    made = (
        place.draft._modules["parametrizations"] if nn.utils.parametrize.is_parametrized(place.draft) else {}
    )
    if made and (set(made) - set(saved) or "parametrizations" in (nodes[name].deleted or ())):
        raise Unwritable("a parametrization that its constructor applies has been removed")
    for key in [key for key in saved if key not in made]:
        for node in [nodes[each] for each in children(nodes[saved[key]]).values()]:
            stock = node.cls.module == parametrizations.__name__ and node.cls.qualname in _PARAMETRIZATIONS
            if not stock or key not in place.draft._parameters and not hasattr(type(place.draft), key):
                raise Unwritable(f"its {key!r} is parametrized by {node.cls}")
            function, kept = _PARAMETRIZATIONS[node.cls.qualname]
            options = {"name": key} | {k: node.attributes[k] for k in kept if k in node.attributes}
            spelt = f"{writer.imports.module('torch.nn')}.utils.parametrizations.{function}"
            writer.script.add(call(spelt, place.code, **{k: literal(v) for k, v in options.items()}))
            writer.simulation.run(getattr(parametrizations, function), place.draft, **options)
