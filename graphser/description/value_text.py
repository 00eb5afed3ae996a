"""Writes numbers and tensors as short text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN = "?"
DIGITS = 3
MOST_LISTED = 12  # of more values than these, only the range is given


def values_text(values: "Tensor | None", digits: int = DIGITS) -> str:
    """Write a tensor as one number, as nested lists without the axes of length 1, or as its range."""
    if values is None:
        return UNKNOWN
    if values.numel() > MOST_LISTED:
        return f"[{values.numel():,} values, {range_text(values, digits)}]"
    return number_text(values.squeeze().tolist() if values.numel() else [], digits)


def range_text(values: "Tensor", digits: int = DIGITS) -> str:
    """Write the lowest and the highest value, or just one if they read the same."""
    lowest = number_text(values.min().item(), digits)
    highest = number_text(values.max().item(), digits)
    return lowest if lowest == highest else f"{lowest} to {highest}"


def number_text(number: Any, digits: int = DIGITS) -> str:
    """Write a number, or nested lists of them. Whole numbers, which count or index, keep all their digits."""
    if isinstance(number, list):
        return f"[{', '.join(number_text(item, digits) for item in number)}]"
    if isinstance(number, int) and number.bit_length() > 64:
        return "<a long integer>"
    return f"{number:.{digits}g}" if isinstance(number, float) else str(number)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 point" or "1,200 points"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
