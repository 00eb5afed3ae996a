"""One pass of constructors, from the top down. No value that ends up in the model passes through here."""

import contextlib
import gc
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from graphser.errors import FormatError, GraphserError, RestoreError, Unresolved
from graphser.graph import NodePointer
from graphser.graph.blocks import META
from graphser.libraries.rules import Call, rules_for
from graphser.libraries.trusted import NAMES
from graphser.recording.members import descendants, members
from graphser.recording.watching import watching
from graphser.restore import known_calls
from graphser.restore.budget import Budget, OverBudget
from graphser.restore.overlay import install, saved_state
from graphser.restore.overriding import Comparison, Effect, overridden
from graphser.restore.plan import Plan
from graphser.restore.sandbox import Sandbox
from graphser.values.decoder import Decoder
from graphser.values.loading import TensorStore
from graphser.values.names import name_of
from graphser.values.placement import Placement


class Construction:
    """Gives every node an instance, and notes what constructors made of it.

    Most of that is thrown away when the saved state is laid over it, so most constructors skip initial
    weights, and a stock call that has run before is not run again. Those of `thorough` nodes run in full.
    """

    def __init__(self, plan: Plan, thorough: set[str], *, other_stand_ins: bool = False) -> None:
        self.plan, self.nodes, self.thorough = plan, plan.graph.nodes, thorough
        self.objects: dict[str, Any] = {}
        self.maker: dict[str, str] = {}  # for each node: whose constructor made it
        self.made: dict[str, frozenset[str]] = {}  # the names of the members that it was given
        self.states: dict[str, dict[str, Any]] = {}  # the members themselves, if made thoroughly
        self.effects: dict[str, Effect] = {}
        self.failures: dict[str, Exception] = {}
        self.shared: set[int] = set()  # modules and tensors that a thorough constructor only passed on
        self.used_stand_ins = False
        self._other_stand_ins = other_stand_ins
        self._whole: set[str] = set()  # nodes that are fit to be passed to a constructor
        self._claimed: set[int] = set()  # the ids of all instances
        self._in_full = False
        self._sandbox: Sandbox | None = None
        self._drafts = Decoder(
            plan.graph, plan.names, TensorStore(plan.graph, Placement(), self._stand_in), self._argument
        )

    def run(self) -> "Construction":
        self._in_full = True
        for name in self.plan.held if self.thorough else ():
            if name in self.thorough and name not in self._whole:
                self._construct(name)
        self._in_full = False
        for name in self.plan.held:
            if name not in self.maker and self.nodes[name].origin != "assembled":
                self._construct_once(name)
            elif name not in self.objects:
                self.instance(name)
        self._release()
        return self

    def _release(self) -> None:
        """Free what the constructors made, before the real tensors are read."""
        for name in self._whole:
            if self.maker.get(name, name) == name or name in self.states:
                object.__setattr__(self.objects[name], "__dict__", {})
            else:  # it may be a global of the parent's library, which is not ours to fill
                self.objects[name] = object.__new__(self.plan.class_of(name))
        self._drafts.memo.clear()
        del self._drafts, self._sandbox
        if any(not self.plan.is_stock(self.nodes[name].cls) for name in self._whole):
            gc.collect(0)

    def instance(self, name: str) -> Any:
        if name not in self.objects:
            self.objects[name] = object.__new__(self.plan.class_of(name))
            self._claimed.add(id(self.objects[name]))
        return self.objects[name]

    def _construct_once(self, name: str) -> None:
        key: Hashable = known_calls.key(self.plan, name)
        made = known_calls.MADE.get(key)
        if key and issubclass(self.plan.class_of(name), Optimizer) and not self.nodes[name].skipped:
            made = frozenset()  # its constructor adds nothing to its state, and would need every parameter
        if made is None:
            self._construct(name)
            if key and name in self.made:
                known_calls.remember(key, self.made[name])
        else:
            self.instance(name)
            self.maker[name], self.made[name] = name, made

    def _construct(self, name: str) -> None:
        obj, cls = self.instance(name), self.plan.class_of(name)
        self.maker[name] = name
        self._whole.add(name)
        try:
            if name in self.plan.overrides:
                self._construct_overridden(name, obj, cls)
            else:
                twin = self._twin(name, cls) if self._in_full else None
                self._call(name, obj, self._arguments(name))
                self._note_shared(obj, twin)
                self._adopt(name, obj)
        except (FormatError, _Fatal):
            raise
        except Exception as error:
            self._fail(name, error)
            self._draft(name)

    def _fail(self, name: str, error: Exception) -> None:
        node = self.nodes[name]
        if name in self.plan.overrides and isinstance(error, GraphserError):
            raise _Fatal(str(error)) from error
        if name in self.plan.overrides:
            raise _Fatal(f"override: {node.cls} failed for the node {name!r} with {error!r}.") from error
        if isinstance(error, OverBudget | MemoryError) and self.plan.is_stock(node.cls):
            raise _Fatal(
                f"Refused to construct {node.cls} for the node {name!r}: {error or 'it is too large'}. "
                "The file is damaged, or made to exhaust memory."
            ) from error
        if isinstance(error, GraphserError) and not isinstance(error, OverBudget | Unresolved):
            raise error
        self.failures[name] = error.with_traceback(None)

    def _construct_overridden(self, name: str, obj: Any, cls: type) -> None:
        changes = self.plan.overrides[name]
        call = overridden(cls, self._arguments(name), changes)
        twins = self._twin(name, cls, "first"), self._twin(name, cls, "second")
        recorded = self.nodes[name].origin == "recorded"
        with watching(lambda module: None) if recorded else contextlib.nullcontext():
            self._call(name, obj, call, trusted=True)
        self._note_shared(obj, twins[0])
        self._adopt(name, obj, Comparison(self.plan.graph, *twins, obj, changes), twins)

    def _twin(self, name: str, cls: type, seed: str | None = None) -> Any:
        """Make the saved call once more, with initial weights only if there is a seed for them."""
        twin, call = object.__new__(cls), self._arguments(name)
        self._call(f"{name}/{seed}", twin, call, initialise=seed is not None)
        return twin

    def _note_shared(self, obj: Any, twin: Any) -> None:
        """What two runs of a constructor both hold is an argument or a global, and was not made by it."""
        if twin is not None:
            held = [{id(m) for module in descendants(o) for m in _with_tensors(module)} for o in (obj, twin)]
            self.shared |= held[0] & held[1]

    def _arguments(self, name: str) -> Call:
        node, decoder = self.nodes[name], self._drafts
        if rules_for(self.plan.class_of(name)).container and not self._in_full and not decoder.depth:
            decoder = Decoder(decoder.graph, decoder.names, decoder.tensors, self.instance)
        return Call(decoder.decode(node.args), decoder.decode(node.kwargs))

    def _call(
        self, seed: str, obj: Any, call: Call, *, trusted: bool = False, initialise: bool = True
    ) -> None:
        sandbox = self._sandbox = self._sandbox or _sandbox(self.plan)
        sandbox.initialise = self._in_full and initialise
        sandbox.generator.manual_seed(xxh3_64_intdigest(ascii((torch.initial_seed(), seed)).encode()))
        stock = name_of(type(obj)) in NAMES
        sandbox.construct(obj, call, stock=stock, chosen=trusted)

    def _argument(self, name: str) -> Any:
        """Return a node as a constructor may need it: constructed, or else filled with copies."""
        obj = self.instance(name)
        if name not in self._whole:
            self._whole.add(name)
            self._drafts.nested(
                self._draft if self.nodes[name].origin == "assembled" else self._construct, name
            )
        return obj

    def _draft(self, name: str) -> None:
        obj, cls = self.objects[name], self.plan.class_of(name)
        with contextlib.suppress(Unresolved):  # then the constructor that needs it fails, and gives way
            install(obj, cls, saved_state(self.nodes[name], cls, self._drafts))

    def _adopt(self, maker: str, obj: Any, comparison: Comparison | None = None, twins: Any = ()) -> None:
        """Take the children that a constructor made as the instances of their nodes, at any depth."""
        pending = [(maker, obj, twins)]
        while pending:
            name, obj, twins = pending.pop()
            state, node = vars(obj), self.nodes[name]
            self.made[name] = frozenset(members(state))
            if self._in_full:
                self.states[name] = state
            adopted = set()
            for key, child in state.get("_modules", {}).items():
                counterparts = [twin._modules.get(key) for twin in twins]
                if comparison and (id(child) in comparison.given or None in counterparts):
                    continue
                pointer = node.children.get(key)
                if pointer is None or (comparison and type(counterparts[0]).__name__ != type(child).__name__):
                    continue
                if key not in node.deleted and self._fits(maker, pointer, child):
                    target = pointer.target_id
                    self.objects[target], self.maker[target] = child, maker
                    self._whole.add(target)
                    self._claimed.add(id(child))
                    pending.append((target, child, counterparts))
                if self.objects.get(pointer.target_id) is child:
                    adopted.add(key)
            if comparison:
                self.effects[name] = comparison.effect(node, *twins, obj, adopted)

    def _fits(self, maker: str, pointer: NodePointer, child: Any) -> bool:
        """Only a recorded parent knows that a child is the one it made, and not a likeness put in its place."""
        name, overrides = pointer.target_id, self.plan.overrides
        if child is None or name in self.objects or name in overrides or id(child) in self._claimed:
            return False
        if id(child) in self.shared:
            return False
        if self.nodes[maker].origin != "recorded" and maker not in overrides:
            node = self.nodes[name]
            if node.origin != "assembled" or not self.plan.is_stock(node.cls):
                return False
        return rules_for(type(child)).stored_class is self.plan.class_of(name)

    def _stand_in(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Stand for an argument that the file does not hold. A second kind shows what depends on it."""
        self.used_stand_ins = True
        sandbox = self._sandbox = self._sandbox or _sandbox(self.plan)
        sandbox.budget.charge(math.prod(shape) * dtype.itemsize)
        if not self._other_stand_ins:
            return torch.ones(shape, dtype=dtype, device="cpu")
        values = torch.rand(shape, generator=torch.Generator(), device="cpu")
        return (values * 7 - 5 if dtype.is_floating_point else (values * 4).floor() * 2).to(dtype)


class _Fatal(RestoreError):
    """A failure that must not give way to assembly, however deep in other constructors' arguments it is."""


def _with_tensors(module: Any) -> list[Any]:
    state = vars(module)
    return [module, *state.get("_parameters", {}).values(), *state.get("_buffers", {}).values()]


def _sandbox(plan: Plan) -> Sandbox:
    graph = plan.graph
    nbytes = sum(block.nbytes for block in graph.blocks)
    meta = any(spec.block == META for spec in graph.tensors)
    return Sandbox(Budget(nbytes, len(graph.nodes) + len(graph.blocks)), meta=meta)
