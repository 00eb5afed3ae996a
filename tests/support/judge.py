"""Decides whether a model came back exactly, and names the path of the first difference.

Nothing here uses graphser. The judge reads both objects directly, so it cannot share a blind spot with the
encoder. It keeps its own list of work instead of recursing, so a model may be of any depth.
"""

import collections
import contextlib
import enum
import functools
import pathlib
import re
import struct
import sys
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

# The attributes that need not come back, by the class that has them. Subclasses are covered too. Classes
# are given by their full names, so that the judge does not import their libraries.
# Gradients and autograd history do not come back either. They are not attributes, and are never read.
NOT_COMPARED = {
    "torch.nn.modules.module.Module": {
        "_graphser_recording",  # graphser's note of the constructor call
        "__reduce_ex__",  # added by graphser.portable
        "__deepcopy__",  # added by graphser.portable
        "_compiled_call_impl",  # compiled code
    },
    "torch.nn.modules.module._WrappedHook": {
        # Copied from the hook, which is compared. torch's own `__getstate__` leaves them out.
        *functools.WRAPPER_ASSIGNMENTS,
        "__wrapped__",
    },
    "torch.distributions.transforms.Transform": {
        "_inv",  # a cache of the inverse; an inverse's link to its original is compared
    },
    "transformers.modeling_utils.PreTrainedModel": {
        "_kernels_mode",  # what the `kernels` package has chosen for this machine
        "_use_kernels",
    },
    "gpytorch.module.Module": {
        # Caches, which the next prediction fills again. What a conditioned GP keeps in the first of them
        # shows only in its predictions, so tests compare those.
        "prediction_strategy",
        "distance_module",
        "_memoize_cache",
        "_cached_kernel_mat",
        "_cached_kernel_inv_root",
        "_cached_inv_chol_t_inducing_values",
        "_cached_middle_term",
    },
}

# Equal values of these types are interchangeable, so it does not matter which of them are one object.
_PLAIN_TYPES = (
    *(type(None), bool, int, str, bytes, range, types.CodeType, re.Pattern, torch.Size, torch.device),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
)
# These are equal only to themselves.
_UNIQUE_TYPES = (
    enum.Enum,
    types.ModuleType,
    types.EllipsisType,
    types.NotImplementedType,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)
_IMMUTABLE_TYPES = (frozenset, slice, types.MethodType, types.BuiltinFunctionType, weakref.ref)
_FUNCTION_FIELDS = (
    "__module__",
    "__qualname__",
    "__name__",
    "__doc__",
    "__code__",
    "__defaults__",
    "__kwdefaults__",
)
_HOOK_TABLES = {
    *[name for name in vars(torch.nn.Module()) if "_hooks" in name],
    *[name for name in torch.optim.Optimizer.__annotations__ if "_hooks" in name],
}
_TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def assert_same(got, want, *, strides=True):
    """Assert that `got` is an exact copy of `want`, apart from what `NOT_COMPARED` lists.

    Both may be any object. What is one mutable object in either must be one object in the other.
    """
    Comparison(strides).run(got, want)


def assert_same_tensor(got, want, path="tensor"):
    """Assert that two tensors have the same class, dtype, layout, flags, shape and bits.

    `assert_same` also compares their strides, attributes, hooks and shared memory.
    """
    _require_equal(type(got), type(want), path, "class")
    for field in ("dtype", "layout", "device", "requires_grad"):
        _require_equal(getattr(got, field), getattr(want, field), path, field)
    if torch.nn.parameter.is_lazy(want):
        return
    _require_equal(got.shape, want.shape, path, "shape")
    if want.is_quantized:
        _require_equal(_quantization(got), _quantization(want), path, "quantization")
    if not want.is_meta:
        _require(torch.equal(bits(got), bits(want)), path, "the bits differ")


def bits(tensor):
    """Return a tensor's values as bytes, so that NaN equals itself and -0.0 differs from 0.0."""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.new_empty(dense.numel()).copy_(dense.reshape(-1)).view(torch.uint8)


class Pair(NamedTuple):
    """Two objects that lie at the same path."""

    path: str
    got: Any
    want: Any


class HookTable(NamedTuple):
    """A table of hooks, with numbers in place of its ids. The ids themselves are drawn afresh at load."""

    table: dict
    numbers: list


