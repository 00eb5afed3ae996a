"""One symbolic run of a model, written down as steps."""

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

from graphser._core import Undo
from graphser.network import leaves, ops
from graphser.network.assertions import is_asserting
from graphser.network.example_runs import Snapshot
from graphser.network.merging import Origin, Recording
from graphser.network.proxies import RecordEveryCall, Traced, patch_for_proxies, tensor_method
from graphser.network.steps import Step, Value, call_step, items_in, substitute, unused_name

ModelCall = Callable[[dict[str, Any]], Any]
"""Calls a model with a value for each of its inputs, by name."""

_OWN_VERSIONS = {getattr: ops.get_attribute, operator.getitem: ops.get_item}


def _autocast() -> list[bool]:
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return vars(module) | module._parameters | module._buffers


class Constants:
    """Names the tensors that are neither parameter nor buffer, alike in all recordings of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.by_name: dict[str, torch.Tensor] = {}
        self._names: dict[Any, str] = {}
        self._held = Snapshot(model).tensors
        self._attribute_names = dir(model)

    def is_held(self, tensor: torch.Tensor) -> bool:
        """Tell whether the model holds a tensor. Any other may be made anew in every call."""
        return id(tensor) in self._held

    def name(self, tensor: torch.Tensor) -> str:
        with torch._C.DisableTorchFunction():  # none of this is part of `forward`
            key = id(tensor) if self.is_held(tensor) else _contents(tensor)
        if key not in self._names:
            name = unused_name("constant", {*self.by_name, *self._attribute_names})
            self.by_name[name] = tensor
            self._names[key] = name
        return self._names[key]


def _contents(tensor: torch.Tensor) -> tuple[Any, ...]:
    values = tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
    as_bytes = values.flatten().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tensor.shape, tensor.device, tensor.layout, as_bytes


class _Flag:
    """Lies in a module's dict in place of `training`, and reports when it is read."""

    def __init__(self, training: bool, on_read: Callable[[], None]) -> None:
        self._training = training
        self._on_read = on_read

    def __bool__(self) -> bool:
        self._on_read()
        return self._training


