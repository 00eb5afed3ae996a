"""The `example_inputs=` option."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from graphser.errors import RestoreError, suggest
from graphser.network.example_runs import as_arguments
from graphser.transforms.patterns import Index


def models_with_examples(
    index: Index, examples: Any, concerned: Callable[[nn.Module], bool]
) -> dict[str, tuple[nn.Module, Any]]:
    """Pair the outermost modules that hold a `concerned` one with their arguments. A dict chooses by name."""
    if isinstance(examples, Mapping):
        for name in examples:
            if not isinstance(index.named.get(name), nn.Module):
                raise RestoreError(f"example_inputs: {name!r} is no module. {suggest(name, index.modules)}")
        return {name: (index.named[name], as_arguments(inputs)) for name, inputs in examples.items()}
    return {
        name: (module, None if examples is None else as_arguments(examples))
        for name, module in index.modules.items()
        if (module is next(iter(index.modules.values())) or id(module) not in index.parents)
        and "#" not in name
        and any(map(concerned, module.modules()))
    }