class Comparison:
    """One walk through two objects, side by side."""

    def __init__(self, strides):
        self.compares_strides = strides
        self.pending = collections.deque()
        self.pending_sets = []
        self.tensors = []
        # The pairs met so far, by the id of either side. Holding them keeps their ids from being reused.
        self.by_got = {}
        self.by_want = {}

    def run(self, got, want):
        self.pending.append(Pair("model", got, want))
        while self.pending or self.pending_sets:
            if self.pending:
                self.compare(*self.pending.popleft())
            else:
                self.match_members(*self.pending_sets.pop())
        _compare_shared_memory(self.tensors)

    def compare(self, path, got, want):
        """Compare two objects themselves, and queue what they hold."""
        _compare_classes(type(got), type(want), path)
        if type(want) in _PLAIN_TYPES or isinstance(want, np.dtype):
            _require_equal(got, want, path, "value")
        elif type(want) in (float, complex) or isinstance(want, np.generic):
            _require(_number_bits(got) == _number_bits(want), path, f"the value is {got!r}, not {want!r}")
        elif isinstance(want, type):
            _compare_classes(got, want, path)
        elif isinstance(want, _UNIQUE_TYPES):
            _require(got is want, path, f"the value is {got!r}, not {want!r}")
        elif type(want) is HookTable:
            _require_equal(got.numbers, want.numbers, path, "numbering of the hooks")
            if self.is_first_meeting(path, got.table, want.table):
                self.queue(path, _indexed(got.table.values()), _indexed(want.table.values()))
        elif _is_immutable(want) or self.is_first_meeting(path, got, want):
            self.compare_contents(path, got, want)

    def is_first_meeting(self, path, got, want):
        """Note that two objects correspond. Fail if either already corresponds to another."""
        if earlier := self.by_want.get(id(want)):
            _require(earlier.got is got, path, f"it is no longer shared with {earlier.path}")
            return False
        if earlier := self.by_got.get(id(got)):
            _require(False, path, f"it has become shared with {earlier.path}")
        self.by_got[id(got)] = self.by_want[id(want)] = Pair(path, got, want)
        return True

    def compare_contents(self, path, got, want):
        if isinstance(want, torch.Tensor):
            assert_same_tensor(got, want, path)
            if want.layout is torch.strided and not torch.nn.parameter.is_lazy(want):
                if self.compares_strides:
                    _compare_strides(got, want, path)
                self.tensors.append(Pair(path, got, want))
        elif got is want and not isinstance(want, tuple | list | dict | torch.nn.Module):
            return  # something that the whole process shares, such as a library's function or a logger
        elif isinstance(want, set | frozenset):
            self.pending_sets.append(Pair(path, got, want))
        elif isinstance(want, types.FunctionType):
            _require(got.__globals__ is want.__globals__, path, "the function has other globals")
        self.queue(path, _parts(got, path), _parts(want, path))

    def queue(self, path, got_parts, want_parts):
        """Queue the parts that have the same label. Fail if one side has a label that the other lacks."""
        for label in got_parts:
            _require(label in want_parts, path + label, "it is extra")
        for label, want in want_parts.items():
            _require(label in got_parts, path + label, "it is missing")
            self.pending.append(Pair(path + label, got_parts[label], want))

    def match_members(self, path, got, want):
        """Pair the members of two sets. This comes last, when those that also lie elsewhere are paired."""
        _require_equal(len(got), len(want), path, "size")
        unmatched = {id(member): member for member in got}
        for member in sorted(want, key=lambda member: id(member) not in self.by_want):
            if earlier := self.by_want.get(id(member)):
                key = id(earlier.got)
            else:
                key = next((key for key, other in unmatched.items() if _is_same(other, member)), None)
            _require(key in unmatched, path, f"the member {member!r} is missing")
            self.pending.append(Pair(f"{path}.<member>", unmatched.pop(key), member))


def _require(condition, path, problem):
    if not condition:
        raise AssertionError(f"{path}: {problem}")


def _require_equal(got, want, path, what):
    if got != want:
        raise AssertionError(f"{path}: the {what} is {got!r}, not {want!r}")


def _is_same(got, want):
    try:
        assert_same(got, want)
    except AssertionError:
        return False
    return True


def _number_bits(number):
    if isinstance(number, np.generic):
        return number.dtype, number.tobytes()
    return struct.pack("dd", number.real, number.imag)


def _full_name(cls):
    return f"{cls.__module__}.{cls.__qualname__}"


def _compare_classes(got, want, path):
    """Require one and the same class, or the class that has replaced it in a module imported afresh.

    torch makes a class for each parametrized module, and GPyTorch for each random module. Those are
    compared by what they consist of.
    """
    if got is want or got is _class_now_named_as(want):
        return
    is_random_module = want.__module__ == "gpytorch.module" and want.__name__.startswith("_Random")
    if got.__module__ == want.__module__ and (want.__module__ == parametrize.__name__ or is_random_module):
        _require_equal(got.__name__, want.__name__, path, "class")
        _require_equal(got.__bases__, want.__bases__, path, "base of the class")
        _require_equal(sorted(vars(got)), sorted(vars(want)), path, "content of the class")
    else:
        _require_equal(got, want, path, "class")


