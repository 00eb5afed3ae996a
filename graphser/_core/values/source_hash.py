"""A hash of a function's own source, which ignores layout and holds across Python versions."""

import ast
import dis
import linecache
import types
import warnings
import weakref
from typing import Any

from xxhash import xxh3_64_hexdigest

_FUNCTIONS = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef
# Defaults and decorators are evaluated outside the function, and stored as values.
_IGNORED = {
    "annotation",
    "returns",
    "defaults",
    "kw_defaults",
    "decorator_list",
    "ctx",
    "kind",
    "type_comment",
}
_known: weakref.WeakKeyDictionary[types.CodeType, str] = weakref.WeakKeyDictionary()


def source_hash(code: types.CodeType, namespace: dict[str, Any]) -> str | None:
    """Return the hash for a function's code, or None if no source compiles to that code."""
    if code not in _known:
        linecache.checkcache(code.co_filename)
        node = _definition(code, "".join(linecache.getlines(code.co_filename, namespace)))
        if node is None:
            return None
        _known[code] = xxh3_64_hexdigest(ascii(_normalised(node)).encode())
    return _known[code]


def bytecode_hash(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """Return a hash that needs no source, but holds only within one version of Python."""
    return xxh3_64_hexdigest(ascii(_behaviour(code)).encode())


def _definition(code: types.CodeType, source: str) -> ast.AST | None:
    """Match by bytecode, not by position: the file may have been edited since it was imported."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(source)
            nodes = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
            for number, node in enumerate(nodes):  # the line number tells which node a code object came from
                for marked in (node, *getattr(node, "decorator_list", ())):
                    marked.lineno, marked.end_lineno = number + 1, number + 2
            pending = [compile(tree, code.co_filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)]
    except SyntaxError:
        return None
    wanted = _behaviour(code)
    while pending:
        candidate = pending.pop()
        if candidate.co_qualname == code.co_qualname and _behaviour(candidate) == wanted:
            return nodes[candidate.co_firstlineno - 1]
        pending += [const for const in candidate.co_consts if isinstance(const, types.CodeType)]
    return None


def _behaviour(code: types.CodeType) -> list[Any]:
    """The instructions that say what a function does, without those that depend on its surroundings."""
    steps: list[Any] = [code.co_varnames, code.co_freevars]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            steps.append(_behaviour(step.argval))
        elif step.opcode in dis.hasjrel:
            steps.append(step.opname)
        elif "FAST" in step.opname:  # neighbours on one line are fused
            steps += step.argval if isinstance(step.argval, tuple) else [step.argval]
        elif step.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG"):
            value = (
                sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else repr(step.argval)
            )
            steps.append((step.opname.replace("METHOD", "ATTR"), value))
    return steps


def _normalised(node: Any) -> Any:
    if isinstance(node, list):
        return [_normalised(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return "Constant", node.value
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        return "JoinedStr", [_normalised(piece) for piece in node.values if getattr(piece, "value", 0) != ""]
    if not isinstance(node, ast.AST):
        return node
    fields = sorted((key, value) for key, value in ast.iter_fields(node) if key not in _IGNORED)
    return type(node).__name__, [
        (key, _normalised(value)) for key, value in fields if value not in (None, [])
    ]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
