"""Holds Python source as a tree, and lays it out in lines."""

import keyword
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphser.views.code.errors import Unwritable

WIDTH = 100
_SHORT_ITEM = 26  # characters; shorter items, such as numbers, share lines


@dataclass(eq=False)
class Group:
    """Items between brackets, which get a line each if they do not fit on one."""

    opening: str
    items: list["Code"]
    closing: str


@dataclass(eq=False)
class Shared:
    """One object. It is written in place if it is used once, and otherwise gets a variable."""

    code: "Code"
    hint: str | None  # for the name of the variable; None for the result, `model`
    named: bool = False  # it gets a variable in any case
    edits: list["Code"] = field(default_factory=list)  # statements about it, which follow its definition


Code: TypeAlias = str | Group | Shared | tuple["Code", ...]  # a tuple's parts follow each other


def is_identifier(text: Any) -> bool:
    """Tell whether text can stand as a name. Python would change one that is not in normal form."""
    valid = type(text) is str and text.isidentifier() and not keyword.iskeyword(text)
    return valid and unicodedata.is_normalized("NFKC", text)


def quoted(text: str) -> str:
    """Write text as a string literal, in double quotes if it holds no quote."""
    escaped = str.__repr__(text)
    return escaped if "'" in text or '"' in text else f'"{escaped[1:-1]}"'


def literal(value: Any) -> str:
    """Write a number, text, bytes or None."""
    if type(value) is str:
        return quoted(value)
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is int and value.bit_length() > 1000:  # Python limits the digits of a decimal
        return hex(value)
    if value is None or type(value) in (bool, int, float, bytes):
        return repr(value)
    raise Unwritable(f"it holds a {type(value).__name__}")


def call(function: Code, /, *args: Code, **kwargs: Code) -> Code:
    """Write a call. If any keyword is not an identifier, all go in a dict, as strings."""
    named: list[Code] = [(key, "=", value) for key, value in kwargs.items()]
    if not all(map(is_identifier, kwargs)):
        named = [("**", Group("{", [(quoted(key), ": ", value) for key, value in kwargs.items()], "}"))]
    return function, Group("(", [*args, *named], ")")


def as_tuple(items: list[Code]) -> Code:
    return ("(", items[0], ",)") if len(items) == 1 else Group("(", items, ")")


class Script:
    """A list of statements, and the names that they use."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._statements: list[Code] = []
        self._taken = set(reserved)
        self._variables: dict[Shared, str] = {}

    def add(self, *parts: Code) -> None:
        """Append a statement. One that is just a `Shared` only says where that is to be defined."""
        self._statements.append(parts[0] if len(parts) == 1 else parts)

    def claim(self, hint: str) -> str:
        """Return an unused identifier that is like the hint."""
        stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
        if not is_identifier(stem):
            stem = f"node_{stem}"
        name = stem
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def lines(self) -> Iterator[str]:
        """Yield the text of each statement, after the definitions of its new variables."""
        uses: Counter[Shared] = Counter()
        first_uses = [list(_first_uses(statement, uses)) for statement in self._statements]
        for statement, objects in zip(self._statements, first_uses):
            for shared in objects:
                if shared.named or uses[shared] > 1:
                    yield from self._define(shared)
            if not isinstance(statement, Shared):
                yield self._lay_out(statement)

    def _define(self, shared: Shared) -> Iterator[str]:
        name = "model" if shared.hint is None else self.claim(shared.hint)
        yield self._lay_out((name, " = ", shared.code))
        self._variables[shared] = name
        yield from map(self._lay_out, shared.edits)

    def _lay_out(self, code: Code, indent: int = 0, column: int | None = 0) -> str:
        """Return the text of code that starts at a column. With None for that, it stays on one line."""
        if isinstance(code, str):
            return code
        if isinstance(code, Shared):
            return self._variables.get(code) or self._lay_out(code.code, indent, column)
        if isinstance(code, Group):
            return self._lay_out_group(code, indent, column)
        text = ""
        for part in code:
            text += self._lay_out(part, indent, None if column is None else column + len(text))
        return text

    def _lay_out_group(self, group: Group, indent: int, column: int | None) -> str:
        items = [self._lay_out(item, column=None) for item in group.items]
        one_line = group.opening + ", ".join(items) + group.closing
        if column is None or column + len(one_line) < WIDTH or not items:
            return one_line
        inner = indent + 4
        if all(isinstance(item, str) and len(item) < _SHORT_ITEM for item in group.items):
            per_row = max(1, (WIDTH - inner) // (max(map(len, items)) + len(", ")))
            rows = [", ".join(items[start : start + per_row]) for start in range(0, len(items), per_row)]
        else:
            rows = [self._lay_out(item, inner, inner) for item in group.items]
        body = "".join(f"{' ' * inner}{row},\n" for row in rows)
        return f"{group.opening}\n{body}{' ' * indent}{group.closing}"


def _first_uses(code: Code, uses: Counter[Shared]) -> Iterator[Shared]:
    """Count the uses of shared objects, and yield those that are new, inner ones first."""
    if isinstance(code, Shared):
        uses[code] += 1
        if uses[code] == 1:
            yield from _first_uses((code.code, *code.edits), uses)
            yield code
    elif not isinstance(code, str):
        for part in code if isinstance(code, tuple) else code.items:
            yield from _first_uses(part, uses)
