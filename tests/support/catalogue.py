"""What the catalogues of torch.nn and GPyTorch are made of, and the comparison of two modules' settings."""

import dataclasses
import inspect
import types
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import nn

from graphser._core.state import RECORDING, TABLES


def data(*shape, seed=1):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self"}


@dataclasses.dataclass
class Case:
    """`make(new)` builds a model around one call of `new`, which stands for the class.

    `probe(model)` returns a tensor, or a tuple or list of them. `extra()` gives further keyword arguments.
    `new.if_taken(**kwargs)` keeps those that the installed version of the class has.
    """

    cls: type
    make: Callable
    probe: Callable | None = None
    extra: Callable = dict
    given: set = dataclasses.field(default_factory=set)  # the arguments that got other than their default
    warned: set = dataclasses.field(default_factory=set)  # what building it warned of

    def build(self):
        own = parameters_of(self.cls.__init__)

        def new(*args, **kwargs):
            named = dict(zip(own, args))
            kwargs = {key: value for key, value in self.extra().items() if key not in named} | kwargs
            for key, value in (named | kwargs).items():
                default = own[key].default if key in own else None
                if type(value) is not type(default) or value != default:
                    self.given.add(key)
            return self.cls(*args, **kwargs)

        new.if_taken = lambda **kwargs: {key: value for key, value in kwargs.items() if key in own}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = self.make(new)
        self.warned = {str(warning.message) for warning in caught}
        return model

    def outputs(self, model):
        if self.probe is None:
            return []
        torch.manual_seed(3)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _tensors(self.probe(model))


def _tensors(value):
    return [value] if isinstance(value, torch.Tensor) else [t for item in value for t in _tensors(item)]


NOT_SETTINGS = {"training", RECORDING}
RANDOM_BUFFERS = {"randn_weights"}
LAZY_PROPERTIES = {"covariance_matrix", "precision_matrix", "scale_tril"}


def settings(module, path=""):
    """A flat dict of all that a constructor decides: of a parameter, only its kind and shape."""
    found = {path: type(module)}
    state = {**vars(module), **module._parameters, **module._buffers}
    for name, value in state.items():
        if name not in {*TABLES, *LAZY_PROPERTIES, *NOT_SETTINGS}:
            found[f"{path}.{name}"] = value.shape if name in RANDOM_BUFFERS else _described(value)
    found[f"{path} order"] = [*module._parameters, *module._buffers, *module._modules]
    for name, child in module._modules.items():
        found |= {f"{path}.{name}": None} if child is None else settings(child, f"{path}.{name}")
    return found


def _described(value):
    if isinstance(value, nn.Module | weakref.ref | torch.utils.hooks.RemovableHandle):
        return type(value)
    if nn.parameter.is_lazy(value):
        return type(value)
    if isinstance(value, nn.Parameter):
        return type(value), value.shape
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, [round(float(x), 5) for x in value.flatten()]
    if isinstance(value, types.MethodType | types.FunctionType):
        return value.__code__
    if isinstance(value, dict):  # the keys of a table of hooks are serial numbers
        return [(None if isinstance(key, int) else key, _described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [_described(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, type):
        return type(value), _described({k: v for k, v in vars(value).items() if not k.startswith("__")})
    return type(value), value
