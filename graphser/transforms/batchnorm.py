"""The `batchnorm=` option."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from graphser._core import BLANK, NON_PERSISTENT, TABLES, blank_state
from graphser.errors import RestoreError, suggest
from graphser.transforms.modes import mode_of, set_mode
from graphser.transforms.patterns import Index

MODES = "train", "predict", "const", "remove", "fold"


def choose(index: Index, option: Any) -> dict[str, str]:
    """Return the mode that is asked for each batch norm, by its name. The narrowest pattern wins."""
    if option is None:
        return {}
    norms = {name: module for name, module in index.modules.items() if isinstance(module, _BatchNorm)}
    if not isinstance(option, Mapping):
        return dict.fromkeys(norms, _checked(option))
    groups = []
    for pattern, mode in option.items():
        covered = index.covered(pattern, "batchnorm")
        names = [name for name, module in norms.items() if id(module) in covered]
        if not names:
            raise RestoreError(f"batchnorm: {pattern!r} covers no batch norm. {suggest(pattern, norms)}")
        groups.append(((len(names), len(covered)), dict.fromkeys(names, _checked(mode))))
    groups.sort(key=lambda group: group[0], reverse=True)
    return {name: mode for _, group in groups for name, mode in group.items()}


def _checked(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise RestoreError(f"batchnorm must be one of {', '.join(MODES)}, or a dict of them, not {mode!r}.")
    return mode


def apply(index: Index, modes: dict[str, str]) -> None:
    """Apply every mode but fold."""
    for name, mode in modes.items():
        module = index.modules[name]
        if mode in ("predict", "const") and not has_statistics(module):
            raise RestoreError(
                f"batchnorm={mode!r}: {name!r} keeps no statistics (track_running_stats=False, or it is "
                "lazy and has not run). Leave it out with a dict of patterns."
            )
        if mode == "remove":
            remove(name, module)
        elif mode != "fold":
            set_mode(module, mode, index.parents.get(id(module)))


def follow(index: Index, decisions: dict[int, tuple[Any, bool]], chosen: dict[str, str]) -> None:
    """Put a frozen batch norm in predict mode and release an unlocked one, unless its mode was chosen."""
    for name, module in index.modules.items():
        if isinstance(module, _BatchNorm) and name not in chosen and has_statistics(module):
            own: list[Any] = list(module.parameters(recurse=False)) or [module]
            trains = [decisions[id(thing)][1] for thing in own if id(thing) in decisions]
            if any(trains):
                flags = [(p, p.requires_grad) for p in module.parameters(recurse=False)]
                set_mode(module, "train", index.parents.get(id(module)))
                for parameter, flag in flags:  # releasing const must not unlock more than was asked
                    parameter.requires_grad = flag
            elif len(trains) == len(own) and mode_of(module) == "train":
                set_mode(module, "predict")


def has_statistics(module: nn.Module) -> bool:
    mean = module._buffers.get("running_mean")
    return mean is not None and not nn.parameter.is_lazy(mean)


def is_plain(module: nn.Module) -> bool:
    """Tell whether a batch norm does nothing but normalise. A subclass may have an activation built in."""
    return "forward" not in vars(module) and type(module).forward in (
        _BatchNorm.forward,
        nn.SyncBatchNorm.forward,
    )


def remove(name: str, module: nn.Module) -> None:
    """Turn a batch norm into an `Identity` in place, so that all references to it and its hooks stay good."""
    if not is_plain(module):
        raise RestoreError(
            f"Cannot remove {name!r}: {type(module).__name__} has a forward of its own, which may do "
            "more than normalise. Give it another mode with a dict of patterns."
        )
    training = module.training
    set_mode(module, "train")
    state = blank_state()
    if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
        state.update({key: vars(module)[key] for key in BLANK if key not in (*TABLES, NON_PERSISTENT)})
    module.__class__, module.__dict__ = nn.Identity, state | {"training": training}
