"""Forms: what stored nodes have in common. A thousand equal layers store their form once."""

from typing import NamedTuple

from graphser.graph import Name, Term


class Form(NamedTuple):
    """All of a node but its name, its positional arguments and the terms of its members.

    The fields are in the order of the file, and mean what those of `NodeDescriptor` mean.
    """

    cls: Name
    origin: int  # an index into `ORIGINS`
    kwargs: dict[str, Term]
    attributes: dict[str, Term]
    parameter_names: tuple[str, ...]
    buffer_names: tuple[str, ...]
    child_names: tuple[str, ...]
    deleted: tuple[str, ...]
    skipped: tuple[str, ...]
    shadowed: tuple[str, ...]
    held: bool
    # Format 1 has none of the following.
    state_kind: int = 0  # an index into `STATE_KINDS`
    reduction: Term = None
    shared_tables: dict[str, Term] | None = None
