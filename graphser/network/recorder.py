"""Makes one recording: calls a model on proxies, and writes down as steps what it does with them.

The proxies report each call of a function or method to `Recorder.create_node`. `nn.Module.__call__` is
patched to report calls of modules: a leaf becomes one step, and any other module runs its `forward`.
`training` is patched to note which modules' flags are read, and when.

Whatever a Network could not repeat raises a `TraceError`, whose text `tracing.py` gives as the cause.
"""

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

from graphser._core import Undo, join_path
from graphser.network import leaves, ops
from graphser.network.assertions import is_asserting
from graphser.network.example_runs import SavedAttributes
from graphser.network.proxies import Namespace, RecordEveryCall, TracedValue, patch_for_proxies, tensor_method
from graphser.network.steps import Step, Value, items_in, make_step, substitute, unused_name

_ModuleCall = Callable[..., Any]  # `nn.Module.__call__` as it is without the patch

# Python's own would need `trust` at load, since they reach anything.
_NARROW_VERSIONS = {getattr: ops.get_attribute, operator.getitem: ops.get_item}


class Arguments(NamedTuple):
    """Holds the steps for the arguments of `forward`, each by its name."""

    positional: dict[str, Step]
    keyword: dict[str, Step]


class Origin(NamedTuple):
    """Says where in `forward` a step came from."""

    label: str  # its name, without the number of a repeated call
    mode_path: str  # the path of the module whose `training` most likely led to it


class Recording(NamedTuple):
    """Holds what a model did in one call, with each of its modules in one given mode."""

    steps: dict[str, Step]
    result: Any
    origins: dict[str, Origin]  # for each step
    flags_read: list[str]  # the paths of the modules whose `training` was read, in the order of reading


class Constants:
    """Names the tensors that are neither parameter nor buffer, alike in all recordings of a model.

    Attributes:
        by_name: The tensors that have been named.
    """

    def __init__(self, model: nn.Module) -> None:
        self.by_name: dict[str, torch.Tensor] = {}
        self._names: dict[Hashable, str] = {}
        self._held = SavedAttributes(model).tensors
        self._attribute_names = dir(model)

    def is_held(self, tensor: torch.Tensor) -> bool:
        """Tell whether the model holds a tensor. Any other may be made anew in every call."""
        return id(tensor) in self._held

    def name_of(self, tensor: torch.Tensor) -> str:
        """Return a tensor's name. One that the model holds is known by identity, and any other by value."""
        with torch._C.DisableTorchFunction():  # none of this is part of `forward`
            key = id(tensor) if self.is_held(tensor) else _value_key(tensor)
        if key not in self._names:
            name = unused_name("constant", {*self.by_name, *self._attribute_names})
            self.by_name[name] = tensor
            self._names[key] = name
        return self._names[key]


def _value_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that two tensors share if they are equal, bit for bit."""
    values = tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
    as_bytes = values.flatten().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tensor.shape, tensor.device, tensor.layout, as_bytes


class _UsedTensor(NamedTuple):
    """Holds a real tensor that `forward` has used, and the node that reads it."""

    tensor: torch.Tensor  # kept alive, so that no other gets its id
    node: fx.Node


class _WatchedFlag:
    """Lies in a module's dict in place of `training`, and reports when it is read."""

    def __init__(self, training: bool, on_read: Callable[[], None]) -> None:
        self._training = training
        self._on_read = on_read

    def __bool__(self) -> bool:
        self._on_read()
        return self._training


