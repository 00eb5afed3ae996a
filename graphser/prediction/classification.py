"""Turns a classifier's scores into probabilities, or into the number of the most probable class.

Scores do not show whether they are logits or probabilities, nor which of their axes holds the classes. The
model's layers do not show it either, since a softmax may be a mere function call in `forward`. So the first
batch runs under a `_HeadWatcher`, which sees each operation and works out the model's `_Head`: how it ends.
All batches are then read by that head.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from graphser._core import Undo
from graphser.errors import GraphserError
from graphser.prediction.gaussian_processes import latent_output
from graphser.prediction.inputs import Batcher
from graphser.prediction.labels import Labels, require_label_count

_ROUNDING = 1e-5  # by how much a probability, or a sum of them, may miss 1

# Names of torch's operations.
_SIGMOIDS = {"sigmoid", "hardsigmoid", "special_expit"}
_LOGARITHMS = {"log", "log1p", "log2", "log10", "logit", "special_logit"}
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose")


class _ScoreKind(enum.Enum):
    LOGITS = enum.auto()  # also the result of a log-softmax, which a softmax turns into its probabilities
    PROBABILITIES = enum.auto()
    LOG_SIGMOIDS = enum.auto()


class _Head(NamedTuple):
    """How a classifier ends."""

    kind: _ScoreKind
    class_axis: int


class _Scores(NamedTuple):
    """The scores of one batch: logits or else probabilities, with an axis for the classes."""

    values: Tensor
    class_axis: int
    are_logits: bool

    @property
    def is_binary(self) -> bool:
        """Whether a single score decides between two classes."""
        return self.values.shape[self.class_axis] == 1


class Classifier:
    """Runs a model on the batches of its inputs, in order, and reads its results as scores of classes."""

    def __init__(self, model: torch.nn.Module, batcher: Batcher, labels: Labels | None) -> None:
        self._model = model
        self._batcher = batcher
        self._labels = labels
        self._watcher = _HeadWatcher()
        self._head: _Head | None = None  # known after the first batch

    def probabilities(self, rows: range) -> Tensor:
        """Return the probabilities of the classes, in the shape of the model's own scores."""
        output = self._run(rows)
        raw = self._as_tensor(output, rows)
        if not raw.is_floating_point():
            raise GraphserError('The model returns whole numbers, not scores. Use output="labels" or "raw".')
        scores = self._read(output, raw)
        if not scores.are_logits:
            probabilities = scores.values
        elif scores.is_binary:
            probabilities = scores.values.sigmoid()
        else:
            probabilities = scores.values.softmax(scores.class_axis)
        return probabilities.reshape(raw.shape)

    def class_numbers(self, rows: range) -> Tensor:
        """Return the number of each row's most probable class."""
        output = self._run(rows)
        raw = self._as_tensor(output, rows)
        if not raw.is_floating_point():  # the model has chosen the classes itself
            return raw.long()
        scores = self._read(output, raw)
        class_count = 2 if scores.is_binary else scores.values.shape[scores.class_axis]
        require_label_count(self._labels, class_count)
        if rows and scores.values.isnan().any():
            row = rows[int(scores.values.isnan().nonzero()[0, 0])]
            raise GraphserError(f"Row {row} has no label, as its scores are NaN. Look for missing values.")
        if scores.is_binary:
            threshold = 0 if scores.are_logits else 0.5
            return (scores.values.squeeze(scores.class_axis) > threshold).long()
        return scores.values.argmax(scores.class_axis)

    def _run(self, rows: range) -> Tensor | Distribution:
        """Run the model on a batch, watched if it is the first, and pick the scores out of its result."""
        with self._watcher.watching() if rows.start == 0 else contextlib.nullcontext():
            result = self._batcher.call(functools.partial(latent_output, self._model), rows)
        return _pick_scores(result)

    def _as_tensor(self, output: Tensor | Distribution, rows: range) -> Tensor:
        """Return the model's scores as a tensor whose first axis is the rows."""
        raw = _class_probabilities(output, self._model) if isinstance(output, Distribution) else output
        if len(rows) <= 1 and raw.shape[:1] != (1,):  # the model squeezed its batch of one
            return raw.unsqueeze(0)
        return raw

    def _read(self, output: Tensor | Distribution, raw: Tensor) -> _Scores:
        """Interpret scores by the model's head. `raw` is `output` as a tensor."""
        values = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if values.ndim == 1:
            values = values.unsqueeze(1)
        if self._head is None:
            self._head = self._watcher.head(output, values)

        if self._head.kind is _ScoreKind.LOGITS:
            return _Scores(values, self._head.class_axis, are_logits=True)
        if self._head.kind is _ScoreKind.LOG_SIGMOIDS:
            values = values.exp()
        if not _lie_between_0_and_1(values):
            raise GraphserError(
                "The model's first scores looked like probabilities, but later ones lie outside 0 to 1. "
                'Use output="raw".'
            )
        return _Scores(values, self._head.class_axis, are_logits=False)


def _pick_scores(result: Any) -> Tensor | Distribution:
    """Pick the scores out of a result: its `logits`, or else its first item."""
    if isinstance(result, Tensor | Distribution):
        return result
    if hasattr(result, "logits"):
        return _pick_scores(result.logits)
    if isinstance(result, Mapping) and result:
        first_item = next(iter(result.values()))
        return _pick_scores(result.get("logits", first_item))
    if isinstance(result, list | tuple) and result:
        return _pick_scores(result[0])
    raise GraphserError(f"The model returns a {type(result).__name__}, which holds no scores of classes.")


