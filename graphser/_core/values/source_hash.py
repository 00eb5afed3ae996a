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
# Fields of the syntax tree that do not say what a function does. Defaults and decorators are evaluated
# outside it, and stored as values.
_IGNORED_FIELDS = {
    "annotation",
    "returns",
    "defaults",
    "kw_defaults",
    "decorator_list",
    "ctx",
    "kind",
    "type_comment",
}
_hashes: weakref.WeakKeyDictionary[types.CodeType, str] = weakref.WeakKeyDictionary()


def source_hash(code: types.CodeType, namespace: dict[str, Any]) -> str | None:
    """Return the hash for a function's code, or None if no source compiles to that code."""
    if code not in _hashes:
        linecache.checkcache(code.co_filename)
        source = "".join(linecache.getlines(code.co_filename, namespace))
        node = _definition(code, source)
        if node is None:
            return None
        _hashes[code] = xxh3_64_hexdigest(ascii(_normalised(node)).encode())
    return _hashes[code]


def bytecode_hash(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """Return a hash that needs no source, but holds only within one version of Python."""
    return xxh3_64_hexdigest(ascii(_behaviour(code)).encode())


def _definition(code: types.CodeType, source: str) -> ast.AST | None:
    """Find the definition in a module's source that compiles to this code.

    It is matched by bytecode, not by position: the file may have been edited since it was imported.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(source)
            nodes = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
            # Each definition gets a line of its own, so that compiled code tells which one it came from.
            for line, node in enumerate(nodes, start=1):
                for marked in (node, *getattr(node, "decorator_list", ())):
                    marked.lineno = line
                    marked.end_lineno = line + 1
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook's cell
            pending = [compile(tree, code.co_filename, "exec", flags, dont_inherit=True)]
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
    """List the instructions that say what a function does, without what depends on its surroundings."""
    steps: list[Any] = [code.co_varnames, code.co_freevars]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            steps.append(_behaviour(step.argval))
        elif step.opcode in dis.hasjrel:  # how far it jumps depends on what is left out here
            steps.append(step.opname)
        elif "FAST" in step.opname:  # neighbours on one line are fused
            steps += step.argval if isinstance(step.argval, tuple) else [step.argval]
        elif step.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG"):
            value: Any = repr(step.argval)
            if isinstance(step.argval, frozenset):  # whose order varies between processes
                value = sorted(map(repr, step.argval))
            # A call on a module is compiled with ATTR if the compiler sees the import, and else with METHOD.
            steps.append((step.opname.replace("METHOD", "ATTR"), value))
    return steps


def _normalised(node: Any) -> Any:
    """Turn a syntax tree into tuples and lists that are the same in every version of Python."""
    if isinstance(node, list):
        return [_normalised(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return "Constant", node.value
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        return "JoinedStr", [_normalised(piece) for piece in node.values if getattr(piece, "value", 0) != ""]
    if not isinstance(node, ast.AST):
        return node
    fields = sorted((key, value) for key, value in ast.iter_fields(node) if key not in _IGNORED_FIELDS)
    # Newer versions add fields, which are empty in code that older ones can run.
    filled = [(key, _normalised(value)) for key, value in fields if value not in (None, [])]
    return type(node).__name__, filled


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
