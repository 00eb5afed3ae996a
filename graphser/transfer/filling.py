"""`load_into`: fills a model that is built already."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from graphser._core import (
    Location,
    clear_caches,
    descendants,
    graph_to_save,
    interruptible,
    live_state_dict,
    overrides_any,
    own_tensors,
    signature_of,
)
from graphser.errors import GraphserError, RestoreError
from graphser.graph import Graph
from graphser.rules import rules_for
from graphser.transfer.adaptation import adapt
from graphser.transfer.finding import find_weights
from graphser.transfer.matching import Matching, match, shape_of
from graphser.transfer.renaming import rename_keys, suggest_prefix
from graphser.transfer.report import LoadReport, list_differences
from graphser.transfer.sources import open_contents
from graphser.transfer.stored import Stored, verify

_MOST_LISTED = 8  # keys of each kind in an error
# A batch norm's own method only supplies a counter that old files lack.
_PLAIN_LOADERS = nn.Module._load_from_state_dict, _NormBase._load_from_state_dict


@runtime_checkable
class StoredModel(Protocol):
    """What can read the graph that it stands for, as an entry of a repository can."""

    def _read_graph(self) -> Graph: ...


@interruptible
def load_into(
    model: nn.Module,
    source: Location | Graph | nn.Module | StoredModel,
    *,
    only: Hashable | None = None,
    prefixes: Mapping[str, str] | None = None,
    strict: bool = True,
) -> LoadReport:
    """Fill a built model with the weights of a file, in place and a tensor at a time.

    Parameters keep their identity, dtype and device, so optimizers stay valid. Caches are cleared.
    A GP gets the hyperparameters. It keeps its own data, and what its transforms have derived from them.

    Args:
        model: The module to fill.
        source: Anything that `graphser.state_dict` reads: a graphser, safetensors or `torch.save` file, a
            Hugging Face folder, or a `Graph`. Or another module, or an entry of a repository.
        only: The entry or node to read, such as "ema" or "model.encoder".
        prefixes: Renames the file's keys, as `{"backbone.": "encoder."}` does. The longest prefix applies.
        strict: Whether a missing, unexpected or mismatched key is an error. If not, it is only reported.

    Returns:
        A report with the lists of keys `loaded`, `left`, `missing`, `unexpected` and `mismatched`. Printed,
        it shows the shapes too.

    Raises:
        FormatError: The source is missing or damaged, or is a pickle of more than weights.
        RestoreError: No key matches, or with `strict` any differs. Nothing has changed then.

    Example:
        >>> report = graphser.load_into(ResNet18(classes=10), "resnet18.safetensors", strict=False)
        >>> report.mismatched
        ['fc.weight', 'fc.bias']
    """
    if not isinstance(model, nn.Module):
        raise RestoreError(
            f"load_into fills a torch.nn.Module, not a {type(model).__name__}. Pass the model first."
        )
    own = live_state_dict(model)
    with open_contents(_as_graph_or_location(source)) as contents:
        weights = find_weights(contents, only)
        theirs = rename_keys(weights, own, prefixes)
        if (own or theirs) and theirs.keys().isdisjoint(own):
            raise _nothing_matches(contents.label, weights.unwrapped().values, own)
        matching = match(own, theirs, adapt(model, own, theirs))
        if strict and list_differences(matching.report):
            raise _differs(contents.label, matching.report, theirs, own)
        _require_memory(own, matching)
        verify(matching.tensors.values())  # so that a damaged file leaves the model as it was
        try:
            with _following_rules(model):
                _fill(model, own, matching)
        except GraphserError:
            raise
        except Exception as error:
            raise RestoreError(
                f"Filling the model failed with {error!r}. It may be partly filled now."
            ) from error
        finally:
            clear_caches(descendants(model))
    return matching.report


def _as_graph_or_location(source: Location | Graph | nn.Module | StoredModel) -> Location | Graph:
    if isinstance(source, nn.Module):
        return graph_to_save(source)
    return source._read_graph() if isinstance(source, StoredModel) else source


@contextlib.contextmanager
def _following_rules(model: nn.Module) -> Iterator[None]:
    """Let the libraries' rules drop what holds only for the old values, and mend the model afterwards."""
    with contextlib.ExitStack() as stack:
        for module in list(descendants(model)):
            rules = rules_for(type(module))
            for drop in rules.on_new_values:
                drop(module)
            for surround in rules.around_filling:
                stack.enter_context(surround(module))
        yield


