"""Another name for `graphser.rules`, which programs may import."""

from graphser.rules import *  # noqa: F403
from graphser.rules import __all__ as __all__
