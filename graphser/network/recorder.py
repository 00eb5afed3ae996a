"""One symbolic run of a model, written down as steps."""

import contextlib
import inspect
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

from graphser.network import leaves, ops
from graphser.network.example_runs import Snapshot
from graphser.network.proxies import RecordEveryCall, Traced, builtins_for_proxies, tensor_method
from graphser.network.steps import Step, Value, items_in, substitute, unused_name

_OWN_VERSIONS = {getattr: ops.get_attribute, operator.getitem: ops.get_item}


def _autocast() -> list[bool]:
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return vars(module) | module._parameters | module._buffers


@contextlib.contextmanager
def _without_flattening(model: nn.Module) -> Iterator[None]:
    """`flatten_parameters` only packs an RNN's weights for cuDNN, which the layer also does by itself."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and "flatten_parameters" not in vars(module):
                vars(module)["flatten_parameters"] = lambda: None
                undo.callback(vars(module).pop, "flatten_parameters")
        yield


class Recorder(fx.Tracer):
    """Fills `steps`, `result`, and `constants` with the tensors that are neither parameter nor buffer.

    With `training` given, every module is in that mode; otherwise `self.training` is a proxy too.
    """

    def __init__(self, model: nn.Module, training: bool | None = None) -> None:
        super().__init__()
        self.model, self.training = model, training
        self.steps: dict[str, Step] = {}
        self.result: Any = None
        self.constants: dict[str, torch.Tensor] = {}
        self.inside = [""]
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
        self._held = Snapshot(model).tensors
        self._tensor_nodes: dict[int, fx.Node] = {}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}

    def record(self, inputs: dict[str, Step], call: Callable[[dict[str, Any]], Any]) -> None:
        """Run `call`, which calls the model, on proxies for the inputs. The caller restores the model."""
        traced = [module for module in self.model.modules() if id(module) not in self._leaves]
        sources = [getattr(inspect.unwrap(module.forward), "__globals__", {}) for module in traced]

        def symbolic_run() -> None:
            arguments = {name: self._add(name, step) for name, step in inputs.items()}
            arguments |= {name: step.target for name, step in inputs.items() if step.kind == "fixed"}
            for path, module in self.model.named_modules():
                flag = self._add(f"{path}.training".lstrip("."), Step("training", path))
                vars(module)["training"] = flag if self.training is None else self.training
                self._attributes[module] = _attributes(module)
            with builtins_for_proxies(s for s in sources if s.get("__package__") != "torch.nn.modules"):
                with RecordEveryCall(self):
                    output = call(arguments)
                self.result = self._values(self.create_arg(output))

        with torch.enable_grad(), _without_flattening(self.model):
            self.trace(lambda: symbolic_run())

    def proxy(self, node: fx.Node) -> Traced:
        return Traced(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        """Parameters stay real, so that their shapes can be read. `RecordEveryCall` sees their use."""
        return attr_val

    def to_bool(self, obj: fx.Proxy) -> bool:
        if self.steps[self._names[obj.node]].kind == "training":
            raise TraceError(
                "it branches on `self.training`; pass the flag on instead, as F.dropout takes it"
            )
        raise TraceError("it branches on a tensor's value or shape")

    def iter(self, obj: fx.Proxy) -> Any:
        raise TraceError("it loops over a traced value, or unpacks one with `*`")

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:  # fx sends every thread's calls here.
            return forward(*args, **kwargs)
        path = self._paths.get(id(m), self.inside[-1])

        def as_one_step(*args: Any, **kwargs: Any) -> Any:
            self._require_unchanged(m)
            return self.create_proxy("call_module", path, args, kwargs)

        if id(m) in self._leaves and not leaves.has_foreign_hooks(m):
            return as_one_step(*args, **kwargs)
        self.inside.append(path)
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
                self._tensor_nodes[id(a)] = self._tensor(a).node
            return self._tensor_nodes[id(a)]
        if isinstance(a, torch.Size):
            return tuple(a)
        if isinstance(a, torch.Generator) or callable(a) or not leaves.is_portable(type(a)):
            if hasattr(a, "__array_interface__") and not a.shape:
                return a.item()
            if type(a).__module__ != "collections":
                raise TraceError(f"a Network cannot hold a value of the type {type(a).__qualname__}")
        return fx.proxy.TracerBase.create_arg(self, a)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **rest: Any) -> fx.Node:
        if kind == "output":
            return super().create_node(kind, target, args, kwargs)
        if not torch._C._is_fwd_grad_enabled():
            raise TraceError(
                "it uses inference mode or a torch.autograd.Function, whose backward would be lost"
            )
        if _autocast() != self._autocast:
            raise TraceError("it switches autocast; do that around the call instead")
        call = self._values(tuple(args)), self._values(kwargs), not torch.is_grad_enabled()
        if kind == "call_module":
            return self._add(target, Step("module", target, *call)).node
        function = _tensor_method(target) if kind == "call_method" else _OWN_VERSIONS.get(target, target)
        if not leaves.is_portable(function):
            raise TraceError(f"the function {function.__qualname__} needs its source; do not fx.wrap it")
        label = args[1] if function is ops.get_attribute else function.__name__.strip("_")
        return self._add(f"{self.inside[-1]}.{label}".lstrip("."), Step("function", function, *call)).node

    def _add(self, name: str, step: Step) -> Traced:
        name = unused_name(name, self.steps)
        self.steps[name] = step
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
        path = unused_name("constant", {*self.constants, *dir(self.model)})
        self.constants[path] = tensor
        constant = self._add(path, Step("tensor", path))
        # One that `forward` made, from a NumPy array say, is new in every call and may be overwritten.
        return constant if id(tensor) in self._held else constant.clone()


def _tensor_method(name: str) -> Any:
    """The method itself is stored, so that a Network never looks a name up."""
    if name.startswith("__") or not callable(method := tensor_method(name)):
        raise TraceError(f"it calls `{name}` on a traced value, which is no method of a tensor")
    return method
