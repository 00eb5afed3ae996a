"""Watch a model run, to learn which layer feeds each batch norm and what else touches the two."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode

from graphser._core import Undo
from graphser.network.example_runs import Snapshot
from graphser.network.steps import items_in


def memory_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """What a tensor and its views have in common. It keeps no data alive, and is never reused."""
    if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
        return None
    return StorageWeakRef(tensor.untyped_storage())


@dataclass
class Product:
    """The output of one call of a convolution or Linear."""

    layer: nn.Module
    form: tuple[Any, ...]
    readers: set[nn.Module | None] = field(default_factory=set)  # None stands for any code but a layer's.
    outlives_the_run: bool = False


class Watch(TorchDispatchMode):
    """`feeds` has an entry for each call of a batch norm: the product that it got as it was, or None."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layers = [m for m in model.modules() if isinstance(m, _ConvNd | nn.Linear | _BatchNorm)]
        self.products: dict[StorageWeakRef | None, Product] = {}
        self.feeds: dict[nn.Module, list[Product | None]] = defaultdict(list)
        self.read_directly: set[nn.Module] = set()
        self._running: list[nn.Module | None] = [None]
        self._owners = {
            memory_of(tensor): layer
            for layer in self.layers
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the model's outputs until the block has ended, so that they count as uses."""
        with Undo() as undo:
            for layer in self.layers:
                undo.add(Snapshot(layer).restore)
                layer.register_forward_pre_hook(self._before, with_kwargs=True)
                layer.register_forward_hook(self._after, prepend=True, always_call=True)
            undo.enter_mode(self)
            yield
        for memory, product in self.products.items():
            product.outlives_the_run = memory is None or not memory.expired()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reader = self._running[-1]
        for memory in map(memory_of, items_in((args, kwargs), torch.Tensor)):
            if memory in self.products:
                self.products[memory].readers.add(reader)
            if self._owners.get(memory, reader) is not reader:
                self.read_directly.add(self._owners[memory])
        return func(*args, **(kwargs or {}))

    def _before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(layer)
        if isinstance(layer, _BatchNorm):
            for tensor in items_in((args, kwargs), torch.Tensor)[:1]:
                product = self.products.get(memory_of(tensor))
                self.feeds[layer].append(product if product and product.form == _form(tensor) else None)

    def _after(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._running[-1] is layer:
            self._running.pop()
        if not isinstance(layer, _BatchNorm) and isinstance(output, torch.Tensor):
            self.products[memory_of(output)] = Product(layer, _form(output))


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor._version
