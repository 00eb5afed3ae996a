"""What a save adds for readers of weights: names for loose tensors, and state dicts that need stating.

Most modules' `state_dict()` follows from their members, and is never called here. A hook, extra state or an
overridden method may make it differ. Then it is stored, but only `graphser.state_dict` and its kin read it.
"""

import operator
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from graphser._core.caching import cached_property
from graphser._core.capture.copies import Copies
from graphser._core.capture.live_state_dict import state_dict_without_effects
from graphser._core.capture.node_state import gives_own_state
from graphser._core.capture.walker import Walker
from graphser._core.state import TABLES, descendants, join_path, own_tensors
from graphser._core.trust.table import untrusted
from graphser._core.values.encoder import truncator
from graphser.errors import SaveError, Unstorable
from graphser.graph import Graph, TensorRef, Term, ValueRef
from graphser.graph.entries import MAPPING_KINDS, entry_of
from graphser.graph.graph import called_names, outermost, owned
from graphser.graph.metadata import plain_metadata
from graphser.graph.parts import entries_in
from graphser.graph.state_dicts import StateDict, state_dict_of

_METHODS = "state_dict", "_save_to_state_dict", "get_extra_state"
_ATTRIBUTES = frozenset({*_METHODS, "_state_dict_hooks", "_state_dict_pre_hooks"})


def overrides_any(cls: type, methods: tuple[str, ...]) -> bool:
    """Tell whether a class of modules has its own version of one of these methods."""
    methods_of = operator.attrgetter(*methods)
    return methods_of(cls) != methods_of(nn.Module)


