"""Runs a model on example inputs without changing it, and compares what two such runs return."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from graphser._core import MISSING, TABLES, Contents, Undo, join_path
from graphser.errors import GraphserError
from graphser.network import ops

_OUTLIER_GAP = 100  # the factor between two sorted magnitudes from which on the larger ones are outliers


class Change(NamedTuple):
    """Names an attribute or item that was assigned, added or removed, or a list or set that was edited."""

    path: str
    value: Any  # what is there now


class _Container(NamedTuple):
    """Holds one of a model's dicts, lists, sets or deques, and what was in it."""

    path: str
    live: Any
    contents: Contents
    old_items: dict[Any, Any]  # of a dict only, to tell which of its keys have changed


class SavedAttributes:
    """Notes the attributes of a model's modules, to find later changes and to take them back.

    Unlike `undoing_member_changes`, it looks into containers at any depth, since a `forward` may keep its
    state there. The values within a tensor are not noted.

    Attributes:
        tensors: Every tensor that was found, by id.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self._containers: list[_Container] = []
        self._seen: set[int] = set()
        for path, module in model.named_modules():
            self._note(path, vars(module))

    def _note(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
        if not isinstance(value, (tuple, *Contents.CONTAINERS)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._containers.append(_Container(path, value, Contents(value), dict(value)))
            for key, item in value.items():
                # A parameter's path is `fc.weight`, and not `fc._parameters.weight`.
                self._note(path if key in TABLES else join_path(path, key), item)
        else:
            if not isinstance(value, tuple):
                self._containers.append(_Container(path, value, Contents(value), {}))
            for item in value:
                self._note(path, item)

    def changes(self) -> Iterator[Change]:
        """Yield all that has changed since it was noted."""
        for path, live, contents, old_items in self._containers:
            if isinstance(live, dict):
                for key in {**old_items, **live}:
                    if live.get(key, MISSING) is not old_items.get(key, MISSING):
                        yield Change(join_path(path, key), live.get(key))
            elif contents.has_changed():
                yield Change(path, live)

    def restore(self) -> None:
        """Take back all changes."""
        for container in self._containers:
            container.contents.restore()


@contextlib.contextmanager
def trial_run(model: nn.Module) -> Iterator[None]:
    """Run the block without gradients and under one fixed seed, and leave no mark of it.

    The model's attributes, the values in its tensors and torch's random state are put back afterwards.
    """
    saved = SavedAttributes(model)
    tensors = list(filter(has_plain_memory, saved.tensors.values()))
    values = [tensor.detach().clone() for tensor in tensors]
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    with Undo() as undo, torch.no_grad():
        undo.add(_put_values_back, tensors, values)
        undo.add(saved.restore)
        for generator in generators:
            undo.add(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        yield


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is neither sparse nor the placeholder of a lazy layer."""
    return tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)


def _put_values_back(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values):
        if not tensor.is_meta and not torch.equal(tensor, value):
            tensor.data.copy_(value)


def as_arguments(example_inputs: Any) -> tuple[Any, ...]:
    """Return `example_inputs` as a tuple of arguments. A lone tensor is the only argument."""
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,)
    if not isinstance(example_inputs, tuple | list):
        kind = type(example_inputs).__name__
        raise GraphserError(
            f"example_inputs is a tuple of arguments for forward, such as (x,), not a {kind}."
        )
    return tuple(example_inputs)


def trial_outputs(model: nn.Module, arguments: tuple[Any, ...], *, training: bool) -> list[torch.Tensor]:
    """Call a model in a trial run, in the given mode, and list the tensors that it returns."""
    with trial_run(model):
        model.train(training)
        output = model(*ops.snapshot(arguments))  # it may overwrite its inputs
        return ops.snapshot(tensors_in(output))  # one may be a buffer, whose values are about to be put back


def tensors_in(output: Any) -> list[torch.Tensor]:
    """List the numbers in what a model returned, as tensors. A distribution gives its mean and variance."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, int | float):
        return [torch.tensor(output)]
    if isinstance(output, torch.distributions.Distribution):
        return [output.mean, output.variance]
    if isinstance(output, Mapping):
        return tensors_in(list(output.values()))
    if dataclasses.is_dataclass(output):
        return tensors_in([getattr(output, field.name) for field in dataclasses.fields(output)])
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in tensors_in(item)]
    return []


def describe_difference(expected: list[torch.Tensor], found: list[torch.Tensor]) -> str | None:
    """Say how two lists of outputs differ by more than rounding, or return None if they do not."""
    expected_forms = [(tuple(tensor.shape), tensor.dtype) for tensor in expected]
    found_forms = [(tuple(tensor.shape), tensor.dtype) for tensor in found]
    if found_forms != expected_forms:
        return f"the outputs are {found_forms} instead of {expected_forms}"
    for old, new in zip(expected, found):
        if old.is_floating_point() or old.is_complex():
            differs = ~_agrees_but_for_rounding(old, new)
            if differs.any():
                return f"the outputs differ by up to {float((new - old)[differs].abs().max()):.3g}"
        elif not torch.equal(old, new):
            return f"{int((old != new).sum())} of {old.numel()} values differ"
    return None


def _agrees_but_for_rounding(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Tell for each value whether the two tensors agree in the first half of its digits.

    A small value may be the difference of large ones, and have their rounding error. So the digits are
    counted from the largest ordinary value in the tensor. Those of an outlier are counted from itself.
    """
    tolerance = 2 * torch.finfo(old.dtype).eps ** 0.5
    as_ordinary = torch.isclose(new, old, rtol=0, atol=tolerance * _largest_ordinary(old), equal_nan=True)
    as_outlier = torch.isclose(new, old, rtol=tolerance, atol=0)
    return as_ordinary | as_outlier


def _largest_ordinary(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude in a tensor, without outliers such as a mask of -1e9.

    Outliers are known by the gap below them, and not by their number: most of the values may be masked.
    """
    magnitudes = tensor[tensor.isfinite()].abs().cpu().double().sort().values
    if len(magnitudes) == 0:
        return 0.0
    smaller = magnitudes[:-1]
    larger = magnitudes[1:]
    # Next to zero any value is far larger, so a gap counts from 1 at least.
    below_gaps = smaller[larger > _OUTLIER_GAP * smaller.clamp(min=1)]
    return float(below_gaps[0] if len(below_gaps) else magnitudes[-1])