def _class_probabilities(distribution: Distribution, model: Any) -> Tensor:
    """Return the probabilities of a distribution over classes. A GP's latent one goes by its likelihood."""
    has_likelihood = hasattr(model, "likelihood")
    if has_likelihood and not isinstance(distribution, Bernoulli | Categorical):
        distribution = model.likelihood(distribution)
    if isinstance(distribution, Bernoulli):
        return distribution.probs
    if isinstance(distribution, Categorical):
        # A GP's likelihood draws samples of the latent function, and puts them on a first axis.
        return distribution.probs.mean(0) if has_likelihood else distribution.probs
    raise GraphserError(
        f"The model gives a {type(distribution).__name__}, which has no classes. "
        'Use output="raw" for its mean and variance, or give it a classifying `likelihood` attribute.'
    )


def _lie_between_0_and_1(values: Tensor) -> bool:
    return not ((values < 0).any() or (values > 1 + _ROUNDING).any())


# Watching the first batch.


class _HeadWatcher:
    """Watches one forward pass, and works out from it how the classifier ends."""

    def __init__(self) -> None:
        self._last_layer = _LastLayer()
        self._sigmoids = _SigmoidTracker()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the operations in the block. Compiled code runs unfused, or its sigmoids would be hidden."""
        with Undo() as undo:
            if dynamo := sys.modules.get("torch._dynamo.eval_frame"):  # else `torch.compile` is not in use
                undo.add(dynamo._set_stance, dynamo._stance)
                torch.compiler.set_stance("force_eager")
            # The same for TorchScript.
            undo.add(torch._C._set_graph_executor_optimize, torch._C._get_graph_executor_optimize())
            torch._C._set_graph_executor_optimize(False)
            undo.enter_mode(self._last_layer)
            undo.enter_mode(self._sigmoids)
            yield

    def head(self, output: Tensor | Distribution, values: Tensor) -> _Head:
        """Work out the head from the very object that the model returned, and from its values as floats."""
        class_axis = self._class_axis(values)
        return _Head(self._kind(output, values, class_axis), class_axis)

    def _class_axis(self, values: Tensor) -> int:
        """Find the axis, second or last, that is as long as the last layer is wide."""
        if values.ndim == 2:
            return 1
        layer = self._last_layer
        for axis in (layer.feature_axis, -layer.feature_axis):  # the model may have transposed its result
            if values.shape[axis] == layer.width:
                return axis
        raise GraphserError(
            f"It is unclear which axis of a result of shape {tuple(values.shape)} holds the classes. "
            'Use output="raw".'
        )

    def _kind(self, output: Tensor | Distribution, values: Tensor, class_axis: int) -> _ScoreKind:
        if isinstance(output, Distribution):
            return _ScoreKind.PROBABILITIES
        if self._sigmoids.is_log_sigmoid.get(output):
            return _ScoreKind.LOG_SIGMOIDS
        if not _lie_between_0_and_1(values):
            return _ScoreKind.LOGITS
        if self._sigmoids.is_made_of_sigmoids.get(output):
            return _ScoreKind.PROBABILITIES
        if self._last_layer.gave(values):  # they only happen to lie between 0 and 1
            return _ScoreKind.LOGITS
        # A softmax may be written in any way, so it is known by its sums.
        if _add_up_to_1(values, class_axis, output.dtype):
            return _ScoreKind.PROBABILITIES
        return _ScoreKind.LOGITS


def _add_up_to_1(values: Tensor, class_axis: int, computed_in: torch.dtype) -> bool:
    """Tell whether the scores of several classes add up to 1 in each row that is not NaN."""
    if values.shape[class_axis] <= 1 or values.isnan().all():
        return False
    tolerance = max(4 * torch.finfo(computed_in).eps, _ROUNDING)
    errors = (values.sum(class_axis) - 1).abs()
    return not (errors > tolerance).any()


class _LastLayer(TorchFunctionMode):
    """Notes the output of the last linear layer or convolution, and the axis of its features."""

    def __init__(self) -> None:
        super().__init__()
        self.feature_axis = -1
        self.width = 0
        self._output: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "linear" or name.startswith(_CONVOLUTIONS):
            self.feature_axis = -1 if name == "linear" else 1
            self.width = result.shape[self.feature_axis]
            self._output = result
        return result

    def gave(self, values: Tensor) -> bool:
        """Tell whether these values are that layer's output, unchanged."""
        output = self._output
        return output is not None and output.shape == values.shape and bool((output == values).all())


class _SigmoidTracker(TorchDispatchMode):
    """Marks the results of sigmoids, and what is computed from those alone, such as an ensemble's mean.

    A dispatch mode listens below Python, where TorchScript's operations pass too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_made_of_sigmoids = WeakIdKeyDictionary()
        self.is_log_sigmoid = WeakIdKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, for a second or more

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].removesuffix("_")  # such as "log" for "log_.default"
        read_args = args[1:] if name == "copy" else args  # its first argument is only written
        operands = [tensor for tensor in _float_tensors(read_args) if tensor.ndim]  # scalars do not count
        reads_only_sigmoids = bool(operands) and all(map(self.is_made_of_sigmoids.get, operands))

        is_made_of_sigmoids = name in _SIGMOIDS or (reads_only_sigmoids and name not in _LOGARITHMS)
        is_log_sigmoid = name == "log_sigmoid_forward" or (reads_only_sigmoids and name == "log")
        for tensor in _float_tensors(result):  # an operation in place overwrites the old marks
            self.is_made_of_sigmoids[tensor] = is_made_of_sigmoids
            self.is_log_sigmoid[tensor] = is_log_sigmoid
        return result


def _float_tensors(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_quantized]
