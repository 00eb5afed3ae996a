"""Models whose data flow is data: wired by hand, or traced from a model's `forward`."""

from graphser.network.network import Network
from graphser.network.tracing import trace

__all__ = ["Network", "trace"]
