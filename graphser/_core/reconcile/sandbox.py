"""The conditions under which constructors run at load: private randomness, little work, and a budget."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from xxhash import xxh3_64_intdigest

from graphser._core.code.fingerprint import reach_of
from graphser._core.expansion import check_expansion_limit
from graphser._core.reconcile.budget import FACTORIES, Budget, dense_size, flat_arguments
from graphser._core.reconcile.writes import TensorWrites, storage_of
from graphser._core.registry import Call, rules_for
from graphser._core.state import descendants, objects_in
from graphser._core.trust.table import is_stock_class
from graphser._core.undo import Undo
from graphser.graph import Graph
from graphser.graph.blocks import META
from graphser.graph.terms import ATOMS

SMALL_TENSOR = 4096  # elements; filling no more than these is quicker than putting it off
_FEW = 2000  # a call whose numbers and modules multiply to no more cannot loop for long

# The torch functions that the sandbox tells apart, by name.
_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "zero_", "fill_"}
_FILLS_OF_FACTORIES = {"rand": Tensor.uniform_, "randn": Tensor.normal_}
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("rand_like", "randn_like", "randint_like", "_standard_gamma", "_sample_dirichlet", "kaiming_uniform_"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_RANDOM_IN_TRAINING = "dropout", "rrelu", "multi_head_attention"
_SETTERS = {"__set__", "requires_grad_"}
_READ_NO_VALUES = {
    *("size", "dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "is_complex"),
    *("detach", "view", "t", "transpose", "__len__", "__hash__", "register_hook"),
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"),
}


def meta_shapes(graph: Graph) -> set[tuple[int, ...]]:
    """Return the shapes of the tensors that were saved without values."""
    return {spec.view.shape for spec in graph.tensors if spec.block == META and spec.view}


class Sandbox(TorchFunctionMode):
    """While it is entered, every torch call of this thread passes through it."""

    def __init__(
        self, budget: Budget, writes: TensorWrites, on_meta: Collection[tuple[int, ...]] = ()
    ) -> None:
        """Large tensors of the shapes `on_meta` get no memory, since such a model may be of any size."""
        super().__init__()
        self.budget = budget
        self.writes = writes
        self._on_meta = on_meta
        self._charges_results = False
        self._seed: Hashable = None
        self._draws: Counter[Hashable] = Counter()
        self._global_seed = torch.initial_seed()
        self._seeds_itself = False
        self._reach_of = functools.cache(reach_of)

    def construct(
        self, obj: Any, call: Call, *, seed: Hashable, budgeted: bool, result_is_kept: bool
    ) -> None:
        """Run a constructor on an empty instance.

        Args:
            obj: The instance.
            call: The arguments.
            seed: What its random numbers follow from.
            budgeted: Whether it has to keep to the budget, as it must if a file chose the arguments.
            result_is_kept: False if it runs only for its side effects.
        """
        cls: type = type(obj)
        is_stock = is_stock_class(cls)
        self._seed = seed
        self._draws.clear()
        self._global_seed = torch.initial_seed()
        self._seeds_itself = not is_stock and self._reach_of(cls).seeds_torch
        # Any file may ask for a stock constructor, so all that it does is counted.
        self._charges_results = is_stock and budgeted
        with Undo() as undo, contextlib.ExitStack() as stack:
            undo.patch(vars(self.budget), "waived", not budgeted)
            counts_steps = self._charges_results and self._check_arguments(obj, call)
            undo.enter_mode(self)
            for guard in _guards(cls, call):
                stack.enter_context(guard(obj, call, result_is_kept))
            if counts_steps:
                stack.enter_context(self.budget.counting_steps())
            obj.__init__(*call.args, **call.kwargs)

    def _check_arguments(self, obj: Any, call: Call) -> bool:
        """Refuse vast arguments, and tell whether the others could make the constructor loop for long."""
        cls: type = type(obj)
        arguments = [*call.args, *call.kwargs.values()]
        if not ATOMS.issuperset(map(type, arguments)):
            check_expansion_limit(arguments, f"an argument of {cls.__name__}")
        for rule in rules_for(cls).costs:
            self.budget.charge(rule(obj, call))
        if rules_for(cls).container:
            return False
        largest_number = 1
        modules = 1
        for value in flat_arguments(*call):
            if type(value) is int:
                largest_number = max(largest_number, abs(value))
            elif isinstance(value, nn.Module):
                modules += sum(1 for _ in descendants(value))
            elif not (type(value) in ATOMS or isinstance(value, Tensor | torch.dtype) or callable(value)):
                return True
        return largest_number * modules > _FEW

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `shape` or `data`
            return func(*args)
        kwargs = kwargs or {}
        self.budget.charge(0, calls=1)
        tensors = _tensors_in([*args, *kwargs.values()])
        if name in _FILLS and len(tensors) == 1 and self._defer_fill(func, name, tensors[0], args, kwargs):
            return tensors[0]
        self._prepare(name, tensors, args, kwargs)
        if name in FACTORIES:
            return self._create(func, name, args, kwargs)
        if not self.budget.waived:
            self.budget.foresee(func, name, args, kwargs)
        result = self._call(func, name, args, kwargs)
        if isinstance(result, Tensor) and _has_own_memory(result, tensors):
            self.writes.note_allocated(result)
            if self._charges_results and not nn.parameter.is_lazy(result):
                self.budget.charge(dense_size(result))
        return result

    def _prepare(self, name: str, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        """Give a call's tensors their values if it reads them, and a back-up if it writes them."""
        if not tensors or name in _READ_NO_VALUES:
            return
        if name == "__getitem__" and type(args[1]) in (int, slice):  # it only makes a view
            return
        if name in _SETTERS:
            self.writes.before_setting(tensors[0])
            return
        for tensor in tensors:
            self.writes.apply(tensor)
        for tensor in _written_by(name, tensors, kwargs):
            self.writes.before_write(tensor)

    def _defer_fill(self, func: Any, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
        if nn.parameter.is_lazy(tensor):
            return False
        if tensor.is_meta:  # there is nothing to fill
            return True
        if tensor.numel() <= SMALL_TENSOR or not self._chooses_generator(kwargs):
            return False
        options = {key: value for key, value in kwargs.items() if value is not tensor}
        if name in _RANDOM:
            options["generator"] = self._generator(name, tensor.shape, tensor.device)
        others = args[1:]
        return self.writes.defer(tensor, lambda target: func(target, *others, **options))

    def _create(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a new tensor, on the CPU whatever device was asked for."""
        nbytes = self.budget.planned_size(func, name, args, kwargs)
        is_large = nbytes > SMALL_TENSOR * torch.float32.itemsize
        if str(kwargs.get("device")) == "meta" or (is_large and _sizes_in(args, kwargs) in self._on_meta):
            return func(*args, **{**kwargs, "device": "meta"})
        self.budget.charge(nbytes)
        kwargs = {**kwargs, "device": "cpu"}
        if (
            is_large
            and name in _FILLS_OF_FACTORIES
            and self._chooses_generator(kwargs)
            and "out" not in kwargs
        ):
            kwargs.pop("generator", None)
            result = torch.empty(*args, **kwargs)
            generator = self._generator(name, result.shape, result.device)
            self.writes.defer(result, functools.partial(_FILLS_OF_FACTORIES[name], generator=generator))
        else:
            result = self._call(func, name, args, kwargs)
        if kwargs.get("out") is None:
            self.writes.note_allocated(result)
        self.budget.charge(dense_size(result) - nbytes)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _RANDOM and self._chooses_generator(kwargs) and not _ends_in_generator(args):
            if name.endswith("_like"):  # before torch 2.10 these take no generator
                func, args, kwargs = _without_like(name, args, kwargs)
            tensors = _tensors_in([*args, *kwargs.values()])
            shape = tensors[0].shape if tensors else _sizes_in(args, kwargs)
            device = tensors[0].device if tensors else torch.device(kwargs.get("device") or "cpu")
            kwargs = {**kwargs, "generator": self._generator(name, shape, device)}
        elif (
            "training" in kwargs
            and any(part in name for part in _RANDOM_IN_TRAINING)
            and self._chooses_generator(kwargs)
        ):
            kwargs = {**kwargs, "training": False}  # the constructor runs a layer only to learn a shape
        return func(*args, **kwargs)

    def _chooses_generator(self, kwargs: dict[str, Any]) -> bool:
        """Tell whether the sandbox supplies the generator of a draw.

        A constructor that brings its own, or seeds the global one, counts on those very numbers.
        """
        has_seeded = self._seeds_itself or torch.initial_seed() != self._global_seed
        return kwargs.get("generator") is None and not has_seeded

    def _generator(self, name: str, shape: Any, device: torch.device) -> torch.Generator:
        """Seed each draw by its kind and shape, so that one more layer does not shift all later draws."""
        kind = name, tuple(shape)
        self._draws[kind] += 1
        seed = xxh3_64_intdigest(ascii((self._seed, kind, self._draws[kind])).encode())
        return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)


def _written_by(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensors that a call may write into."""
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):  # `+=` arrives as `add_`
        return tensors[:1]
    if name in ("batch_norm", "instance_norm"):  # their running statistics
        return tensors[1:]
    return _tensors_in([kwargs.get("out")])


def _guards(cls: type, call: Call) -> Iterable[Any]:
    """List the libraries' guards for a class and for the classes of its arguments, each once."""
    classes = dict.fromkeys([cls, *map(type, objects_in([*call]))])
    return dict.fromkeys(guard for each in classes for guard in rules_for(each).guards)


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (tuple, list):
            found += _tensors_in(value)
    return found


def _sizes_in(args: Any, kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Return the integers among a factory's arguments. For most factories they are the shape."""
    return tuple(value for value in flat_arguments(args, {"size": kwargs.get("size")}) if type(value) is int)


def _has_own_memory(result: Tensor, arguments: list[Tensor]) -> bool:
    storage = storage_of(result)
    return storage is not None and not any(storage is storage_of(tensor) for tensor in arguments)


def _ends_in_generator(args: Any) -> bool:
    return bool(args) and isinstance(args[-1], torch.Generator)


def _without_like(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Turn `rand_like(x)` into `rand(x.shape)`."""
    like, *bounds = args
    options = {"dtype": like.dtype, "device": like.device, **kwargs}
    options.pop("memory_format", None)
    return getattr(torch, name.removesuffix("_like")), (*bounds, like.shape), options
