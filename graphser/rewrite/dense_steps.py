"""The dense form of a Network: its functions, and the places where branches meet."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from graphser.network.leaves import is_portable
from graphser.network.network import Network
from graphser.network.scope import mirror, module_at
from graphser.network.steps import Step, Value, nodes_in, substitute, unused_name
from graphser.network.windows import Crop
from graphser.rewrite.dense_layers import POINTWISE, Field, altered, ints, on_channels, refusal

_ARITHMETIC = "add sub mul div truediv iadd isub imul itruediv neg abs exp log sqrt pow clamp maximum minimum"
_OTHERS = "identity snapshot clone contiguous requiretensor"
_POINTWISE = {*_ARITHMETIC.split(), *_OTHERS.split(), *(cls.__name__.lower() for cls in POINTWISE)}
_POOLS = {
    f"{kind}pool{rank}d".lower(): getattr(nn, f"{kind}Pool{rank}d")
    for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
    for rank in (1, 2, 3)
}
_Rewrite = Callable[[str, nn.Module, Field], tuple[nn.Module, Field]]


class DenseNetwork:
    """Builds `net`, the dense twin of a Network with one input. `rewrite` gives a module's dense form."""

    def __init__(self, name: str, source: Network, field: Field, rewrite: _Rewrite) -> None:
        self.prefix, self.source, self.rewrite = f"{name}." if name else "", source, rewrite
        self.net = altered(source, _steps={}, _modules={})
        called = {step.target for step in source._steps.values() if step.kind == "module"}
        mirror(source, self.net, lambda path: True, lambda path, _: path in called)
        self.fields: dict[str, Field] = {}
        self._placed: set[str] = set()
        if len(inputs := [node for node, step in source._steps.items() if step.kind == "input"]) != 1:
            raise refusal(name, "Network", f"needs exactly one input, and has {inputs}")
        self.fields[inputs[0]] = field
        for node, step in source._steps.items():
            if step.kind in ("input", "fixed", "training"):
                self.net._steps[node] = step
            elif step.kind == "tensor":
                raise refusal(self.prefix + node, "a tensor", "is used directly, not through a layer")
            elif step.conditions().when is not True:
                raise refusal(
                    self.prefix + node, "a step", "runs in only one of training and evaluation mode"
                )
            elif step.kind == "module":
                self._layer(node, step, module_at(source, step.target))
            else:
                self._function(node, step)

    def cropped(self, value: Value, reach: np.ndarray) -> Value:
        """Drop the positions that a value with this longer reach lacks."""
        field = self.fields[value.node]
        if not (amounts := reach - field.reach).any():
            return value
        node = self._add_layer("crop", Crop(ints(amounts)))
        self.net._steps[node], self.fields[node] = Step("module", node, (value,)), replace(field, reach=reach)
        return Value(node)

    def _add_layer(self, name: str, layer: nn.Module) -> str:
        path = unused_name(name.replace(".", "_"), {*dir(self.net), *self.source._steps})
        self.net._modules[path] = layer.train(self.source.training)
        return path

    def _layer(self, node: str, step: Step, layer: nn.Module) -> None:
        reads = step.reads()
        if len(reads) != 1 or reads[0] not in self.fields:
            raise refusal(self.prefix + node, type(layer).__name__, "does not get exactly one image")
        dense, self.fields[node] = self.rewrite(self.prefix + node, layer, self.fields[reads[0]])
        if step.kind == "module" and (step.target not in self._placed or dense is layer):
            owner, _, name = (path := step.target).rpartition(".")
            module_at(self.net, owner)._modules[name] = dense
            self._placed.add(path)
        else:  # It was a function, or it is called a second time, with another dilation.
            mode = dense.training
            path = self._add_layer(f"{node}_dense", dense)
            dense.training = mode
        self.net._steps[node] = replace(step, kind="module", target=path)

    def _function(self, node: str, step: Step) -> None:
        label = getattr(step.target, "__name__", repr(step.target))
        kind = label.replace("_", "") if is_portable(step.target) else ""
        images = [self.fields[read] for read in step.reads() if read in self.fields]
        if kind == "size" or (kind == "getattribute" and step.args[1] == "shape") or not images:
            return  # A size may serve a `view` that flattens. Any other use is refused below.
        if (layer := _as_layer(kind, step, images[0])) is not None:
            return self._layer(node, replace(step, args=step.args[:1], kwargs={}), layer)
        if kind in ("cat", "concat", "softmax", "logsoftmax", "chunk", "split"):
            place = 2 if kind in ("chunk", "split") else 1
            if not on_channels(step.kwargs.get("dim", [*step.args, None, None][place]), images[0]):
                raise refusal(self.prefix + node, label, "is not along dim=1")
            step = replace(step, args=step.args[:place], kwargs=step.kwargs | {"dim": 1})
        elif kind not in _POINTWISE and not (kind == "getitem" and self._has_parts(step.args[0])):
            raise refusal(self.prefix + node, label, "is not known to treat each position on its own")
        if any(read not in self.net._steps for read in step.reads()):
            raise refusal(self.prefix + node, label, "uses a tensor's size, which changes")
        self._merge(node, step, images)

    def _has_parts(self, value: Any) -> bool:
        target = self.source._steps[value.node].target
        return getattr(target, "__name__", "") in ("chunk", "split")

    def _merge(self, node: str, step: Step, images: list[Field]) -> None:
        """Branches must lie alike. The one that sees less has positions to spare at its end."""
        first = images[0]
        for other in images[1:]:
            known = first.size is not None
            extents: list[Any] = [field.size if known else field.reach for field in (first, other)]
            alike = np.array_equal(*extents)
            spaced = np.array_equal(first.gap, other.gap) or (known and not first.is_spread)
            if not (alike and spaced and first.flat == other.flat):
                why = "joins branches of different sizes or strides; example_inputs may settle their sizes"
                raise refusal(self.prefix + node, step.target.__name__, why)
        reach = np.max([image.reach for image in images], axis=0)
        args, kwargs = substitute(
            (step.args, step.kwargs), lambda v: self.cropped(v, reach) if v.node in self.fields else v
        )
        self.net._steps[node] = replace(step, args=args, kwargs=kwargs)
        self.fields[node] = replace(first, reach=reach)


def _as_layer(kind: str, step: Step, field: Field) -> nn.Module | None:
    """The module that does what this call of a function does, if positions matter to it."""
    rest, kwargs, rank = step.args[1:], step.kwargs, len(field.gap)
    if kind in _POOLS and not nodes_in((rest, kwargs)):
        names = ["kernel_size", "stride", "padding", *(["dilation"] if "max" in kind else []), "ceil_mode"]
        return (
            _POOLS[kind](*rest, **kwargs)
            if "adaptive" in kind
            else _POOLS[kind](**dict(zip(names, rest)), **kwargs)
        )
    if kind == "flatten":
        return nn.Flatten(**{"start_dim": 0, **dict(zip(("start_dim", "end_dim"), rest)), **kwargs})
    if (
        kind in ("view", "reshape")
        and len(rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest) == 2
    ):
        return nn.Flatten()  # The comparison with single patches finds any other use.
    if kind == "mean" and not field.flat:
        given = dict(zip(("dim", "keepdim"), rest)) | kwargs
        if sorted(np.ravel(given.get("dim") or 0) % (rank + 2)) == list(range(2, rank + 2)):
            pool = _POOLS[f"adaptiveavgpool{rank}d"](1)
            return pool if given.get("keepdim") else nn.Sequential(pool, nn.Flatten())
    return None