def _class_now_named_as(cls):
    found = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found


def _is_immutable(obj):
    """Say whether an object cannot be changed. Then only the sharing of what it holds matters."""
    if isinstance(obj, tuple):
        return not hasattr(obj, "__dict__")
    return type(obj) in _IMMUTABLE_TYPES


# What an object holds


def _parts(obj, path):
    """Return all that an object holds, by labels that continue its path."""
    if isinstance(obj, RemovableHandle):
        return _handle_parts(obj)
    return _builtin_parts(obj, path) | _attributes(obj)


def _indexed(items):
    return {f"[{index}]": item for index, item in enumerate(items)}


def _fields(obj, *names):
    return {f".{name}": getattr(obj, name) for name in names}


def _builtin_parts(obj, path):
    """Return what an object holds other than in its `__dict__` and its slots."""
    if isinstance(obj, torch.Tensor):
        return _tensor_parts(obj)
    if isinstance(obj, dict | types.MappingProxyType):
        return _mapping_parts(obj)
    if isinstance(obj, list | tuple):
        return _indexed(obj)
    if isinstance(obj, collections.deque):
        return _indexed(obj) | _fields(obj, "maxlen")
    if isinstance(obj, set | frozenset):
        return {}  # `match_members` pairs them
    if isinstance(obj, types.FunctionType):
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or ())
        return _fields(obj, *_FUNCTION_FIELDS) | {f".<closure {name}>": cell for name, cell in cells}
    if isinstance(obj, types.CellType):
        return _cell_parts(obj)
    if isinstance(obj, types.MethodType):
        return _fields(obj, "__func__", "__self__")
    if isinstance(obj, types.BuiltinFunctionType):
        return _fields(obj, "__qualname__", "__self__")
    if isinstance(obj, functools.partial):
        function = functools.partial.func.__get__(obj)  # a subclass may hide it behind a slot of its own
        return {".<function>": function} | _fields(obj, "args", "keywords")
    if isinstance(obj, torch.distributions.transforms._InverseTransform):
        return _fields(obj, "inv")
    if isinstance(obj, weakref.ref):
        return {"()": obj()}
    if isinstance(obj, np.ndarray):
        values = obj.tolist() if obj.dtype.hasobject else obj.tobytes()
        return _fields(obj, "dtype", "shape") | {".<values>": values}
    if isinstance(obj, torch.Generator):
        return {".device": obj.device, ".<state>": obj.get_state()}
    if _has_native_state(type(obj)):
        return _reduced_parts(obj, path)
    return {}


def _cell_parts(cell):
    try:
        return _fields(cell, "cell_contents")
    except ValueError:  # the variable has no value yet
        return {}


def _mapping_parts(mapping):
    values = {}
    keys = {}
    for index, (key, value) in enumerate(mapping.items()):
        label = f"[{key!r}]" if type(key) in (str, int) else f".<value {index}>"
        values[label] = value
        keys[f".<key {index}>"] = key
    parts = values | keys  # values first, so that a missing entry is reported by its key
    if isinstance(mapping, collections.defaultdict):
        parts |= _fields(mapping, "default_factory")
    return parts


def _has_native_state(cls):
    """Say whether the class or one of its bases is written in C, and may hold more than attributes."""
    immutable_type_flag = 1 << 8
    for base in cls.__mro__[:-1]:
        has_native_new = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if has_native_new or base.__flags__ & immutable_type_flag:
            return True
    return False


def _reduced_parts(obj, path):
    """Return what an object written in C tells pickle. NumPy's and Python's generators go this way."""
    try:
        reduced = obj.__reduce_ex__(4)
    except TypeError as error:
        raise AssertionError(f"{path}: the judge cannot look into a {_full_name(type(obj))}") from error
    if isinstance(reduced, str):
        return {".<name>": reduced}
    items = [list(iterator or ()) for iterator in reduced[3:5]]
    return {".<reduced>": (*reduced[:3], *items)}


def _attributes(obj):
    """Return the contents of an object's `__dict__` and slots, without those in `NOT_COMPARED`."""
    if _is_immutable(obj):
        return {}
    attributes = {**getattr(obj, "__dict__", {}), **_slots(obj)}
    for cls in type(obj).__mro__:
        for name in NOT_COMPARED.get(_full_name(cls), ()):
            attributes.pop(name, None)
    if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
        attributes |= _hook_tables(attributes)
        if type(attributes.get("_modules")) is collections.OrderedDict:  # torch's own, after `del layers[i]`
            attributes["_modules"] = dict(attributes["_modules"])
    return {f".{name}": value for name, value in attributes.items()}


