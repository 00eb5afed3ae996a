"""Writes the tree of modules: constructor calls, and then the children that these do not supply."""

from typing import Any

from torch import nn

from graphser._core import BLANK, TABLES, descendants
from graphser._terminal import printable
from graphser.graph import Graph, Name, NodePointer, ValueRef
from graphser.graph.graph import tensor_info, within
from graphser.rules import rules_for, version_of
from graphser.views import summary
from graphser.views.code import settings, tensors, wiring
from graphser.views.code.places import Place
from graphser.views.code.script import Code, Shared, Unwritable, call
from graphser.views.code.simulation import is_finished_by_load
from graphser.views.code.writer_state import WriterState

_POSITIVE = "gpytorch.constraints.constraints.Positive"


class Writer(WriterState):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.made: dict[str, Shared] = {}  # the nodes for which a call is written
        self._open: list[str] = []  # the nodes whose arguments are being written
        self._notes: dict[str, None] = {}

    def write(self) -> str:
        tensors.refuse_overlaps(self)
        with self.at(""):
            root = self.values.code(self.graph.root)
        root = root if isinstance(root, Shared) else Shared(root, "")
        root.hint, root.named = "", True
        self.script.add(root)
        while tops := self._unfinished():
            self._complete(tops)
        if self.simulation.used_stand_ins:
            self._notes["# torch.ones stands for an argument that the model no longer held.\n"] = None
        body = "".join(f"{line}\n" for line in self.script.lines())
        return "".join([*self.imports.header(), *self._notes, body]).lstrip("\n")

    def _unfinished(self) -> list[str]:
        """List the nodes that are made but not placed, parents first."""
        waiting = self.made.keys() - self.places.keys()
        return [name for name, node in self.nodes.items() if name in waiting and node.held]

    def reference(self, name: str) -> Code:
        if name in self.places:
            return self.places[name].code
        if name not in self.made:
            if name in self._open:
                raise Unwritable(f"the node {name!r} is among its own constructor's arguments")
            with self.at(name):
                self._make(name)
        return self.made[name]

    def _make(self, name: str) -> None:
        node = self.nodes[name]
        cls = self.simulation.find(node.cls)
        if cls is not None and not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise Unwritable(f"{node.cls} is not a module, so it has to stay out of what is passed")
        if node.state_kind in ("own_members", "opaque"):
            raise Unwritable(
                f"a {summary.short(node.cls)} was saved by its own __getstate__, so load the file first"
            )
        if any(key.startswith("_graphser_") for key in node.attributes):  # a rule's note for the load
            raise Unwritable(f"a {summary.short(node.cls)} has state that only a load can make")
        if node.shared_tables:
            raise Unwritable(f"its {', '.join(node.shared_tables)} is also held elsewhere")
        spelt = self.values.code(node.cls)
        hint = name.rpartition("#")[2].rpartition(".")[2]
        hint = summary.short(node.cls).lower() if hint.isdigit() or not hint else hint
        if cls is not None and node.origin != "assembled" and (code := self._constructed(name, cls, spelt)):
            self.made[name] = Shared(code, hint)
            return
        if is_finished_by_load(cls) or "_flat_weight_refs" in node.attributes or "_orig_mod" in node.children:
            raise Unwritable(f"a {summary.short(node.cls)} has state that only its constructor can make")
        if node.origin == "recorded":
            self._notes[f"# Recorded as {printable(summary.call_text(self.graph, node))}\n"] = None
        self.imports.module("torch.nn")
        self.simulation.blank(name, cls)
        self.blanks.add(name)
        self.made[name] = Shared(
            call(self.imports.helper("blank"), spelt, **self._plain_attributes(name)), hint
        )

    def _constructed(self, name: str, cls: type, spelt: Code) -> Code | None:
        node = self.nodes[name]
        self._open.append(name)
        kwargs = {key: term for key, term in node.kwargs.items() if not self._is_default(cls, key, term)}
        code = call(spelt, *self.values.each(node.args), **self.values.keywords(kwargs))
        if not rules_for(cls).container:  # it may look into the modules that it gets
            self._complete_blanks(node.args, kwargs)
        self._open.pop()
        return code if self.simulation.construct(name, cls, kwargs) else None

    def _is_default(self, cls: type, key: str, term: Any) -> bool:
        """Tell whether an argument only spells out the `Positive()` that a stock kernel makes by itself."""
        if not cls.__module__.startswith("gpytorch.kernels.") or type(term) is not NodePointer:
            return False
        node = self.nodes[term.target_id]
        if node.cls != _POSITIVE or node.args or not key.endswith("_constraint"):
            return False
        return all(
            option == "transform"
            and type(given) is NodePointer
            and summary.call_text(self.graph, self.nodes[given.target_id]) == "Softplus()"
            for option, given in node.kwargs.items()
        )

    def _complete_blanks(self, *terms: Any) -> None:
        for term in within(self.graph, terms):
            if type(term) is NodePointer and (name := term.target_id) not in self.places:
                if name in self.blanks:
                    self._complete([name])
                elif rules_for(self.simulation.modules[name].__class__).container:
                    self._complete_blanks(self.nodes[name].args)

    def _plain_attributes(self, name: str) -> dict[str, Code]:
        """Write the attributes that refer to no module and no tensor."""
        written = {}
        for key, term in self.nodes[name].attributes.items():
            plain = all(type(t) is Name or _is_container(self.graph, t) for t in within(self.graph, term))
            if plain and key not in BLANK:
                with self.at(name, key):
                    written[key] = self.values.code(term, key)
                self.simulation.assign(name, key, term)
                self.written.add((name, key))
        return written

    def _complete(self, tops: list[str]) -> None:
        """Bring these nodes, and all under them, from what was constructed to what was saved."""
        placed: list[str] = []
        for name in tops:
            if name not in self.places:
                self.places[name] = Place(
                    self.script, self.made[name], self.simulation.modules[name], self.nodes[name]
                )
                self._arrange(name, placed)
        for step in (tensors.convert, tensors.supply, settings.set_mode, settings.assign, tensors.freeze):
            for name in placed:
                with self.at(name):
                    step(self, name)

    def _arrange(self, name: str, placed: list[str]) -> None:
        node, place = self.nodes[name], self.places[name]
        placed.append(name)
        with self.at(name):
            settings.parametrize(self, name)
            wiring.wire(self, name)
        self._remove_extras(name)
        held, new = place.draft._modules, []
        for key, term in node.children.items():
            if term is None:
                if held.get(key, term) is not None or key not in held:
                    place.set("_modules", key, "None", None)
                continue
            child = term.target_id
            if key not in (node.deleted or ()) and self._can_adopt(child, held.get(key)):
                self.simulation.bind(child, held[key])
            if (
                key not in held
                or child not in self.simulation.modules
                or held[key] is not self.simulation.modules[child]
            ):
                with self.at(name, key):
                    code = self.reference(child)
                place.set("_modules", key, code, self.simulation.modules[child])
            if child not in self.places:
                self.places[child] = Place(
                    self.script, place.member("_modules", key), held[key], self.nodes[child]
                )
                new.append(child)
        place.order("_modules", list(node.children))
        for child in new:
            self._arrange(child, placed)

    def _can_adopt(self, name: str, draft: Any) -> bool:
        """Tell whether a child that a constructor made can stand for this node."""
        node = self.nodes[name]
        if draft is None or name in self.places or id(draft) in self.simulation.claimed:
            return False
        if rules_for(draft.__class__).stored_class is not self.simulation.find(node.cls):
            return False
        if name in self.made:  # it was an argument, which the constructor may only have copied
            kept = (
                each
                for other in self.made
                if other != name
                for each in descendants(self.simulation.modules[other])
            )
            return not any(each is self.simulation.modules[name] for each in kept)
        shapes = [(tensor_info(self.graph, node.parameters.get(k)), p) for k, p in draft._parameters.items()]
        return node.origin == "assembled" or all(
            nn.parameter.is_lazy(made) or info.shape == made.shape
            for info, made in shapes
            if info and made is not None
        )

    def _remove_extras(self, name: str) -> None:
        node, place = self.nodes[name], self.places[name]
        for table, saved in zip(TABLES, (node.parameters, node.buffers, node.children)):
            for key in [key for key in vars(place.draft)[table] if key not in (*saved, *node.skipped)]:
                place.delete(table, key)
        package = node.cls.package  # what a newer release has added stays
        if self.graph.versions.get(package) == version_of(package):
            for key in self.simulation.state(name):
                if key not in (*BLANK, *node.attributes, *node.skipped):
                    place.delete(None, key)


def _is_container(graph: Graph, term: Any) -> bool:
    return type(term) is ValueRef and graph.values[term][0] not in ("hooks", "tensor", "inner")
