"""`describe`: writes a GP as a statistician would write it."""

from graphser._notebook import text_html
from graphser.description.lines import text_of
from graphser.description.nodes import top_nodes
from graphser.description.processes import find_processes
from graphser.errors import GraphserError
from graphser.views.plotting import ModelOrFile
from graphser.views.reading import graph_and_modules


class Description:
    """The text that describes a GP. It prints as that text, also in a notebook."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return text_html(self._text)


def describe(model_or_file: ModelOrFile) -> Description:
    """Show a GP's kernel as a formula, with its mean, noise, priors, transforms and the size of its data.

    Values are the constrained ones, to three significant digits. Nothing needs trust, and no class that a
    file names is imported. So a value in a file that only your own code can compute is shown as `?`.

    Args:
        model_or_file: A live model, a `Graph`, or a path, URL or binary file. It may be a GP, a kernel or a
            likelihood, or hold any number of them.

    Returns:
        An object whose `str` is the text, with one paragraph for each GP.

    Raises:
        FormatError: The file is missing, damaged, or not a graphser file.
        GraphserError: There is no GP, kernel or likelihood to describe.

    Example:
        >>> print(graphser.describe("gp.gser"))
        kernel  2.14 × Matern(nu=1.5, lengthscale=0.412) × Periodic(period=2.38, lengthscale=1.21)
        mean    0.35
        noise   0.0103
        data    120 points in 1 dimension
    """
    graph, live_modules = graph_and_modules(model_or_file, lenient=True)
    processes = find_processes(top_nodes(graph, live_modules))
    if not processes:
        raise GraphserError(
            "There is no GP, kernel or likelihood to describe. For other models, use plot or inspect."
        )
    return Description(text_of(processes))
