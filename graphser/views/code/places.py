"""Statements about one module. Each is written to the script and carried out on the module's draft."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from graphser.graph import NodeDescriptor
from graphser.views.code.script import Code, Group, Script, call, is_identifier, quoted

_REGISTER = {"_modules": "add_module", "_parameters": "register_parameter", "_buffers": "register_buffer"}


@dataclass
class Place:
    """`code` is how the script reaches the module. A `table` of None stands for the plain attributes."""

    script: Script
    code: Code
    draft: Any
    node: NodeDescriptor

    def member(self, table: str | None, key: str) -> Code:
        if self._is_dotted(key):
            return self.code, ".", key
        kind = type(self.draft)
        if table == "_modules" and kind in (nn.Sequential, nn.ModuleList) and self._is_index(key):
            return self.code, f"[{key}]"
        if table == "_modules" and kind is nn.ModuleDict:
            return self.code, f"[{quoted(key)}]"
        return self.raw(table, key)

    def raw(self, table: str | None, key: str) -> Code:
        return (call("vars", self.code) if table is None else (self.code, ".", table)), f"[{quoted(key)}]"

    def set(self, table: str, key: str, code: Code, value: Any) -> None:
        """Put a child, parameter or buffer in its table."""
        held = vars(self.draft)[table]
        is_evident = table != "_buffers" and value is not None
        if key not in held and self._is_dotted(key) and not is_evident:
            self.call(_REGISTER[table], quoted(key), code)
        else:
            self.script.add(self.member(table, key), " = ", code)
        held[key] = value

    def delete(self, table: str | None, key: str) -> None:
        self.script.add("del ", self.member(table, key) if self._is_dotted(key) else self.raw(table, key))
        del (vars(self.draft) if table is None else vars(self.draft)[table])[key]

    def call(self, method: str, /, *args: Code, **kwargs: Code) -> None:
        self.script.add(call((self.code, ".", method), *args, **kwargs))

    def order(self, table: str, keys: list[str]) -> None:
        held = vars(self.draft)[table]
        if [key for key in held if key in keys] != keys:
            moved = self.code, f".{table}"
            listed = Group("[", [quoted(key) for key in keys], "]")
            self.script.add("for key in ", listed, ":\n    ", moved, "[key] = ", moved, ".pop(key)")
            held.update({key: held.pop(key) for key in keys})

    def _is_dotted(self, key: str) -> bool:
        return is_identifier(key) and key not in self.node.shadowed and not hasattr(type(self.draft), key)

    def _is_index(self, key: str) -> bool:
        """An index counts positions, which have to agree with the keys now and at the end."""
        tables = list(self.draft._modules), list(self.node.children)
        return all(key in keys and str(keys.index(key)) == key for keys in tables)
