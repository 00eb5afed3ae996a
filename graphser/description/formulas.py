"""Writes kernels, means, priors and transforms as formulas, such as `2.14 × Matern(lengthscale=0.412)`."""

from typing import Any, NamedTuple

from graphser import _core
from graphser._terminal import printable
from graphser.description.hyperparameters import ParameterValue, constrained_value, hyperparameters
from graphser.description.nodes import Node, read_values
from graphser.description.value_text import UNKNOWN, number_text, values_text
from graphser.graph import Graph, Name, Term
from graphser.graph.graph import tensor_info
from graphser.graph.parts import attributes_of, entries_in

# The members of GPyTorch's and BoTorch's classes that are fixed, and change what they compute.
_SETTINGS = (
    *("nu", "q", "power", "depth", "max_degree", "vocab_size", "grid_sizes", "rank"),
    *("num_mixtures", "num_samples", "num_deltas", "num_tasks", "num_classes"),
    *("indices", "feature_indices", "integer_indices"),
)
_BOOKKEEPING = ("active_dims", "ard_num_dims", "eps", "max_plate_nesting")  # which a user's subclass inherits
_PRIOR_PARAMETERS = (
    *("loc", "scale", "concentration", "rate", "concentration1", "concentration0"),
    *("low", "high", "a", "b", "sigma", "n", "eta", "nu", "K", "K_inv", "_unbroadcasted_scale_tril"),
)
_SHOWN_AS = {"period_length": "period", "_unbroadcasted_scale_tril": "scale_tril"}
_ROLES = ("Kernel", "Mean", "Likelihood", "Prior")

# A module may be held in many places, or hold itself, so a small graph can have an endless formula.
_DEEPEST = 40
_MOST_MODULES = 2000


def kernel_formula(kernel: Any) -> str:
    """Write a live kernel as a formula with its constrained values, in one line that is safe to print.

    Example:
        >>> kernel_formula(ScaleKernel(MaternKernel(1.5)))
        '0.693 × Matern(nu=1.5, lengthscale=0.693)'
    """
    walker = _core.Walker.for_viewing()
    graph = walker.walk(kernel)
    return printable(formula(Node(graph, "", walker.objects)))


def formula(node: Node) -> str:
    """Write a module and those inside it: sums and products with operators, and all else as calls."""
    return _Writer().write(node, depth=0).text


def title(node: Node) -> str:
    """Return a class's name without its role: "Matern" for `MaternKernel`."""
    name = node.class_name
    role = next((role for role in _ROLES if name.endswith(role)), "")
    return name.removesuffix(role) or name


def hyperparameter_texts(node: Node) -> list[str]:
    """Write `name=value` for each parameter. The lengthscale comes after those that mark the kernel."""
    ordered = sorted(hyperparameters(node), key=lambda each: each.name == "lengthscale")
    return [f"{_SHOWN_AS.get(each.name, each.name)}={_value_text(node, each)}" for each in ordered]


def _value_text(node: Node, hyperparameter: ParameterValue) -> str:
    """Write a parameter's value, or only its shape."""
    # The coordinates of inducing points say little, and a tensor that was not read has only its shape.
    is_unread = hyperparameter.value is None and node.tensor(hyperparameter.key) is None
    if is_unread or hyperparameter.name == "inducing_points":
        return f"<{'×'.join(map(str, hyperparameter.shape)) or 1} values>"
    return values_text(hyperparameter.value)


class _Expression(NamedTuple):
    """A part of a formula. A sum takes parentheses where it is a factor."""

    text: str
    is_sum: bool = False

    @property
    def as_factor(self) -> str:
        return f"({self.text})" if self.is_sum else self.text


class _Writer:
    """Writes one formula, and keeps it finite."""

    def __init__(self) -> None:
        self._modules_left = _MOST_MODULES

    def write(self, node: Node, depth: int) -> _Expression:
        self._modules_left -= 1
        if depth > _DEEPEST or self._modules_left < 0:
            return _Expression("…")
        operands = _operands(node)
        inner = [self.write(operand, depth + 1) for operand in operands]
        columns = _own_columns(node, operands)
        if not columns and node.is_library_class("AdditiveKernel"):
            return _Expression(" + ".join(each.text for each in inner), is_sum=True)
        if not columns and node.is_library_class("ProductKernel"):
            return _Expression(" × ".join(each.as_factor for each in inner))
        if not columns and node.is_library_class("ScaleKernel"):
            scale = values_text(constrained_value(node, "raw_outputscale"))
            return _Expression(" × ".join([scale, *(each.as_factor for each in inner)]))
        arguments = [each.text for each in inner] + _arguments(node)
        if columns:
            arguments.append(f"active_dims={columns}")
        return _Expression(f"{title(node)}({', '.join(arguments)})")


def _operands(node: Node) -> list[Node]:
    """List the modules that a formula shows inside this one's."""
    children = [child for key, child in node.children().items() if not key.startswith("_")]
    listed = [each for child in children for each in _items(child)]
    if node.is_library_class("SmoothedBoxPrior"):  # its child only repeats sigma
        return []
    if node.is_prior:
        return [each for each in listed if each.is_prior]
    return [each for each in listed if each.is_kernel or each.is_mean or _is_noise_model(each)]


