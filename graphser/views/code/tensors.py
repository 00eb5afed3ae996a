"""Writes the statements about parameters and buffers: dtypes, shapes, ties, and whether they train."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from graphser._core import NON_PERSISTENT, dtype_name, dtype_named
from graphser.graph import Graph, NodeDescriptor, TensorRef, Term
from graphser.graph.entries import TensorEntry, entry_of
from graphser.graph.graph import owned, tensor_info, within
from graphser.graph.parts import reachable
from graphser.views.code import hooks, libraries
from graphser.views.code.editor import BUFFERS, CHILDREN, PARAMETERS, ModuleEditor
from graphser.views.code.errors import Unwritable, writing
from graphser.views.code.expressions import tensor_attributes
from graphser.views.code.script import Code, call, literal
from graphser.views.code.stored import branch, is_parameter, key_of, non_persistent_buffers
from graphser.views.reading import children


class _Parametrization(NamedTuple):
    function: str  # that applies it
    arguments: tuple[str, ...]  # of the function, which it keeps as attributes


_PARAMETRIZATIONS = {
    "_WeightNorm": _Parametrization("weight_norm", ("dim",)),
    "_SpectralNorm": _Parametrization("spectral_norm", ("n_power_iterations", "eps", "dim")),
    "_Orthogonal": _Parametrization("orthogonal", ()),
}


def parted_views(graph: Graph) -> list[tuple[str, str]]:
    """List pairs of paths whose tensors are views of one another. The script may give each its own memory.

    Raises:
        GraphserError: One of them is a parameter, so the other would miss its loading and its training.
    """
    paths_by_block: dict[int, dict[TensorRef, str]] = defaultdict(dict)
    for name in reachable(graph, graph.root).nodes:
        node = graph.nodes[name]
        if not node.held:
            continue
        for key, term in (node.parameters | node.buffers | node.attributes).items():
            for ref in within(graph, term):
                if type(ref) is TensorRef and graph.tensors[ref].block >= 0:
                    paths_by_block[graph.tensors[ref].block][ref] = f"{name}.{key}".lstrip(".")
    pairs = []
    for paths in paths_by_block.values():
        if len(paths) == 1:
            continue
        first, second, *_ = paths.values()
        if any(is_parameter(graph, ref) for ref in paths):
            with writing(first, remedy="Replace one of the two by a clone."):
                raise Unwritable(f"it shares its memory with {second!r}, but is another tensor")
        pairs.append((first, second))
    return pairs


# Parametrizations.


def parametrize(editor: ModuleEditor) -> None:
    """Apply torch's own parametrizations where no constructor has."""
    saved = _saved_parametrizations(editor.graph, editor.node)
    made = set()
    if nn.utils.parametrize.is_parametrized(editor.module):
        made = set(editor.table(CHILDREN)["parametrizations"])
    if made and (made - saved.keys() or "parametrizations" in (editor.node.deleted or ())):
        raise Unwritable("a parametrization that its constructor applies has been removed")
    for key, chain in saved.items():
        if key not in made:
            for node in chain:
                _apply_parametrization(editor, key, node)


def _saved_parametrizations(graph: Graph, node: NodeDescriptor) -> dict[str, list[NodeDescriptor]]:
    """Return the nodes that parametrize each of a module's tensors, in their order."""
    holder = children(node).get("parametrizations")
    if holder is None or graph.nodes[holder].cls.package != "torch":
        return {}
    saved = {}
    for key, name in children(graph.nodes[holder]).items():
        if graph.nodes[name].cls.endswith(".ParametrizationList"):
            saved[key] = [graph.nodes[each] for each in children(graph.nodes[name]).values()]
    return saved


def _apply_parametrization(editor: ModuleEditor, key: str, node: NodeDescriptor) -> None:
    # A tensor that has one parametrization already is a property.
    has_tensor = key in editor.table(PARAMETERS) or hasattr(type(editor.module), key)
    is_known = node.cls.module == parametrizations.__name__ and node.cls.qualname in _PARAMETRIZATIONS
    if not is_known or not has_tensor:
        raise Unwritable(f"its {key!r} is parametrized by {node.cls}")
    function, kept = _PARAMETRIZATIONS[node.cls.qualname]
    options = {"name": key} | {
        option: node.attributes[option] for option in kept if option in node.attributes
    }
    spelt = f"{editor.expressions.imports.module('torch.nn')}.utils.parametrizations.{function}"
    keywords = {option: literal(value) for option, value in options.items()}
    editor.script.add(call(spelt, editor.code, **keywords))
    editor.dry_run.run(getattr(parametrizations, function), editor.module, **options)


