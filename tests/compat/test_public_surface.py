"""What programs may rely on. A line of public_surface.txt is never changed or removed, only added to."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import graphser
from graphser.cli import commands

# Of these classes, only what is listed is public.
DATA = {
    "Graph": ["nodes", "metadata", "untrusted", "param_values", "to_networkx"],
    "NodeDescriptor": ["cls", "args", "kwargs", "origin"],
    "SplitDescriptor": ["cls", "args", "kwargs", "origin"],
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, thing):
    if not isinstance(thing, type):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        yield f"{name}: {thing.__base__.__name__}"
    else:
        if name not in DATA:
            yield name + signature(thing)
        fields = (
            [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for key in DATA.get(name) or [key for key in vars(thing) if not key.startswith("_")]:
            member = None if key in fields else getattr(thing, key)
            yield f"{name}.{key}" + (signature(member) if callable(member) else "")


def flags(name, parser):
    words = []
    for action in parser._actions[1:]:
        if isinstance(action, argparse._SubParsersAction):
            for command, sub in action.choices.items():
                yield from flags(f"{name} {command}", sub)
        else:
            words.append("/".join(action.option_strings) or action.dest.upper())
    yield from (f"{name} {word}" for word in words)


def surface():
    for name in graphser.__all__:
        yield from describe(name, getattr(graphser, name))
    for module in (graphser.distributed, graphser.lightning):
        for name in module.__all__:
            yield from describe(f"{module.__name__.partition('.')[2]}.{name}", getattr(module, name))
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers()
    for found in pkgutil.iter_modules(commands.__path__):
        if not found.name.startswith("_"):
            importlib.import_module(f"graphser.cli.commands.{found.name}").add_parser(subparsers)
    yield from flags("$ graphser", parser)


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()
