"""`dense=True`: makes a classifier of patches give the output for every patch of an image in one pass.

Sliding the model over the image computes the same features again for each patch that overlaps. The dense
model computes each once. A layer with a stride drops positions that the neighbouring patches need, so every
layer runs at stride 1 instead. The positions that belong to one patch then lie further apart, and each later
layer reaches them through its dilation. With a patch of 7 positions, for example:

    model                    dense model                 spacing  receptive field  size for a patch
    Conv1d(kernel 2)         the same                    1        2                6
    MaxPool1d(2, stride 2)   MaxPool1d(2, stride 1)      2        3                3
    Flatten, Linear          Conv1d(3, dilation 2)       2        7                1

The last three columns are the `Grid` of each layer's output. The rewrite goes through a Sequential or Network
in order, hands each layer the grid of its input, and gets its dense form and the next grid from
`dense_layers.py`. Where branches meet, and at the end, values are cropped to the same positions. Last, the
dense model is compared with the model on single patches.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from graphser._core import join_path, recording_paused
from graphser.errors import RestoreError
from graphser.network.example_runs import describe_difference, trial_outputs
from graphser.network.network import Network
from graphser.network.scope import module_at, share_members
from graphser.network.steps import Step, Value, called_modules, substitute, unused_name
from graphser.network.windows import Crop
from graphser.rewrite import dense_layers
from graphser.rewrite.dense_layers import SLIDING_LAYERS, DenseForm, Grid, Part, as_ints, shallow_copy
from graphser.rewrite.targets import Target, find_targets, holders_outside
from graphser.transforms.patterns import Index, lies_in

_MARGIN = 3  # by how many positions the image for the final check is larger than a patch


@torch.inference_mode(False)
def make_dense(index: Index, example_inputs: Any) -> None:
    """Make the outermost models dense, in place. If one is refused, none is changed."""
    relevant_classes = (*SLIDING_LAYERS, nn.Linear)
    targets = find_targets(index, example_inputs, lambda module: isinstance(module, relevant_classes))
    if not targets:
        raise RestoreError("dense=True: there is no convolution, pool or Linear to make dense.")
    _refuse_shared(index, targets)
    with recording_paused():
        dense_models = [_dense_model(target) for target in targets]
    for target, dense in zip(targets, dense_models):
        # The object itself becomes the dense model, so that all references to it hold.
        target.model.__class__ = type(dense)
        target.model.__dict__ = vars(dense)


def _refuse_shared(index: Index, targets: list[Target]) -> None:
    """Refuse a model that anything holds but the modules above it, since that would change with it."""
    holders = holders_outside(index, targets)
    for name, model, _ in targets:
        for holder in holders.get(id(model), ()):
            why = f"is shared with {holder!r}, which would change too; load it alone, with only="
            Part.of(name, model).require(lies_in(name, holder), why)


def _dense_model(target: Target) -> nn.Module:
    """Return a model's dense form, checked if there is an example. The model stays as it is."""
    name, model, example = target
    if example is None:
        return _dense_form(name, model, Grid.of_input(_guess_rank(model), size=None)).module

    patches = example[0] if len(example) == 1 else None
    if not isinstance(patches, torch.Tensor) or not 3 <= patches.ndim <= 5:
        raise RestoreError("dense=True: example_inputs is (patches,), of the shape (batch, channels, *size).")
    try:
        trial_outputs(model, example, training=False)
    except Exception as error:
        raise RestoreError(f"dense=True: {name or 'the model'} fails on example_inputs: {error}") from error
    patch_size = np.array(patches.shape[2:])
    dense = _dense_form(name, model, Grid.of_input(len(patch_size), patch_size), patch_size).module
    _compare_with_patches(name, model, dense, patches)
    return dense


def _guess_rank(model: nn.Module) -> int:
    """Return the number of spatial dimensions that a model's convolutions and pools work on."""
    ranks = set()
    for module in model.modules():
        ranks |= {rank for cls, rank in SLIDING_LAYERS.items() if isinstance(module, cls)}
    return min(ranks, default=1)


