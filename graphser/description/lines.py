"""Writes the labelled lines that describe a GP."""

from collections import Counter
from typing import NamedTuple

from graphser._terminal import printable
from graphser.description.formulas import formula, hyperparameter_texts, title
from graphser.description.hyperparameters import constrained_value
from graphser.description.nodes import Node, walk
from graphser.description.processes import Process
from graphser.description.value_text import UNKNOWN, counted, range_text, values_text
from graphser.graph import Term
from graphser.graph.entries import entry_or_tuple
from graphser.graph.graph import tensor_info
from graphser.graph.parts import entries_in

_Lines = dict[str, list[str]]  # by label

_WIDTH = 96  # up to which several priors share a line
_ONLY_NOISE = (  # the likelihoods of which the line "noise" says all
    "GaussianLikelihood",
    "_GaussianLikelihoodBase",
    "FixedNoiseGaussianLikelihood",
    "HadamardGaussianLikelihood",
)


def text_of(processes: list[Process]) -> str:
    """Write a paragraph for each process. If there are several, each begins with its name."""
    paragraphs = []
    for process in processes:
        top = process.top
        lines = _lines(process)
        if len(processes) > 1:
            lines = {"module": [f"{top.name or '(root)'} ({top.class_name})"], **lines}
        paragraphs.append({label: texts for label, texts in lines.items() if texts})
    width = max(len(label) for paragraph in paragraphs for label in paragraph) + 2
    return "\n\n".join(_aligned(paragraph, width) for paragraph in paragraphs)


def _aligned(lines: _Lines, width: int) -> str:
    """Write the texts in one column, with each label before the first of its texts."""
    rows = []
    for label, (first, *others) in lines.items():
        rows.append(label.ljust(width) + first)
        rows += [" " * width + text for text in others]
    return "\n".join(map(printable, rows))


def _lines(process: Process) -> _Lines:
    """Write all lines of one process. A label that does not apply has no texts."""
    top = process.top
    lines = {
        "kernel": _named_if_several(top, process.kernels, list(map(formula, process.kernels))),
        "mean": _named_if_several(top, process.means, list(map(_mean_text, process.means))),
        **(_likelihood_lines(process.likelihood) if process.likelihood else {}),
        "batch": _batch_texts(process),
        "other": _other_texts(process),
        "priors": _packed(_prior_texts(process)),
        "transforms": [f"{what}: {_transform_text(node)}" for what, node in process.transforms.items()],
        "units": ["the hyperparameters refer to the transformed data"] if process.transforms else [],
        "data": _data_texts(top) if top.is_gp else [],
    }
    if any(UNKNOWN in text for texts in lines.values() for text in texts):
        lines["note"] = [f"{UNKNOWN} is a value that takes the model's own code. Describe the loaded model."]
    if top.is_gp and not process.kernels:
        lines["kernel"] = ["none among the model's modules"]
    return lines


def _named_if_several(top: Node, nodes: list[Node], texts: list[str]) -> list[str]:
    """Put its name before each of several kernels or means. Only a GP's `forward` knows how they combine."""
    if len(nodes) == 1:
        return texts
    return [f"{_path_from(top, node)}: {text}" for node, text in zip(nodes, texts)]


def _path_from(top: Node, node: Node) -> str:
    return node.name.removeprefix(f"{top.name}.")


def _mean_text(mean: Node) -> str:
    if mean.is_library_class("ZeroMean"):
        return "0"
    if mean.is_library_class("ConstantMean"):
        return values_text(constrained_value(mean, "raw_constant"))
    return formula(mean)


def _likelihood_lines(likelihood: Node) -> _Lines:
    """Write a Gaussian likelihood as the variance of its noise, and any other as a formula."""
    if likelihood.is_library_class("MultitaskGaussianLikelihood"):
        return {"noise": [_multitask_noise_text(likelihood)]}
    noise_models = filter(None, map(likelihood.child, ("noise_covar", "second_noise_covar")))
    noise = " + ".join(map(_noise_text, noise_models))
    if not noise:
        return {"likelihood": [formula(likelihood)]}
    if likelihood.is_library_class(*_ONLY_NOISE):
        return {"noise": [noise]}
    return {
        "likelihood": [f"{title(likelihood)}({', '.join(hyperparameter_texts(likelihood))})"],
        "noise": [noise],
    }


def _noise_text(noise: Node) -> str:
    """Write the variance that one of GPyTorch's noise models adds."""
    if noise.is_library_class("HomoskedasticNoise"):
        return values_text(constrained_value(noise, "raw_noise"))
    if noise.is_library_class("MultitaskHomoskedasticNoise"):
        return f"{values_text(constrained_value(noise, 'raw_noise'))} by task"
    if noise.is_library_class("FixedGaussianNoise"):
        values = noise.tensor("noise")
        return f"{range_text(values)} (fixed)" if values is not None and values.numel() else "fixed"
    if noise.is_library_class("HeteroskedasticNoise") and (model := noise.child("noise_model")):
        return f"given by the GP {model.name}"
    return formula(noise)


def _multitask_noise_text(likelihood: Node) -> str:
    """Write the sum of the noise that all tasks share and that of each task."""
    terms = []
    if likelihood.member("raw_noise") is not None:
        terms.append(values_text(constrained_value(likelihood, "raw_noise")))
    if likelihood.member("raw_task_noises") is not None:
        terms.append(f"{values_text(constrained_value(likelihood, 'raw_task_noises'))} by task")
    factor = likelihood.tensor("task_noise_covar_factor")
    if factor is not None and factor.ndim:
        variances = factor.square().sum(-1)  # the diagonal of the tasks' covariance
        terms.append(f"{values_text(variances)} by task, correlated")
    return " + ".join(terms)


