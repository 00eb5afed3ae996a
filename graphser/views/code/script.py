"""Python source as a tree, and its layout."""

import keyword
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

_WIDTH = 100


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
    hint: str
    named: bool = False


Code: TypeAlias = str | Group | Shared | tuple["Code", ...]  # a tuple's parts follow each other


class Unwritable(Exception):
    """A value has no plain form in source. The text says what it is."""


def is_identifier(text: Any) -> bool:
    """Python normalises identifiers, so one that is not in normal form would name something else."""
    valid = type(text) is str and text.isidentifier() and not keyword.iskeyword(text)
    return valid and unicodedata.is_normalized("NFKC", text)


def quoted(text: str) -> str:
    literal = str.__repr__(text)
    return literal if "'" in text or '"' in text else f'"{literal[1:-1]}"'


def literal(value: Any) -> str:
    if type(value) is str:
        return quoted(value)
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is int and value.bit_length() > 1000:
        return hex(value)
    if value is None or type(value) in (bool, int, float, bytes):
        return repr(value)
    raise Unwritable(f"it holds a {type(value).__name__}")


def call(function: Code, /, *args: Code, **kwargs: Code) -> Code:
    named: list[Code] = [(key, "=", value) for key, value in kwargs.items()]
    if not all(map(is_identifier, kwargs)):
        named = [("**", Group("{", [(quoted(key), ": ", value) for key, value in kwargs.items()], "}"))]
    return function, Group("(", [*args, *named], ")")


def as_tuple(items: list[Code]) -> Code:
    return ("(", items[0], ",)") if len(items) == 1 else Group("(", items, ")")


class Script:
    """A list of statements, and the names that they use."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.statements: list[Code] = []
        self._taken = set(reserved)
        self._variables: dict[Shared, str] = {}

    def add(self, *parts: Code) -> None:
        self.statements.append(parts)

    def claim(self, hint: str) -> str:
        """Return an unused identifier that is like the hint."""
        stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
        name = stem = stem if is_identifier(stem) else f"node_{stem}"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def lines(self) -> Iterator[str]:
        uses: Counter[Shared] = Counter()
        defined = [[*_first_uses(statement, uses)] for statement in self.statements]
        for statement, firsts in zip(self.statements, defined):
            for shared in firsts:
                if shared.named or uses[shared] > 1:
                    name = "model" if shared.hint == "" else self.claim(shared.hint)
                    yield self._laid_out((name, " = ", shared.code), 0, 0)
                    self._variables[shared] = name
            if (text := self._laid_out(statement, 0, 0)) not in self._variables.values():
                yield text

    def _laid_out(self, code: Code, indent: int, column: int | None) -> str:
        """`column` is where the code starts. With None it stays on one line."""
        if isinstance(code, str):
            return code
        if isinstance(code, Shared):
            return self._variables.get(code) or self._laid_out(code.code, indent, column)
        if isinstance(code, tuple):
            text = ""
            for part in code:
                text += self._laid_out(part, indent, None if column is None else column + len(text))
            return text
        items = [self._laid_out(item, 0, None) for item in code.items]
        flat = code.opening + ", ".join(items) + code.closing
        if column is None or column + len(flat) < _WIDTH or not items:
            return flat
        margin = " " * (indent + 4)
        if all(isinstance(item, str) and len(item) < 26 for item in code.items):
            count = max(1, (_WIDTH - len(margin)) // (max(map(len, items)) + 2))
            rows = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
        else:
            rows = [self._laid_out(item, indent + 4, indent + 4) for item in code.items]
        return "".join(
            [code.opening, "\n", *[f"{margin}{row},\n" for row in rows], " " * indent, code.closing]
        )


def _first_uses(code: Code, uses: Counter[Shared]) -> Iterator[Shared]:
    """Count the uses of shared objects, and yield those that are new, inner ones first."""
    if isinstance(code, Shared):
        uses[code] += 1
        if uses[code] == 1:
            yield from _first_uses(code.code, uses)
            yield code
    elif not isinstance(code, str):
        for part in code if isinstance(code, tuple) else code.items:
            yield from _first_uses(part, uses)
