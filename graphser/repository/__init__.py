"""Many models in one SQLite file. Only computing a key and building a model need torch."""

from graphser.repository.repository import Repository

__all__ = ["Repository"]
