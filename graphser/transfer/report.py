"""Reports which keys `load_into` has loaded, as text and in a notebook."""

from dataclasses import dataclass, field

from graphser._notebook import folded_html, table_html, text_html
from graphser._terminal import printable

_LONGEST_OPEN_TABLE = 20  # rows, in a notebook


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

    def _repr_html_(self) -> str:
        """Show a table for each kind of key. The loaded ones, and any long table, open on a click."""
        kinds = {"loaded": self.loaded, "left": self.left, **_differing_keys(self)}
        counts = [f"{len(keys)} {kind}" for kind, keys in kinds.items() if keys or kind == "loaded"]
        parts = [text_html(", ".join(counts))]
        for kind, keys in kinds.items():
            if not keys:
                continue
            table = table_html([kind, ""], [[key, self._details.get(key, "")] for key in keys])
            is_folded = kind == "loaded" or len(keys) > _LONGEST_OPEN_TABLE
            parts.append(folded_html(f"{len(keys)} {kind}", table) if is_folded else table)
        return "".join(parts)


def list_differences(report: LoadReport, at_most: int | None = None) -> list[str]:
    """Return a line for each key that does not fit, or for so many of each kind, under headings."""
    return _list_keys(report, _differing_keys(report), at_most)


def _differing_keys(report: LoadReport) -> dict[str, list[str]]:
    return {"missing": report.missing, "unexpected": report.unexpected, "mismatched": report.mismatched}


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
