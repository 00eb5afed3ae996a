"""Finds what two subtrees differ in. All that the header holds counts, but not the values in tensors.

Two pointers agree if they lead to matching places inside the two subtrees, or to one place outside both.
A tensor counts as a pointer to its first holder, so a tie is a difference like any other. So does a string
that is a node's own path, which peft keeps in each layer that it wraps.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from graphser._core import join_path
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.entries import Entry
from graphser.graph.graph import tensor_info, within
from graphser.graph.terms import references
from graphser.views.overview.branches import Branch
from graphser.views.reading import are_equal_atoms

_ABSENT = object()
_TIES = "ties"


class Difference(NamedTuple):
    """One member in which a subtree differs from another."""

    path: str  # from the top of the subtree
    aspect: str  # the member's name, or of a tensor "dtype", "shape", "requires_grad", "layout" or "ties"
    is_setting: bool = False  # it is a plain value, such as a number, where the other has one too or none
    value: Term = None  # of a setting
    is_counter: bool = False  # it has grown by as much as the number in the subtree's key, as an index does


class Holder(NamedTuple):
    """A member of a node."""

    node: str
    member: str


class Comparer:
    """Compares subtrees of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._structures: dict[Branch, int] = {}
        self._structure_numbers: dict[Hashable, int] = {}

    def structure(self, top: Branch) -> int:
        """Return a number that two subtrees share if their keys, classes and parameters' shapes are equal."""
        if top not in self._structures:
            for branch in reversed(top.walk()):
                node = self.graph.nodes[branch.node]
                tensors = [tensor_info(self.graph, term) for term in node.parameters.values()]
                shapes = tuple(info and tuple(info.shape) for info in tensors)
                children = tuple((child.key, self._structures[child]) for child in branch.children)
                numbers = self._structure_numbers
                traits = (node.cls, branch.is_alias, shapes, children)
                self._structures[branch] = numbers.setdefault(traits, len(numbers))
        return self._structures[top]

    def differences(self, old: Branch, new: Branch) -> list[Difference]:
        """List what `new` differs in from `old`, which has the same `structure`."""
        if old.is_alias:
            return [] if old.node == new.node else [Difference("", _TIES)]
        return _Comparison(self, old, new).differences()

    def holder_of(self, term: Term) -> Holder | None:
        """Return the first member that holds a value, or a tensor's block. None holds any other term."""
        return self._holders.get(self._identity(term))

    def _identity(self, term: Term) -> tuple[str, int] | None:
        if type(term) is ValueRef:
            return "value", term
        if type(term) is TensorRef and self.graph.tensors[term].block >= 0:
            return "block", self.graph.tensors[term].block
        return None

    @functools.cached_property
    def _holders(self) -> dict[tuple[str, int] | None, Holder]:
        # A module's own tensors come first, since its parent may also have them as arguments or in a list.
        nodes = self.graph.nodes
        tables = [(name, node.parameters | node.buffers) for name, node in nodes.items()]
        tables += [(name, node.attributes) for name, node in nodes.items()]
        tables += [(name, _call_and_bookkeeping(node)) for name, node in nodes.items()]
        holders: dict[tuple[str, int] | None, Holder] = {}
        seen: set[int] = set()
        for name, table in tables:
            for member, term in table.items():
                for found in within(self.graph, term, seen):
                    if identity := self._identity(found):
                        holders.setdefault(identity, Holder(name, member))
        return holders


def _call_and_bookkeeping(node: NodeDescriptor) -> dict[str, Term]:
    """Name the arguments of a node's constructor call, and the fields that say how it was saved."""
    return {
        **node.defaults,
        **node.kwargs,
        **{f"args.{number}": term for number, term in enumerate(node.args)},
        "(state)": (node.state_kind, node.reduction, node.shared_tables, node.deleted, node.skipped),
        "(origin)": (node.origin, node.held),
    }


