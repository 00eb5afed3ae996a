"""What `load_into` returns."""

from dataclasses import dataclass, field

from graphser._terminal import printable


@dataclass(repr=False)
class LoadReport:
    """Which keys were loaded and which were not. Printed, it shows the shapes of the latter.

    Attributes:
        loaded: The model's keys that got their values from the file.
        missing: The model's keys that the file lacks.
        unexpected: The file's keys that the model lacks, after `prefixes`.
        mismatched: The keys that both have, but whose values do not fit, as with another shape.
        left: What the model keeps on purpose: a GP's data, what it has derived from them, and a
            constraint of another kind than the file's. These are no error, even with `strict`.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    _details: dict[str, str] = field(default_factory=dict)  # by key, for all but the loaded

    def __repr__(self) -> str:
        left = _list_keys(self, {"left": self.left})
        return "\n".join([f"{len(self.loaded)} loaded", *left, *list_differences(self)])


def list_differences(report: LoadReport, at_most: int | None = None) -> list[str]:
    """Return a line for each key that does not fit, or for so many of each kind, under headings."""
    kinds = {"missing": report.missing, "unexpected": report.unexpected, "mismatched": report.mismatched}
    return _list_keys(report, kinds, at_most)


def _list_keys(report: LoadReport, kinds: dict[str, list[str]], at_most: int | None = None) -> list[str]:
    lines = []
    for kind, keys in kinds.items():
        shown = keys[:at_most]
        if keys:
            lines.append(f"{len(keys)} {kind}:")
        lines += [printable(f"  {key}: {report._details.get(key, '')}") for key in shown]
        if len(shown) < len(keys):
            lines.append(f"  and {len(keys) - len(shown)} more")
    return lines
