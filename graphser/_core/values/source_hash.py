"""A hash of a function's own source, which ignores layout and holds across Python versions."""

import ast
import dis
import functools
import inspect
import linecache
import types
import warnings
import weakref
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

_FUNCTIONS = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef
_PACKS_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# Fields of the syntax tree that do not say what a function does.
_IGNORED_FIELDS = frozenset({"annotation", "returns", "ctx", "kind", "type_comment"})
# These are evaluated outside a function, and stored as values. Those of a function within it do count.
_EVALUATED_OUTSIDE = frozenset({"defaults", "kw_defaults", "decorator_list"})
_hashes: weakref.WeakKeyDictionary[types.CodeType, tuple[str, ...]] = weakref.WeakKeyDictionary()


class Definition(NamedTuple):
    """A function in the syntax tree of its module, and the code that it compiles to."""

    module: ast.Module
    node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef
    line: int  # in the source; those in the tree and the code have been renumbered
    code: types.CodeType


def source_hashes(code: types.CodeType, namespace: dict[str, Any]) -> tuple[str, ...]:
    """Return the hashes for a function's code, or none if no source compiles to that code.

    A save stores the first. The second is that of format 1, which overlooked the defaults and decorators
    of functions within the function. Without any of those, the two are equal.
    """
    if code not in _hashes:
        definition = find_definition(code, namespace)
        if definition is None:
            return ()
        trees = [
            _normalised(definition.node, _EVALUATED_OUTSIDE, within_body=frozenset()),
            _normalised(definition.node, _EVALUATED_OUTSIDE, within_body=_EVALUATED_OUTSIDE),
        ]
        _hashes[code] = tuple(xxh3_64_hexdigest(ascii(tree).encode()) for tree in trees)
    return _hashes[code]


def module_code(module: types.ModuleType) -> types.CodeType | None:
    """Compile the source of an imported module, without running it. Return None if it has none."""
    filename = vars(module).get("__file__")
    source = _source(filename, vars(module)) if isinstance(filename, str) else ""
    return _compiled(source, filename) if source else None


@functools.lru_cache(maxsize=8)
def _compiled(source: str, filename: str) -> types.CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return compile(source, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None


def _source(filename: str, namespace: dict[str, Any]) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename, namespace))


def bytecode_hashes(code: types.CodeType, namespace: dict[str, Any]) -> tuple[str, ...]:
    """Return hashes that need no source, but hold only within one version of Python.

    The second overlooks where jumps lead. It is the one in the pickles of release 1.
    """
    behaviours = _behaviour(code), _behaviour(code, with_flow=False)
    return tuple(xxh3_64_hexdigest(ascii(behaviour).encode()) for behaviour in behaviours)


def find_definition(code: types.CodeType, namespace: dict[str, Any]) -> Definition | None:
    """Find the definition in a module's source that compiles to this code.

    It is matched by bytecode, not by position: the file may have been edited since it was imported. The
    position only picks among definitions that compile alike.
    """
    wanted = _behaviour(code)
    matches = [
        definition
        for definition in _definitions(_source(code.co_filename, namespace), code.co_filename)
        if definition.code.co_qualname == code.co_qualname and _behaviour(definition.code) == wanted
    ]
    return min(matches, key=lambda definition: abs(definition.line - code.co_firstlineno), default=None)


@functools.lru_cache(maxsize=8)
def _definitions(source: str, filename: str) -> list[Definition]:
    """Compile a module's source, and pair each function in its syntax tree with its code."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(source)
            nodes = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
            true_lines = [node.lineno for node in nodes]
            # Each definition gets a line of its own, so that compiled code tells which one it came from.
            for line, node in enumerate(nodes, start=1):
                for marked in (node, *getattr(node, "decorator_list", ())):
                    marked.lineno = line
                    marked.end_lineno = line + 1
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook's cell
            pending = [compile(tree, filename, "exec", flags, dont_inherit=True)]
    except SyntaxError:
        return []
    definitions = []
    while pending:
        code = pending.pop()
        index = code.co_firstlineno - 1
        if index < len(nodes) and code.co_name == getattr(nodes[index], "name", "<lambda>"):
            definitions.append(Definition(tree, nodes[index], true_lines[index], code))
        pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return definitions


def _behaviour(code: types.CodeType, *, with_flow: bool = True) -> list[Any]:
    """List the instructions that say what a function does, without what depends on its surroundings."""
    steps: list[Any] = [code.co_varnames, code.co_freevars]
    first_steps = {}  # by offset: the number of the step that an instruction starts with
    jumps = []
    for step in dis.get_instructions(code):
        first_steps[step.offset] = len(steps)
        if isinstance(step.argval, types.CodeType):
            steps.append(_behaviour(step.argval, with_flow=with_flow))
        elif step.opcode in dis.hasjrel:
            steps.append(step.opname)
            jumps.append(step.argval)
        elif "FAST" in step.opname:  # neighbours on one line are fused
            steps += step.argval if isinstance(step.argval, tuple) else [step.argval]
        elif step.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG"):
            value: Any = repr(step.argval)
            if isinstance(step.argval, frozenset):  # whose order varies between processes
                value = sorted(map(repr, step.argval))
            # A call on a module is compiled with ATTR if the compiler sees the import, and else with METHOD.
            steps.append((step.opname.replace("METHOD", "ATTR"), value))
    if not with_flow:
        return steps

    # Offsets depend on what is left out above, so jumps and handlers go by the numbers of steps.
    targets = [first_steps[offset] for offset in jumps]
    handlers = {
        first_steps[offset]: first_steps[entry.target]
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
        if offset in first_steps
    }
    parameters = code.co_argcount, code.co_posonlyargcount, code.co_flags & _PACKS_ARGUMENTS
    return [steps, parameters, targets, handlers]


def _normalised(node: Any, left_out: frozenset[str], *, within_body: frozenset[str]) -> Any:
    """Turn a syntax tree into tuples and lists that are the same in every version of Python.

    The fields `left_out` are omitted down to the first body, and from there on those of `within_body`.
    """
    if isinstance(node, list):
        items = [item for item in node if not _is_docstring(item)]
        return [_normalised(item, left_out, within_body=within_body) for item in items]
    if isinstance(node, ast.Constant):
        return "Constant", node.value
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        pieces = [piece for piece in node.values if getattr(piece, "value", 0) != ""]
        return "JoinedStr", _normalised(pieces, left_out, within_body=within_body)
    if not isinstance(node, ast.AST):
        return node
    fields = []
    for key, value in sorted(ast.iter_fields(node)):
        # Newer versions add fields, which are empty in code that older ones can run.
        if key not in _IGNORED_FIELDS and key not in left_out and value not in (None, []):
            below = within_body if key == "body" else left_out
            fields.append((key, _normalised(value, below, within_body=within_body)))
    return type(node).__name__, fields


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