class _Comparison:
    """Walks two subtrees of one structure side by side."""

    def __init__(self, comparer: Comparer, old: Branch, new: Branch) -> None:
        self._comparer = comparer
        self._graph = comparer.graph
        self._top = new.node
        self._steps = new.steps_from(old)
        pairs = zip(old.walk(), new.walk())
        self._counterparts = {a.node: b.node for a, b in pairs if not a.is_alias}
        self._inside = {*self._counterparts, *self._counterparts.values()}
        self._compared: set[tuple[int, int]] = set()  # pairs of values, which may hold themselves

    def differences(self) -> list[Difference]:
        return [found for old, new in self._counterparts.items() for found in self._of_node(old, new)]

    def _of_node(self, old_name: str, new_name: str) -> list[Difference]:
        old = self._graph.nodes[old_name]
        new = self._graph.nodes[new_name]
        path = new_name.removeprefix(self._top).removeprefix(".")
        found = [
            *self._of_table(path, old.attributes, new.attributes),
            *self._of_table(path, old.parameters, new.parameters),
            *self._of_table(path, old.buffers, new.buffers),
            *self._of_table(path, old.children, new.children),
        ]
        # An argument mostly repeats an attribute, and is then not listed again.
        paths = {each.path for each in found}
        settings = [(each.value, each.is_counter) for each in found if each.is_setting]
        for each in self._of_table(path, _call_and_bookkeeping(old), _call_and_bookkeeping(new)):
            is_repeat = each.path in paths or (each.is_setting and (each.value, each.is_counter) in settings)
            if not is_repeat:
                found.append(each)
        return found

    def _of_table(self, path: str, old: dict[str, Term], new: dict[str, Term]) -> Iterator[Difference]:
        for key in old | new:
            a = old.get(key, _ABSENT)
            b = new.get(key, _ABSENT)
            if self._agree(a, b):
                continue
            member = join_path(path, key)
            if (a is _ABSENT or _is_plain(a)) and b is not _ABSENT and _is_plain(b):
                is_counter = type(a) is int and type(b) is int and b - a == self._steps
                yield Difference(member, key, is_setting=True, value=b, is_counter=is_counter)
            else:
                yield Difference(member, self._tensor_aspect(a, b) or key)

    def _tensor_aspect(self, a: Term, b: Term) -> str | None:
        """Say what two tensors differ in. Return None if they agree, or if one is no tensor."""
        old = tensor_info(self._graph, a)
        new = tensor_info(self._graph, b)
        if old is None or new is None:
            return None
        for aspect in old._fields:
            if getattr(old, aspect) != getattr(new, aspect):
                return aspect
        if ParamPointer in (type(a), type(b)):
            return _TIES
        if type(a) is TensorRef and type(b) is TensorRef:
            if not self._same_holder(a, b):
                return _TIES
            old_spec = self._graph.tensors[a]
            new_spec = self._graph.tensors[b]
            if (old_spec.flags, old_spec.view) != (new_spec.flags, new_spec.view):
                return "layout"
        return None

    def _agree(self, old: Term, new: Term) -> bool:
        """Compare two terms and all that they hold. It uses no recursion, since values may nest deeply."""
        pending = [(old, new)]
        while pending:
            a, b = pending.pop()
            if type(a) is not type(b):
                return False
            if type(a) is ValueRef:
                if self._must_enter(a, b):
                    self._compared.add((a, b))
                    pending.append((_contents(self._graph.values[a]), _contents(self._graph.values[b])))
            elif isinstance(a, dict):
                pending.append((tuple(a.items()), tuple(b.items())))
            elif isinstance(a, tuple | list):
                if len(a) != len(b):
                    return False
                pending += zip(a, b)
            elif not self._leaves_agree(a, b):
                return False
        return True

    def _must_enter(self, a: ValueRef, b: ValueRef) -> bool:
        """Tell whether two values need a look. One that both share from outside, as a config, does not."""
        holder = self._comparer.holder_of(a)
        is_common = a == b and (holder is None or holder.node not in self._inside)
        return not is_common and (a, b) not in self._compared

    def _leaves_agree(self, a: Term, b: Term) -> bool:
        if type(a) is NodePointer:
            return self._same_place(a.target_id, b.target_id)
        if type(a) is ParamPointer:
            return a.param_name == b.param_name and self._same_place(a.target_id, b.target_id)
        if type(a) is TensorRef:
            return self._tensor_aspect(a, b) is None
        if type(a) is str and a != b:
            return self._are_own_paths(a, b)
        return are_equal_atoms(a, b)

    def _are_own_paths(self, a: str, b: str) -> bool:
        """Tell whether two strings are the last steps of the names of two matching nodes."""
        if "." not in a or a.count(".") != b.count("."):
            return False
        return any(
            f".{old}".endswith(f".{a}") and f".{new}".endswith(f".{b}")
            for old, new in self._counterparts.items()
        )

    def _same_holder(self, a: TensorRef, b: TensorRef) -> bool:
        old = self._comparer.holder_of(a)
        new = self._comparer.holder_of(b)
        if old is None or new is None:  # it has no values, as on the meta device
            return old is new
        return old.member == new.member and self._same_place(old.node, new.node)

    def _same_place(self, old: str, new: str) -> bool:
        if old in self._counterparts:
            return self._counterparts[old] == new
        return old == new and new not in self._inside


def _contents(entry: Entry) -> Entry:
    """Return an entry without the ids of hooks, which count through the whole file."""
    return (entry[0], *entry[2:]) if entry[0] in ("hooks", "handle") else entry


def _is_plain(term: Term) -> bool:
    """Tell whether a term holds only atoms and names, so that its text says what it is."""
    return all(type(found) is Name for found in references(term))
