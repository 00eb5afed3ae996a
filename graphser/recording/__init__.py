"""The public home of `register`, the decorator that records a class's constructor calls."""

from graphser.recording.watching import register

__all__ = ["register"]
