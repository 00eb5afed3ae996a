"""Watches constructors, so that a module can be saved with the arguments it really got."""

from graphser.recording.watching import register

__all__ = ["register"]
