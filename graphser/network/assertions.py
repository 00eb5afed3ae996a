"""Tells an `assert` from other branches, by the bytecode that tests its condition."""

import dis
from types import FrameType

_PADDING = "EXTENDED_ARG", "NOT_TAKEN"
_MAKING_A_BOOL = "TO_BOOL", "COMPARE_OP"  # from Python 3.13 on, these ask for the truth, and not the jump


def is_asserting(frame: FrameType) -> bool:
    """Tell whether a frame that asks for a value's truth raises an `AssertionError` if it is false."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname not in _PADDING]
    position = sum(each.offset <= frame.f_lasti for each in code) - 1  # of the instruction that is running
    if code[position].opname in _MAKING_A_BOOL:
        position += 1
    jump = code[position]
    if jump.opname.endswith("IF_TRUE"):
        if_false = code[position + 1]
    elif jump.opname.endswith("IF_FALSE"):
        if_false = next(each for each in code if each.offset >= jump.argval)
    else:
        return False
    return _loads_assertion_error(if_false)


def _loads_assertion_error(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_COMMON_CONSTANT":  # from Python 3.14 on
        return instruction.argrepr == "AssertionError"
    return instruction.opname == "LOAD_ASSERTION_ERROR"
