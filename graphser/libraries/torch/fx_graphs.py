"""An `fx.Graph` as plain data, and back. Files name the three classes here, and their fields.

torch generates Python source from a graph, and pastes names and the `repr` of arguments into it. So
`check` lets through only names that are identifiers and arguments whose `repr` is a literal. A save and a
load both call it. Whatever the code calls is in the file as a function, and so is audited like any other.
"""

import enum
import inspect
import operator
import pkgutil
import re
import types
import typing
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import is_parametrized

from graphser._core import OPERATOR_CLASSES, check_expansion_limit, name_of
from graphser.graph.terms import ATOMS, is_dunder
from graphser.libraries.torch.tensor_attributes import TENSOR_ATTRIBUTES

_LITERALS = {*ATOMS, bytes, complex, range, types.EllipsisType}
_LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_CLASSES_WITH_METHODS = Tensor, dict, list, tuple, torch.Size
_RESULT_FIELDS = {"values", "indices"}  # of what `torch.max`, `torch.sort` and `torch.topk` return
_PATH_PART = re.compile(r"[^\"\\]+")  # one that is no identifier is pasted between double quotes


class Unsafe(Exception):
    """Code must not be generated from a graph. The text says why."""


@dataclass(frozen=True)
class Result:
    """Among a node's arguments: the value of the earlier node with this name."""

    name: str


@dataclass(frozen=True)
class StoredNode:
    """One node of a graph.

    | op | `name_in_code` | `function` |
    |---|---|---|
    | placeholder | the parameter | |
    | get_attr, call_module | a path in the module | |
    | call_function | | what is called |
    | call_method | the method | that method of a tensor or a container; for any other, `getattr` |
    | attribute | the attribute of the one argument | `getattr`, unless it is a tensor's plain attribute |
    | item, output | | |
    """

    name: str
    op: str
    name_in_code: str | None
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    annotation: Any
    is_wrapped: bool  # by `fx.wrap`, so that tracing again does not enter the function


@dataclass(frozen=True)
class StoredGraph:
    nodes: list[StoredNode]


def to_stored(graph: fx.Graph) -> StoredGraph:
    if type(graph._codegen) is not fx.graph.CodeGen or graph._codegen._body_transformer:
        raise Unsafe("it has its own way to generate code, as after torch.export or with concrete_args")
    return StoredGraph([_stored_node(node) for node in graph.nodes])


def _stored_node(node: fx.Node) -> StoredNode:
    op = node.op
    args, kwargs = _mapped((node.args, node.kwargs), _as_stored)
    name_in_code = node.target if isinstance(node.target, str) and op != "output" else None
    function: Any = node.target if op == "call_function" else None
    if op == "call_method" and is_dunder(str(name_in_code)):
        op = "call_function"
        function, args = _as_operator(str(name_in_code), args)
        name_in_code = None
    if function is operator.getitem:
        op = "item"
        function = None
    elif function is getattr and len(args) == 2:
        op = "attribute"
        name_in_code = args[1]
        args = args[:1]
    if op in ("attribute", "call_method"):
        function = _function_to_audit(op, _identifier(name_in_code))
    annotation = node.type if _is_plain_annotation(node.type) else None
    is_wrapped = bool(node.meta.get("is_wrapped"))
    return StoredNode(node.name, op, name_in_code, function, args, kwargs, annotation, is_wrapped)


