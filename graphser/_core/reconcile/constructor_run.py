"""Runs a node's constructor, after those of its arguments, and pairs the children it makes with nodes."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from inspect import Parameter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from graphser._core.calls import omitted_parameters, with_changes
from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.capture.describing import Describer, same_value
from graphser._core.capture.watching import start_watching
from graphser._core.reconcile.budget import Budget, OverBudget
from graphser._core.reconcile.read_once import ArgumentStore, ReadOnce
from graphser._core.reconcile.sandbox import Sandbox, meta_shapes
from graphser._core.reconcile.survey import Reason, Survey, without_call
from graphser._core.reconcile.writes import TensorWrites
from graphser._core.registry import Call, rules_for
from graphser._core.restore.filling import fill
from graphser._core.restore.plan import Plan
from graphser._core.restore.recordings import saved_defaults
from graphser._core.state import State, blank_state, modules_in, set_state, undoing_member_changes
from graphser._core.trust.checks import check_loaded
from graphser._core.undo import Undo
from graphser._core.values.decoder import Decoder
from graphser.errors import GraphserError, RestoreError, Unresolved
from graphser.graph import Graph, NodeDescriptor, NodePointer, ValueRef
from graphser.graph.entries import MAPPING_KINDS, MappingEntry, entry_or_tuple, pairs_of
from graphser.graph.terms import ATOMS

_NEAREST_TAKERS = 8  # levels of arguments within arguments that a constructor is taken to reach into


class SharedByRuns:
    """What all the runs of one load share."""

    def __init__(self, plan: Plan, work: Survey) -> None:
        graph = plan.graph
        self.plan = plan
        self.work = work
        self.source = ReadOnce(graph.source)
        self.writes = TensorWrites()
        self.seed = torch.initial_seed()
        self.file_bytes = sum(block.nbytes for block in graph.blocks)
        self.file_items = len(graph.nodes) + len(graph.blocks)
        self.given_modules = modules_in([plan.override_arguments(name) for name in plan.overrides])
        self.meta_shapes = set() if plan.overrides else meta_shapes(graph)
        self.result_is_kept = any(reasons != {Reason.SIDE_EFFECTS} for reasons in work.reasons.values())

    def is_compared(self, name: str) -> bool:
        """Tell whether `override=` bears on a node's call."""
        return name in self.plan.overrides or Reason.TAKES_OVERRIDDEN in self.work.reasons.get(name, ())


class Variant(NamedTuple):
    """How an extra run, whose work is only compared, differs from the main one."""

    ignores_overrides: bool = False
    without: str | None = None  # it leaves out the overrides of this argument
    other_seed: bool = False
    other_stand_ins: bool = False
    positive_stand_ins: bool = False  # the other ones are positive, as a variance has to be
    todays_defaults: bool = False  # in place of the saved ones


