"""Apply `batchnorm=`, and keep batch norms in step with `freeze=` and `unlock=`.

The modes train, predict and const are implemented in `modes.py`, remove here, and fold in
`graphser.rewrite.fold`. docs/reference/options.md says what each means.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from graphser._core import BLANK, NON_PERSISTENT, TABLES, blank_state
from graphser.errors import RestoreError, suggest
from graphser.transforms.freezing import Decision
from graphser.transforms.modes import mode_of, set_mode
from graphser.transforms.patterns import Index, Member

MODES = "train", "predict", "const", "remove", "fold"


class _Request(NamedTuple):
    """What one pattern of `batchnorm={pattern: mode}` asks for."""

    mode: str
    norm_names: list[str]
    covered_count: int  # of modules and parameters of any kind

    def width(self) -> tuple[int, int]:
        """Return a key that sorts narrower patterns first: by their batch norms, then by all they cover."""
        return len(self.norm_names), self.covered_count


def choose(index: Index, option: Any) -> dict[str, str]:
    """Work out which mode the option asks of each batch norm. Change nothing.

    Args:
        index: The loaded object.
        option: None, one mode for all, or a dict from pattern to mode, in which the narrowest pattern wins.

    Returns:
        The mode by the name of the batch norm, for those that the option covers.

    Raises:
        RestoreError: A mode is unknown or does not suit its batch norm, or a pattern covers no batch norm.
    """
    if option is None:
        return {}
    if isinstance(option, Mapping):
        modes = _modes_by_pattern(index, option)
    else:
        _check_mode(option)
        modes = dict.fromkeys(_batch_norms(index), option)
    for name, mode in modes.items():
        _check_suits(name, index.modules[name], mode)
    return modes


def _modes_by_pattern(index: Index, option: Mapping[Any, str]) -> dict[str, str]:
    names = {id(norm): name for name, norm in _batch_norms(index).items()}
    requests = []
    for pattern, mode in option.items():
        covered = index.covered(pattern, "batchnorm")
        norm_names = [names[member_id] for member_id in covered if member_id in names]
        if not norm_names:
            hint = suggest(str(pattern), names.values())
            raise RestoreError(f"batchnorm: {pattern!r} covers no batch norm. {hint}")
        _check_mode(mode)
        requests.append(_Request(mode, norm_names, len(covered)))

    modes = {}
    for request in sorted(requests, key=_Request.width, reverse=True):  # the narrower overwrite the wider
        for name in request.norm_names:
            modes[name] = request.mode
    return modes


def _check_suits(name: str, norm: nn.Module, mode: str) -> None:
    if mode in ("predict", "const") and not has_statistics(norm):
        raise RestoreError(
            f"batchnorm={mode!r}: {name!r} keeps no statistics (track_running_stats=False, or it is "
            "lazy and has not run). Leave it out with a dict of patterns."
        )
    if mode == "remove" and not is_plain(norm):
        raise RestoreError(
            f"Cannot remove {name!r}: {type(norm).__name__} has a forward of its own, which may do "
            "more than normalise. Give it another mode with a dict of patterns."
        )


def apply(index: Index, modes: dict[str, str]) -> None:
    """Put each named batch norm in its mode. Folding needs the data flow, and is left to the caller."""
    for name, mode in modes.items():
        norm = index.modules[name]
        if mode == "remove":
            remove(norm)
        elif mode != "fold":
            set_mode(norm, mode, parent=index.parents.get(id(norm)))


def follow(index: Index, decisions: dict[int, Decision], chosen: dict[str, str]) -> None:
    """Put frozen batch norms in predict mode, and unlocked ones in train mode.

    Freezing the parameters alone would leave the running statistics moving. A batch norm counts as frozen
    if all of its parameters were frozen, and as unlocked if any was unlocked.

    Args:
        index: The loaded object.
        decisions: What `freezing.decide` returned.
        chosen: What `choose` returned. These batch norms keep the mode that was chosen for them.
    """
    for name, norm in _batch_norms(index).items():
        if name in chosen or not has_statistics(norm):
            continue
        # With affine=False there are no parameters, and the decision on the module itself counts.
        members: list[Member] = list(norm.parameters(recurse=False)) or [norm]
        decided = [decisions[id(member)] for member in members if id(member) in decisions]
        if any(decision.trainable for decision in decided):
            _set_train_mode_only(norm, parent=index.parents.get(id(norm)))
        elif len(decided) == len(members) and mode_of(norm) == "train":
            set_mode(norm, "predict")


def has_statistics(module: nn.Module) -> bool:
    """Tell whether a batch norm has running statistics. A lazy one has none until it has run."""
    running_mean = module._buffers.get("running_mean")
    return running_mean is not None and not nn.parameter.is_lazy(running_mean)


def is_plain(module: nn.Module) -> bool:
    """Tell whether a batch norm does nothing but normalise. A subclass may have an activation built in."""
    if "forward" in vars(module):
        return False
    return type(module).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)


def remove(module: nn.Module) -> None:
    """Turn a plain batch norm into an `Identity`, in place, so that references to it and its hooks hold."""
    was_training = module.training
    set_mode(module, "train")  # takes off the hook of predict or const
    state = blank_state()
    # A lazy module's hooks would try to initialise the parameters that are dropped here.
    if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
        for key in BLANK:
            if key not in TABLES and key != NON_PERSISTENT:
                state[key] = vars(module)[key]
    state["training"] = was_training
    module.__class__ = nn.Identity
    module.__dict__ = state


def _batch_norms(index: Index) -> dict[str, nn.Module]:
    return {name: module for name, module in index.modules.items() if isinstance(module, _BatchNorm)}


def _check_mode(mode: object) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise RestoreError(f"batchnorm must be one of {', '.join(MODES)}, or a dict of them, not {mode!r}.")


def _set_train_mode_only(norm: nn.Module, parent: nn.Module | None) -> None:
    """Put a batch norm in train mode, and keep each parameter's `requires_grad` as it is.

    Leaving const mode unlocks both scale and shift, which may be more than `unlock` asked for.
    """
    flags = [(parameter, parameter.requires_grad) for parameter in norm.parameters(recurse=False)]
    set_mode(norm, "train", parent)
    for parameter, requires_grad in flags:
        parameter.requires_grad = requires_grad
