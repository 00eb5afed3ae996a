"""What the writer knows about particular libraries. It goes by names, so that it imports none of them."""

import dataclasses
from typing import Any

from graphser._core import Call, package_of
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, Term
from graphser.graph.entries import entry_of
from graphser.views import summary
from graphser.views.code.errors import Unwritable
from graphser.views.reading import children, is_object_of, mapping

_TRANSFORMERS_CONFIG = "transformers.configuration_utils.PreTrainedConfig"
_PEFT_MODEL = "peft.peft_model.PeftModel"
_CONDITIONING = "graphser.libraries.gpytorch.conditioning.Conditioning"
_POSITIVE = "gpytorch.constraints.constraints.Positive"

# What transformers notes on a model as it is used, and a new model does without.
LEFT_OUT_ATTRIBUTES = (
    "_weight_conversions",  # how `from_pretrained` renamed the keys of its checkpoint
    "_output_capturing_hooks_installed",  # by the first `output_hidden_states=True`; they are left out too
)
_OUTPUT_HOOKS_MODULE = "transformers.utils.output_capturing"
# A model that skipped its constructor needs this call, or `output_hidden_states=True` gives nothing.
REGISTER_OUTPUTS = Name("graphser.libraries.transformers", "register_outputs")


def is_tensor_mark(key: Any) -> bool:
    """Tell whether a tensor's attribute only records that it was compiled, or loaded by `from_pretrained`."""
    return str(key).startswith("_dynamo_") or key == "_is_hf_initialized"


def _inherits(cls: type, name: str) -> bool:
    return any(f"{base.__module__}.{base.__qualname__}" == name for base in cls.__mro__)


# transformers and PEFT.


def is_config_class(cls: Any) -> bool:
    """Tell whether a class holds a model's settings, and takes each of them as a keyword."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return False
    return _inherits(cls, _TRANSFORMERS_CONFIG) or package_of(cls) == "peft"


def is_transformers_model(node: NodeDescriptor) -> bool:
    """Tell a `PreTrainedModel` by what its constructor sets, since its class may not be imported."""
    return node.attributes.keys() >= {"config", "name_or_path", "loss_type"}


def is_output_hook(graph: Graph, hook: Term) -> bool:
    """Tell whether a hook collects hidden states or attentions. transformers adds it again when needed."""
    match entry_of(graph, hook):
        case ("inner", Name() as name, *_):
            module = graph.live[name].__module__ if name in graph.live else name.module
            return module == _OUTPUT_HOOKS_MODULE
    return False


def peft_call(graph: Graph, node: NodeDescriptor, cls: type) -> Call | None:
    """Return the call that gives a `PeftModel` its first adapter, or None for any other module.

    It is a guess, which does no harm: what the constructor makes is compared with what was saved.
    """
    if not _inherits(cls, _PEFT_MODEL) or "base_model" not in children(node):
        return None
    tuner = graph.nodes[children(node)["base_model"]]
    configs = mapping(graph, tuner.attributes.get("peft_config"))
    base = children(tuner).get("model")
    # Only a base that is made from a config starts without the adapters that the saved one has.
    if not configs or base is None or not is_transformers_model(graph.nodes[base]):
        return None
    adapter, config = next(iter(configs.items()))
    return Call((NodePointer(base), config), {} if adapter == "default" else {"adapter_name": adapter})


# Lightning.


def has_implied_dtype(node: NodeDescriptor) -> bool:
    """Tell whether a node is a `LightningModule` whose `_dtype` was left out, being that of its weights."""
    return "_automatic_optimization" in node.attributes and node.attributes.get("_dtype", "absent") is None


# GPyTorch.


def is_default_constraint(graph: Graph, cls: type, key: str, term: Term) -> bool:
    """Tell whether an argument only spells out the `Positive()` that a stock kernel makes by itself."""
    is_constraint = cls.__module__.startswith("gpytorch.kernels.") and key.endswith("_constraint")
    if not is_constraint or type(term) is not NodePointer:
        return False
    node = graph.nodes[term.target_id]
    if node.cls != _POSITIVE or node.args or node.kwargs.keys() - {"transform"}:
        return False
    if "transform" not in node.kwargs:
        return True
    transform = node.kwargs["transform"]
    if type(transform) is not NodePointer:
        return False
    return summary.call_text(graph, graph.nodes[transform.target_id]) == "Softplus()"


def without_conditioning(graph: Graph, term: Term) -> Term:
    """Put None in place of a GP's stored factors if it computes them again, and else refuse them."""
    if not is_object_of(graph, term, _CONDITIONING):
        return term
    if mapping(graph, term).get("has_own_noise"):
        raise Unwritable("the GP is conditioned on observations with a noise of their own")
    return None
