"""What the files in fixtures/format-2 hold. They name these classes and lambdas, so do not edit them.

The files were written once, by running this module, and are never written again: every later release
must open them as they are.
"""

import pathlib
import typing

import numpy as np
import torch
from format_one import filled, ramp
from torch import fx, nn

import graphser
from graphser.libraries.torch.mixed_precision import MixedPrecisionForward

FOLDER = pathlib.Path(__file__).parent / "fixtures" / "format-2"
halve = lambda x: x / 2  # noqa: E731


def values():
    return [
        *(type(None), int | None, list[str], typing.Literal["a"], typing.Callable[[str], int]),
        *(NotImplemented, torch.finfo(torch.float16), torch.ops.aten.add.Tensor),
        *(
            np.arange(3)[::-1],
            np.array(["a", "bc"]),
            np.array([(1, "a")], "i4,O"),
            np.dtype("i1,f8", align=True),
        ),
        torch.arange(2, dtype=torch.uint8).untyped_storage(),
    ]


class Restores(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state | {"restored": True})


class Opaque(nn.Linear):
    def __getstate__(self):
        return [self.state_dict()]

    def __setstate__(self, state):
        self.__init__(2, 2)
        self.load_state_dict(state[0])


def layers():
    """Each takes rows of two numbers."""
    aliased = Restores(2, 2)
    aliased.table = aliased._parameters
    aliased.halve = halve
    mixed = nn.Linear(2, 2)
    mixed.forward = MixedPrecisionForward(mixed.forward, torch.autocast("cpu", torch.bfloat16))
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    quantized = torch.ao.quantization.quantize_dynamic(filled(nn.Sequential(nn.Linear(2, 2))))
    return filled(nn.ModuleList([aliased, Opaque(2, 2), mixed, traced, quantized]))


def packed():
    """A layer for each function that packs weights, with its input."""
    quantization = torch.ao.quantization
    convolution = torch.ao.nn.quantized.dynamic.Conv1d(2, 2, 2, stride=2, padding=1)
    convolution.set_weight_bias(torch.quantize_per_tensor(ramp(2, 2, 2), 0.125, 0, torch.qint8), ramp(2))
    convolution.qconfig = quantization.default_qconfig
    embedding = quantization.quantize_dynamic(
        filled(nn.Sequential(nn.Embedding(3, 2))),
        {nn.Embedding: quantization.float_qparams_weight_only_qconfig},
    )
    cells = [
        quantization.quantize_dynamic(filled(nn.Sequential(nn.GRU(2, 2))), dtype=dtype)
        for dtype in (torch.qint8, torch.float16)
    ]
    inputs = [ramp(1, 2, 4), torch.tensor([2, 0]), ramp(3, 1, 2), ramp(3, 1, 2)]
    return list(zip([convolution, embedding, *cells], inputs))


def tensors():
    pieces = [ramp(2, 3), ramp(1, 3)]
    return [
        torch.nested.nested_tensor(pieces),
        torch.nested.nested_tensor(pieces, layout=torch.jagged),
        torch.quantize_per_tensor(ramp(5), 0.125, 1, torch.quint4x2),
    ]


if __name__ == "__main__":
    import format_two as saved  # so that the files do not name __main__

    for build in (saved.values, saved.layers, saved.packed, saved.tensors):
        with open(FOLDER / f"{build.__name__}.gser", "xb") as file:
            graphser.save(build(), file)
