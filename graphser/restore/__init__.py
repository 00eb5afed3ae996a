"""A `Graph` to live objects: audit, construct, lay the saved state over, bind the values."""

from graphser.restore.building import Restored, restore
from graphser.restore.resolver import Resolver

__all__ = ["Resolver", "Restored", "restore"]
