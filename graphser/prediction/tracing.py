"""Records the tensor operations of one call as a straight-line program that knows when it does not apply.

Each operation becomes a node of an `fx.Graph`. Python can branch on a tensor only through an operation that
hands it a plain value, such as `item()`, or a shape that depends on values. Each of those gets a *guard*,
which raises `Diverged` if a replay finds another value there. `torch.jit.trace` would bake the branch in,
such as GPyTorch's shortcut for inputs that equal the training data.

A tensor in a trace is one of three things:

- an *input*, or computed from one: it has a node;
- a *constant*, which comes from outside, such as a parameter: each replay reads its present values;
- *fixed*: a constant that the caller promises will not change, or computed from such alone, such as a GP's
  Cholesky factor. Operations on only these are not recorded, and their results serve as constants.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphser._core import Undo
from graphser.prediction.arrays import map_tensors

Program = Callable[..., Any]
"""Takes the input tensors, and returns the call's result or raises `Diverged`."""

# These hand a tensor's values to Python without an operation that could be guarded.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "__deepcopy__"}
# These do so for the tensors in a list that they are given.
_FACTORIES = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Diverged(Exception):
    """These inputs take another path through the Python code than the recorded ones did."""


class _Traced(NamedTuple):
    tensor: Tensor  # holding it keeps its id from being reused
    node: fx.Node


class Trace(TorchDispatchMode):
    """One recorded call.

    Attributes:
        result: What the call returned.
        obstacle: Why it cannot be replayed, as a clause such as "it changes a tensor", or None.
    """

    def __init__(self, inputs: Sequence[Tensor], fixed: Sequence[Tensor]) -> None:
        super().__init__()
        self.result: Any = None
        self.obstacle: str | None = None
        self._fixed = {id(tensor): tensor for tensor in fixed}
        self._graph = fx.Graph()
        # The graph's first argument is the list of constants, and the inputs follow.
        self._constants: list[Tensor] = []
        self._constants_node = self._graph.placeholder("constants")
        self._traced: dict[int, _Traced] = {}
        for position, tensor in enumerate(inputs):
            self._traced[id(tensor)] = _Traced(tensor, self._graph.placeholder(f"x{position}"))

    @classmethod
    def record(cls, function: Callable[..., Any], inputs: list[Tensor], fixed: Sequence[Tensor] = ()) -> Self:
        """Call a function on these inputs, and record what it does."""
        trace = cls(inputs, fixed)
        with Undo() as undo:
            undo.enter_mode(_EscapeDetector(trace))
            undo.enter_mode(trace)
            trace.result = function(*inputs)
        return trace

    def to_program(self) -> Program:
        """Finish the graph, and return a function that replays it."""
        outputs: list[fx.Node] = []

        def add_output(tensor: Tensor) -> Tensor:
            outputs.append(self._node_of(tensor))
            return torch.empty(0)

        nesting = map_tensors(add_output, self.result)  # the result, with empty tensors to mark their places
        self._graph.output(outputs)
        run_graph = fx.GraphModule({}, self._graph).forward
        constants = self._constants  # the program must not hold the trace, with all its tensors

        def replay(*inputs: Tensor) -> Any:
            values = iter(run_graph(constants, *inputs))
            return map_tensors(lambda _: next(values), nesting)

        return replay

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and record it unless its result is fixed."""
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.clone.default  # of a literal, which the code may go on to change in place
        node = None
        if not self._has_fixed_result(func, (args, kwargs)):
            node_args, node_kwargs = tree_map_only(Tensor, self._node_of, (args, kwargs))
            node = self._graph.call_function(func, node_args, node_kwargs)
        if func._schema.is_mutable and self._writes_into_constant(func, args, kwargs):
            self.obstacle = "it changes a tensor that outlives the call"

        try:
            result = func(*args, **kwargs)
        except Exception:
            self.obstacle = "it catches an error of a tensor operation"  # if it does not, `record` fails
            raise

        if node is None:
            self._fixed |= {id(tensor): tensor for tensor in _tensors_in(result)}
        else:
            self._note_result(result, node, has_dynamic_shape=torch.Tag.dynamic_output_shape in func.tags)
        return result

    def _has_fixed_result(self, func: Any, arguments: Any) -> bool:
        """Tell whether an operation reads only fixed tensors, and draws no random numbers."""
        if not self._fixed or torch.Tag.nondeterministic_seeded in func.tags:
            return False
        return all(id(tensor) in self._fixed for tensor in _tensors_in(arguments))

    def _note_result(self, result: Any, node: fx.Node, has_dynamic_shape: bool) -> None:
        """Give each tensor in an operation's result its node, and guard all that Python could branch on."""
        add_node = self._graph.call_function
        if isinstance(result, Tensor):
            self._traced[id(result)] = _Traced(result, node)
            if has_dynamic_shape:
                shape_node = add_node(getattr, (node, "shape"))
                add_node(_guard, (shape_node, tuple(result.shape)))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._note_result(item, add_node(operator.getitem, (node, index)), has_dynamic_shape)
        elif result is not None:
            add_node(_guard, (node, result))

    def _node_of(self, tensor: Tensor) -> fx.Node:
        """Return a tensor's node. One that has none comes from outside, and becomes a constant."""
        if id(tensor) not in self._traced:
            node = self._graph.call_function(operator.getitem, (self._constants_node, len(self._constants)))
            self._traced[id(tensor)] = _Traced(tensor, node)
            self._constants.append(tensor)
        return self._traced[id(tensor)].node

    def _writes_into_constant(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Tell whether an operation writes into a constant, or into a view of one."""
        parameters = func._schema.arguments
        arguments = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
        written = []
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                written += _tensors_in(arguments.get(parameter.name))
        share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
        return any(share_memory(tensor, constant) for tensor in written for constant in self._constants)


class _EscapeDetector(TorchFunctionMode):
    """Gives a trace an obstacle when values go into or out of a tensor without an operation."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES or (name in _FACTORIES and _has_list_with_tensors(args)):
            self._trace.obstacle = f"it takes values out of torch with `{name}`"
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._trace.obstacle = "it assigns to a tensor's `data`"
        return func(*args, **(kwargs or {}))


def _guard(found: Any, recorded: Any) -> None:
    """Stop a replay that finds another value than the recorded call did."""
    if found != recorded:
        raise Diverged


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has_list_with_tensors(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, list | tuple) and _tensors_in(arg) for arg in args)
