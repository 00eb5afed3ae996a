"""The signature of a function or class. All of graphser reads signatures through here."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(thing: Callable[..., Any]) -> inspect.Signature:
    """Return what `inspect.signature` does, also if an annotation names what only a type checker imports.

    Since Python 3.14 annotations are evaluated when they are first read, which `inspect.signature` does.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(thing, annotation_format=Format.FORWARDREF)
    return inspect.signature(thing)
