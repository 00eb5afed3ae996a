"""Finds the outline of a lambda or inner function: all that the keys of release 1 knew of its code.

An *outline* is the qualified name, the names and the numbers in the code object that Python 3.11 compiles.
Later versions compile the same source to other ones. So there this module walks the syntax tree as the
compiler of 3.11 would, and a model keeps its key when Python is upgraded.
"""

import ast
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from graphser._core import MISSING, Definition, find_definition

_FUNCTIONS = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef
_COMPREHENSIONS = {
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_ARITHMETIC = ast.Constant, ast.UnaryOp, ast.BinOp, ast.Tuple, ast.unaryop, ast.operator, ast.Load
_FRAME_INSTRUCTIONS = ("RESUME", "RETURN_VALUE", "NOP")
# The order in which fields are compiled, where that is not the order of the syntax tree.
_FIELD_ORDER = {
    ast.Assign: ("value", "targets"),
    ast.AnnAssign: ("value", "target"),
    ast.NamedExpr: ("value", "target"),
    ast.Try: ("body", "orelse", "handlers", "finalbody"),
    ast.ClassDef: ("decorator_list", "bases", "keywords"),
}


class Outline(NamedTuple):
    """What a key hashes of a function. The order of the fields is part of the key."""

    qualname: str
    names: tuple[str, ...]  # of globals and attributes, in the order of their first use
    numbers: tuple[int | float, ...]  # likewise, without those in a constant tuple


def outline_of(function: types.FunctionType) -> Outline:
    """Return the outline of a live function, from its code object or else from its source."""
    code = function.__code__
    if sys.version_info >= (3, 12) and (definition := find_definition(code, function.__globals__)):
        outline = outline_from_source(definition)
    else:
        numbers = tuple(constant for constant in code.co_consts if isinstance(constant, int | float))
        outline = Outline(code.co_qualname, code.co_names, numbers)
    is_renamed = function.__qualname__ != code.co_qualname
    return outline._replace(qualname=function.__qualname__) if is_renamed else outline


@functools.lru_cache(maxsize=64)
def outline_from_source(definition: Definition) -> Outline:
    """Follow the compiler of Python 3.11 through a function's syntax tree."""
    code = definition.code
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    names = []
    numbers = {}
    for node in _compiled_nodes(_own_scope(definition.node)):
        match node:
            case ast.Name(id=name) if name not in variables:
                names.append(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                names.append(name)
            case ast.Constant(value=int() | float() as number):
                numbers[repr(number)] = number  # 1, 1.0 and True are three constants
    qualname = _find_qualname(definition.module.body, definition.node, "") or code.co_qualname
    distinct_names = dict.fromkeys(_mangled(name, code) for name in names)
    return Outline(qualname, tuple(distinct_names), tuple(numbers.values()))


def _compiled_nodes(nodes: list[Any]) -> Iterator[ast.AST]:
    """Yield the nodes that go into one code object, in the compiler's order and with constants folded."""
    for node in nodes:
        if (constant := _folded_constant(node)) is not MISSING:
            yield ast.Constant(constant)
        else:
            yield from _compiled_nodes(_compiled_children(node))
            yield node


def _compiled_children(node: Any) -> list[ast.AST]:
    """List the children of a node that are compiled into the same code object as itself."""
    parts: list[Any]
    match node:
        case ast.Lambda():
            parts = [*node.args.defaults, *node.args.kw_defaults]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [*node.decorator_list, *node.args.defaults, *node.args.kw_defaults]
        case _ if type(node) in _COMPREHENSIONS:
            parts = [_as_iterated(node.generators[0].iter)]
        case ast.For():
            parts = [_as_iterated(node.iter), node.target, *node.body, *node.orelse]
        case ast.Compare(ops=[*_, ast.In() | ast.NotIn()]):
            parts = [node.left, *node.comparators[:-1], _as_iterated(node.comparators[-1])]
        case ast.Dict() if len(node.keys) > 1 and all(map(_is_constant, node.keys)):
            parts = node.values  # the keys are one constant tuple
        case ast.Dict():
            parts = [part for pair in zip(node.keys, node.values) for part in pair]
        # Three or more constants in a list, a set or a call with `**` become one tuple.
        case ast.List(elts=items) | ast.Set(elts=items) if len(items) > 2:
            parts = [ast.Tuple(items, ast.Load())]
        case ast.Call() if len(node.args) > 2 and any(keyword.arg is None for keyword in node.keywords):
            parts = [node.func, ast.Tuple(node.args, ast.Load()), *node.keywords]
        case ast.Expr(value=ast.Constant()):  # such as a docstring
            parts = []
        case ast.Import():
            parts = [ast.Constant(0), *node.names]  # the level of an absolute import
        case ast.ImportFrom():
            parts = [ast.Constant(node.level), ast.alias(node.module or ""), *node.names]
        case _:
            parts = []
            for field in _FIELD_ORDER.get(type(node), node._fields):
                value = getattr(node, field, None)
                parts += value if isinstance(value, list) else [value]
    return [part for part in parts if isinstance(part, ast.AST)]


def _as_iterated(node: Any) -> ast.AST:
    """Turn a list or set that is only iterated or searched into a tuple, as the compiler does."""
    return ast.Tuple(node.elts, ast.Load()) if isinstance(node, ast.List | ast.Set) else node


def _is_constant(node: Any) -> bool:
    return node is not None and _folded_constant(node) is not MISSING


def _folded_constant(node: Any) -> Any:
    """Return the constant that an expression such as `-1` or `2 * 3` compiles to, or `MISSING`."""
    if isinstance(node, ast.Constant):
        return node.value
    if not isinstance(node, ast.expr) or not all(isinstance(each, _ARITHMETIC) for each in ast.walk(node)):
        return MISSING
    # Let the compiler fold it; nothing is run. If it could, a single instruction loads the result.
    code = compile(ast.fix_missing_locations(ast.Expression(node)), "<constant>", "eval")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FRAME_INSTRUCTIONS]
    return instructions[0].argval if len(instructions) == 1 else MISSING


def _own_scope(node: Any) -> list[ast.AST]:
    """List the children of a function, class or comprehension that get a code object of their own."""
    if type(node) in _COMPREHENSIONS:
        first, *others = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        return [*first.ifs, *others, *results]
    return [node.body] if isinstance(node, ast.Lambda) else node.body


def _find_qualname(nodes: list[Any], function: ast.AST, prefix: str) -> str | None:
    """Search the nodes of one scope for a function, and return its name with any comprehensions in it."""
    for node in nodes:
        found = _find_qualname(_compiled_children(node), function, prefix)
        if found is None and isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            name = prefix + _COMPREHENSIONS.get(type(node), getattr(node, "name", "<lambda>"))
            separator = ".<locals>." if isinstance(node, _FUNCTIONS) else "."
            found = name if node is function else _find_qualname(_own_scope(node), function, name + separator)
        if found is not None:
            return found
    return None


def _mangled(name: str, code: types.CodeType) -> str:
    """Return `_Net__name` for the private `__name`, if the code has it so."""
    if not name.startswith("__") or name in code.co_names:
        return name
    return next((each for each in code.co_names if each.endswith(name)), name)
