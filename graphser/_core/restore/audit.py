"""Step 1 of a load: check the options and the file's names, find the classes, and see which have changed."""

import dataclasses

from torch import nn
from torch.optim import Optimizer

from graphser._core.code.packages import stock_packages
from graphser._core.registry import package_of, version_of
from graphser._core.restore.plan import Plan, node_class
from graphser._core.tensors.placement import placement
from graphser._core.trust.resolver import Resolver
from graphser.errors import RestoreError, Unresolved
from graphser.graph import Graph, Name, parts
from graphser.options import LoadOptions


def audit(graph: Graph, options: LoadOptions) -> Plan:
    """Plan a load. Nothing is imported unless every name is trusted, and nothing is called."""
    names = Resolver(options.get("trust"), options.get("rename"), graph.live)
    where = placement(options.get("device"), options.get("dtype"), options.get("mmap", False))
    graph = _verified_as_asked(graph, options.get("verify"))
    only = options.get("only")
    part = parts.select(graph, only)
    names.audit(graph, part)

    prefix = ""
    root_node = None
    if only is not None and not isinstance(only, list | tuple):
        if only in parts.entries(graph):
            prefix = str(only)
        else:
            root_node = part.root.target_id
    held = [name for name in part.nodes if graph.nodes[name].held]
    classes = _find_classes(graph, held, names)
    overrides = {}
    if (override := options.get("override")) is not None:
        from graphser._core.restore.override_keys import overrides_by_node  # late, since few loads need it

        overrides = overrides_by_node(override, graph, part.nodes, classes, prefix, root_node)
    return Plan(
        graph=graph,
        part=part,
        prefix=prefix,
        root_node=root_node,
        held=held,
        names=names,
        classes=classes,
        changed_classes=frozenset(
            name for name, cls in classes.items() if _has_changed(graph, names, name, cls)
        ),
        upgraded_classes=_upgraded(graph, names, classes),
        placement=where,
        overrides=overrides,
    )


def _verified_as_asked(graph: Graph, verify: object) -> Graph:
    """Return the graph with a source that follows the option `verify`."""
    if verify is None:
        return graph
    if not isinstance(verify, bool):
        raise RestoreError(f"verify takes True, False or None, not {verify!r}.")
    return dataclasses.replace(graph, source=graph.source.verifying(verify))


def _find_classes(graph: Graph, nodes: list[str], names: Resolver) -> dict[Name, type]:
    """Resolve the classes of these nodes. One error lists all that are missing."""
    classes = {}
    problems = []
    for name in dict.fromkeys(graph.nodes[node].cls for node in nodes):
        try:
            classes[name] = node_class(names, name)
        except Unresolved as error:
            problems.append(str(error))
    if problems:
        raise RestoreError("\n".join(problems))
    return classes


def _has_changed(graph: Graph, names: Resolver, name: Name, cls: type) -> bool:
    """Compare a class with its fingerprint. If the file has none, it counts as changed."""
    if names.is_stock(name) or names.is_live(name):
        return False
    from graphser._core.code.fingerprint import fingerprint_of  # late, since stock classes have none

    saved = graph.fingerprints.get(name)
    return saved is None or saved.digest != fingerprint_of(cls).digest


def _upgraded(graph: Graph, names: Resolver, classes: dict[Name, type]) -> frozenset[Name]:
    """Find the classes whose stock code is of another release, or of another class after `rename=`."""
    upgraded = set()
    other_releases = packages_of_other_releases(graph)
    for name, cls in classes.items():
        is_other_stock_class = names.is_stock(name) and (
            names.renamed(name) != name or name.package not in graph.versions
        )
        has_upgraded_base = other_releases and other_releases & stock_packages(cls) & base_packages(cls)
        if is_other_stock_class or has_upgraded_base:
            upgraded.add(name)
    return frozenset(upgraded)


def packages_of_other_releases(graph: Graph) -> set[str]:
    return {package for package, version in graph.versions.items() if version != version_of(package)}


def base_packages(cls: type) -> set[str]:
    """Return the packages of a class and its bases. What `nn.Module` itself sets, any load supplies."""
    if cls is nn.Module:
        return {"torch"}
    return {package_of(base) for base in cls.__mro__ if base not in (nn.Module, Optimizer)}
