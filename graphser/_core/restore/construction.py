"""One pass of constructors, from the top down. No value that ends up in the model passes through here.

Most of what they make is thrown away when the saved state is laid over it. So most skip initial
weights, and a stock call that has run before is not run again. Those of thorough nodes run in full.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from graphser._core.capture.argument_snapshot import ArgumentSnapshot, refill
from graphser._core.capture.watching import watching
from graphser._core.reconcile.budget import OverBudget
from graphser._core.registry import Call, rules_for
from graphser._core.restore import known_calls
from graphser._core.restore.built import Built
from graphser._core.restore.overlay import install, saved_state
from graphser._core.restore.overriding import Comparison, lacking, modules_in, overridden
from graphser._core.restore.plan import Plan
from graphser._core.restore.running import Runner
from graphser._core.state import BLANK
from graphser._core.tensors.placement import Placement
from graphser._core.tensors.store import TensorStore
from graphser._core.values.decoder import Decoder
from graphser.errors import GraphserError, RestoreError, Unresolved


def construct(plan: Plan, thorough: set[str], *, other_stand_ins: bool = False) -> Built:
    """Give every node an empty instance, and note what constructors made of it."""
    return _Pass(plan, Runner(plan.graph, other_stand_ins=other_stand_ins)).run(thorough)


@contextlib.contextmanager
def _put_back(call: Call) -> Iterator[None]:
    """Undo what a constructor does to its arguments, such as cutting off a backbone's head."""
    earlier = ArgumentSnapshot(tuple(call))
    states = [(module, type(module), vars(module)) for module in modules_in(call)]
    holders = [each for _, _, state in states for each in (state, *map(state.get, BLANK))]
    before = [(holder, holder.copy()) for holder in holders if isinstance(holder, dict)]
    try:
        yield
    finally:
        earlier.put_back()
        for holder, contents in before:
            refill(holder, contents)
        for module, cls, state in states:
            install(module, cls, state)


class _Pass:
    def __init__(self, plan: Plan, runner: Runner) -> None:
        self.plan, self.nodes, self.runner, self.built = plan, plan.graph.nodes, runner, Built(plan)
        self.whole: set[str] = set()  # nodes that are fit to be passed to a constructor
        self.in_full = False
        copies = TensorStore(plan.graph, Placement(), runner.stand_in)
        self.drafts = Decoder(plan.graph, plan.names, copies, self._argument)

    def run(self, thorough: set[str]) -> Built:
        built, self.in_full = self.built, True
        for name in self.plan.held if thorough else ():
            if name in thorough and name not in self.whole:
                self._construct(name)
        self.in_full = False
        for name in self.plan.held:
            if name not in built.maker and self.nodes[name].origin != "assembled":
                self._construct_once(name)
            built.instance(name)
        built.used_stand_ins = self.runner.used_stand_ins
        self._release()
        return built

    def _release(self) -> None:
        """Free what the constructors made, before the real tensors are read."""
        built = self.built
        for name in self.whole:
            if built.maker.get(name, name) == name or name in built.states:
                object.__setattr__(built.objects[name], "__dict__", {})
            else:  # it may be a global of the parent's library, which is not ours to fill
                built.objects[name] = object.__new__(self.plan.class_of(name))
        self.drafts.memo.clear()
        del self.drafts, self.runner
        if any(not self.plan.is_stock(self.nodes[name].cls) for name in self.whole):
            gc.collect(0)

    def _construct_once(self, name: str) -> None:
        key = known_calls.key(self.plan, name)
        made = known_calls.MADE.get(key)
        if key and issubclass(self.plan.class_of(name), Optimizer) and not self.nodes[name].skipped:
            made = frozenset()  # its constructor adds nothing to its state, and would need every parameter
        if made is not None:
            self.built.maker[name], self.built.made[name] = name, made
            return
        self._construct(name)
        if key and name in self.built.made:
            known_calls.remember(key, self.built.made[name])

    def _construct(self, name: str) -> None:
        obj = self.built.instance(name)
        self.built.maker[name] = name
        self.whole.add(name)
        try:
            run = self._call_overridden if name in self.plan.overrides else self._call
            comparison = run(name, obj)
            self.whole.update(self.built.adopt(name, thorough=self.in_full, comparison=comparison))
        except Exception as error:
            self._give_way(name, error)

    def _call(self, name: str, obj: Any) -> None:
        twin = self._twin(name) if self.in_full else None
        self.runner.call(name, obj, self._arguments(name), initialise=self.in_full)
        if twin is not None:
            self.built.note_shared(obj, twin)

    def _call_overridden(self, name: str, obj: Any) -> Comparison:
        changes = self.plan.overrides[name]
        call = overridden(type(obj), self._arguments(name), changes)
        needed = lacking(type(obj), self._arguments(name), changes)
        twins = [self._twin(name, seed, needed) for seed in ("first", "second")]
        recorded = self.nodes[name].origin == "recorded"
        given = ArgumentSnapshot(changes)
        with watching(lambda module: None) if recorded else contextlib.nullcontext():
            self.runner.call(name, obj, call, initialise=True, chosen=True)
        self.plan.overrides[name] = given.recall()  # the constructor may have edited them
        self.built.note_shared(obj, twins[0])
        return Comparison(self.plan.graph, twins, obj, changes)

    def _twin(self, name: str, seed: str | None = None, needed: dict[str, Any] | None = None) -> Any:
        """Make the saved call once more, with initial weights only if there is a seed for them."""
        twin: Any = object.__new__(self.plan.class_of(name))
        call = self._arguments(name)
        call = Call(call.args, call.kwargs | (needed or {}))
        with _put_back(call):
            self.runner.call(f"{name}/{seed}", twin, call, initialise=seed is not None)
        return twin

    def _give_way(self, name: str, error: Exception) -> None:
        """Assemble a node whose constructor failed, unless that would hide a mistake or an attack."""
        cls, overriding = self.nodes[name].cls, name in self.plan.overrides
        if isinstance(error, OverBudget | MemoryError) and self.plan.is_stock(cls):
            raise RestoreError(
                f"Refused to construct {cls} for the node {name!r}: {error or 'it is too large'}. "
                "The file is damaged, or made to exhaust memory."
            ) from error
        if isinstance(error, GraphserError) and not isinstance(error, OverBudget | Unresolved):
            raise error
        if overriding:
            raise RestoreError(f"override: {cls} failed for the node {name!r} with {error!r}.") from error
        self.built.failures[name] = error.with_traceback(None)
        self._draft(name)

    def _arguments(self, name: str) -> Call:
        node, decoder = self.nodes[name], self.drafts
        if rules_for(self.plan.class_of(name)).container and not self.in_full and not decoder.depth:
            decoder = Decoder(decoder.graph, decoder.names, decoder.tensors, self.built.instance)
        return Call(decoder.decode(node.args), decoder.decode(node.kwargs))

    def _argument(self, name: str) -> Any:
        """Return a node as a constructor may need it: constructed, or else filled with copies."""
        obj = self.built.instance(name)
        if name not in self.whole:
            self.whole.add(name)
            self.drafts.nested(
                self._draft if self.nodes[name].origin == "assembled" else self._construct, name
            )
        return obj

    def _draft(self, name: str) -> None:
        obj, cls = self.built.objects[name], self.plan.class_of(name)
        with contextlib.suppress(Unresolved):  # then the constructor that needs it fails, and gives way
            install(obj, cls, saved_state(self.nodes[name], cls, self.drafts))
