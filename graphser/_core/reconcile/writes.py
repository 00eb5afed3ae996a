"""Keeps track of what constructors write into tensors, to spare work and to undo harm.

Most of a constructor's time goes into the initial values of weights, and most of those are discarded.
So a large fill is put off until something reads the tensor, or until the tensor turns out to outlive
the constructor's result. And a write into a tensor that existed before the load can be taken back.
"""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage


class _Fill(NamedTuple):
    """A write that was put off. It describes its tensor without keeping the memory alive."""

    write: Callable[[Tensor], Any]
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


class _Settings(NamedTuple):
    tensor: Tensor
    data: Tensor
    requires_grad: bool


class TensorWrites:
    def __init__(self) -> None:
        self._own: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # allocated by the constructors
        self._deferred: weakref.WeakKeyDictionary[UntypedStorage, list[_Fill]] = weakref.WeakKeyDictionary()
        # Of the other tensors, as they were before the first write.
        self._old_bytes: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = (
            weakref.WeakKeyDictionary()
        )
        self._old_settings: dict[int, _Settings] = {}

    def note_allocated(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._own.add(storage)

    def defer(self, tensor: Tensor, write: Callable[[Tensor], Any]) -> bool:
        """Put off a write that sets every element of a tensor. Return whether that is possible."""
        storage = storage_of(tensor)
        if storage is None or not storage.resizable():  # then NumPy can read it unseen
            return False
        fills = self._deferred.setdefault(storage, [])
        if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
            fills.clear()
        fills.append(_Fill(write, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()))
        return True

    def apply(self, tensor: Tensor) -> None:
        """Carry out the writes that were put off for a tensor's memory, which is about to be used."""
        storage = storage_of(tensor) if self._deferred else None
        if storage is not None and storage in self._deferred:
            self._back_up(storage)
            self._apply(storage)

    def apply_to_survivors(self) -> None:
        """Carry out the writes that were put off, for the tensors that outlive the constructors' results."""
        if self._deferred:
            # While the collector is paused, all new objects stay in the youngest generation.
            gc.collect(2 if gc.isenabled() else 0)
        for storage in list(self._deferred):
            self._apply(storage)

    def before_write(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._back_up(storage)

    def before_setting(self, tensor: Tensor) -> None:
        """Call this before a tensor's `data` or `requires_grad` is assigned."""
        storage = storage_of(tensor)
        if storage is not None and storage not in self._own and tensor.is_leaf:
            self._old_settings.setdefault(id(tensor), _Settings(tensor, tensor.data, tensor.requires_grad))

    def undo(self, tensors: Iterable[Tensor]) -> None:
        """Take back the writes into those of these tensors that the constructors did not allocate."""
        for tensor in tensors:
            if old := self._old_settings.get(id(tensor)):
                tensor.requires_grad = False
                tensor.data = old.data
                tensor.requires_grad = old.requires_grad
            storage = storage_of(tensor)
            if storage is not None and storage not in self._own:
                self._deferred.pop(storage, None)
                old_bytes = self._old_bytes.pop(storage, None)
                if old_bytes is not None and old_bytes.nbytes() == storage.nbytes():
                    storage.copy_(old_bytes)
        self._old_settings.clear()

    def _back_up(self, storage: UntypedStorage) -> None:
        if storage not in self._own and storage not in self._old_bytes:
            self._old_bytes[storage] = storage.clone()

    def _apply(self, storage: UntypedStorage) -> None:
        with torch.no_grad():
            for fill in self._deferred.pop(storage, ()):
                tensor = torch.empty(0, dtype=fill.dtype, device=storage.device)
                fill.write(tensor.set_(storage, fill.offset, fill.shape, fill.stride))


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return a tensor's memory, if it has any of the ordinary kind. No code of a subclass runs."""
    with torch._C.DisableTorchFunction():
        is_ordinary = tensor.layout is torch.strided and not tensor.is_meta and torch._C._has_storage(tensor)
        return Tensor.untyped_storage(tensor) if is_ordinary else None
