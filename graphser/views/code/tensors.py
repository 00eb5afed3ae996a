"""Statements about parameters and buffers: their dtypes, shapes and ties, and whether they train."""

from typing import Any

import torch
from torch import Tensor, nn

from graphser._core import NON_PERSISTENT, dtype_named
from graphser.graph import TensorRef, Term
from graphser.graph.blocks import PARAMETER
from graphser.graph.entries import TensorEntry, entry_of
from graphser.graph.graph import owned, tensor_info, within
from graphser.views.code import settings
from graphser.views.code.script import Unwritable, call, literal, quoted
from graphser.views.code.simulation import identity
from graphser.views.code.values import own_attributes
from graphser.views.code.writer_state import WriterState


def refuse_overlaps(writer: WriterState) -> None:
    """A parameter that is a view of another tensor would come apart from it."""
    graph = writer.graph
    users: dict[int, dict[int, str]] = {}
    for name, node in graph.nodes.items():
        for key, term in {**node.parameters, **node.buffers, **node.attributes}.items() if node.held else ():
            for ref in within(graph, term):
                if type(ref) is TensorRef and graph.tensors[ref].block >= 0:
                    users.setdefault(graph.tensors[ref].block, {})[ref] = f"{name}.{key}".lstrip(".")
    for paths in users.values():
        if len(paths) > 1 and any(graph.tensors[ref].flags & PARAMETER for ref in paths):
            first, second, *_ = paths.values()
            with writer.at(first):
                raise Unwritable(f"it shares its memory with {second!r}, but is another tensor")


def convert(writer: WriterState, name: str) -> None:
    """Give a whole branch its dtype, if it has only one."""
    place = writer.places[name]
    branch = [writer.nodes[each] for each in settings.branch(writer, name)]
    terms = [term for node in branch for term in (*node.parameters.values(), *node.buffers.values())]
    saved = {dtype_named(info.dtype) for term in terms if (info := tensor_info(writer.graph, term))}
    saved = {dtype for dtype in saved if dtype.is_floating_point or dtype.is_complex}
    if len(saved) == 1 and settings.is_predictable(writer, name, "_apply"):
        dtype = saved.pop()
        made = [*nn.Module.parameters(place.draft), *nn.Module.buffers(place.draft)]
        if dtype.is_floating_point and any(t.is_floating_point() and t.dtype != dtype for t in made):
            place.call("to", writer.values.torch(str(dtype).removeprefix("torch.")))
            place.draft.to(dtype)


def supply(writer: WriterState, name: str) -> None:
    node, place = writer.nodes[name], writer.places[name]
    for table, terms in (("_parameters", node.parameters), ("_buffers", node.buffers)):
        for key, term in terms.items():
            with writer.at(name, key):
                _supply(writer, name, table, key, owned(writer.graph, term))
        place.order(table, list(terms))
    _kind, *hidden = entry_of(writer.graph, node.attributes.get(NON_PERSISTENT))
    for key in node.buffers:
        if (key in hidden) != (key in vars(place.draft)[NON_PERSISTENT]):
            buffer = place.member("_buffers", key)
            place.call("register_buffer", quoted(key), buffer, persistent=literal(key not in hidden))


def _supply(writer: WriterState, name: str, table: str, key: str, term: Term) -> None:
    place, simulation, values = writer.places[name], writer.simulation, writer.values
    held = vars(place.draft)[table]
    if term is None:
        if key not in held or held[key] is not None:
            place.set(table, key, "None", None)
        return
    if identity(term) in simulation.tensors:
        if held.get(key) is not simulation.tensors[identity(term)]:
            place.set(table, key, values.code(term), simulation.tensors[identity(term)])
        return
    if not _fits(writer, name, key, term, held.get(key)):
        code = values.code(term, key)
        place.set(table, key, code, _placeholder(writer, term))
    member, info = place.member(table, key), tensor_info(writer.graph, term)
    if info and held[key].dtype != dtype_named(info.dtype):
        writer.script.add(member, ".data = ", call((member, ".data.to"), values.torch(info.dtype)))
        held[key].data = held[key].data.to(dtype_named(info.dtype))
    simulation.bind_tensor(term, held[key])
    values.known[identity(term)] = member
    if type(term) is not TensorRef:
        tensor = TensorEntry(*entry_of(writer.graph, term))
        for method, stored, present in (
            ("register_hook", tensor.backward_hooks, held[key]._backward_hooks),
            (
                "register_post_accumulate_grad_hook",
                tensor.accumulate_hooks,
                held[key]._post_accumulate_grad_hooks,
            ),
        ):
            for _, hook in settings.missing_hooks(writer, stored, present):
                writer.script.add(call((member, ".", method), values.code(hook)))


def _fits(writer: WriterState, name: str, key: str, term: Term, made: Any) -> bool:
    """Tell whether a constructor's tensor will do, once the state_dict is loaded."""
    graph, simulation = writer.graph, writer.simulation
    if not isinstance(made, Tensor) or id(made) in simulation.claimed:
        return False
    # A buffer that was computed from a stand-in is written out: BoTorch reads the old one while it loads.
    suspect = simulation.used_stand_ins and key in writer.nodes[name].buffers and made.is_floating_point()
    if suspect or not simulation.in_state_dict(term):
        return simulation.matches(term, made)
    if type(term) is TensorRef:
        cls = nn.Parameter if graph.tensors[term].flags & PARAMETER else Tensor
    else:
        tensor = TensorEntry(*entry_of(graph, term))
        cls = simulation.find(tensor.cls) if tensor.cls else Tensor
        layout, *_ = tensor.data
        made_attributes = sum(vars(made).items(), ())
        if layout != "strided" or not simulation.matches(own_attributes(tensor.attributes), made_attributes):
            return False
    info = tensor_info(graph, term)
    if type(made) is not cls or info is None or nn.parameter.is_lazy(made):
        return type(made) is cls
    return made.shape == info.shape and made.is_floating_point() == dtype_named(info.dtype).is_floating_point


def _placeholder(writer: WriterState, term: Term) -> Tensor:
    dtype, shape, trains = tensor_info(writer.graph, term) or ("", (), False)
    data = writer.simulation.run(torch.zeros, shape, dtype=dtype_named(dtype))
    is_parameter = type(term) is not TensorRef or writer.graph.tensors[term].flags & PARAMETER
    return nn.Parameter(data, trains) if is_parameter else data.requires_grad_(trains)


def freeze(writer: WriterState, name: str) -> None:
    place = writer.places[name]

    def wrong(name: str) -> dict[str, bool]:
        made = writer.simulation.modules[name]._parameters
        infos = {key: tensor_info(writer.graph, term) for key, term in writer.nodes[name].parameters.items()}
        return {
            k: i.requires_grad for k, i in infos.items() if i and i.requires_grad != made[k].requires_grad
        }

    branch = settings.branch(writer, name)
    counts = [tensor_info(writer.graph, t) for each in branch for t in writer.nodes[each].parameters.values()]
    if (
        not any(info and info.requires_grad for info in counts)
        and sum(len(wrong(each)) for each in branch) > 1
    ):
        place.call("requires_grad_", "False")
        for parameter in nn.Module.parameters(place.draft):
            parameter.requires_grad = False
    for key, trains in wrong(name).items():
        writer.script.add(place.member("_parameters", key), f".requires_grad = {trains}")
        place.draft._parameters[key].requires_grad = trains
