"""Live objects to a `Graph`. No constructor runs, and nothing in the model changes."""

from graphser.capture.walker import Walker, capture

__all__ = ["Walker", "capture"]
