"""Trial runs of a model that leave no mark on it, and the comparison of what they return."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from graphser._core import Undo
from graphser.errors import GraphserError


class Snapshot:
    """The attributes of a model's modules, down through lists, dicts and sets. Tensors are not copied."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        for path, module in model.named_modules():
            self._note(path, vars(module))

    def _note(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, dict) and id(value) not in self._saved:
            self._saved[id(value)] = path, value, dict(value)
            for key, item in value.items():
                hidden = key in ("_parameters", "_buffers", "_modules")
                self._note(path if hidden else f"{path}.{key}".lstrip("."), item)
        elif isinstance(value, list | set | tuple) and id(value) not in self._saved:
            self._saved[id(value)] = path, value, list(value)
            for item in value:
                self._note(path, item)

    def changes(self) -> Iterator[tuple[str, Any]]:
        """Yield the path and the present value of everything that has been assigned, added or removed."""
        absent = object()
        for path, now, before in self._saved.values():
            if isinstance(now, dict):
                for key in {**before, **now}:
                    if now.get(key, absent) is not before.get(key, absent):
                        yield f"{path}.{key}".lstrip("."), now.get(key)
            elif list(map(id, now)) != list(map(id, before)):
                yield path, now

    def restore(self) -> None:
        for _, now, before in self._saved.values():
            if isinstance(now, dict):
                if list(map(id, [*now, *now.values()])) != list(map(id, [*before, *before.values()])):
                    now.clear()
                    now.update(before)
            elif list(map(id, now)) != list(map(id, before)):
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(before)


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Run the block under one fixed seed, then put back attributes, tensor values and random state."""
    snapshot = Snapshot(model)
    tensors = [
        t for t in snapshot.tensors.values() if t.layout == torch.strided and not nn.parameter.is_lazy(t)
    ]
    values = [tensor.detach().clone() for tensor in tensors]
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with Undo() as undo, torch.no_grad():
        undo.add(_put_values_back, tensors, values)
        undo.add(snapshot.restore)
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            undo.add(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        yield


def _put_values_back(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values):
        if not tensor.is_meta and not torch.equal(tensor, value):
            tensor.data.copy_(value)


def as_arguments(example_inputs: Any) -> tuple[Any, ...]:
    """A lone tensor stands for the tuple that holds it."""
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,)
    if not isinstance(example_inputs, tuple | list):
        kind = type(example_inputs).__name__
        raise GraphserError(
            f"example_inputs is a tuple of arguments for forward, such as (x,), not a {kind}."
        )
    return tuple(example_inputs)


def tensors_in(output: Any) -> list[torch.Tensor]:
    """The numbers in what a model returned."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, int | float):
        return [torch.tensor(output)]
    if isinstance(output, torch.distributions.Distribution):
        return [output.mean, output.variance]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    return [t for item in output for t in tensors_in(item)] if isinstance(output, tuple | list) else []


def difference(expected: list[torch.Tensor], found: list[torch.Tensor]) -> str | None:
    """Say how two lists of outputs differ by more than rounding: in the first half of their digits."""
    forms = [[(tuple(t.shape), t.dtype) for t in tensors] for tensors in (expected, found)]
    if forms[0] != forms[1]:
        return f"the outputs are {forms[1]} instead of {forms[0]}"
    for old, new in zip(expected, found):
        if not old.is_floating_point() and not old.is_complex():
            if not torch.equal(old, new):
                return f"{int((old != new).sum())} of {old.numel()} values differ"
        elif old.numel():
            scale = float(old.abs().nan_to_num(0, 0, 0).max())
            tolerance = 2 * torch.finfo(old.dtype).eps ** 0.5 * scale
            if not torch.allclose(new, old, rtol=0, atol=tolerance, equal_nan=True):
                return f"the outputs differ by up to {float((new - old).abs().max()):.3g}"
    return None
