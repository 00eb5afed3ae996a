"""GPyTorch: how to read constructor calls off its modules, and which state needs care."""

from graphser.libraries.gpytorch import calls, state

__all__ = ["calls", "state"]
