"""The steps of a restore, in order."""

import contextlib
import warnings
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from graphser._core.capture.watching import recording_paused
from graphser._core.registry import rules_for
from graphser._core.restore import finishing, overriding
from graphser._core.restore.additions import Keeper, additions, dependence
from graphser._core.restore.construction import construct
from graphser._core.restore.overlay import install, salvage, saved_state
from graphser._core.restore.plan import Plan
from graphser._core.tensors.placement import Placement
from graphser._core.tensors.store import TensorStore
from graphser._core.trust.resolver import Resolver
from graphser._core.values.decoder import Decoder
from graphser._terminal import printable
from graphser.errors import GraphserError, RestoreError, Unresolved
from graphser.graph import Graph, TensorRef, Term, parts


class Restored(NamedTuple):
    root: Any
    tops: dict[str, Any]  # the nodes that are not named after a parent
    prefix: str  # the entry that `only=` picked, which patterns may leave out
    saved: dict[str, Any]  # if there is an override: the file's parameters by name, of which some are gone


def restore_graph(
    graph: Graph, names: Resolver, placement: Placement, only: Any = None, override: Any = None
) -> Restored:
    """Rebuild the saved object. Whatever goes wrong is a `GraphserError`."""
    try:
        part = parts.select(graph, only)
        names.vouch_for(graph.live)
        names.audit(part.names, part.called)
        prefix = "" if only is None or isinstance(only, list | tuple) else str(only)
        plan = Plan(graph, part, names, placement, overriding.checked(override, graph, part.nodes, prefix))
        with recording_paused(), torch.inference_mode(False):
            attempt = _Attempt(plan, {*plan.overrides})
            while more := attempt.fill():
                thorough = attempt.thorough | more
                del attempt  # with its tensors
                attempt = _Attempt(plan, thorough)
            saved = attempt.parameters() if plan.overrides else {}
            root = attempt.finish()
    except Unresolved as error:
        raise RestoreError(str(error)) from error.__cause__
    except GraphserError:
        raise
    except Exception as error:
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise RestoreError(
            f"Rebuilding the model failed with {error!r}{notes}. The file does not fit the installed code: "
            f"it was saved with {graph.versions}."
        ) from error
    for message in attempt.warnings:
        warnings.warn(printable(message), stacklevel=4)
    return Restored(root, attempt.tops(), prefix, saved)


class _Attempt:
    """The first attempt is quick. If the model needs something from a constructor, that one runs again."""

    def __init__(self, plan: Plan, thorough: set[str]) -> None:
        self.plan, self.thorough, self.nodes = plan, thorough, plan.graph.nodes
        self.built = built = construct(plan, thorough)
        self.unsound = {}
        if thorough and built.used_stand_ins:
            self.unsound = dependence(built, construct(plan, thorough, other_stand_ins=True))
        self.tensors = TensorStore(plan.graph, plan.placement)
        self.decoder = Decoder(plan.graph, plan.names, self.tensors, self._node)
        self.keeper = Keeper(built, self.unsound, self.decoder)
        self.warnings: list[str] = []
        self.added: dict[str, list[str]] = {}
        self._needy: set[str] = set()
        self._broken: set[str] = set()
        self._name = ""

    def fill(self) -> set[str]:
        """Lay the saved state over every node. Return the further nodes to construct thoroughly."""
        built = self.built
        if again := self._with_makers({*built.failures}):  # it may have failed for want of initial values
            return again
        self._reuse_constructed_tensors()
        self.tensors.read(self.plan.part.blocks)
        filled = []
        for name in reversed(self.plan.part.nodes):
            self._name = name
            try:
                cls = self.plan.class_of(name)
                obj = built.instance(name)
                install(obj, cls, saved_state(self.nodes[name], cls, self.decoder, self._rescue))
                filled.append(obj)
            except Exception as error:
                if self.nodes[name].held or not isinstance(error, Unresolved):
                    error.add_note(f"at the node {name!r}")
                    raise
                self._broken.add(name)  # only a call held it, and that call is forgotten
        for obj in filled:
            for rule in rules_for(type(obj)).on_fill:
                rule(obj)
        self.added = {name: added for name in self.plan.held if (added := additions(built, name))}
        return self._with_makers(self._needy | {*self.added})

    def finish(self) -> Any:
        built, decoder = self.built, self.decoder
        for name in reversed(self.plan.held) if self.thorough else ():
            if name in self.added or name in built.effects:
                self.keeper.keep(name, self.added.get(name, []))
        overriding.require_in_place(built.objects, self.plan.held, self.plan.graph, self.plan.overrides)
        finishing.set_properties(self.plan, built.objects)
        root = decoder.decode(self.plan.part.root)
        finishing.keep_recordings(built, decoder, self._broken)
        for obj in [*(built.objects[name] for name in reversed(self.plan.held)), *decoder.objects]:
            finishing.apply_rules(obj)
        self.warnings += finishing.doubts(built, self.keeper.initialised, self.keeper.unplaced)
        return root

    def parameters(self) -> dict[str, Any]:
        return {
            f"{name}.{key}".lstrip("."): self.decoder.decode(term)
            for name in self.plan.held
            for key, term in self.nodes[name].parameters.items()
            if term is not None
        }

    def tops(self) -> dict[str, Any]:
        tops, under = {}, set()
        for name in self.plan.held:
            if name not in under:
                tops[name] = self.built.objects[name]
            for key, child in self.nodes[name].children.items():
                if child is not None and child.target_id == (f"{name}.{key}" if name else key):
                    under.add(child.target_id)
        return tops

    def _with_makers(self, names: set[str]) -> set[str]:
        makers = {self.built.maker[name] for name in names if name not in self.built.states}
        return {name for name in makers if self.nodes[name].held} - self.thorough

    def _node(self, name: str) -> Any:
        if name in self._broken:
            raise Unresolved(f"The node {name!r} cannot be rebuilt.")
        return self.built.instance(name)

    def _rescue(self, key: str, term: Term, error: Unresolved) -> Any:
        name = self._name
        path = f"{name}.{key}".lstrip(".")
        if self.nodes[name].held and name in self.built.made:
            if name not in self.built.states:
                self._needy.add(name)
                return OrderedDict()
            with contextlib.suppress(Unresolved):
                value = salvage(self.decoder, term, self.keeper.made(name, key))
                self.warnings.append(f"{path} has what the constructor now puts there, because: {error}")
                return value
        raise Unresolved(
            f"Cannot restore {path}: {error} No constructor puts anything in its place; "
            "load the file with the code that saved it."
        ) from error

    def _reuse_constructed_tensors(self) -> None:
        """What is kept of a constructor may refer to the tensors it made, so those get the saved values."""
        taken = set(self.built.shared)
        for name, state in self.built.states.items():
            node, effect = self.nodes[name], self.built.effects.get(name)
            for table, terms in (("_parameters", node.parameters), ("_buffers", node.buffers)):
                for key, term in terms.items():
                    made = state.get(table, {}).get(key)
                    stays = node.held and not (effect and key in effect.fresh)
                    if stays and type(term) is TensorRef and made is not None and id(made) not in taken:
                        taken.add(id(made))
                        self.tensors.reuse[term] = made
