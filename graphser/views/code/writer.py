"""Writes the tree of modules: constructor calls, and then the children that these do not supply."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn

from graphser._core import BLANK, TABLES, Call, descendants, dtype_name
from graphser._terminal import printable
from graphser.graph import Name, NodeDescriptor, NodePointer, Term
from graphser.graph.entries import entry_or_tuple, pairs_of
from graphser.graph.graph import tensor_info
from graphser.graph.parts import entries
from graphser.rules import rules_for, version_of
from graphser.views import summary
from graphser.views.code import attributes, hooks, libraries, tensors, wiring
from graphser.views.code.dry_run import DryRun, is_finished_by_load
from graphser.views.code.editor import ATTRIBUTES, CHILDREN, ModuleEditor, is_slot
from graphser.views.code.errors import CHANGE_OR_RECORD, Unwritable, choose_an_entry, writing
from graphser.views.code.expressions import Expressions
from graphser.views.code.imports import RESERVED, Imports
from graphser.views.code.script import Code, Script, Shared, call, literal
from graphser.views.code.stored import branch, is_optimizer, is_outside_tree, is_plain_data, nodes_in


class Writer:
    """Writes one script. The constructors of the classes in `avoided` are not used."""

    def __init__(self, dry_run: DryRun, avoided: Container[Name]) -> None:
        self._dry_run = dry_run
        self._graph = dry_run.graph
        self._nodes = dry_run.graph.nodes
        self._avoided = avoided
        self._choose_an_entry = choose_an_entry(self._graph)
        self._script = Script(RESERVED)
        self._imports = Imports(self._script)
        self._expressions = Expressions(dry_run, self._script, self._imports, self._module_code)
        self._made: dict[str, Shared] = {}  # by node: the expression that makes its module
        self._editors: dict[str, ModuleEditor] = {}  # for the nodes that are in their final place
        self._arranged: set[str] = set()  # those of them whose children have been compared
        self._supplied: set[str] = set()  # those that also have their tensors
        self._written: dict[str, set[str]] = {}  # by node: the attributes that need no comparison
        self._calling: list[str] = []  # the nodes whose arguments are being written
        self._comments: dict[str, None] = {}  # for the top of the script, each once

    def write(self) -> str:
        """Return the script's text."""
        for first, second in tensors.parted_views(self._graph):
            self._comment(f"{first} and {second} shared their memory, and may not do so here.")
        with writing("", remedy=self._choose_an_entry if entries(self._graph) else CHANGE_OR_RECORD):
            root = self._expressions.code(self._graph.root)
        root = root if isinstance(root, Shared) else Shared(root, None)
        root.hint = None
        root.named = True
        self._script.add(root)
        while unfinished := self._unfinished():
            self._finish(unfinished)
        if self._dry_run.used_stand_ins:
            self._comment("torch.ones stands for an argument that the model no longer held.")
        lines = self._under_default_dtype(list(self._script.lines()))
        body = "".join(f"{line}\n" for line in [*self._comments, *lines])
        return (self._imports.header() + body).lstrip("\n")

    def _comment(self, text: str) -> None:
        self._comments[f"# {printable(text)}"] = None

    def _under_default_dtype(self, lines: list[str]) -> list[str]:
        """Have the statements run under the dry run's default dtype, if a new process has another."""
        if torch.get_default_dtype() is torch.float32:
            return lines
        dtype = self._expressions.torch(dtype_name(torch.get_default_dtype()))
        earlier = self._script.claim("earlier_dtype")
        return [
            f"{earlier} = torch.get_default_dtype()",
            f"torch.set_default_dtype({dtype})",
            *lines,
            f"torch.set_default_dtype({earlier})",
        ]

    def _unfinished(self) -> list[str]:
        """List the model's nodes that are made but have not been compared, parents first."""
        waiting = self._made.keys() - self._editors.keys()
        return [name for name, node in self._nodes.items() if name in waiting and node.held]

    # Step 1: making a module.

    def _module_code(self, name: str) -> Code:
        """Return the code for a node's module, having made it if there is none yet."""
        if name in self._editors:
            return self._editors[name].code
        if name not in self._made:
            if name in self._calling:
                raise Unwritable(f"the node {name!r} is among its own constructor's arguments")
            node = self._nodes[name]
            cls = self._dry_run.resolve(node.cls)
            with writing(name, remedy=self._choose_an_entry):
                _require_module(node, cls)
            with writing(name):
                _require_plain_state(node)
                code = self._construct(name, cls) or self._make_blank(name, cls)
            self._made[name] = Shared(code, _variable_hint(name, node))
        return self._made[name]

    def _construct(self, name: str, cls: type | None) -> Code | None:
        """Write a node's constructor call and run it. Return None if there is none that works."""
        node = self._nodes[name]
        if cls is None or node.cls in self._avoided or (terms := self._call_of(node, cls)) is None:
            return None
        expressions = self._expressions
        class_code = expressions.code(node.cls)
        self._calling.append(name)
        args = expressions.each(terms.args)
        keywords = expressions.keywords(terms.kwargs)
        if not rules_for(cls).container:  # it may look into the modules that it gets
            self._prepare_arguments(tuple(terms))
        self._calling.pop()
        if not self._dry_run.construct(name, cls, terms, compared=self._arranged):
            return None
        return call(class_code, *args, **keywords)

    def _call_of(self, node: NodeDescriptor, cls: type) -> Call | None:
        """Return the terms of the arguments to write, if the node has a call."""
        if node.origin == "assembled":
            return libraries.peft_call(self._graph, node, cls)
        keywords = {}
        for key, term in node.kwargs.items():
            if not libraries.is_default_constraint(self._graph, cls, key, term):
                keywords[key] = term
        return Call(node.args, keywords)

    def _prepare_arguments(self, arguments: Term) -> None:
        """Make the modules among a call's arguments fit to be looked into, also those in containers."""
        for name in nodes_in(self._graph, arguments):
            if name in self._editors:
                continue
            if name in self._dry_run.blanks:
                self._finish([name])
            elif rules_for(type(self._dry_run.modules[name])).container:
                self._prepare_arguments(self._nodes[name].args)
            elif libraries.is_transformers_model(self._nodes[name]):
                # Once it has adapters of another dtype, each of its layers would take statements.
                tensors.convert_parameters(ModuleEditor(name, self._made[name], self._expressions))

    def _make_blank(self, name: str, cls: type | None) -> Code:
        """Write an empty instance, with those of its attributes that refer to no module and no tensor."""
        node = self._nodes[name]
        class_code = self._expressions.code(node.cls)
        is_rnn_or_compiled = "_flat_weight_refs" in node.attributes or "_orig_mod" in node.children
        if is_finished_by_load(cls) or is_rnn_or_compiled:
            raise Unwritable(f"a {summary.short(node.cls)} has state that only its constructor can make")
        if node.origin == "recorded":
            self._comment(f"Recorded as {summary.call_text(self._graph, node)}")
        self._dry_run.make_blank(name, cls)
        module = self._dry_run.modules[name]
        keywords = {}
        for key, term in attributes.to_write(node).items():
            if is_plain_data(self._graph, term) and not is_slot(type(module), key):
                with writing(name, key):
                    keywords[key] = self._expressions.code(term, key)
                self._dry_run.set_attribute(module, key, term)
        self._written[name] = set(keywords)
        return call(self._imports.helper("blank"), class_code, **keywords)

    def _finish(self, tops: list[str]) -> None:
        """Bring these nodes, and all under them, from what was made to what was saved."""
        new: list[ModuleEditor] = []
        for name in tops:
            if name not in self._editors:
                self._editors[name] = ModuleEditor(name, self._made[name], self._expressions)
                self._arrange(self._editors[name], new)
        for editor in new:
            tensors.convert_branch(editor)
        for editor in new:
            tensors.supply(editor)
            self._supplied.add(editor.name)
        # One statement can change a whole branch, and with it a shared module that was finished before.
        whole = [self._editors[name] for name in branch(self._graph, tops) if name in self._supplied]
        attributes.set_modes(whole)
        for editor in new:
            self._remove_extra_attributes(editor)  # a `train` of its own may have added some
            hooks.register(editor)
            attributes.set_throughout_branch(editor)
            attributes.set_differing(editor, self._written.get(editor.name, ()))
        tensors.set_requires_grad(whole)

    # Step 2: the children.

    def _arrange(self, editor: ModuleEditor, new: list[ModuleEditor]) -> None:
        """Give a module its children, and these theirs. Each module's editor is appended to `new`."""
        new.append(editor)
        self._arranged.add(editor.name)
        with writing(editor.name):
            tensors.parametrize(editor)
            if wiring.wire(editor):
                self._written[editor.name] = set(wiring.ATTRIBUTES)
        self._remove_extras(editor)
        placed = []
        for key, term in editor.node.children.items():
            self._place_child(editor, key, term)
            if term is not None and term.target_id not in self._editors:
                child = ModuleEditor(term.target_id, editor.member(CHILDREN, key), self._expressions)
                self._editors[child.name] = child
                placed.append(child)
        editor.reorder(CHILDREN, list(editor.node.children))
        if editor.name not in self._dry_run.blanks:
            made = editor.table(ATTRIBUTES)
            for key, term in editor.node.attributes.items():
                self._adopt_from_attribute(term, made.get(key), editor.item(ATTRIBUTES, key))
        for child in placed:
            self._arrange(child, new)

    def _remove_extras(self, editor: ModuleEditor) -> None:
        """Delete the members that a constructor has made and the saved module lacks."""
        node = editor.node
        for table, saved in zip(TABLES, (node.parameters, node.buffers, node.children)):
            for key in list(editor.table(table)):
                if key not in saved and key not in node.skipped:
                    editor.delete(table, key)
        self._remove_extra_attributes(editor)

    def _remove_extra_attributes(self, editor: ModuleEditor) -> None:
        node = editor.node
        package = node.cls.package
        if self._graph.versions.get(package) != version_of(package):  # what a newer release has added stays
            return
        for key in self._dry_run.attributes(editor.name):
            if key not in BLANK and key not in node.attributes and key not in node.skipped:
                editor.delete(ATTRIBUTES, key)

    def _place_child(self, editor: ModuleEditor, key: str, term: NodePointer | None) -> None:
        """Keep the child that a module has under a key if it will do, and else write the saved one."""
        held = editor.table(CHILDREN)
        if term is None:
            if key not in held or held[key] is not None:
                editor.set_member(CHILDREN, key, "None", None)
            return
        name = term.target_id
        was_replaced = key in (editor.node.deleted or ())
        if not was_replaced and self._can_adopt(name, held.get(key)):
            self._dry_run.bind_module(name, held[key])
        if held.get(key) is None or held[key] is not self._dry_run.modules.get(name):
            with writing(editor.name, key):
                code = self._module_code(name)
            editor.set_member(CHILDREN, key, code, self._dry_run.modules[name])

    def _adopt_from_attribute(self, term: Term, value: Any, code: Code) -> None:
        """Keep the modules that a constructor has put in a plain list or dict, where they will do."""
        kind, *fields = entry_or_tuple(self._graph, term)
        if type(term) is NodePointer:
            name = term.target_id
            if is_outside_tree(name) and name not in self._made and self._can_adopt(name, value):
                self._dry_run.bind_module(name, value)
                self._made[name] = Shared(code, _variable_hint(name, self._nodes[name]))
        elif kind in ("list", "tuple") and type(value) in (list, tuple):
            for index, (item_term, item) in enumerate(zip(fields, value)):
                self._adopt_from_attribute(item_term, item, (code, f"[{index}]"))
        elif kind == "dict" and type(value) is dict:
            for key, item_term in pairs_of(fields):
                if type(key) in (str, int) and key in value:
                    self._adopt_from_attribute(item_term, value[key], (code, f"[{literal(key)}]"))

    def _can_adopt(self, name: str, module: Any) -> bool:
        """Tell whether a module that a constructor has made can be bound to a node."""
        node = self._nodes[name]
        if module is None or name in self._editors or self._dry_run.is_bound(module):
            return False
        if rules_for(type(module)).stored_class is not self._dry_run.resolve(node.cls):
            return False
        if name in self._made:  # it was an argument, of which the constructor may have kept only this copy
            return not self._is_held_by_another(name)
        return node.origin == "assembled" or self._has_saved_shapes(node, module)

    def _is_held_by_another(self, name: str) -> bool:
        modules = self._dry_run.modules
        others = [modules[other] for other in self._made if other != name]
        return any(held is modules[name] for other in others for held in descendants(other))

    def _has_saved_shapes(self, node: NodeDescriptor, module: Any) -> bool:
        for key, parameter in module._parameters.items():
            saved = tensor_info(self._graph, node.parameters.get(key))
            has_shape = parameter is not None and not nn.parameter.is_lazy(parameter)
            if saved and has_shape and saved.shape != parameter.shape:
                return False
        return True


def _require_module(node: NodeDescriptor, cls: Any) -> None:
    if cls is None:
        is_module = not is_optimizer(node)
    else:
        is_module = isinstance(cls, type) and issubclass(cls, nn.Module)
    if not is_module:
        raise Unwritable(f"{node.cls} is not a module")


def _require_plain_state(node: NodeDescriptor) -> None:
    """Refuse a node whose stored members are not simply those of its module."""
    cls = summary.short(node.cls)
    if node.state_kind in ("own_members", "opaque"):
        raise Unwritable(f"a {cls} was saved by its own __getstate__, so load the file first")
    if any(key.startswith("_graphser_") for key in node.attributes):  # a rule's note for the load
        raise Unwritable(f"a {cls} has state that only a load can make")
    if node.shared_tables:
        raise Unwritable(f"its {', '.join(node.shared_tables)} is also held elsewhere")


def _variable_hint(name: str, node: NodeDescriptor) -> str:
    """Suggest a variable for a module: the last part of its path, or else its class."""
    last = name.rpartition("#")[2].rpartition(".")[2]
    return last if last and not last.isdigit() else summary.short(node.cls).lower()