class StateDictWalker(Walker):
    """The walker of `save`, which also describes state dicts."""

    def __init__(self, *, skip: Any = ()) -> None:
        super().__init__(skip=skip)
        self.state_dicts: dict[str, StateDict] = {}
        self._refused: list[Unstorable] | None = None  # a list while a state dict's value is being encoded
        self._copies = Copies(self.tensors)

    def walk(self, obj: Any, metadata: Mapping[Any, Any] | None = None) -> Graph:
        graph = super().walk(obj, metadata)
        graph.state_dicts = self.state_dicts
        return graph

    @property
    def _graph(self) -> Graph:
        """The graph so far, for functions that read only its nodes and values."""
        return cast(Graph, self)

    def describe_more(self, root: Term) -> None:
        self._name_loose_tensors(root)
        customised = self._customised_nodes()
        if not customised:
            return
        for name in reversed(customised):  # so that what a child explains need not be stored for its parent
            self._describe_state_dict(name)
        # A child's hook gets the whole dict, so only the model's own call tells what comes of it.
        for name in self._models_around(customised):
            self._describe_state_dict(name, same_keys_suffice=True)

    def _name_loose_tensors(self, root: Term) -> None:
        """Name the tensors of a saved dict by their keys, under which safetensors readers will find them."""
        seen = set()
        pending = [("", root)]
        while pending:
            path, term = pending.pop()
            if type(term) is TensorRef:
                self.tensors.keys.setdefault(term, path)
            elif entry_of(self, term)[0] in MAPPING_KINDS and term not in seen:
                seen.add(term)
                items = entries_in(self._graph, term).items()
                inner = [(key, item) for key, item in items if type(item) in (TensorRef, ValueRef)]
                pending += [(join_path(path, key), item) for key, item in reversed(inner)]

    def _customised_nodes(self) -> list[str]:
        """List the modules whose `state_dict()` may be more than their members."""
        classes = {cls for cls in set(map(type, self.objects.values())) if issubclass(cls, nn.Module)}
        overriding = {cls for cls in classes if overrides_any(cls, _METHODS)}
        with_own_state = set(filter(gives_own_state, classes))
        attribute_names = set().union(*[node.attributes for node in self.nodes.values()])
        if not (overriding or with_own_state or attribute_names & _ATTRIBUTES):  # as in most models
            return []
        names = []
        for name, obj in self.objects.items():
            cls = type(obj)
            has_hooks = not self.nodes[name].attributes.keys().isdisjoint(_ATTRIBUTES) and cls in classes
            if cls in overriding or has_hooks or (cls in with_own_state and self._has_other_members(name)):
                names.append(name)
        return names

    def _has_other_members(self, name: str) -> bool:
        """Tell whether a module's `__getstate__` has given other members than the module has."""
        node = self.nodes[name]
        for table, terms in zip(TABLES, (node.parameters, node.buffers, node.children)):
            live = vars(self.objects[name]).get(table, {})
            are_stored = all(each is None or id(each) in self.memo for each in live.values())
            if list(live) != list(terms) or not are_stored:
                return True
        return False

    def _models_around(self, names: list[str]) -> list[str]:
        """List the other outermost modules that have one of these nodes under them."""
        ids = {id(self.objects[name]) for name in names}
        others = [name for name in outermost(self._graph) if id(self.objects[name]) not in ids]
        return [name for name in others if not ids.isdisjoint(map(id, descendants(self.objects[name])))]

    def _describe_state_dict(self, name: str, *, same_keys_suffice: bool = False) -> None:
        """Store a module's `state_dict()`, unless the graph tells it already."""
        try:
            implied = state_dict_of(self, name).terms
            live = state_dict_without_effects(self.objects[name])
            items = self._without_skipped(name, live)
        except Exception:  # a model whose `state_dict()` fails can still be saved, and its members stand in
            return
        has_same_keys = list(items) == list(implied)
        if has_same_keys and same_keys_suffice:
            return

        terms = {}
        unstored = []
        for key, value in items.items():
            try:
                terms[key] = self._encode_value(value)
            except Unstorable:
                terms[key] = None
                unstored.append(key)
        is_implied = has_same_keys and all(self._is_same(terms[key], implied[key]) for key in terms)
        if not is_implied:
            self.state_dicts[name] = StateDict(terms, tuple(unstored), _metadata_of(live))

    def _is_same(self, first: Term, second: Term) -> bool:
        first = owned(self._graph, first)
        second = owned(self._graph, second)
        return type(first) is type(second) and first == second

    @cached_property
    def _skipped_prefixes(self) -> tuple[str, ...]:
        paths = [join_path(name, key) for name, node in self.nodes.items() for key in node.skipped]
        return tuple(f"{path}." for path in paths)

    def _without_skipped(self, name: str, live: Mapping[str, Any]) -> dict[str, Any]:
        """Copy a state dict, without what `skip=` has kept out of the file."""
        items = {str(key): value for key, value in live.items()}
        if not self._skipped_prefixes:
            return items
        # A hook may have moved a skipped buffer to another key, so it is also known by its identity.
        members = (tensor for module in descendants(self.objects[name]) for tensor in own_tensors(module))
        absent = {id(tensor) for tensor in members if id(tensor) not in self.memo}
        kept = [key for key in items if not f"{join_path(name, key)}.".startswith(self._skipped_prefixes)]
        return {key: items[key] for key in kept if id(items[key]) not in absent}

    def _encode_value(self, value: Any) -> Term:
        """Encode a value of a state dict. It must not keep the model from being saved, or from being loaded.

        Raises:
            Unstorable: It cannot be stored, or would bring in a module or a name that needs trust.
        """
        if id(value) in self.memo:
            return self.memo[id(value)]
        forget = truncator(self.tables())
        first_name = len(self.named)
        first_value = len(self.values)
        first_row = len(self.tensors.rows)
        weak_count = len(self.weak)
        refused = self._refused = []
        term = self.encode(value)
        self._refused = None
        called = called_names(self._graph, range(first_value, len(self.values)))
        needs_trust = untrusted(list(self.named)[first_name:], called)
        has_weak_reference = len(self.weak) > weak_count  # which it is too late to settle
        if refused or needs_trust or has_weak_reference:
            forget()
            raise Unstorable
        self._copies.share_from(first_row)
        return term

    def _name_tree(self, top: Any) -> Term:
        if self._refused is not None:
            raise Unstorable("it is no part of the model")
        return super()._name_tree(top)

    def refuse(self, value: Any, reason: Unstorable) -> None:
        if self._refused is None:
            super().refuse(value, reason)
        else:
            self._refused.append(reason)


def _metadata_of(live: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `_metadata` of a state dict, unless a hook has put more than plain data into it."""
    try:
        metadata = plain_metadata(getattr(live, "_metadata", None))
    except SaveError:
        return {}
    return {str(path): versions for path, versions in metadata.items()}
