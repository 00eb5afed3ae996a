"""Checkpoints that all ranks of `torch.distributed` write and read together.

See docs/reference/distributed.md.
"""

from graphser.distributed.loading import load
from graphser.distributed.saving import save

__all__ = ["load", "save"]
