"""Writes statements about one module to the script, and carries each out in the dry run."""

import types
from typing import Any

from torch import nn

from graphser._core import NON_PERSISTENT, TABLES
from graphser.graph import Term
from graphser.views.code.expressions import Expressions
from graphser.views.code.script import Code, Group, call, is_identifier, quoted

PARAMETERS, BUFFERS, CHILDREN = TABLES
ATTRIBUTES = "__dict__"  # in place of a table


class ModuleEditor:
    """Edits the module of one node, which the script reaches by the expression `code`."""

    def __init__(self, name: str, code: Code, expressions: Expressions) -> None:
        self.name = name
        self.code = code
        self.expressions = expressions
        self.script = expressions.script
        self.dry_run = expressions.dry_run
        self.graph = expressions.graph
        self.node = self.graph.nodes[name]
        self.module = self.dry_run.modules[name]

    def table(self, table: str) -> dict[str, Any]:
        """Return one of the tables of the dry run's module."""
        return vars(self.module) if table == ATTRIBUTES else vars(self.module)[table]

    # Expressions.

    def member(self, table: str, key: str) -> Code:
        """Spell a member in the usual way, as far as its name allows."""
        if self._is_dotted(key):
            return self.code, ".", key
        cls = type(self.module)
        if table == CHILDREN and cls in (nn.Sequential, nn.ModuleList) and self._is_index(key):
            return self.code, f"[{key}]"
        if table == CHILDREN and cls is nn.ModuleDict:
            return self.code, f"[{quoted(key)}]"
        return self.item(table, key)

    def item(self, table: str, key: str) -> Code:
        """Spell a member as an item of its table, which goes past properties and `__setattr__`."""
        holder = call("vars", self.code) if table == ATTRIBUTES else (self.code, ".", table)
        return holder, f"[{quoted(key)}]"

    def _is_dotted(self, key: str) -> bool:
        """Tell whether `module.key` is valid, and means the member."""
        if not is_identifier(key) or key in self.node.shadowed:
            return False
        return not hasattr(type(self.module), key) or is_slot(type(self.module), key)

    def _is_index(self, key: str) -> bool:
        """Tell whether a child's key is its position, both now and at the end."""
        orders = list(self.table(CHILDREN)), list(self.node.children)
        return all(key in keys and str(keys.index(key)) == key for keys in orders)

    # Statements.

    def write_call(self, method: str, /, *args: Code, **kwargs: Code) -> None:
        """Write a call of one of the module's methods. Carrying it out is left to the caller."""
        self.script.add(call((self.code, ".", method), *args, **kwargs))

    def set_member(self, table: str, key: str, code: Code, value: Any) -> None:
        """Put a child or a parameter in its table."""
        # Assigning None to a new name would make a plain attribute.
        if value is None and key not in self.table(table) and self._is_dotted(key):
            self.write_call("add_module" if table == CHILDREN else "register_parameter", quoted(key), code)
        else:
            self.script.add(self.member(table, key), " = ", code)
        self.table(table)[key] = value

    def set_buffer(self, key: str, code: Code, value: Any, *, persistent: bool) -> None:
        non_persistent = vars(self.module)[NON_PERSISTENT]
        options: dict[str, Code] = {} if persistent else {"persistent": "False"}
        if self._is_dotted(key):
            self.write_call("register_buffer", quoted(key), code, **options)
        else:  # `register_buffer` refuses the name of a method or property
            self.script.add(self.item(BUFFERS, key), " = ", code)
            if persistent == (key in non_persistent):
                self.write_call(f"{NON_PERSISTENT}.{'remove' if persistent else 'add'}", quoted(key))
        self.table(BUFFERS)[key] = value
        if persistent:
            non_persistent.discard(key)
        else:
            non_persistent.add(key)

    def set_attribute(self, key: str, code: Code, term: Term, *, would_register: bool) -> None:
        """Set a plain attribute. `would_register` says that assignment would put its value in a table."""
        target = self.item(ATTRIBUTES, key) if would_register else self.member(ATTRIBUTES, key)
        self.script.add(target, " = ", code)
        self.dry_run.set_attribute(self.module, key, term)

    def delete(self, table: str, key: str) -> None:
        # `del layers[0]` would number the others anew.
        self.script.add("del ", self.member(table, key) if self._is_dotted(key) else self.item(table, key))
        self.table(table).pop(key, None)  # a slot is in no table

    def reorder(self, table: str, keys: list[str]) -> None:
        """Bring these keys of a table into this order, if they are in another."""
        held = self.table(table)
        if [key for key in held if key in keys] == keys:
            return
        spelt = self.code, f".{table}"
        listed = Group("[", [quoted(key) for key in keys], "]")
        self.script.add("for key in ", listed, ":\n    ", spelt, "[key] = ", spelt, ".pop(key)")
        for key in keys:
            held[key] = held.pop(key)


def is_slot(cls: type, key: str) -> bool:
    return isinstance(getattr(cls, key, None), types.MemberDescriptorType)
