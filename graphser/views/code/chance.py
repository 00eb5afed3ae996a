"""Notices a constructor whose result depends on chance, beyond the initial values of its weights.

The script runs the constructor again, with other luck. So a value that it tossed a coin for may agree with
the saved one in the dry run, get no statement, and yet differ in the script's model.
"""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

MAY_BE_LUCK = 64  # elements; two random tensors that are larger do not turn out equal

# torch functions, by name. `normal_` is no draw here, since `trunc_normal_` reads its result.
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal"),
    *("uniform_", "random_", "bernoulli_"),
}
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"}


class ChanceWatcher(TorchFunctionMode):
    """While it is entered, follows torch's small random draws into the tensors computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self._random_tensors = WeakIdKeyDictionary()
        self.reset()

    def reset(self) -> None:
        """Start on a new constructor."""
        self._has_read_a_draw = False
        self._generators = _generator_states()

    def has_seen_a_choice(self) -> bool:
        """Tell whether Python code has got a random number since `reset`, and so could act on it."""
        return self._has_read_a_draw or _generator_states() != self._generators

    def is_random(self, value: Any) -> bool:
        """Tell whether a value is a tensor that follows from a small draw."""
        return isinstance(value, Tensor) and value in self._random_tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        follows_a_draw = any(map(self.is_random, _tensors_in(args)))
        if follows_a_draw and name in _READS:
            self._has_read_a_draw = True
        for tensor in _tensors_in([args[0] if name == "__setitem__" else result]):
            is_small_draw = name in _DRAWS and tensor.numel() <= MAY_BE_LUCK
            takes_only_form = name.endswith("_like") or name.startswith("new_")
            if name == "normal_":  # it overwrites a layer's first values, as `trunc_normal_` does
                self._random_tensors.pop(tensor, None)
            elif is_small_draw or (follows_a_draw and not takes_only_form):
                self._random_tensors[tensor] = True
        return result


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)


def _generator_states() -> tuple[Any, ...]:
    """Return the states of the global generators of `random` and NumPy, in a form that can be compared."""
    _algorithm, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