class _TrainingAttribute:
    """Serves as `nn.Module.training` in a recording, so that `forward` gets a `_WatchedFlag` as a bool."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        flag = vars(module)["training"]
        return bool(flag) if isinstance(flag, _WatchedFlag) else flag

    def __set__(self, module: nn.Module, training: bool) -> None:
        vars(module)["training"] = training

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)["training"]


class Recorder(fx.proxy.GraphAppendingTracer):
    """Records one call of a model, which starts with gradients on or off.

    Of fx it uses only the proxies. Their graph holds empty nodes, which serve to tell which step a proxy
    stands for. fx's own `Tracer` patches torch in a way that an interrupt can leave behind.

    Attributes:
        running: The paths of the modules whose calls are under way, the innermost last. After an error they
            tell where it was.
    """

    def __init__(self, model: nn.Module, constants: Constants, grad_enabled: bool) -> None:
        super().__init__(fx.Graph())
        self.running = [""]
        self._model = model
        self._constants = constants

        # The state in which the call starts.
        self._grad_enabled = grad_enabled
        self._autocast = _autocast_state()
        self._thread = threading.get_ident()
        self._attributes_before: dict[nn.Module, dict[str, Any]] = {}

        # The model's members, by id.
        self._module_paths = {id(module): path for path, module in model.named_modules()}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        self._tensor_paths = {id(tensor): path for path, tensor in tensors}
        self._leaf_ids = {id(module) for module in model.modules() if leaves.is_leaf(module)} - {id(model)}

        # What has been recorded so far.
        self._steps: dict[str, Step] = {}
        self._origins: dict[str, Origin] = {}
        self._flags_read: list[str] = []
        self._flags_in_force: list[str] = []  # those read by the modules that are still running
        self._step_names: dict[fx.Node, str] = {}
        self._tensors_used: dict[int, _UsedTensor] = {}  # by id

    def record(self, arguments: Arguments, in_training: Container[str]) -> Recording:
        """Call the model on proxies, hooks and all.

        What `forward` itself changes in the model is left for the caller to find and restore.

        Args:
            arguments: What to call it with.
            in_training: The paths of the modules to put in training mode. The rest get evaluation mode.
        """
        args = [self._add_argument(name, step) for name, step in arguments.positional.items()]
        kwargs = {name: self._add_argument(name, step) for name, step in arguments.keyword.items()}
        with Undo(process_wide=True) as patches, Undo() as this_thread:
            self._patch_torch(patches)
            self._patch_model(patches, in_training)
            this_thread.enter_mode(RecordEveryCall(self))  # its end also puts the grad mode back
            torch.set_grad_enabled(self._grad_enabled)
            output = self._model(*args, **kwargs)
            result = self._as_values(self.create_arg(output))
        return Recording(self._steps, result, self._origins, self._flags_read)

    # The patches.

    def _patch_torch(self, undo: Undo) -> None:
        """Have torch report the calls of modules and the reading of their flags, and take proxies."""
        usual_call = nn.Module.__call__

        def reporting_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return usual_call(module, *args, **kwargs)
            return self._call_module(module, usual_call, args, kwargs)

        undo.patch(nn.Module, "__call__", reporting_call)
        undo.patch(nn.Module, "training", _TrainingAttribute())
        undo.patch(vars(fx._symbolic_trace), "_is_fx_tracing_flag", True)  # libraries ask for it
        patch_for_proxies(undo, self._user_namespaces())

    def _user_namespaces(self) -> list[Namespace]:
        """List the globals of each file, other than torch's, that has a `forward` which is traced through."""
        found: dict[int, Namespace] = {}
        for module in self._model.modules():
            if id(module) not in self._leaf_ids:
                namespace = getattr(inspect.unwrap(module.forward), "__globals__", {})
                if namespace.get("__package__") != "torch.nn.modules":
                    found[id(namespace)] = namespace
        return list(found.values())

    def _patch_model(self, undo: Undo, in_training: Container[str]) -> None:
        """Put each module in its mode, by a flag that reports when it is read."""
        for path, module in self._model.named_modules():
            flag = _WatchedFlag(path in in_training, on_read=functools.partial(self._note_flag_read, path))
            undo.patch(vars(module), "training", flag)
            # It only packs an RNN's weights for cuDNN, which the layer also does by itself.
            if isinstance(module, nn.RNNBase) and "flatten_parameters" not in vars(module):
                undo.patch(vars(module), "flatten_parameters", lambda: None)
            self._attributes_before[module] = _attributes(module)

    def _note_flag_read(self, path: str) -> None:
        self._flags_read.append(path)
        self._flags_in_force.append(path)

    # Calls of modules.

    def _call_module(self, module: nn.Module, usual_call: _ModuleCall, args: Any, kwargs: Any) -> Any:
        """Record a call of a module: as one step if it is a leaf, and otherwise by running it."""
        is_leaf = id(module) in self._leaf_ids
        if is_leaf and not leaves.has_user_hooks(module):
            return self._call_leaf(module, *args, **kwargs)

        caller = self.running[-1]
        path = self._module_paths.get(id(module), caller)  # a module that `forward` made has no path
        flag_count = len(self._flags_in_force)
        self.running.append(path)
        if module._backward_hooks or module._backward_pre_hooks:
            raise TraceError("it has a backward hook")
        if is_leaf:
            output = self._call_hooked_leaf(module, usual_call, args, kwargs)
        else:
            output = usual_call(module, *args, **kwargs)
            if isinstance(output, TracedValue) and path != caller:
                # The block gets a node under its own path, so that the Network can be cut there.
                output = self._add_step(path, Step("function", ops.identity, (self._as_values(output.node),)))
        self.running.pop()
        del self._flags_in_force[flag_count:]
        return output

    def _call_leaf(self, leaf: nn.Module, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Record a call of a leaf as one step, without running it."""
        self._require_unchanged(leaf)
        return self.create_proxy("call_module", self._module_paths[id(leaf)], args, kwargs)

    def _call_hooked_leaf(self, leaf: nn.Module, usual_call: _ModuleCall, args: Any, kwargs: Any) -> Any:
        """Run the user's hooks on proxies, around the leaf's step. Its other hooks run within that step."""
        saved = SavedAttributes(leaf)
        leaves.drop_hooks(leaf, lambda hook: not leaves.needs_source(hook))
        vars(leaf)["forward"] = functools.partial(self._call_leaf, leaf)
        output = usual_call(leaf, *args, **kwargs)
        saved.restore()
        return output

    def _require_unchanged(self, leaf: nn.Module) -> None:
        """Refuse a leaf that `forward` has changed, even for a moment: its step would call it as it was."""
        for module in leaf.modules():
            now = _attributes(module)
            for name, value in self._attributes_before.get(module, {}).items():
                if now.get(name) is not value:
                    path = self._module_paths[id(module)]
                    what = f"the mode of {path!r}" if name == "training" else f"the attribute '{path}.{name}'"
                    raise TraceError(f"its forward changes {what}")

    # What fx's proxies ask of their tracer.

    def proxy(self, node: fx.Node) -> TracedValue:
        return TracedValue(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Record an `assert` on a traced value as a step, and refuse any other branch on one."""
        asker = sys._getframe(2)  # beyond the proxy's `__bool__`
        if not is_asserting(asker):
            raise TraceError("it branches on a tensor's value or shape")
        message = f"An assert in {asker.f_code.co_qualname} failed."
        self.create_proxy("call_function", torch._assert, (obj, message), {})
        return True

    def iter(self, obj: fx.Proxy) -> Any:
        raise TraceError("it loops over a traced value, or unpacks one with `*`")

    def create_arg(self, a: Any) -> Any:
        """Turn an argument into what a step can hold: a node for a proxy or a tensor, or else data."""
        if isinstance(a, fx.Proxy):
            if a.tracer is not self:
                raise TraceError("it uses a value that it kept from the call before")
            return a.node
        if isinstance(a, torch.Tensor):
            return self._node_of_tensor(a)
        if isinstance(a, torch.Size):
            return tuple(a)
        if isinstance(a, torch.Generator) or callable(a) or leaves.needs_source(type(a)):
            if hasattr(a, "__array_interface__") and not a.shape:  # a NumPy scalar
                return a.item()
            if type(a).__module__ != "collections":  # fx makes a plain dict of an OrderedDict
                raise TraceError(f"a Network cannot hold a value of the type {type(a).__qualname__}")
        return super().create_arg(a)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **rest: Any) -> fx.Node:
        """Record a call of a leaf, a function or a tensor's method. Its arguments came from `create_arg`."""
        if not torch._C._is_fwd_grad_enabled():  # both of these switch it off, and `no_grad` does not
            raise TraceError(
                "it uses inference mode or a torch.autograd.Function, whose backward would be lost"
            )
        if _autocast_state() != self._autocast:
            raise TraceError("it switches autocast; do that around the call instead")
        args = self._as_values(tuple(args))
        kwargs = self._as_values(kwargs)
        # A step gets a grad mode of its own only where `forward` has switched that of its caller.
        grad = None if torch.is_grad_enabled() == self._grad_enabled else torch.is_grad_enabled()
        if kind == "call_module":
            return self._add_step(target, make_step("module", target, args, kwargs, grad=grad)).node

        function = _method_named(target) if kind == "call_method" else _NARROW_VERSIONS.get(target, target)
        if leaves.needs_source(function):
            raise TraceError(f"the function {function.__qualname__} needs its source")
        short_name = args[1] if function is ops.get_attribute else function.__name__.strip("_")
        label = join_path(self.running[-1], short_name)
        return self._add_step(label, make_step("function", function, args, kwargs, grad=grad)).node

    # Writing steps.

    def _add_step(self, label: str, step: Step) -> TracedValue:
        """Add a step under its label, or a free name like it, and return the proxy for its value."""
        name = unused_name(label, self._steps)
        self._steps[name] = step
        # The likeliest cause of a step is the flag last read by a module that is running, or else by any.
        likely_flags = self._flags_in_force or self._flags_read or [""]
        self._origins[name] = Origin(label, mode_path=likely_flags[-1])
        node = self.graph.create_node("call_function", ops.identity)
        self._step_names[node] = name
        return self.proxy(node)

    def _add_argument(self, name: str, step: Step) -> Any:
        """Add the step for an argument, and return what `forward` gets: a proxy, or the fixed value."""
        proxy = self._add_step(name, step)
        return step.target if step.kind == "fixed" else proxy

    def _node_of_tensor(self, tensor: torch.Tensor) -> fx.Node:
        """Return the node that reads a real tensor. It is added when the tensor is first used."""
        if id(tensor) not in self._tensors_used:
            self._tensors_used[id(tensor)] = _UsedTensor(tensor, self._add_tensor(tensor).node)
        return self._tensors_used[id(tensor)].node

    def _add_tensor(self, tensor: torch.Tensor) -> TracedValue:
        if path := self._tensor_paths.get(id(tensor)):
            return self._add_step(path, Step("tensor", path))
        path = self._constants.name_of(tensor)
        constant = self._add_step(path, Step("tensor", path))
        # One that `forward` made, from a NumPy array say, is new in every call and may be overwritten.
        return constant if self._constants.is_held(tensor) else constant.clone()

    def _as_values(self, nest: Any) -> Any:
        """Replace each of fx's nodes in a nest by the `Value` of its step."""
        if any(node not in self._step_names for node in items_in(nest, fx.Node)):
            raise TraceError("it uses a value that it kept from the call before")
        return substitute(nest, lambda node: Value(self._step_names[node]), fx.Node)


def _autocast_state() -> list[bool]:
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's own attributes, parameters and buffers, by name."""
    return vars(module) | module._parameters | module._buffers


def _method_named(name: str) -> Any:
    """Return a tensor's method. A step holds the method itself, so that a Network never looks a name up."""
    method = tensor_method(name)
    if name.startswith("__") or not callable(method):
        raise TraceError(f"it calls `{name}` on a traced value, which is no method of a tensor")
    return method
