"""`portable`: lets other tools pickle and copy a model. graphser itself unpickles nothing."""

from graphser.pickling.modules import portable

__all__ = ["portable"]