def _dense_form(name: str, module: Any, grid: Grid, patch_size: np.ndarray | None = None) -> DenseForm:
    """Return the dense form of any module.

    Args:
        name: The module's name, for errors.
        module: A Network, a Sequential or a layer. It stays as it is.
        grid: The grid of its input.
        patch_size: Given only for the whole model, whose output is then cropped to one position for each
            whole patch. There are more if its strides leave the end of a patch unread.
    """
    part = Part.of(name, module)
    if type(module).forward is Network.forward:
        dense_layers.refuse_hooks(part, module)
        return _NetworkRewriter(name, module).rewrite(grid, patch_size)
    if type(module).forward is nn.Sequential.forward:
        dense_layers.refuse_hooks(part, module)
        return _dense_sequential(name, module, grid, patch_size)

    is_layer = not module._modules or nn.utils.parametrize.is_parametrized(module)
    part.require(is_layer, "is no Sequential or Network; graphser.trace makes it one")
    dense = dense_layers.dense_layer(name, module, grid)
    dense.module.training = module.training
    return dense


def _dense_sequential(name: str, source: Any, grid: Grid, patch_size: np.ndarray | None) -> DenseForm:
    """Return the dense form of a Sequential, in which each child gets the grid of the one before."""
    dense = shallow_copy(source)
    for key, child in source._modules.items():
        dense._modules[key], grid = _dense_form(join_path(name, key), child, grid)
    if patch_size is not None:
        _require_one_position(Part.of(name, source), grid)
        unread = patch_size - grid.receptive_field
        if unread.any():
            key = unused_name(str(len(dense)), dense._modules)
            dense._modules[key] = Crop(as_ints(unread)).train(dense.training)
    return DenseForm(dense, grid)


def _require_one_position(model: Part, output: Grid) -> None:
    """Refuse an example for which the model gives several positions: it is larger than a patch."""
    if output.has_several_positions:
        why = f"gives {as_ints(output.size)} positions for the example, which must be exactly one patch"
        raise model.refusal(why)