def _items(node: Node) -> list[Node]:
    """List the modules in a `ModuleList` or `ModuleDict`, or else the node itself."""
    return list(node.children().values()) if node.is_container else [node]


def _is_noise_model(node: Node) -> bool:
    return node.class_name.endswith("Noise")


def _own_columns(node: Node, operands: list[Node]) -> str | None:
    """Write the columns that a kernel reads, or None if it reads all.

    A `ScaleKernel` copies the columns of the kernel that it scales, and they are shown only there.
    """
    columns = _columns(node)
    is_copy = node.is_library_class("ScaleKernel") and [columns] == list(map(_columns, operands))
    return None if is_copy else columns


def _columns(node: Node) -> str | None:
    dimensions = node.tensor("active_dims")
    return None if dimensions is None else number_text(dimensions.flatten().tolist())


def _arguments(node: Node) -> list[str]:
    """Write all the `name=value` of a module's call in a formula."""
    if node.is_prior:
        return _prior_arguments(node)
    return _scaling_arguments(node) + _setting_texts(node) + hyperparameter_texts(node) + _network_texts(node)


def _setting_texts(node: Node) -> list[str]:
    """Write the fixed settings. Of a user's class, any public number or tensor may be one."""
    descriptor = node.descriptor
    members = descriptor.attributes | descriptor.buffers
    if node.is_from_library:
        keys = [key for key in _SETTINGS if key in members]
    else:
        keys = [key for key in members if not key.startswith("_") and key not in _BOOKKEEPING]
    return _named_texts(node.graph, {key: members[key] for key in keys})


def _network_texts(node: Node) -> list[str]:
    """Name the other modules inside a user's class, such as a network that makes a kernel's features."""
    if node.is_from_library:
        return []
    operands = set(_operands(node))
    return [
        f"{key}={child.class_name}"
        for key, child in node.children().items()
        if operands.isdisjoint(_items(child)) and not (child.is_prior or child.is_constraint)
    ]


def _scaling_arguments(node: Node) -> list[str]:
    """Write what BoTorch's scaling transforms derived from the data, or were told about it."""
    if node.is_library_class("Standardize", "StratifiedStandardize", "FlattenedStandardize"):
        return [f"mean={values_text(node.tensor('means'))}", f"std={values_text(node.tensor('stdvs'))}"]
    if not node.is_library_class("Normalize", "InputStandardize", "AffineInputTransform"):
        return []
    offset = node.tensor("_offset")
    coefficient = node.tensor("_coefficient")
    if offset is None or coefficient is None or offset.shape != coefficient.shape:
        return [UNKNOWN]
    named = {
        "Normalize": {"lower": offset, "upper": offset + coefficient},
        "InputStandardize": {"mean": offset, "std": coefficient},
        "AffineInputTransform": {"offset": offset, "coefficient": coefficient},
    }
    texts = [f"{name}={values_text(values)}" for name, values in named[node.class_name].items()]
    if node.member("reverse") is True:
        texts.append("reverse=True")
    return texts


def _prior_arguments(prior: Node) -> list[str]:
    """Write the numbers of a prior's distribution, and its transform."""
    descriptor = prior.descriptor
    members = descriptor.attributes | descriptor.buffers | descriptor.parameters
    # A transformed distribution, such as the log-normal, computes with the numbers of its base.
    members |= attributes_of(prior.graph, members.get("base_dist"))
    if prior.is_library_class("HalfCauchyPrior", "HalfNormalPrior"):
        members.pop("loc", None)  # always zero
    if prior.is_library_class("HorseshoePrior"):
        members.pop("K", None)  # a constant of its density
    if prior.is_library_class("LKJPrior", "LKJCholeskyFactorPrior"):
        members.pop("concentration", None)  # torch's name for eta
    dirichlet = attributes_of(prior.graph, members.get("_dirichlet"))  # where a beta keeps both its numbers
    texts = _named_texts(prior.graph, dirichlet, ("concentration",))
    texts += _named_texts(prior.graph, members, _PRIOR_PARAMETERS)
    if (transform := prior.member("_transform")) is not None:
        texts.append(f"transform={transform.rpartition('.')[2] if type(transform) is Name else UNKNOWN}")
    return texts


def _named_texts(graph: Graph, terms: dict[str, Term], only: tuple[str, ...] | None = None) -> list[str]:
    """Write `name=value` for the terms that are numbers, or lists or tensors of them."""
    keys = list(terms) if only is None else [key for key in only if key in terms]
    texts = {key: _numbers_text(graph, terms[key]) for key in keys}
    return [f"{_SHOWN_AS.get(key, key)}={text}" for key, text in texts.items() if text]


def _numbers_text(graph: Graph, term: Term) -> str | None:
    """Write a number, or a list or tensor of them. Return None for anything else, and for an empty one."""
    if type(term) in (int, float):
        return number_text(term)
    if tensor_info(graph, term):
        values = read_values(graph, term)
        return None if values is not None and not values.numel() else values_text(values)
    items = entries_in(graph, term)
    is_sequence = list(items) == list(range(len(items)))
    if items and is_sequence and all(type(item) in (int, float) for item in items.values()):
        return number_text(list(items.values()))
    return None
