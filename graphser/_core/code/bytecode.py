"""A function's bytecode as a list of steps. The few kinds in `Op` look alike in every version of Python."""

import bisect
import dis
import enum
import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphser._core.names import MISSING, InitWrapper


class Op(enum.Enum):
    """The kinds of step that graphser looks for. Any other step keeps the name of its instruction."""

    VARIABLE = enum.auto()
    GLOBAL = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()
    SUPER_ATTRIBUTE = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    DELETE_ATTRIBUTE = enum.auto()


class Step(NamedTuple):
    op: Op | str
    value: Any  # a name, a constant, or the number of the step that a jump leads to
    certain: bool  # every call of the function that returns has taken this step
    called: bool  # an attribute that is fetched in order to be called
    depth: int  # of the stack afterwards, if no jump is taken


_OPS = {
    "LOAD_DEREF": Op.VARIABLE,
    "LOAD_GLOBAL": Op.GLOBAL,
    "LOAD_CONST": Op.CONSTANT,
    "LOAD_ATTR": Op.ATTRIBUTE,
    "LOAD_METHOD": Op.ATTRIBUTE,
    "LOAD_SUPER_ATTR": Op.SUPER_ATTRIBUTE,
    "STORE_ATTR": Op.SET_ATTRIBUTE,
    "DELETE_ATTR": Op.DELETE_ATTRIBUTE,
}
# These come and go with the layout of the source, or with how a name was imported.
_INCIDENTAL = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_JUMPS = frozenset(dis.hasjrel)
_CONSTANTS = frozenset(dis.hasconst)


@functools.lru_cache(maxsize=8192)
def steps_of(code: types.CodeType) -> list[Step]:
    """List the steps of a function, without those of the functions that it defines."""
    instructions = list(dis.get_instructions(code))
    steps: list[Step] = []
    offsets: list[int] = []
    jumps = []
    depth = 0
    skippable_until = 0  # the furthest that an earlier jump leads
    for index, instruction in enumerate(instructions):
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        certain = instruction.offset >= skippable_until
        for op, value in _operations(instruction, code):
            called = op is Op.ATTRIBUTE and _is_called(instructions, index)
            steps.append(Step(op, value, certain, called, depth))
            offsets.append(instruction.offset)
        if instruction.opcode in _JUMPS:
            jumps.append(len(steps) - 1)
            skippable_until = max(skippable_until, instruction.argval)
        elif instruction.opname.startswith("RETURN"):
            skippable_until = len(code.co_code)
    for index in jumps:
        steps[index] = steps[index]._replace(value=bisect.bisect_left(offsets, steps[index].value))
    return steps


def _operations(instruction: dis.Instruction, code: types.CodeType) -> list[tuple[Op | str, Any]]:
    name = instruction.opname
    if name in _INCIDENTAL:
        return []
    if instruction.opcode in _CONSTANTS:
        return [(_OPS.get(name, name), code.co_consts[instruction.arg or 0])]
    if "_FAST" not in name:
        return [(_OPS.get(name, name), instruction.argval)]
    # Newer Pythons fuse two neighbours into one instruction, such as STORE_FAST_LOAD_FAST.
    verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
    variables = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [(Op.VARIABLE if verb == "LOAD" else verb, variable) for verb, variable in zip(verbs, variables)]


def _is_called(instructions: list[dis.Instruction], index: int) -> bool:
    instruction = instructions[index]
    if instruction.opname == "LOAD_METHOD" or "NULL" in instruction.argrepr:
        return True
    return "PUSH_NULL" in (instructions[index - 2].opname, instructions[index + 1].opname)  # f(*args)


def dotted_names(steps: Sequence[Step], start: int) -> list[str]:
    """Return the names in an expression such as `nn.init.zeros_`, which starts at this step."""
    end = start + 1
    while steps[end].op is Op.ATTRIBUTE:
        end += 1
    return [step.value for step in steps[start:end]]


def look_up(function: types.FunctionType, names: Sequence[str]) -> list[Any]:
    """Return what a global and each of its attributes in turn stand for. Nothing is imported or run."""
    found = [function.__globals__.get(names[0], MISSING)]
    for name in names[1:]:
        owner = found[-1]
        if issubclass(type(owner), type):
            found.append(next(iter(definitions(owner.__mro__, name)), MISSING))
        elif issubclass(type(owner), types.ModuleType):
            found.append(vars(owner).get(name, MISSING))
        else:
            break
    return found


def definitions(classes: Sequence[type], name: str) -> list[Any]:
    """List what each of these classes itself defines under a name, as its author wrote it."""
    found = []
    for cls in classes:
        value = vars(cls).get(name)
        if issubclass(type(value), InitWrapper):
            value = value.original  # type: ignore[union-attr]
        if value is not None:
            found.append(value)
    return found


def functions_behind(thing: Any) -> list[types.FunctionType]:
    """List the functions that calling something leads to, through decorators and descriptors."""
    found = []
    pending = [thing]
    seen = set()
    while pending:
        item = pending.pop()
        kind = type(item)  # `isinstance` would run the code of a lazy proxy
        if id(item) in seen:
            continue
        seen.add(id(item))
        if kind is types.FunctionType:
            found.append(item)
            pending.append(vars(item).get("__wrapped__"))
            pending += closure_of(item).values()  # not every decorator says what it wraps
        elif issubclass(kind, property):
            pending += [item.fget, item.fset]
        elif kind in (functools.partial, functools.partialmethod, functools.cached_property):
            pending.append(item.func)
        elif kind in (staticmethod, classmethod, functools._lru_cache_wrapper):
            pending.append(item.__wrapped__)
    return found


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the variables that a function has from its surroundings, as far as they have a value."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if cell != types.CellType():
            variables[name] = cell.cell_contents
    return variables