def _batch_texts(process: Process) -> list[str]:
    """Say that the kernel is a batch, since its values would look like those for several dimensions."""
    kernels = [node for node in walk(process.kernels) if node.is_kernel]
    stored = [entry_or_tuple(node.graph, node.member("_batch_shape")) for node in kernels]
    shapes = [lengths for kind, *lengths in stored if kind in ("size", "tuple", "list")]
    longest = max(shapes, key=len, default=[])
    return [f"{' × '.join(map(str, longest))}, along the first axes of each value"] if longest else []


def _other_texts(process: Process) -> list[str]:
    """Name what else takes part in a GP's `forward`, so that the formula is not taken for the whole."""
    if not process.top.is_gp:
        return []
    texts = [f"{key}: {node.class_name}" for key, node in process.others.items()]
    texts += hyperparameter_texts(process.top)
    strategy = process.top.child("variational_strategy")
    if strategy and strategy.is_library_class("LMCVariationalStrategy"):  # it mixes latent GPs into outputs
        texts += hyperparameter_texts(strategy)
    return _packed(texts)


class _Prior(NamedTuple):
    """A prior, as it is registered."""

    owner: Node
    subject: str  # the name of what it is a prior on
    distribution: Node


def _prior_texts(process: Process) -> list[str]:
    """Write `subject ~ prior` for each. Subjects of one name are told apart by their module."""
    priors = [prior for owner in process.nodes() for prior in _priors_of(owner)]
    by_subject = Counter(prior.subject for prior in priors)
    by_title = Counter((title(prior.owner), prior.subject) for prior in priors)
    texts = []
    for owner, subject, distribution in priors:
        if by_subject[subject] > 1:
            is_title_unique = by_title[title(owner), subject] == 1
            subject = f"{title(owner) if is_title_unique else _path_from(process.top, owner)}.{subject}"
        texts.append(f"{subject} ~ {formula(distribution)}")
    return texts


def _priors_of(owner: Node) -> list[_Prior]:
    """List a module's own priors."""
    found = []
    for key, registered in entries_in(owner.graph, owner.member("_priors")).items():
        fields = entries_in(owner.graph, registered)  # the prior, its getter and its setter
        if distribution := owner.at(fields.get(0)):
            found.append(_Prior(owner, _subject(str(key), getter=fields.get(1)), distribution))
    return found


def _subject(key: str, getter: Term) -> str:
    """Name what a prior is on: by the attribute that it was registered with, or else by its own key."""
    if type(getter) is not str:
        subject = key.removeprefix("raw_").removesuffix("_prior")
    elif getter.startswith("raw_"):
        subject = f"unconstrained {getter.removeprefix('raw_')}"
    else:
        subject = getter
    return "period" if subject == "period_length" else subject


def _packed(texts: list[str]) -> list[str]:
    """Put several texts on a line where they fit."""
    lines: list[str] = []
    for text in texts:
        if lines and len(lines[-1]) + len(text) + 2 <= _WIDTH:
            lines[-1] += f"; {text}"
        else:
            lines.append(text)
    return lines


def _transform_text(transform: Node) -> str:
    """Write one of BoTorch's transforms, or the steps of a chain of them."""

    def is_chain(node: Node) -> bool:
        return node.is_library_class("ChainedInputTransform", "ChainedOutcomeTransform")

    steps = walk([transform], stop_at=lambda node: not is_chain(node))
    return ", then ".join(formula(step) for step in steps if not is_chain(step))


def _data_texts(gp: Node) -> list[str]:
    """Count the training points, and the inducing points of a variational GP. No tensor is read."""
    sizes = _training_size_texts(gp)
    if type(outputs := gp.member("_num_outputs")) is int and outputs > 1:
        sizes.append(counted(outputs, "output"))
    for node in walk(gp.children().values(), stop_at=lambda node: node.is_gp):
        info = tensor_info(node.graph, node.member("inducing_points"))
        if info and len(info.shape) > 1:
            sizes.append(counted(info.shape[-2], "inducing point"))
    return [", ".join(sizes) or "none"]


def _training_size_texts(gp: Node) -> list[str]:
    """Write how many training points an exact GP has, and of which size."""
    inputs = entries_in(gp.graph, gp.member("train_inputs")).values()
    shapes = [info.shape for term in inputs if (info := tensor_info(gp.graph, term)) and info.shape]
    if not shapes:
        return []
    targets = tensor_info(gp.graph, gp.member("_train_targets"))
    if targets and len(shapes[0]) > 2 and targets.shape == shapes[0][:1]:  # images, and no batch of GPs
        return [f"{counted(shapes[0][0], 'point')} of shape {' × '.join(map(str, shapes[0][1:]))}"]

    matrices = [shape[-2:] if len(shape) > 1 else (shape[0], 1) for shape in shapes]
    points, dimensions = matrices[0]
    # In eval mode BoTorch keeps the transformed inputs, which may have other columns than the user's.
    original = tensor_info(gp.graph, gp.member("_original_train_inputs"))
    if original and original.shape and gp.member("_has_transformed_inputs") is True:
        dimensions = original.shape[-1]
    # An input of another length is no part of the points, as the times of a `LatentKroneckerGP` are not.
    dimensions += sum(columns for rows, columns in matrices[1:] if rows == points)
    return [f"{counted(points, 'point')} in {counted(dimensions, 'dimension')}"]
