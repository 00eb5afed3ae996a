"""Compares a model's state dict with a file's, and decides what is loaded. It changes nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from graphser._core import Walker, dtype_name, objects_in
from graphser.transfer.adaptation import Adaptation
from graphser.transfer.report import LoadReport
from graphser.transfer.stored import Stored, Unreadable

Shape = tuple[int, ...] | None  # None for a value that is no tensor, or is lazy and has no shape yet


class Matching(NamedTuple):
    report: LoadReport
    tensors: dict[str, Stored]  # those to load, by the model's key; a tied one only under its first
    others: dict[str, Any]  # extra state and whatever else may need trust; it has been read


def match(own: Mapping[str, Any], theirs: dict[str, Stored], adaptation: Adaptation) -> Matching:
    """Sort the keys of a model and of a file into loaded, left, missing, unexpected and mismatched."""
    left = adaptation.left
    own = {key: value for key, value in own.items() if key not in left}
    theirs = {key: stored for key, stored in (theirs | adaptation.converted).items() if key not in left}
    tensors: dict[str, Stored] = {}
    others = {}
    problems = {}
    first_keys: dict[int, str] = {}  # by the id of a tensor of the model: the key under which it is loaded
    for key in filter(theirs.__contains__, own):
        try:
            if key in adaptation.unfit:
                raise Unreadable(adaptation.unfit[key])
            if key.rpartition(".")[2] == "_extra_state":  # only the module knows what fits
                others[key] = _read_other(theirs[key], own[key])
                continue
            if not isinstance(own[key], Tensor):
                others[key] = _read_with_same_shapes(theirs[key], own[key])
                continue
            _check_fits(theirs[key], own[key])
            if theirs[key].needs_its_class:
                others[key] = _read_other(theirs[key], own[key])
                first_keys[id(own[key])] = key
                continue
            first_key = first_keys.setdefault(id(own[key]), key)
            if first_key == key:
                tensors[key] = theirs[key]
            elif not _are_equal(theirs[first_key], theirs[key]):
                tensors.pop(first_key, None)
                problems[first_key] = f"the model ties it to {key}, for which the file has other values"
                raise Unreadable(f"other values than {first_key}, to which the model ties it")
        except Unreadable as reason:
            problems[key] = f"the model has {_text(own[key])}, and the file has {reason}"

    report = LoadReport(left=list(left), _details=problems | left)
    for key, value in own.items():
        if key in problems:
            report.mismatched.append(key)
        elif key in theirs or id(value) in first_keys:  # safetensors has a tied weight under only one key
            report.loaded.append(key)
        elif not _is_newer_counter(key, theirs):
            report.missing.append(key)
            report._details[key] = _text(value)
    for key, stored in theirs.items():
        if key not in own:
            report.unexpected.append(key)
            report._details[key] = _stored_text(stored)
    return Matching(report, tensors, others)


def _check_fits(stored: Stored, target: Tensor) -> None:
    info = stored.tensor
    if info is None or not (is_lazy(target) or info.shape == tuple(target.shape)):
        raise Unreadable(_stored_text(stored))
    if any(block < 0 for block in stored.blocks()):
        raise Unreadable("no values, as on the meta device")
    loses_fractions = "float" in info.dtype and not (target.is_floating_point() or target.is_complex())
    loses_imaginary_parts = "complex" in info.dtype and not target.is_complex()
    if loses_fractions or loses_imaginary_parts:
        raise Unreadable(_stored_text(stored))


def _read_other(stored: Stored, own_value: Any) -> Any:
    """Read a value that is no plain tensor. The classes that the model has there need no trust."""
    return stored.read(trust=Walker(lenient=True).walk(own_value).untrusted)


def _read_with_same_shapes(stored: Stored, own_value: Any) -> Any:
    """Read a value that holds tensors, as the packed weight and bias of a quantized layer do."""
    value = _read_other(stored, own_value)
    shapes, own_shapes = _shapes_within(value), _shapes_within(own_value)
    if shapes != own_shapes:
        raise Unreadable(f"tensors of the shapes {shapes} in place of {own_shapes}")
    return value


def _shapes_within(value: Any) -> list[Shape]:
    return [shape_of(each) for each in objects_in(value) if isinstance(each, Tensor)]


def _are_equal(first: Stored, second: Stored) -> bool:
    if first.place() == second.place():
        return True
    one, other = first.read(), second.read()
    return bool(torch.isclose(one, other.to(one.dtype), rtol=0, atol=0, equal_nan=True).all())


def _is_newer_counter(key: str, theirs: Mapping[str, Stored]) -> bool:
    """Tell whether a key is a batch norm's counter, which old published weights lack, and torch excuses."""
    prefix, found, rest = key.rpartition("num_batches_tracked")
    return bool(found) and not rest and f"{prefix}running_mean" in theirs


def shape_of(value: Any) -> Shape:
    """Return the shape of a value of the model or of the file."""
    if isinstance(value, Stored):
        return value.tensor.shape if value.tensor else None
    return tuple(value.shape) if isinstance(value, Tensor) and not is_lazy(value) else None


def _text(value: Any) -> str:
    shape = shape_of(value)
    return f"a {type(value).__name__}" if shape is None else f"{dtype_name(value.dtype)} {shape}"


def _stored_text(stored: Stored) -> str:
    return f"{stored.tensor.dtype} {stored.tensor.shape}" if stored.tensor else "a value that is no tensor"