def _slots(obj):
    found = {}
    for cls in type(obj).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    found[name] = slot.__get__(obj)
    return found


# Hooks


def _hook_tables(attributes):
    """Return the hook tables among a module's or optimizer's attributes, with their ids numbered.

    A flag such as `with_kwargs` is an entry in a second table, under the id of its hook. So the numbering
    runs through all tables of the owner, and a flag on another hook gets another number.
    """
    numbers = {}
    tables = {}
    for name in sorted(attributes.keys() & _HOOK_TABLES):
        table = attributes[name]
        tables[name] = HookTable(table, [numbers.setdefault(hook_id, len(numbers)) for hook_id in table])
    return tables


def _handle_parts(handle):
    """Return the tables that a handle would remove its hook from, with the hook's place in each."""
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    holding = [table for table in tables if table and handle.id in table]
    return {
        f".<table {index}>": HookTable(table, [list(table).index(handle.id)])
        for index, table in enumerate(holding)
    }


# Tensors


def _tensor_parts(tensor):
    parts = {}
    for name in _TENSOR_HOOK_TABLES:
        if table := getattr(tensor, name):
            parts[f".{name}"] = HookTable(table, list(range(len(table))))
    for name in _SPARSE_PARTS.get(tensor.layout, ()):
        parts[f".{name}()"] = getattr(tensor.detach(), name)().clone(memory_format=torch.contiguous_format)
    if tensor.layout is torch.sparse_coo:
        parts[".is_coalesced()"] = tensor.is_coalesced()
    if not torch.nn.parameter.is_lazy(tensor):
        parts[".is_conj()"] = tensor.is_conj()
        parts[".is_neg()"] = tensor.is_neg()
    return parts


def _quantization(tensor):
    if tensor.qscheme() is torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales = tensor.q_per_channel_scales().tolist()
    zero_points = tensor.q_per_channel_zero_points().tolist()
    return scales, zero_points, tensor.q_per_channel_axis()


def _compare_strides(got, want, path):
    """Require the same strides. A slice may instead have lost its gaps, with its dimensions in order."""
    if got.stride() == want.stride() or want.numel() == 0:
        return
    problem = f"the strides are {got.stride()}, not {want.stride()}"
    closed = _strides_without_gaps(want)
    has_gaps = any(want.stride(dim) != stride for dim, stride in closed.items())
    _require(has_gaps, path, problem)
    _require(all(got.stride(dim) == stride for dim, stride in closed.items()), path, problem)


def _strides_without_gaps(tensor):
    """Return the stride that each dimension longer than 1 would have if the elements lay side by side."""
    dims = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1]
    strides = {}
    step = 1
    for dim in sorted(dims, key=tensor.stride):
        if tensor.stride(dim) == 0:  # an expanded dimension stays expanded
            strides[dim] = 0
        else:
            strides[dim] = step
            step *= tensor.shape[dim]
    return strides


def _compare_shared_memory(pairs):
    """Require that the same tensors overlap on both sides, and in the same way."""
    got_overlaps = _overlaps([pair.got for pair in pairs])
    want_overlaps = _overlaps([pair.want for pair in pairs])
    for indices in sorted(got_overlaps.keys() | want_overlaps.keys()):
        first, second = (pairs[index].path for index in indices)
        _require(indices in got_overlaps, second, f"it no longer shares memory with {first}")
        _require(indices in want_overlaps, second, f"it has come to share memory with {first}")
        _require_equal(got_overlaps[indices], want_overlaps[indices], second, f"overlap with {first}")


class Overlap(NamedTuple):
    """How two tensors lie in the memory that they share."""

    bytes_apart: int
    first_strides: tuple
    second_strides: tuple


def _overlaps(tensors):
    """Find the tensors that have a byte in common. Return each `Overlap` by the indices of its two."""
    indices = [index for index, tensor in enumerate(tensors) if tensor.numel() and tensor.data_ptr()]
    overlaps = {}
    earlier = []
    for index in sorted(indices, key=lambda index: tensors[index].data_ptr()):
        start = tensors[index].data_ptr()
        earlier = [other for other in earlier if _end_address(tensors[other]) > start]
        for other in earlier:
            key = min(index, other), max(index, other)
            first, second = tensors[key[0]], tensors[key[1]]
            if np.shares_memory(_addresses(first), _addresses(second)):
                overlaps[key] = Overlap(second.data_ptr() - first.data_ptr(), first.stride(), second.stride())
        earlier.append(index)
    return overlaps


def _end_address(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _addresses(tensor):
    """Return an array at the tensor's addresses, whatever its dtype and device. It must not be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
