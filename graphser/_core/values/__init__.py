"""The codecs: live values to terms and back. Each family has a module, with both directions side by side."""

from graphser._core.values import arrays, containers, functions, generators, hooks, objects, scalars, tensors

__all__ = ["arrays", "containers", "functions", "generators", "hooks", "objects", "scalars", "tensors"]
