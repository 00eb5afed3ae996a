"""The warnings of a load: at most one about changed code, and one about `override=`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from graphser._core.registry import rules_for, version_of
from graphser._core.restore.audit import base_packages, packages_of_other_releases
from graphser._core.restore.construction import Construction, Findings, MemberOf
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path
from graphser._terminal import warn
from graphser.errors import Unresolved

_HOW_TO_RECORD = "build models inside `with graphser.GraphManager():`, or give classes @graphser.register"


def issue_warnings(plan: Plan, made: Construction) -> None:
    about_code = [
        *_about_members(plan, made.findings),
        *_about_releases(plan, made),
        *_about_rules(plan),
    ]
    about_override = list(_about_override(plan, made.findings))
    for sentences in (about_code, about_override):
        if sentences:
            warn(*sentences)


def _about_members(plan: Plan, findings: Findings) -> Iterator[str]:
    for name, error in findings.failures.items():
        yield (
            f"The constructor of {plan.graph.nodes[name].cls} failed for the node {name!r} with {error}, "
            "so it was assembled from its saved attributes instead."
        )
    if findings.added:
        yield (
            "The code now sets attributes that the file lacks, so the model has them from the constructor: "
            f"{_listed(plan, findings.added)}. Check the outputs: anything computed from weights has "
            "used their initial values. Saving the model again ends this warning."
        )
    if findings.discarded:
        yield (
            "A constructor made more than the file holds, although no change to its code was found. The "
            f"model is as it was saved, without these: {_listed(plan, findings.discarded)}. If it needs "
            "them, set them after loading."
        )
    if findings.lacking:
        yield (
            "The code sets attributes that the file lacks, and no constructor could supply them: "
            f"{_listed(plan, findings.lacking)}. Unless you had deleted them, set them after loading; or "
            f"build the model, and fill it with graphser.load_into. To avoid this, {_HOW_TO_RECORD}."
        )
    if findings.lacking_in_objects:
        yield (
            "The code now sets attributes on objects that the file holds without them: "
            f"{', '.join(findings.lacking_in_objects)}. Set them after loading."
        )
    if findings.left_over:
        yield (
            "The code no longer sets attributes that the file holds. The model keeps them, but may no "
            f"longer use them: {_listed(plan, findings.left_over)}. Check the outputs."
        )
    for name in findings.renumbered:
        yield (
            f"The constructor now makes more layers in {name!r}, and numbers them otherwise. "
            "It has the saved layers only."
        )
    for path, reason in findings.fallbacks.items():
        yield f"{path} has what the constructor now puts there, because: {reason}"


def _about_releases(plan: Plan, made: Construction) -> Iterator[str]:
    """Name the classes that came back without a constructor, under another release of their library."""
    packages = packages_of_other_releases(plan.graph)
    assembled = (
        {plan.class_of(name) for name in plan.held if name not in made.constructed} if packages else ()
    )
    for package in sorted(packages):
        classes = sorted({cls.__name__ for cls in assembled if package in base_packages(cls)})
        if classes:
            yield (
                f"The file was saved with {package} {plan.graph.versions[package]}, and this is "
                f"{version_of(package)}. {', '.join(classes)} came back without a constructor, "
                f"so may lack what is new. Check the outputs; to avoid this, {_HOW_TO_RECORD}."
            )


def _about_rules(plan: Plan) -> Iterator[str]:
    """Name the classes that were saved under a rule with an `after_load`, and have none in this process."""
    for name in sorted(name for name in plan.part.names if name in plan.graph.needed_rules):
        with contextlib.suppress(Unresolved):
            cls = plan.names.resolve(name)
            if isinstance(cls, type) and not rules_for(cls).needed_at_load:
                yield (
                    f"{name} was saved under the rule {plan.graph.needed_rules[name]}, which this process "
                    "has not added, so it lacks what after_load makes. Call add_rule before you load."
                )


def _about_override(plan: Plan, findings: Findings) -> Iterator[str]:
    for sentence in findings.without_effect:
        yield f"override: {sentence}"
    if findings.undecided:
        yield (
            "override: these differ in each run of their constructor, so they keep their saved values, "
            f"although the new arguments may bear on them: {_listed(plan, findings.undecided)}."
        )
    if findings.start_otherwise:
        yield (
            "override: the new arguments give these parameters other initial values, but they keep their "
            f"saved ones: {_listed(plan, findings.start_otherwise)}."
        )
    if findings.edits_undone:
        yield (
            "override: these were replaced or resized after construction, and are now as the constructor "
            f"makes them: {', '.join(findings.edits_undone)}."
        )
    if findings.initialised:
        paths = ", ".join(findings.initialised)
        yield f"override: no saved values fit these, so they are newly initialised: {paths}."


def _listed(plan: Plan, found: list[MemberOf]) -> str:
    """List members by path. Of those with one name in nodes of one class, only the first is spelled out."""
    alike = defaultdict(list)
    for node, member in found:
        alike[plan.graph.nodes[node].cls, member].append(join_path(node, member))
    return ", ".join(
        first + (f" (and {len(rest)} like it)" if rest else "") for first, *rest in alike.values()
    )
