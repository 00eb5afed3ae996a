"""torch: how to read constructor calls off its modules, and which state needs care."""

from graphser.libraries.torch import (
    calls,
    devices,
    fx,
    mixed_precision,
    optim,
    overrides,
    quantized,
    sharding,
    state,
    wrappers,
)

__all__ = [
    "calls",
    "devices",
    "fx",
    "mixed_precision",
    "optim",
    "overrides",
    "quantized",
    "sharding",
    "state",
    "wrappers",
]