class _TrainingAttribute:
    """Is `nn.Module.training` during a recording, so that `forward` gets a `_Flag` as a true bool."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        flag = vars(module)["training"]
        return bool(flag) if isinstance(flag, _Flag) else flag

    def __set__(self, module: nn.Module, training: bool) -> None:
        vars(module)["training"] = training

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)["training"]


class Recorder(fx.proxy.GraphAppendingTracer):
    """Records one run, which starts in the given grad mode.

    Only fx's proxies are used. Its `Tracer` patches torch in a way that an interrupt can leave behind.
    """

    def __init__(self, model: nn.Module, constants: Constants, grad_enabled: bool) -> None:
        super().__init__(fx.Graph())
        self.inside = [""]  # the paths of the modules that are running
        self._model = model
        self._constants = constants
        self._grad_enabled = grad_enabled
        self._steps: dict[str, Step] = {}
        self._origins: dict[str, Origin] = {}
        self._flags_read: list[str] = []
        self._flags_in_force: list[str] = []  # those read by the modules that are still running
        self._names: dict[fx.Node, str] = {}
        self._autocast = _autocast()
        self._thread = threading.get_ident()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._leaves = {
            id(module) for module in model.modules() if module is not model and leaves.is_leaf(module)
        }
        self._owned = {
            id(tensor): path for path, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        # By id, with the tensor itself, so that its id is not used again.
        self._tensor_nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}

    def record(self, inputs: dict[str, Step], call: ModelCall, mode_of: Callable[[str], bool]) -> Recording:
        """Call the model on proxies, with each module in the mode for its path.

        What `forward` itself changes in the model is left for the caller to find and restore.
        """
        arguments: dict[str, Any] = {name: self._add(name, step) for name, step in inputs.items()}
        arguments |= {name: step.target for name, step in inputs.items() if step.kind == "fixed"}
        with Undo(process_wide=True) as patches, Undo() as this_thread:
            self._patch_torch(patches)
            self._patch_model(patches, mode_of)
            this_thread.enter_mode(RecordEveryCall(self))  # its end also puts the grad mode back
            torch.set_grad_enabled(self._grad_enabled)
            result = self._values(self.create_arg(call(arguments)))
        return Recording(self._steps, result, self._origins, self._flags_read)

    def _patch_torch(self, undo: Undo) -> None:
        usual_call = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            forward = functools.partial(usual_call, module)
            if threading.get_ident() != self._thread:
                return forward(*args, **kwargs)
            return self._call_module(module, forward, args, kwargs)

        undo.patch(nn.Module, "__call__", call)
        undo.patch(nn.Module, "training", _TrainingAttribute())
        undo.patch(vars(fx._symbolic_trace), "_is_fx_tracing_flag", True)  # libraries ask for it
        traced = [module for module in self._model.modules() if id(module) not in self._leaves]
        sources = [getattr(inspect.unwrap(module.forward), "__globals__", {}) for module in traced]
        users = {id(names): names for names in sources if names.get("__package__") != "torch.nn.modules"}
        patch_for_proxies(undo, users.values())

    def _patch_model(self, undo: Undo, mode_of: Callable[[str], bool]) -> None:
        for path, module in self._model.named_modules():
            undo.patch(vars(module), "training", _Flag(mode_of(path), functools.partial(self._read, path)))
            # It only packs an RNN's weights for cuDNN, which the layer also does by itself.
            if isinstance(module, nn.RNNBase) and "flatten_parameters" not in vars(module):
                undo.patch(vars(module), "flatten_parameters", lambda: None)
            self._attributes[module] = _attributes(module)

    def _read(self, flag: str) -> None:
        self._flags_read.append(flag)
        self._flags_in_force.append(flag)

    def proxy(self, node: fx.Node) -> Traced:
        return Traced(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        asker = sys._getframe(2)  # beyond the proxy's `__bool__`
        if not is_asserting(asker):
            raise TraceError("it branches on a tensor's value or shape")
        message = f"An assert in {asker.f_code.co_qualname} failed."
        self.create_proxy("call_function", torch._assert, (obj, message), {})
        return True

    def iter(self, obj: fx.Proxy) -> Any:
        raise TraceError("it loops over a traced value, or unpacks one with `*`")

    def _call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self._paths.get(id(m), self.inside[-1])

        def as_one_step(*args: Any, **kwargs: Any) -> Any:
            self._require_unchanged(m)
            return self.create_proxy("call_module", path, args, kwargs)

        if id(m) in self._leaves and not leaves.has_foreign_hooks(m):
            return as_one_step(*args, **kwargs)
        self.inside.append(path)
        flags_before = len(self._flags_in_force)
        if m._backward_hooks or m._backward_pre_hooks:
            raise TraceError("it has a backward hook")
        if id(m) in self._leaves:
            snapshot = Snapshot(m)
            leaves.keep_hooks(m, portable=False)
            vars(m)["forward"] = as_one_step
            output = forward(*args, **kwargs)
            snapshot.restore()
        else:
            output = forward(*args, **kwargs)
            if isinstance(output, Traced) and path != self.inside[-2]:  # So that a block can be cut at.
                output = self._add(path, Step("function", ops.identity, (self._values(output.node),)))
        self.inside.pop()
        del self._flags_in_force[flags_before:]
        return output

    def _require_unchanged(self, leaf: nn.Module) -> None:
        """A step calls the layer as it was before `forward`, even if `forward` undoes its change later."""
        for module in leaf.modules():
            now = _attributes(module)
            for name, value in self._attributes.get(module, {}).items():
                if now.get(name) is not value:
                    path = self._paths[id(module)]
                    what = f"the mode of {path!r}" if name == "training" else f"the attribute '{path}.{name}'"
                    raise TraceError(f"its forward changes {what}")

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy):
            if a.tracer is not self:
                raise TraceError("it uses a value that it kept from the call before")
            return a.node
        if isinstance(a, torch.Tensor):
            if id(a) not in self._tensor_nodes:
                self._tensor_nodes[id(a)] = a, self._tensor(a).node
            return self._tensor_nodes[id(a)][1]
        if isinstance(a, torch.Size):
            return tuple(a)
        if isinstance(a, torch.Generator) or callable(a) or not leaves.is_portable(type(a)):
            if hasattr(a, "__array_interface__") and not a.shape:
                return a.item()
            if type(a).__module__ != "collections":
                raise TraceError(f"a Network cannot hold a value of the type {type(a).__qualname__}")
        return super().create_arg(a)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **rest: Any) -> fx.Node:
        if not torch._C._is_fwd_grad_enabled():
            raise TraceError(
                "it uses inference mode or a torch.autograd.Function, whose backward would be lost"
            )
        if _autocast() != self._autocast:
            raise TraceError("it switches autocast; do that around the call instead")
        args, kwargs = self._values((tuple(args), kwargs))
        grad = None if torch.is_grad_enabled() == self._grad_enabled else torch.is_grad_enabled()
        if kind == "call_module":
            return self._add(target, call_step("module", target, args, kwargs, grad=grad)).node
        function = _tensor_method(target) if kind == "call_method" else _OWN_VERSIONS.get(target, target)
        if not leaves.is_portable(function):
            raise TraceError(f"the function {function.__qualname__} needs its source")
        label = args[1] if function is ops.get_attribute else function.__name__.strip("_")
        step = call_step("function", function, args, kwargs, grad=grad)
        return self._add(f"{self.inside[-1]}.{label}".lstrip("."), step).node

    def _add(self, label: str, step: Step) -> Traced:
        name = unused_name(label, self._steps)
        self._steps[name] = step
        likely_flags = self._flags_in_force or self._flags_read or [""]
        self._origins[name] = Origin(label, likely_flags[-1])
        node = self.graph.create_node("call_function", ops.identity)
        self._names[node] = name
        return self.proxy(node)

    def _values(self, nest: Any) -> Any:
        if any(node not in self._names for node in items_in(nest, fx.Node)):
            raise TraceError("it uses a value that it kept from the call before")
        return substitute(nest, lambda node: Value(self._names[node]), fx.Node)

    def _tensor(self, tensor: torch.Tensor) -> Traced:
        if path := self._owned.get(id(tensor)):
            return self._add(path, Step("tensor", path))
        path = self._constants.name(tensor)
        constant = self._add(path, Step("tensor", path))
        # One that `forward` made, from a NumPy array say, is new in every call and may be overwritten.
        return constant if self._constants.is_held(tensor) else constant.clone()


def _tensor_method(name: str) -> Any:
    """The method itself is stored, so that a Network never looks a name up."""
    if name.startswith("__") or not callable(method := tensor_method(name)):
        raise TraceError(f"it calls `{name}` on a traced value, which is no method of a tensor")
    return method
