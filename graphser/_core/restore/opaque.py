"""Completes a module that its own pickle methods have made, from a state that does not show its members.

Such methods tend to keep only the values of a `state_dict`. So the node also has the module's tensors by
their paths, and says which of its layers were in eval mode.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphser._core.values.decoder import Decoder
from graphser.graph import NodeDescriptor, TensorRef, Term
from graphser.graph.descriptors import IN_EVAL_MODE
from graphser.graph.graph import owned


def complete_opaque(module: Any, node: NodeDescriptor, decoder: Decoder) -> None:
    """Give a module's tensors their saved values, dtypes and flags, and its layers their modes."""
    if not isinstance(module, nn.Module):
        return
    placement = decoder.tensors.placement
    if placement.moves:
        module.to(placement.device, placement.dtype)
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    for path, term in (node.parameters | node.buffers).items():
        if path in own:
            _adopt(own[path], owned(decoder.graph, term), decoder)
    in_eval_mode = set(node.attributes.get(IN_EVAL_MODE, ()))
    for path, layer in module.named_modules():
        layer.training = path not in in_eval_mode


def _adopt(own: Tensor, ref: Term, decoder: Decoder) -> None:
    """Make the module's own tensor the saved one, so that an optimizer in the file trains this module."""
    decoded: dict[int, Any] = decoder.tensors.made if type(ref) is TensorRef else decoder.memo
    is_in_use = ref in decoded
    saved = decoder.decode(ref)
    if saved is own or type(saved) is not type(own) or nn.parameter.is_lazy(own) or saved.shape != own.shape:
        return
    if (saved.dtype, saved.device) == (own.dtype, own.device):
        with torch.no_grad():
            own.copy_(saved)  # in place, since the module may hold views of it
    else:
        own.data = saved.data
    if own.is_leaf:
        own.requires_grad_(saved.requires_grad)
    if not is_in_use:
        decoded[ref] = own
