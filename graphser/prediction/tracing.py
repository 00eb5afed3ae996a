"""Record the tensor operations of one call as a straight-line program that knows when it does not apply.

`torch.jit.trace` bakes in every branch that Python took on a tensor's value, such as GPyTorch's
shortcut for inputs that equal the training data. Here each such value becomes a guard.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphser._core import Undo
from graphser.prediction.arrays import map_tensors

# These hand a tensor's values to Python without an operation that could be guarded.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "__deepcopy__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Diverged(Exception):
    """These inputs take another path through the Python code than the recorded ones did."""


def _guard(found: Any, recorded: Any) -> None:
    if found != recorded:
        raise Diverged


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Trace(TorchDispatchMode):
    """One recorded call. `obstacle` says why it cannot be replayed, if it cannot.

    What follows from the `fixed` tensors alone, such as a GP's Cholesky factor, is computed only now.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor] = ()
    ) -> None:
        super().__init__()
        self._fixed = {id(tensor): tensor for tensor in fixed}
        self.obstacle: str | None = None
        self._graph = fx.Graph()
        self._constants: list[torch.Tensor] = []  # the very objects, so a replay sees their present values
        self._outside = self._graph.placeholder("constants")
        # Holding each tensor keeps its id from being reused.
        self._nodes = {id(x): (x, self._graph.placeholder(f"x{i}")) for i, x in enumerate(inputs)}
        with Undo() as undo:
            undo.enter_mode(_Escapes(self))
            undo.enter_mode(self)
            self.result = function(*inputs)

    def program(self) -> Callable[..., Any]:
        """Return a function of the inputs that gives the result, or raises `Diverged`."""
        outputs: list[fx.Node] = []

        def slot(tensor: torch.Tensor) -> torch.Tensor:
            outputs.append(self._node(tensor))
            return torch.empty(0)

        layout, constants = map_tensors(slot, self.result), self._constants
        self._graph.output(outputs)
        forward = fx.GraphModule({}, self._graph).forward

        def replay(*inputs: torch.Tensor) -> Any:
            values = iter(forward(constants, *inputs))
            return map_tensors(lambda _: next(values), layout)

        return replay

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:  # a literal, which the code may go on to change
            func = torch.ops.aten.clone.default
        node = None
        if not self._is_fixed(func, (args, kwargs)):
            node = self._graph.call_function(func, *tree_map_only(torch.Tensor, self._node, (args, kwargs)))
        if func._schema.is_mutable and self._writes_outside(func._schema.arguments, args, kwargs):
            self.obstacle = "it changes a tensor that outlives the call"
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.obstacle = "it catches an error of a tensor operation"
            raise
        if node is None:
            self._fixed |= {id(tensor): tensor for tensor in _tensors(result)}
        else:
            self._note(result, node, torch.Tag.dynamic_output_shape in func.tags)
        return result

    def _is_fixed(self, func: Any, arguments: Any) -> bool:
        if not self._fixed or torch.Tag.nondeterministic_seeded in func.tags:
            return False
        return all(id(tensor) in self._fixed for tensor in _tensors(arguments))

    def _note(self, result: Any, node: fx.Node, any_shape: bool) -> None:
        call = self._graph.call_function
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = result, node
            if any_shape:
                call(_guard, (call(getattr, (node, "shape")), tuple(result.shape)))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._note(item, call(operator.getitem, (node, index)), any_shape)
        elif result is not None:
            call(_guard, (node, result))

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            node = self._graph.call_function(operator.getitem, (self._outside, len(self._constants)))
            self._nodes[id(tensor)] = tensor, node
            self._constants.append(tensor)
        return self._nodes[id(tensor)][1]

    def _writes_outside(self, parameters: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        given = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
        written = [
            given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write
        ]
        aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
        return any(aliases(a, b) for a in _tensors(written) for b in self._constants)


class _Escapes(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        lists = [each for each in args if isinstance(each, list | tuple)] if name in _FROM_LISTS else []
        if name in _ESCAPES or _tensors(lists):
            self.trace.obstacle = f"it takes values out of torch with `{name}`"
        elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            self.trace.obstacle = "it assigns to a tensor's `data`"
        return func(*args, **(kwargs or {}))