# Dtypes, shapes and ties.


def convert_branch(editor: ModuleEditor) -> None:
    """Give a whole branch its floating-point dtype, if it was saved with only one."""
    saved = set()
    for name in branch(editor.graph, [editor.name]):
        node = editor.graph.nodes[name]
        infos = [tensor_info(editor.graph, term) for term in (node.parameters | node.buffers).values()]
        saved |= {dtype_named(info.dtype) for info in infos if info}
    saved = {dtype for dtype in saved if dtype.is_floating_point or dtype.is_complex}
    if len(saved) != 1 or not editor.dry_run.can_call(editor.name, "_apply"):
        return
    dtype = saved.pop()
    made = [*nn.Module.parameters(editor.module), *nn.Module.buffers(editor.module)]
    if dtype.is_floating_point and any(each.is_floating_point() and each.dtype != dtype for each in made):
        editor.write_call("to", editor.expressions.torch(dtype_name(dtype)))
        editor.module.to(dtype)


def convert_parameters(editor: ModuleEditor) -> None:
    """Give all parameters of a branch the dtype in which most of its weights were saved. Buffers stay."""
    sizes: Counter[str] = Counter()
    for name in branch(editor.graph, [editor.name]):
        for term in editor.graph.nodes[name].parameters.values():
            if info := tensor_info(editor.graph, term):
                sizes[info.dtype] += math.prod(info.shape)
    usual = max(sizes, key=lambda dtype: sizes[dtype], default="float32")
    dtype = dtype_named(usual)
    parameters = list(nn.Module.parameters(editor.module))
    can_convert = dtype.is_floating_point and all(parameter.is_floating_point() for parameter in parameters)
    if can_convert and any(parameter.dtype != dtype for parameter in parameters):
        statement = f"parameter.data = parameter.data.to({editor.expressions.torch(usual)})"
        editor.script.add("for parameter in ", editor.code, ".parameters():\n    ", statement)
        for parameter in parameters:
            parameter.data = parameter.data.to(dtype)


def supply(editor: ModuleEditor) -> None:
    """Give a module its parameters and buffers, where its constructor has made none that will do."""
    for table, terms in ((PARAMETERS, editor.node.parameters), (BUFFERS, editor.node.buffers)):
        for key, term in terms.items():
            with writing(editor.name, key):
                _supply(editor, table, key, owned(editor.graph, term))
        editor.reorder(table, list(terms))
    for key in editor.node.buffers:
        if _is_persistent(editor, key) == (key in editor.table(NON_PERSISTENT)):
            _put(editor, BUFFERS, key, editor.member(BUFFERS, key), editor.table(BUFFERS)[key])


def _supply(editor: ModuleEditor, table: str, key: str, term: Term) -> None:
    held = editor.table(table)
    if term is None or key_of(term) in editor.dry_run.tensors:  # nothing, or a tie to an earlier tensor
        wanted = editor.dry_run.tensors.get(key_of(term))
        if key not in held or held[key] is not wanted:
            _put(editor, table, key, editor.expressions.code(term), wanted)
        return
    if not _will_do(editor, table, term, held.get(key)):
        _put(editor, table, key, editor.expressions.code(term, key), _placeholder(editor, table, term))

    tensor = held[key]
    code = editor.member(table, key)
    info = tensor_info(editor.graph, term)
    if info and tensor.dtype != dtype_named(info.dtype):
        editor.script.add(code, ".data = ", call((code, ".data.to"), editor.expressions.torch(info.dtype)))
        tensor.data = tensor.data.to(dtype_named(info.dtype))
    editor.dry_run.bind_tensor(term, tensor)
    editor.expressions.known[key_of(term)] = code
    if type(term) is not TensorRef:
        hooks.register_on_tensor(editor, code, TensorEntry(*entry_of(editor.graph, term)), tensor)


def _put(editor: ModuleEditor, table: str, key: str, code: Code, tensor: Tensor | None) -> None:
    if table == BUFFERS:
        editor.set_buffer(key, code, tensor, persistent=_is_persistent(editor, key))
    else:
        editor.set_member(table, key, code, tensor)


