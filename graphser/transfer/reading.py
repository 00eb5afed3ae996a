"""`state_dict`: the weights of a file, without its model."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from graphser._core import Location
from graphser._terminal import warn
from graphser.graph import Graph
from graphser.transfer.finding import find_weights
from graphser.transfer.sources import open_contents
from graphser.transfer.stored import Unreadable, read_plain_tensors


def state_dict(source: Location | Graph, *, only: Hashable | None = None) -> dict[str, Any]:
    """Read the keys and tensors that the saved model's `state_dict()` gave.

    No model is built, so nothing needs trust. In another tool's checkpoint the weights may be nested, as
    under "state_dict" or "model", and a `module.` or `_orig_mod.` that all keys share is dropped.

    Args:
        source: A graphser, safetensors or `torch.save` file, as a path, a URL or a binary file; a Hugging
            Face folder; or a `Graph`. A `torch.save` file is read with `weights_only=True`.
        only: The entry or node to read, such as "ema" or "model.encoder". The keys then start from there.

    Returns:
        The tensors by key, on the CPU. Tied weights appear under each of their keys.

    Raises:
        FormatError: The source is missing or damaged, or is a pickle of more than weights.
        RestoreError: It holds no weights, or several sets that could be meant.

    Warns:
        UserWarning: If a value is left out since it would need trust, as extra state of your own class does.

    Example:
        >>> model.load_state_dict(graphser.state_dict("old.pt"))
    """
    result: OrderedDict[str, Any] = OrderedDict()
    with open_contents(source) as contents:
        weights = find_weights(contents, only)
        if contents.graph is None:
            weights = weights.unwrapped()
        tensors = read_plain_tensors(weights.values)
        for key, stored in weights.values.items():
            try:
                result[key] = tensors[key] if key in tensors else stored.read()
            except Unreadable as reason:
                warn(f"{key!r} is left out: it is {reason}. Use graphser.load.")
    if weights.metadata:  # by which `load_state_dict` tells an old layout from a new
        vars(result)["_metadata"] = weights.metadata
    return result