class ConstructorRun:
    """One run of constructors. It has its own instances, and its own copies of their arguments."""

    def __init__(self, shared: SharedByRuns, variant: Variant | None = None) -> None:
        """Start a run. Without a `variant` it is the main one, from which the patches are taken."""
        self.shared = shared
        self.plan = shared.plan
        self.is_main = variant is None
        self.variant = variant or Variant()
        self.instances: dict[str, Any] = {}  # those that this run created, to construct or to fill them
        self.modules: dict[str, Any] = {}  # those, once they are whole, and the children paired with nodes
        self.makers: dict[str, str] = {}  # for each node that a constructor made: whose constructor
        self.parents: dict[str, str] = {}  # for each paired child
        self.put_in_by_user: set[str] = set()  # paired children whose node is not what a constructor made
        self.calls_before_override: dict[str, ArgumentSnapshot] = {}  # of the overridden nodes
        self.required: dict[str, list[str]] = {}  # the new arguments without which a saved call would fail
        self.failures: dict[str, str] = {}
        self.used_stand_ins = False
        self.requested: list[str] = []  # what `build` was asked for
        self._waiting: list[str] = []  # the nodes whose arguments are being made, the innermost last
        self._takers: dict[str, dict[str, None]] = defaultdict(dict)  # by node: the calls that were given it
        self._with_unbuilt_arguments: set[str] = set()
        self._paired: set[int] = {id(module) for module in shared.given_modules}
        self._budget = Budget(shared.file_bytes, shared.file_items)
        self._sandbox = Sandbox(self._budget, shared.writes, shared.meta_shapes)
        self._tensors = ArgumentStore(self.plan.graph, shared.source, self._stand_in)
        self._decoder = Decoder(self.plan.graph, self.plan.names, self._tensors, self._argument)

    def build(self, name: str) -> None:
        """Run a node's constructor, unless this run has the node already."""
        self.requested.append(name)
        if name not in self.modules:
            self._construct(name)

    @classmethod
    def extra_run(cls, shared: SharedByRuns, variant: Variant, names: list[str]) -> Self:
        """Build some nodes only to compare the work. It leaves no mark on the caller's own modules."""
        run = cls(shared, variant)
        with undoing_member_changes(shared.given_modules):
            for name in names:
                run.build(name)
        return run

    def authors(self, name: str) -> list[str]:
        """List the nodes whose constructors have had a hand in a node.

        They are the node itself, its parents up to the one that was called, and any that were given those.
        """
        made_by = [name]
        while made_by[-1] in self.parents:
            made_by.append(self.parents[made_by[-1]])
        takers = [taker for each in made_by for taker in self._takers.get(each, ())]
        return list(dict.fromkeys([*made_by, *takers]))

    def describer(self, *, parameter_values: bool = False) -> Describer:
        """Return what describes this run's nodes, for a comparison with another run's."""
        held = {name: self.modules[name] for name in self.plan.held if name in self.modules}
        return Describer(held, self.shared.given_modules, self.shared.writes.apply, parameter_values)

    def _decode_call(self, name: str) -> Call:
        """Decode a node's call. A default that has changed since is passed as it was."""
        node = self.plan.graph.nodes[name]
        if node.origin == "assembled":
            return self._infer_call(name)
        decoder = self._decoder
        if self._only_stores_modules(name) and not decoder.depth:
            decoder = Decoder(decoder.graph, decoder.names, self._tensors, self._unbuilt_argument)
            self._with_unbuilt_arguments.add(name)
        call = Call(decoder.decode(node.args), decoder.decode(node.kwargs))
        check_loaded(decoder.objects)
        decoder.objects.clear()  # so that each is checked once
        if self.variant.todays_defaults:
            return call
        return Call(call.args, call.kwargs | self.changed_defaults(name))

    def _construct(self, name: str) -> None:
        obj = self.modules[name] = self._instance(name)
        try:
            self._call_constructor(name, obj)
        except Exception as error:
            self._fall_back_to_filling(name, error)
        else:
            self.makers[name] = name
            self._pair_children(name)

    def _call_constructor(self, name: str, obj: Any) -> None:
        self._waiting.append(name)
        try:
            call = self._decode_call(name)
        finally:
            self._waiting.pop()
        is_overridden = name in self.plan.overrides
        if is_overridden:
            changes = self._changes(name, call)
            self.calls_before_override[name] = ArgumentSnapshot(tuple(with_changes(type(obj), call, {})))
            call = with_changes(type(obj), call, changes)
        # Under an override the children get other calls, which a later save has to know.
        records = is_overridden and self.is_main and self.plan.graph.nodes[name].origin == "recorded"
        with Undo(process_wide=True) as block:
            if records:
                start_watching(block, lambda module: None)
            self._sandbox.construct(
                obj,
                call,
                seed=(self.shared.seed, self.variant.other_seed, name),
                budgeted=not is_overridden,
                result_is_kept=self.shared.result_is_kept,
            )

    def _changes(self, name: str, call: Call) -> dict[str, Any]:
        """Return the part of a node's override that applies to this run."""
        changes = self.plan.override_arguments(name)
        if not self.variant.ignores_overrides:
            return {key: value for key, value in changes.items() if key != self.variant.without}
        omitted = omitted_parameters(self.plan.class_of(name), call)
        self.required[name] = [key for key in changes if omitted.get(key) is Parameter.empty]
        return {key: changes[key] for key in self.required[name]}

    def _fall_back_to_filling(self, name: str, error: Exception) -> None:
        """Go on without a constructor that has failed, unless that would hide a mistake or an attack."""
        cls = self.plan.graph.nodes[name].cls
        if isinstance(error, OverBudget | MemoryError) and self.plan.is_stock(name):
            raise RestoreError(
                f"Refused to construct {cls} for the node {name!r}: {str(error) or 'it is too large'}. "
                "The file is damaged, or made to exhaust memory."
            ) from error
        if isinstance(error, GraphserError) and not isinstance(error, OverBudget | Unresolved):
            raise error
        if name in self.plan.overrides and self.variant.without is None and not self.variant.other_stand_ins:
            raise RestoreError(f"override: {cls} failed for the node {name!r} with {error!r}.") from error
        self.failures[name] = repr(error)
        if defaults := self.changed_defaults(name):
            self.failures[name] += f" when given its saved defaults {defaults!r}"
        self._fill(name)

    def _pair_children(self, maker: str) -> None:
        """Take the modules that a constructor made, at any depth, for the nodes in their places."""
        parents = [maker]
        for parent in parents:
            node = self.plan.graph.nodes[parent]
            for key, child, name in _modules_in_places(self.plan.graph, node, vars(self.modules[parent])):
                # `deleted` also lists the children that the user replaced. Only an override reaches those.
                is_users = key in node.deleted or parent in self.put_in_by_user
                if is_users and not self.shared.is_compared(maker):
                    continue
                if not self._can_pair(child, name, maker):
                    continue
                if is_users:
                    self.put_in_by_user.add(name)
                self.modules[name] = child
                self.makers[name] = maker
                self.parents[name] = parent
                self._paired.add(id(child))
                parents.append(name)

    def _can_pair(self, child: Any, name: str, maker: str) -> bool:
        """Tell whether a child that a constructor made is that node, or the node needs its own call."""
        plan = self.plan
        is_taken = id(child) in self._paired or name in self.instances or name in self.modules
        if is_taken or not isinstance(child, nn.Module) or not plan.graph.nodes[name].held:
            return False
        if plan.graph.nodes[name].state_kind == "opaque":  # it has no members to compare
            return False
        if name in plan.overrides or not plan.is_of_class(name, child):
            return False
        if self.shared.is_compared(name) and maker not in plan.overrides:
            return False
        if self.shared.is_compared(maker):
            return True
        # An inferred call does not know whether the user put another child there, whose own call does.
        is_guess = plan.graph.nodes[maker].origin == "inferred" and plan.is_stock(maker)
        return not is_guess or (plan.graph.nodes[name].origin == "assembled" and plan.is_stock(name))

    def changed_defaults(self, name: str) -> dict[str, Any]:
        """Return the saved value of each default that applied to a call, and is now another or none."""
        node = self.plan.graph.nodes[name]
        if not node.defaults:
            return {}
        today = omitted_parameters(self.plan.class_of(name), Call(node.args, node.kwargs))
        saved = saved_defaults(self.plan, node, self._decoder)
        return {
            key: value for key, value in saved.items() if key in today and not same_value(value, today[key])
        }

    def _infer_call(self, name: str) -> Call:
        """Apply a library's rule to the attributes of a node that was saved without a call."""
        cls = self.plan.class_of(name)
        attributes = self.plan.graph.nodes[name].attributes
        obj: Any = object.__new__(cls)
        set_state(obj, cls, blank_state() | self._decoder.decode(attributes))
        infer = rules_for(cls).infer
        call = infer(obj) if infer else None
        if call is None:
            raise without_call(self.plan, name)
        return call

    # Arguments.

    def _instance(self, name: str) -> Any:
        if name not in self.instances:
            self.instances[name] = object.__new__(self.plan.class_of(name))
            self._paired.add(id(self.instances[name]))
        return self.instances[name]

    def _argument(self, name: str) -> Any:
        """Return a node as a constructor may need it: constructed, or else filled with its saved state."""
        self._takers[name].update(dict.fromkeys(self._waiting[-_NEAREST_TAKERS:]))
        if name not in self.modules:
            has_call = self.plan.graph.nodes[name].origin != "assembled" or name in self.plan.overrides
            self._decoder.nested(self._construct if has_call else self._fill, name)
        elif name in self._with_unbuilt_arguments:  # a container, into which this constructor may look
            self._with_unbuilt_arguments.remove(name)
            self._decoder.decode(self.plan.graph.nodes[name].args)
        return self.modules[name]

    def _only_stores_modules(self, name: str) -> bool:
        return rules_for(self.plan.class_of(name)).container and name not in self.plan.overrides

    def _unbuilt_argument(self, name: str) -> Any:
        """Return a node for a container, which does not mind if it is still empty."""
        if name in self.modules or not self.plan.graph.nodes[name].held:
            return self._argument(name)
        return self._instance(name)

    def _fill(self, name: str) -> None:
        obj = self.modules[name] = self._instance(name)
        with contextlib.suppress(Unresolved):  # then the constructor that needs it fails in turn
            fill(obj, self.plan.class_of(name), self.plan.graph.nodes[name], self._decoder)
            check_loaded([obj])

    def _stand_in(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Make a tensor in place of an argument that the file holds only the shape of."""
        self.used_stand_ins = True
        self._budget.charge(math.prod(shape) * dtype.itemsize)
        if not self.variant.other_stand_ins:
            return torch.ones(shape, dtype=dtype, device="cpu")
        # Values of either sign and none of them 1, so that whatever depends on them comes out otherwise.
        values = torch.rand(shape, generator=torch.Generator(), device="cpu")
        if self.variant.positive_stand_ins:
            return (values + 1.5 if dtype.is_floating_point else values.fill_(1)).to(dtype)
        return (values * 7 - 5 if dtype.is_floating_point else (values * 4).floor() * 2).to(dtype)


def _modules_in_places(graph: Graph, node: NodeDescriptor, state: State) -> Iterator[tuple[str, Any, str]]:
    """Yield `(member, value, name)` wherever a node points to the node `name`, and a state has `value` there.

    That is among its children, or in a plain list, tuple or dict.
    """
    for key, child in state.get("_modules", {}).items():
        if pointer := node.children.get(key):
            yield key, child, pointer.target_id
    for key, term in node.attributes.items():
        value: Any = state.get(key)
        if type(value) not in (list, tuple, dict) or type(term) not in (tuple, ValueRef):
            continue
        entry = entry_or_tuple(graph, term)
        pairs: list[Any] = []
        if entry[0] in MAPPING_KINDS and type(value) is dict:
            pairs = [
                (value.get(at), item)
                for at, item in pairs_of(MappingEntry.of(entry).pairs)
                if type(at) in ATOMS
            ]
        elif entry[0] == type(value).__name__ and len(entry[1:]) == len(value):
            pairs = list(zip(value, entry[1:]))
        for module, item in pairs:
            if type(item) is NodePointer and "#" in item.target_id:  # any other is some module's child
                yield key, module, item.target_id
