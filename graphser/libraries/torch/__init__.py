"""torch: how to read constructor calls off its modules, and which state needs care."""

from graphser.libraries.torch import calls, optim, overrides, sharding, state, wrappers

__all__ = ["calls", "optim", "overrides", "sharding", "state", "wrappers"]
