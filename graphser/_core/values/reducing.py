"""Asks an object what pickle would store for it."""

import contextlib
import copyreg
import functools
import io
import pickletools
import threading
import types
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from graphser._core.registry import dotted_name, rules_for
from graphser._core.state import objects_in
from graphser._core.trust.table import is_stock_class
from graphser._core.undo import Undo
from graphser._core.values.edits import Edits
from graphser.errors import Unstorable

WITH_ITEMS = dict, list, set  # a module that is one of these too has more to it than its attributes

_PROTOCOL = 4
_PICKLE_METHODS = (
    "__reduce_ex__",
    "__reduce__",
    "__getnewargs_ex__",
    "__getnewargs__",
    "__getstate__",
    "__setstate__",
)


class Reduction(NamedTuple):
    """What `__reduce__` returns."""

    builder: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    items: Iterable[Any] | None = None
    pairs: Iterable[tuple[Any, Any]] | None = None
    state_setter: Callable[[Any, Any], None] | None = None


class Creation(NamedTuple):
    """How the object of a `Reduction` is made. The kinds are those of an `ObjectEntry`."""

    kind: str
    builder: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class _ThisThread(threading.local):
    asked: tuple[int, ...] = ()  # the ids of the objects whose pickle methods are running


_thread = _ThisThread()


class _AskedAgain(BaseException):
    """An object's pickle method saves that object with graphser. No `except Exception` may catch this."""


def own_pickle_methods(cls: type) -> set[str]:
    """Name the pickle methods of a class that graphser obeys.

    Those of the default table are left out, and those that a library's rules replace: the attributes say
    more than they do. A function given to `copyreg.pickle` counts as `__reduce_ex__`, and so does the one
    that a module inherits if it has items.
    """
    found = {"__reduce_ex__"} if cls in copyreg.dispatch_table else set()
    if is_stock_class(cls):  # and so are its bases, in all but name
        return found
    if issubclass(cls, nn.Module) and issubclass(cls, WITH_ITEMS):
        found.add("__reduce_ex__")
    replaced = rules_for(cls).replaced_pickling
    remaining = set(_PICKLE_METHODS)
    for base in cls.__mro__[:-1]:
        defined = remaining.intersection(vars(base))
        remaining -= defined
        if defined and base not in replaced and not is_stock_class(base):
            found |= defined
    return found


def reduction_of(obj: Any, edits: Edits) -> Reduction | str:
    """Return what pickle would be told of an object: a `Reduction`, or the name of a global."""
    cls: Any = type(obj)
    # On the class, since `portable` puts a `__reduce_ex__` of its own on an instance.
    reduce = copyreg.dispatch_table.get(cls) or (lambda obj: cls.__reduce_ex__(obj, _PROTOCOL))
    if isinstance(obj, functools.partial):
        vars(obj)  # it gives None for its dict until that is first looked at, and the bytes must not vary
    answer = ask(obj, reduce, edits)
    if isinstance(answer, str):
        return answer
    if type(answer) is not tuple or not 2 <= len(answer) <= len(Reduction._fields):
        raise Unstorable(f"the __reduce__ of {dotted_name(cls)} gives what pickle would not take either")
    return Reduction(*answer)


def ask(obj: Any, method: Callable[[Any], Any], edits: Edits) -> Any:
    """Call one of an object's pickle methods. Refuse if it raises, or if its answer holds a pickle."""
    cls = type(obj)
    if id(obj) in _thread.asked:
        raise _AskedAgain
    methods = [getattr(cls, name, None) for name in _PICKLE_METHODS]
    runs_python = types.FunctionType in map(type, methods) or cls in copyreg.dispatch_table
    try:
        with Undo() as undo, edits.watching(obj) if runs_python else contextlib.nullcontext():
            undo.patch(vars(_thread), "asked", (*_thread.asked, id(obj)))
            answer = method(obj)
            if runs_python:
                _refuse_pickles(obj, answer)
    except Unstorable:
        raise
    except _AskedAgain:
        raise Unstorable(f"a {dotted_name(cls)} saves itself with graphser when it is pickled") from None
    except Exception as error:
        only_says_no = isinstance(error, TypeError)  # "cannot pickle"
        why = "" if only_says_no else f": {error}".rstrip(".")
        raise Unstorable(f"a {dotted_name(cls)} has no state that can be stored{why}") from error
    return answer


def _refuse_pickles(obj: Any, answer: Any) -> None:
    """Refuse an answer with a pickle that was made for it, since a load would then unpickle that."""
    buffers = [each for each in objects_in(answer) if isinstance(each, bytes | bytearray | io.BytesIO)]
    if not buffers:
        return
    held = set(map(id, objects_in(getattr(obj, "__dict__", {}))))
    for buffer in buffers:
        data = buffer.getvalue() if isinstance(buffer, io.BytesIO) else buffer
        if id(buffer) not in held and _is_pickle(data):
            raise Unstorable(
                f"the state of a {dotted_name(type(obj))} holds a pickle or TorchScript, which a file never "
                "does. Save its parts instead, or add a rule for it with graphser.rules",
                skippable=False,
            )


def _is_pickle(data: bytes | bytearray) -> bool:
    """Tell whether bytes are a pickle, or an archive with one, as `torch.save` and TorchScript write."""
    try:
        if data.startswith(b"PK\x03\x04"):
            return any(name.endswith(".pkl") for name in zipfile.ZipFile(io.BytesIO(data)).namelist())
        opcodes = [opcode.name for opcode, _, _ in pickletools.genops(data)]  # parses, and runs nothing
    except (ValueError, OverflowError, MemoryError, zipfile.BadZipFile):
        return False
    # Numbers as raw bytes may start like a tiny pickle, but hardly name a protocol or a class.
    names_protocol = opcodes[0] == "PROTO" and data[1] <= 5 and len(opcodes) > 2
    return names_protocol or ("GLOBAL" in opcodes and data.endswith(b"."))


def creation_of(reduction: Reduction) -> Creation:
    """Express a reduction's call by a class or function that can be named.

    copyreg's helpers only call `cls.__new__`, so the class is named in their place. They could make an
    instance of anything, and so could never be trusted.
    """
    builder = reduction.builder
    args = tuple(reduction.args)
    keywords: dict[str, Any] = {}
    if type(builder) is functools.partial:
        args = builder.args + args
        keywords = builder.keywords
        builder = builder.func

    helpers: Any = copyreg
    if builder is helpers._reconstructor and args[1] is object:  # what `object.__reduce__` gives
        return Creation("object", args[0], (), {})
    if builder is helpers.__newobj__:
        return Creation("new" if args[1:] else "object", args[0], args[1:], {})
    if builder is helpers.__newobj_ex__:
        cls, args, keywords = args
        return Creation("new" if args or keywords else "object", cls, args, keywords)

    owner = getattr(builder, "__self__", None)
    if isinstance(builder, types.MethodType):
        return Creation("call", builder.__func__, (owner, *args), keywords)
    if isinstance(builder, types.BuiltinMethodType) and isinstance(owner, type):  # a class method in C
        method = vars(owner).get(builder.__name__)
        if isinstance(method, types.ClassMethodDescriptorType):
            return Creation("call", method, (owner, *args), keywords)
    return Creation("call", builder, args, keywords)
