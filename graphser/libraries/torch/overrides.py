"""How `override=` reaches the arguments that a signature or an inferred call of torch.nn hides."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from graphser.errors import RestoreError, suggest
from graphser.rules import Call, overrides, replace_arguments, rules_for

_RECURRENT = ["input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional"]
# These constructors take `*args, **kwargs`. The order is that of their documented signatures.
_PARAMETERS: dict[Any, list[str]] = {
    nn.RNN: [*_RECURRENT[:3], "nonlinearity", *_RECURRENT[3:], "device", "dtype"],
    nn.LSTM: [*_RECURRENT, "proj_size", "device", "dtype"],
    nn.GRU: [*_RECURRENT, "device", "dtype"],
}


@overrides(*_PARAMETERS)
def name_recurrent_arguments(cls: Any, call: Call, changes: Mapping[str, Any]) -> Call | None:
    names = next((names for base, names in _PARAMETERS.items() if cls.__init__ is base.__init__), None)
    if names is None:  # a subclass with a constructor of its own
        return None
    for name in changes:
        if name not in names:
            raise RestoreError(f"override: {cls.__name__} takes no argument {name!r}. {suggest(name, names)}")
    return Call((), dict(zip(names, call.args)) | call.kwargs | dict(changes))


@overrides(nn.Transformer)
def spell_out_transformer(cls: type, call: Call, changes: Mapping[str, Any]) -> Call | None:
    """Pass the arguments that give the encoder and the decoder, if these are as the constructor makes them.

    The inferred call passes both ready-made, so that no other argument would bear on them.
    """
    if cls is not nn.Transformer or call.args:
        return None
    encoder = _stack_arguments(
        call.kwargs.get("custom_encoder"), nn.TransformerEncoder, nn.TransformerEncoderLayer
    )
    decoder = _stack_arguments(
        call.kwargs.get("custom_decoder"), nn.TransformerDecoder, nn.TransformerDecoderLayer
    )
    if encoder is None or decoder is None or encoder != decoder:
        _refuse_layer_arguments(call, changes)
        return None
    spelled_out = encoder | {
        "num_encoder_layers": call.kwargs["custom_encoder"].num_layers,
        "num_decoder_layers": call.kwargs["custom_decoder"].num_layers,
    }
    return replace_arguments(cls, Call((), spelled_out), changes)


def _stack_arguments(stack: Any, stack_class: Any, layer_class: Any) -> dict[str, Any] | None:
    """Return the arguments of a stack's layers, or None unless it is built as `nn.Transformer` builds one."""
    if type(stack) is not stack_class or type(stack.norm) is not nn.LayerNorm or not stack.layers:
        return None
    infer = rules_for(layer_class).infer
    call = infer(stack.layers[0]) if infer and type(stack.layers[0]) is layer_class else None
    return None if call is None else dict(zip(("d_model", "nhead"), call.args)) | call.kwargs


def _refuse_layer_arguments(call: Call, changes: Mapping[str, Any]) -> None:
    """With both stacks ready-made, these would change a label of the model and none of its layers."""
    arguments = call.kwargs | dict(changes)
    is_ready_made = all(arguments.get(key) is not None for key in ("custom_encoder", "custom_decoder"))
    if is_ready_made and (ignored := sorted(changes.keys() - {"custom_encoder", "custom_decoder"})):
        raise RestoreError(
            f"override: {', '.join(ignored)} would not reach the layers of this Transformer, whose encoder "
            'and decoder are custom. Override the layers themselves, with a key such as "*.layers.?".'
        )
