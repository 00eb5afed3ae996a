"""Dotted paths, for the parts of the core that do without torch too."""


def join_path(*steps: object) -> str:
    """Join steps with dots. The root's name, which is empty, and None add nothing."""
    return ".".join([str(step) for step in steps if step is not None and step != ""])
