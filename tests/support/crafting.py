"""Makes files that `save` would never write, with correct checksums, and tries them under caps."""

import io
import json
import resource
import signal
import time
import warnings

import msgpack
import torch

import graphser
from graphser._core.storage import header
from graphser.graph import Name, NodeDescriptor, NodePointer, TensorRef, TensorSpec, ValueRef, View


def named(thing):
    return Name(thing.__module__, thing.__qualname__) if callable(thing) else Name(*thing.split(":"))


class Craft:
    """A graph that starts as a saved object, by default one tensor of four floats, and is then edited."""

    def __init__(self, obj=None):
        self.graph = graphser.inspect(io.BytesIO(graphser.dumps(torch.ones(4) if obj is None else obj)))

    def value(self, *entry):
        self.graph.values.append(entry)
        return ValueRef(len(self.graph.values) - 1)

    def dict(self, **items):
        return self.value("dict", *[term for pair in items.items() for term in pair])

    def call(self, function, *args, state=None):
        return self.value("call", named(function), args, state, (), ())

    def object(self, cls, state):
        return self.value("object", named(cls), (), state, (), ())

    def partial(self, function, *args):
        return self.value("partial", function, args, (), None, ())

    def range(self, length):
        return self.value("range", 0, length, 1)

    def doubling(self, kind, levels=60):
        term = 1
        for _ in range(levels):
            term = self.value(kind, term, term)
        return term

    def tensor(self, shape, stride=None, *, block=0, dtype="float32", flags=0, offset=0):
        """Without strides, one stored element is expanded to the shape."""
        view = View(dtype, shape, stride or (0,) * len(shape), offset)
        self.graph.tensors.append(TensorSpec(block, flags, view))
        return TensorRef(len(self.graph.tensors) - 1)

    def node(self, cls, *args, origin="inferred", fields=None, **kwargs):
        name = f"n{len(self.graph.nodes)}"
        self.graph.nodes[name] = NodeDescriptor(named(cls), args, kwargs, origin, **fields or {})
        return NodePointer(name)

    def holder(self, **attributes):
        return self.node(torch.nn.Module, origin="assembled", fields={"attributes": attributes})

    def file(self, root=None):
        if root is not None:
            self.graph.root = root
        return graphser.dumps(self.graph)


def packed_graph(data):
    return _parsed(data).graph


def fields_of(data):
    """The graph of a file as msgpack decodes it."""
    return msgpack.unpackb(packed_graph(data), strict_map_key=False)


def with_graph(data, packed):
    """The same file with other bytes for its graph, and the checksum of the new header."""
    parsed, size = _parsed(data), int.from_bytes(data[:8], "little")
    table = header.table(parsed.blocks, header.layout(parsed.blocks))
    return header.render(packed, table, parsed.checksums) + data[8 + size :]


def _parsed(data):
    return header.parse(data[8 : 8 + int.from_bytes(data[:8], "little")], "The file")


class Timeout(BaseException):
    pass


def cap_memory(more):
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + more
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def attempt(action, seconds):
    """Tell how an action ends within some CPU time. Running into the cap on memory is not a refusal."""

    def interrupt(*_):
        raise Timeout

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        outcome, trail = "ok", [str(warning.message) for warning in caught]
    except (Exception, Timeout) as error:
        outcome = "refused" if isinstance(error, graphser.GraphserError) else "failed"
        outcome, trail = f"{outcome}: {type(error).__name__}: {str(error)[:300]}", []
        while error:
            trail.append(f"{type(error).__name__} {str(error)[:300]}")
            error = error.__cause__
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    exhausted = [text for text in trail if "MemoryError" in text or "can't allocate" in text]
    return f"out of memory: {exhausted[0][:300]}" if exhausted else outcome


def report(actions, seconds):
    """Run actions by name, and print a line of JSON for each as soon as it ends."""
    for name, action in actions:
        start = time.process_time()
        print(json.dumps([name, attempt(action, seconds), round(time.process_time() - start, 2)]), flush=True)