def _as_operator(method: str, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Express by an operator a call such as `table.__getitem__(x)`, which tracing a constant gives."""
    reflected = method.replace("__r", "__", 1)
    if inspect.isbuiltin(function := getattr(operator, method, None)):
        return function, args
    if inspect.isbuiltin(function := getattr(operator, reflected, None)):
        return function, args[::-1]
    raise Unsafe(f"it calls the method {method!r}, which cannot stand in code")


def _as_stored(argument: Any) -> Any:
    return Result(argument.name) if isinstance(argument, fx.Node) else argument


def _function_to_audit(op: str, name: str) -> Any:
    """Return what a file has to be trusted with in order to read an attribute or call a method by name."""
    if op == "attribute":
        return None if name in TENSOR_ATTRIBUTES or name in _RESULT_FIELDS else getattr
    methods = (getattr(cls, name, None) for cls in _CLASSES_WITH_METHODS)
    return next((method for method in methods if callable(method) and name_of(method)), getattr)


def from_stored(stored: StoredGraph) -> fx.Graph:
    """Make the graph for data that has passed `check`."""
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}

    def as_live(argument: Any) -> Any:
        return nodes[argument.name] if type(argument) is Result else argument

    for each in stored.nodes:
        args, kwargs = _mapped((each.args, each.kwargs), as_live)
        op = each.op
        target = each.function if op == "call_function" else each.name_in_code or op
        if op == "item":
            op, target = "call_function", operator.getitem
        elif op == "attribute":
            op, target = "call_function", getattr
            args += (each.name_in_code,)
        nodes[each.name] = graph.create_node(op, target, args, kwargs, each.name, each.annotation)
        if each.is_wrapped:
            nodes[each.name].meta["is_wrapped"] = True
    return graph


def _mapped(argument: Any, convert: Callable[[Any], Any]) -> Any:
    """Copy an argument's tuples, lists, dicts and slices as plain ones, and convert all that they hold."""
    if isinstance(argument, tuple):
        items = [_mapped(item, convert) for item in argument]
        return convert(type(argument))(*items) if hasattr(argument, "_fields") else tuple(items)
    if isinstance(argument, list):
        return [_mapped(item, convert) for item in argument]
    if isinstance(argument, dict):
        return {_mapped(key, convert): _mapped(item, convert) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*_mapped((argument.start, argument.stop, argument.step), convert))
    return convert(argument)


# The checks.


def check(stored: StoredGraph, module: nn.Module) -> None:
    """Raise `Unsafe` unless code may be generated from this graph for this module."""
    if type(stored.nodes) is not list or any(type(node) is not StoredNode for node in stored.nodes):
        raise Unsafe("it has something else than nodes")
    check_expansion_limit([(node.args, node.kwargs) for node in stored.nodes], "the arguments of a graph")
    earlier: set[str] = set()
    for node in stored.nodes:
        _check_target(node, module)
        _check_arguments(node, earlier)
        if not _is_plain_annotation(node.annotation):
            raise Unsafe(f"the annotation of {node.name!r} is no type")
        earlier.add(_identifier(node.name))


def _check_target(node: StoredNode, module: nn.Module) -> None:
    if node.op == "placeholder":
        _identifier(re.sub(r"^\*\*?", "", _text(node.name_in_code)))
    elif node.op == "call_module":
        if not isinstance(_member_at(module, node.name_in_code), nn.Module):
            raise Unsafe(f"it calls {node.name_in_code!r}, which is no module")
    elif node.op == "get_attr":
        # Not a module, since some answer an index with the attribute of that name.
        member = _member_at(module, node.name_in_code)
        if not isinstance(member, Tensor | torch.ScriptObject | fx.GraphModule) and type(member) not in ATOMS:
            raise Unsafe(f"it reads {node.name_in_code!r}, which is no tensor")
    elif node.op in ("attribute", "call_method"):
        if node.function is not _function_to_audit(node.op, _identifier(node.name_in_code)):
            raise Unsafe(f"it uses {node.name_in_code!r} under another name")
    elif node.op == "call_function":
        _check_function(node)
    elif node.op not in ("item", "output"):
        raise Unsafe("it has a node of an unknown kind")


def _check_function(node: StoredNode) -> None:
    """torch spells a function by its `__name__` and `__module__`. Those must lead to that very function."""
    function = node.function
    if isinstance(function, OPERATOR_CLASSES):
        return
    if not callable(function) or not name_of(function):
        raise Unsafe(f"its node {node.name!r} calls something without a name. Use a function made with def")
    if function is getattr:  # with a default
        _identifier(node.args[1] if len(node.args) > 1 else None)
    if fx.graph._is_from_torch(function):
        spelling = fx.node._get_qualified_name(function)
        _identifier(spelling.replace(".", "_"))
        if not spelling.startswith("torch") or pkgutil.resolve_name(spelling) is not function:
            raise Unsafe(
                f"its node {node.name!r} calls a function that is not the {spelling} it claims to be"
            )


def _check_arguments(node: StoredNode, earlier: set[str]) -> None:
    def checked(argument: Any) -> Any:
        if type(argument) is Result:
            if _text(argument.name) not in earlier:
                raise Unsafe(f"it uses {argument.name!r} before that has a value")
        elif isinstance(argument, enum.Enum):
            _identifier(argument.name)
        elif not (
            type(argument) in _LITERALS or isinstance(argument, OPERATOR_CLASSES) or _is_named_tuple(argument)
        ):
            raise Unsafe(f"its node {node.name!r} has a {type(argument).__name__} as an argument")
        return argument

    if type(node.args) is not tuple or type(node.kwargs) is not dict:
        raise Unsafe("it has malformed arguments")
    _mapped((node.args, node.kwargs), checked)
    for keyword in node.kwargs:
        _identifier(keyword)


def _is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and name_of(cls) is not None


def _is_plain_annotation(annotation: Any, depth: int = 8) -> bool:
    """Tell whether an annotation consists only of classes with names, and of unions and generics of them."""
    if annotation is None or annotation is ... or annotation is types.NoneType:
        return True
    origin = typing.get_origin(annotation)
    if origin is None:
        return isinstance(annotation, type) and name_of(annotation) is not None
    parts = typing.get_args(annotation)
    if origin not in (typing.Union, types.UnionType):
        parts += (origin,)
    return depth > 0 and len(parts) <= 32 and all(_is_plain_annotation(part, depth - 1) for part in parts)


def _member_at(module: nn.Module, path: Any) -> Any:
    """Follow a path through children to a member. No property is run, so a parametrized one is None."""
    found: Any = module
    for part in _text(path).split("."):
        if not _PATH_PART.fullmatch(part) or not part.isprintable() or _is_dunder_in_code(part):
            raise Unsafe(f"it has the path {path!r}, which cannot stand in code")
        if not isinstance(found, nn.Module):
            raise Unsafe(f"its path {path!r} leads through something that is no module")
        state = vars(found)
        tables = state, state["_parameters"], state["_buffers"], state["_modules"]
        if not any(part in table for table in tables) and not is_parametrized(found, part):
            raise Unsafe(f"it uses {path!r}, which the module does not have")
        found = next((table[part] for table in tables if part in table), None)
    return found


def _identifier(name: Any) -> str:
    if not _text(name).isidentifier() or _is_dunder_in_code(name):
        raise Unsafe(f"it has the name {name!r}, which cannot stand in code")
    return name


def _is_dunder_in_code(name: str) -> bool:
    return is_dunder(unicodedata.normalize("NFKC", name))  # as Python does to identifiers


def _text(value: Any) -> str:
    if type(value) is not str:
        raise Unsafe(f"it has a {type(value).__name__} in place of a name")
    return value
