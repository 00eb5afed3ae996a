"""The instances of a load's nodes, and what constructors made of them."""

from typing import Any

from graphser._core.registry import rules_for
from graphser._core.restore.overriding import Comparison, Effect
from graphser._core.restore.plan import Plan
from graphser._core.state import descendants, members


class Built:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.nodes = plan, plan.graph.nodes
        self.objects: dict[str, Any] = {}
        self.maker: dict[str, str] = {}  # for each node: whose constructor made it
        self.made: dict[str, frozenset[str]] = {}  # the names of the members that it was given
        self.states: dict[str, dict[str, Any]] = {}  # the members themselves, if made thoroughly
        self.effects: dict[str, Effect] = {}
        self.failures: dict[str, Exception] = {}
        self.shared: set[int] = set()  # modules and tensors that a thorough constructor only passed on
        self.used_stand_ins = False
        self._claimed: set[int] = set()  # the ids of all instances

    def instance(self, name: str) -> Any:
        obj = self.objects.get(name)
        if obj is None:
            obj = self.objects[name] = object.__new__(self.plan.class_of(name))
            self._claimed.add(id(obj))
        return obj

    def note_shared(self, obj: Any, twin: Any) -> None:
        """What two runs of a constructor both hold is an argument or a global, and was not made by it."""
        self.shared |= _held_by(obj) & _held_by(twin)

    def adopt(self, maker: str, *, thorough: bool, comparison: Comparison | None = None) -> list[str]:
        """Take the children that a constructor made, at any depth, as their nodes. Return their names."""
        found = [(maker, comparison.twins if comparison else [])]
        for name, twins in found:
            state, node = vars(self.objects[name]), self.nodes[name]
            self.made[name] = frozenset(members(state))
            if thorough:
                self.states[name] = state
            adopted = set()
            for key, child in state.get("_modules", {}).items():
                pointer, counterparts = node.children.get(key), [twin._modules.get(key) for twin in twins]
                if pointer is None or (comparison and not comparison.corresponds(child, counterparts)):
                    continue
                target = pointer.target_id
                if key not in node.deleted and self._fits(maker, target, child):
                    self.objects[target], self.maker[target] = child, maker
                    self._claimed.add(id(child))
                    found.append((target, counterparts))
                if self.objects.get(target) is child:
                    adopted.add(key)
            if comparison:
                self.effects[name] = comparison.effect(node, twins, self.objects[name], adopted)
        return [name for name, _ in found]

    def _fits(self, maker: str, name: str, child: Any) -> bool:
        """Only a recorded parent knows that a child is the one it made, and not one put in its place."""
        node, overrides = self.nodes[name], self.plan.overrides
        if child is None or name in self.objects or name in overrides:
            return False
        if id(child) in self._claimed or id(child) in self.shared:
            return False
        vouched = self.nodes[maker].origin == "recorded" or maker in overrides
        helpless = node.origin == "assembled" and self.plan.is_stock(node.cls)
        return (vouched or helpless) and rules_for(type(child)).stored_class is self.plan.class_of(name)


def _held_by(obj: Any) -> set[int]:
    ids = set()
    for module in descendants(obj):
        tables = [vars(module).get(table, {}) for table in ("_parameters", "_buffers")]
        ids |= {id(module), *(id(tensor) for table in tables for tensor in table.values())}
    return ids