def _is_persistent(editor: ModuleEditor, key: str) -> bool:
    return key not in non_persistent_buffers(editor.graph, editor.node)


def _will_do(editor: ModuleEditor, table: str, term: Term, made: Any) -> bool:
    """Tell whether a constructor's tensor will be the saved one, once the state_dict is loaded."""
    dry_run = editor.dry_run
    if not isinstance(made, Tensor) or dry_run.is_bound(made):
        return False
    if key_of(term) in editor.expressions.beside_modules:  # the script has made that one already
        return False
    # A buffer that was computed from a stand-in is written out: BoTorch reads the old one while it loads.
    may_follow_stand_in = dry_run.used_stand_ins and table == BUFFERS and made.is_floating_point()
    if may_follow_stand_in or not editor.expressions.is_in_state_dict(term):
        return dry_run.matches(term, made)
    if not _is_of_saved_kind(editor, term, made):
        return False
    info = tensor_info(editor.graph, term)
    if info is None or nn.parameter.is_lazy(made):
        return True
    return made.shape == info.shape and made.is_floating_point() == dtype_named(info.dtype).is_floating_point


def _is_of_saved_kind(editor: ModuleEditor, term: Term, made: Tensor) -> bool:
    """Tell whether a tensor has the saved class, layout and attributes."""
    if type(term) is TensorRef:
        return type(made) is (nn.Parameter if is_parameter(editor.graph, term) else Tensor)
    saved = TensorEntry(*entry_of(editor.graph, term))
    layout, *_parts = saved.data
    cls = editor.dry_run.resolve(saved.cls) if saved.cls else Tensor
    if type(made) is not cls or layout != "strided":
        return False
    attributes = {key: value for key, value in vars(made).items() if not libraries.is_tensor_mark(key)}
    return editor.dry_run.matches(tensor_attributes(saved), attributes)


def _placeholder(editor: ModuleEditor, table: str, term: Term) -> Tensor:
    """Make the dry run's tensor for one that the script spells out. Its values do not matter."""
    info = tensor_info(editor.graph, term)
    if info is None:
        raise Unwritable("it is not a tensor")
    data = editor.dry_run.run(torch.zeros, info.shape, dtype=dtype_named(info.dtype))
    if table == PARAMETERS:
        return nn.Parameter(data, info.requires_grad)
    return data.requires_grad_(info.requires_grad)


# Whether parameters train.


class _Parameter(NamedTuple):
    key: str
    tensor: Tensor  # of the dry run
    trains: bool  # as it was saved

    @property
    def is_wrong(self) -> bool:
        return self.tensor.requires_grad != self.trains


def set_requires_grad(editors: list[ModuleEditor]) -> None:
    """Freeze and unlock the parameters of a branch, given parents first, as they were saved."""
    own = {editor.name: _parameters_of(editor) for editor in editors}
    for editor in editors:
        names = branch(editor.graph, [editor.name])
        _set_requires_grad_of_branch(editor, [parameter for name in names for parameter in own.get(name, ())])
    for editor in editors:
        for parameter in own[editor.name]:
            if parameter.is_wrong:
                code = editor.member(PARAMETERS, parameter.key)
                editor.script.add(code, ".requires_grad = ", literal(parameter.trains))
                parameter.tensor.requires_grad = parameter.trains


def _parameters_of(editor: ModuleEditor) -> list[_Parameter]:
    found = []
    for key, term in editor.node.parameters.items():
        if info := tensor_info(editor.graph, term):
            found.append(_Parameter(key, editor.table(PARAMETERS)[key], info.requires_grad))
    return found


def _set_requires_grad_of_branch(editor: ModuleEditor, parameters: list[_Parameter]) -> None:
    """Give all of a branch's parameters the setting that most of them need, if that saves statements."""
    training = sum(parameter.trains for parameter in parameters)
    frozen = len(parameters) - training
    trains = training > frozen
    if trains and not all(parameter.tensor.is_floating_point() for parameter in parameters):
        return
    left_wrong = min(training, frozen)
    if sum(parameter.is_wrong for parameter in parameters) > left_wrong + 1:
        editor.write_call("requires_grad_", literal(trains))
        for tensor in nn.Module.parameters(editor.module):
            tensor.requires_grad = trains