class _NetworkRewriter:
    """Builds the dense form of a Network with one input, step by step. Its nodes keep their names."""

    def __init__(self, name: str, source: Network) -> None:
        self._name = name
        self._source = source
        self._grids: dict[str, Grid] = {}  # for each node whose value has positions
        self._rewritten_paths: set[str] = set()
        self._dense = shallow_copy(source, _steps={}, _modules={})
        called = called_modules(source._steps)
        share_members(source, self._dense, is_whole=lambda path: path in called)

    def rewrite(self, grid: Grid, patch_size: np.ndarray | None) -> DenseForm:
        """Return the dense Network, with the grid of its first output. `_dense_form` has the arguments."""
        network = Part(self._name, "Network")
        steps = self._source._steps
        inputs = [node for node, step in steps.items() if step.kind == "input"]
        network.require(len(inputs) == 1, f"needs exactly one input, and has {inputs}")
        self._grids[inputs[0]] = grid
        for node, step in steps.items():
            self._add_step(node, step)

        output_grids = []

        def as_output(value: Value) -> Value:
            network.require(value.node in self._grids, f"returns {value.node!r}, which has no positions")
            output_grids.append(self._grids[value.node])
            if patch_size is None:
                return value
            _require_one_position(Part.of(self._name, self._source), self._grids[value.node])
            return self._cropped(value, receptive_field=patch_size)

        self._dense._result = substitute(self._source._result, as_output)
        return DenseForm(self._dense, output_grids[0])

    def _add_step(self, node: str, step: Step) -> None:
        if step.is_argument() or step.kind == "training":
            self._dense._steps[node] = step
        elif step.kind == "tensor":
            raise self._part(node, "a tensor").refusal("is used directly, not through a layer")
        elif step.conditions().when is not True:
            raise self._part(node, "a step").refusal("runs in only one of training and evaluation mode")
        elif step.kind == "module":
            self._add_module_call(node, step, module_at(self._source, step.target))
        else:
            self._add_function_call(node, step)

    def _add_module_call(self, node: str, step: Step, module: nn.Module) -> None:
        """Add a step that calls the dense form of `module`: the step's own, or one that does its function."""
        reads = step.reads()
        gets_one_image = len(reads) == 1 and reads[0] in self._grids
        self._part(node, type(module).__name__).require(gets_one_image, "does not get exactly one image")
        dense, self._grids[node] = _dense_form(join_path(self._name, node), module, self._grids[reads[0]])

        # A function has no path yet. A module that is called again needs another, for another dilation.
        if step.kind == "module" and (step.target not in self._rewritten_paths or dense is module):
            path = step.target
            owner, _, key = path.rpartition(".")
            module_at(self._dense, owner)._modules[key] = dense
            self._rewritten_paths.add(path)
        else:
            path = self._add_child(f"{node}_dense", dense)
        self._dense._steps[node] = replace(step, kind="module", target=path)

    def _add_function_call(self, node: str, step: Step) -> None:
        """Add a function's step: as a layer if it moves or mixes positions, and otherwise much as it is."""
        grids = [self._grids[read] for read in step.reads() if read in self._grids]
        if not grids or dense_layers.asks_for_size(step):
            return  # A size may serve a `view` that flattens, which needs it no more. Other uses are refused.

        part = self._part(node, getattr(step.target, "__name__", repr(step.target)))
        layer = dense_layers.layer_for_function(part, step, grids[0])
        if layer is not None:
            layer.train(self._source.training)
            self._add_module_call(node, replace(step, args=step.args[:1], kwargs={}), layer)
            return

        step = dense_layers.pointwise_step(part, step, grids[0], self._source._steps)
        has_its_arguments = all(read in self._dense._steps for read in step.reads())
        part.require(has_its_arguments, "uses a tensor's size, which changes, or a training flag")
        self._join_branches(part, node, step, grids)

    def _join_branches(self, part: Part, node: str, step: Step, grids: list[Grid]) -> None:
        """Add a step that works position by position on the values with these grids, which may be just one.

        A value with a smaller receptive field than the others has positions to spare at its end.
        """
        first, *others = grids
        why = "joins branches of different sizes or strides; example_inputs may settle their sizes"
        part.require(all(map(first.lines_up_with, others)), why)
        widest = np.max([grid.receptive_field for grid in grids], axis=0)

        def cropped(value: Value) -> Value:
            return self._cropped(value, widest) if value.node in self._grids else value

        args = substitute(step.args, cropped)
        kwargs = substitute(step.kwargs, cropped)
        self._dense._steps[node] = replace(step, args=args, kwargs=kwargs)
        self._grids[node] = replace(first, receptive_field=widest)

    def _cropped(self, value: Value, receptive_field: np.ndarray) -> Value:
        """Return a value without the positions that one with this larger receptive field lacks."""
        grid = self._grids[value.node]
        spare = receptive_field - grid.receptive_field
        if not spare.any():
            return value
        node = self._add_child("crop", Crop(as_ints(spare)).train(self._source.training))
        self._dense._steps[node] = Step("module", node, (value,))
        self._grids[node] = replace(grid, receptive_field=receptive_field)
        return Value(node)

    def _add_child(self, label: str, module: nn.Module) -> str:
        """Give the dense Network a new child, under a free name like `label`, and return that name."""
        name = unused_name(label.replace(".", "_"), {*dir(self._dense), *self._source._steps})
        self._dense._modules[name] = module
        return name

    def _part(self, node: str, kind: str) -> Part:
        return Part(join_path(self._name, node), kind)


def _compare_with_patches(name: str, model: nn.Module, dense: nn.Module, patches: torch.Tensor) -> None:
    """Compare the dense model with the model, at the first and the last patch of a random image."""
    _, channels, *patch_size = patches.shape
    shape = (2, channels, *(size + _MARGIN for size in patch_size))
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(patches)
    dense_outputs = trial_outputs(dense, (image,), training=False)

    for start, position in ((0, 0), (_MARGIN, -1)):  # where a patch starts, and where its output lies
        patch = image[:, :, *(slice(start, start + size) for size in patch_size)]
        corner: list[Any] = [position] * len(patch_size)
        expected = [output.flatten(1) for output in trial_outputs(model, (patch,), training=False)]
        found = [output[:, :, *corner] for output in dense_outputs]
        if problem := describe_difference(expected, found):
            raise Part.of(name, model).refusal(f"would be wrong: for a single window, {problem}")