def _nothing_matches(label: str, theirs: dict[str, Stored], own: Mapping[str, Any]) -> RestoreError:
    examples = [", ".join(map(repr, list(keys)[:3])) or "none" for keys in (theirs, own)]
    hint = suggest_prefix(_shapes(theirs), _shapes(own)) or "Check that the file is one for this model."
    return RestoreError(
        f"{label} has no key that the model has. Its keys start with {examples[0]}, and the model's with "
        f"{examples[1]}. {hint}"
    )


def _differs(
    label: str, report: LoadReport, theirs: dict[str, Stored], own: Mapping[str, Any]
) -> RestoreError:
    unexpected = {key: theirs[key] for key in report.unexpected}
    missing = {key: own[key] for key in report.missing}
    hint = suggest_prefix(_shapes(unexpected), _shapes(missing))
    lines = [
        f"{label} does not fit the model, which has not been changed.",
        *list_differences(report, _MOST_LISTED),
        f"{hint} To load only what fits, call load_into with strict=False.".lstrip(),
    ]
    return RestoreError("\n".join(lines))


def _shapes(values: Mapping[str, Any]) -> dict[str, object]:
    return {key: shape_of(value) for key, value in values.items()}


def _require_memory(own: Mapping[str, Any], matching: Matching) -> None:
    """Refuse tensors on the meta device, into which torch copies nothing without saying so."""
    for key in matching.tensors:
        if own[key].is_meta:
            raise RestoreError(
                f"The model's {key!r} is on the meta device, so it cannot take values. Build the model on a "
                "real device, or call to_empty(device=...) first."
            )


@torch.no_grad()
def _fill(model: nn.Module, own: Mapping[str, Any], matching: Matching) -> None:
    """Copy parameters and buffers one by one. What is left, and any hook, is for `load_state_dict`."""
    modules = list(descendants(model))
    member_ids = {id(tensor) for module in modules for tensor in own_tensors(module)}
    # Such a method may need the old values, as BoTorch's does to untransform the training data.
    has_own_method = overrides_any(type(model), ("load_state_dict",))
    left = dict(matching.others)
    for key, stored in matching.tensors.items():
        target = own[key]
        if id(target) in member_ids and not is_lazy(target) and not has_own_method:
            target.copy_(stored.read())
        elif not (is_lazy(target) and shape_of(stored) == (0,)):  # then it was saved before its first run too
            left[key] = stored.read()
    if not (left or any(map(_takes_part_in_loading, modules))):
        return

    # For a tensor that is filled already, the model is given that tensor. Extra state that the file lacks
    # is given back too, since the code that takes it may count on it.
    given_keys = {*matching.report.loaded, *matching.report.left}
    by_tensor = {id(own[key]): value for key, value in left.items() if isinstance(own[key], Tensor)}
    state: OrderedDict[str, Any] = OrderedDict()
    vars(state)["_metadata"] = getattr(own, "_metadata", None)
    for key, value in own.items():
        if key in given_keys or id(value) not in member_ids:
            state[key] = left[key] if key in left else by_tensor.get(id(value), value)
    takes_strict = list(signature_of(model.load_state_dict).parameters)[1:]
    model.load_state_dict(state, **({"strict": False} if takes_strict else {}))


def _takes_part_in_loading(module: nn.Module) -> bool:
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or type(module)._load_from_state_dict not in _PLAIN_LOADERS
