"""Watches one forward pass to learn how a classifier ends, be it in a layer or in a function call."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from graphser._core import Undo
from graphser.errors import GraphserError

_SQUASHING = {"sigmoid", "hardsigmoid", "special_expit"}
_UNSQUASHING = {"log", "log1p", "log2", "log10", "logit", "special_logit"}


class Head:
    """Tells the axis of the classes, and whether the scores are probabilities already."""

    def __init__(self) -> None:
        self._last, self._squashed = _LastLayer(), _Squashed()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Compiled code runs operation by operation meanwhile, since fusing would hide a sigmoid."""
        with Undo() as undo:
            if frames := sys.modules.get("torch._dynamo.eval_frame"):
                undo.add(frames._set_stance, frames._stance)
                torch.compiler.set_stance("force_eager")
            undo.add(torch._C._set_graph_executor_optimize, torch._C._get_graph_executor_optimize())
            torch._C._set_graph_executor_optimize(False)
            undo.enter_mode(self._last)
            undo.enter_mode(self._squashed)
            yield

    def class_axis(self, scores: torch.Tensor) -> int:
        if scores.ndim == 2:
            return 1
        for axis in (self._last.axis, -self._last.axis):
            if scores.shape[axis] == self._last.width:
                return axis
        raise GraphserError(
            f"It is unclear which axis of a result of shape {tuple(scores.shape)} holds the classes. "
            'Use output="raw".'
        )

    def gave_log_sigmoids(self, returned: torch.Tensor) -> bool:
        return self._squashed.logarithms.get(returned, False)

    def gave_probabilities(self, returned: torch.Tensor, scores: torch.Tensor, axis: int) -> bool:
        """`scores` are the tensor that the model returned, with its classes on `axis`."""
        if not could_be_probabilities(scores):
            return False
        if returned in self._squashed.tensors:
            return True
        layer = self._last.output
        if layer is not None and layer.shape == scores.shape and bool((layer == scores).all()):
            return False
        off = (scores.sum(axis) - 1).abs() > max(4 * torch.finfo(returned.dtype).eps, 1e-5)
        return scores.shape[axis] > 1 and not (off.any() or scores.isnan().all())


def could_be_probabilities(scores: torch.Tensor) -> bool:
    return not ((scores < 0).any() or (scores > 1 + 1e-5).any())


class _LastLayer(TorchFunctionMode):
    """Notes the last linear layer or convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.axis, self.width = -1, 0
        self.output: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "linear" or name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose")):
            self.axis = -1 if name == "linear" else 1
            self.width, self.output = result.shape[self.axis], result
        return result


class _Squashed(TorchDispatchMode):
    """Notes the results of sigmoids, and what is made of those alone, such as an ensemble's mean.

    It listens below Python, where TorchScript's operations pass too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors, self.logarithms = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, for a second or more

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].removesuffix("_")
        sources = [
            each in self.tensors for each in _floats(args[1:] if name == "copy" else args) if each.ndim
        ]
        squashed = name in _SQUASHING or (name not in _UNSQUASHING and bool(sources) and all(sources))
        logged = name == "log_sigmoid_forward" or (name == "log" and sources == [True])
        for tensor in _floats(result):
            self.logarithms[tensor] = logged
            if squashed:
                self.tensors[tensor] = True
            else:
                self.tensors.pop(tensor, None)  # an operation in place
        return result


def _floats(tree: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_quantized]
