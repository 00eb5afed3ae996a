"""Update a checkpoint's optimizers after `override=` or a transform has changed its models.

| a parameter that is | in the optimizer                                               |
|---------------------|----------------------------------------------------------------|
| frozen              | stays, with its state, for a later unlock                      |
| removed             | leaves, with its state                                         |
| replaced, reshaped  | hands its place to the new one, which starts with fresh state  |
| unlocked, new       | joins the group of the most similar parameter                  |

No group is ever added, because a scheduler keeps one learning rate for each group that it knows.
Parameters are compared by id throughout: `==`, and so `in`, compares the values of tensors.
"""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._terminal import warn
from graphser.libraries.torch import optim
from graphser.transforms.freezing import as_patterns
from graphser.transforms.patterns import Index


class _ParamGroup(NamedTuple):
    """One of an optimizer's `param_groups`, together with that optimizer."""

    optimizer: Optimizer
    entries: dict[str, Any]  # "params", perhaps "param_names", and the hyperparameters

    def position_of(self, parameter: Tensor) -> int | None:
        """Return where a parameter is in the group's list, or None if it is not there."""
        ids = [id(member) for member in self.entries["params"]]
        return ids.index(id(parameter)) if id(parameter) in ids else None


class _Peer(NamedTuple):
    """A parameter that is optimized already, and whose group another may join."""

    name: str
    parameter: Tensor
    group: _ParamGroup
    model: str  # the name of the checkpoint's model that holds it


class _Similarity(NamedTuple):
    """How much a peer resembles a parameter. It compares as a tuple, so earlier fields weigh more."""

    same_kind: bool  # both are matrices or both are not: weight decay often differs between the two
    common_path_length: int  # how many leading parts their dotted names share
    same_attribute: bool  # the last part, such as "weight" or "bias"


class _Peers:
    """The optimized parameters, indexed so that a newcomer is compared with a few of them, not with all."""

    def __init__(self, peers: list[_Peer]) -> None:
        self._peers = peers
        # Under each start of a path, the position of the first peer of each sort. Later ones are no nearer.
        self._firsts: defaultdict[tuple[str, ...], dict[object, int]] = defaultdict(dict)
        for position, peer in enumerate(peers):
            attribute = peer.name.rpartition(".")[2]
            sort = peer.model, id(peer.group.optimizer), _ndim(peer.parameter) > 1, attribute
            for start in _path_starts(peer.name):
                self._firsts[start].setdefault(sort, position)

    def shortlist(self, name: str) -> list[_Peer]:
        """Return, in their order, the peers among which is the nearest to the parameter of this name."""
        positions = {position for start in _path_starts(name) for position in self._firsts[start].values()}
        return [self._peers[position] for position in sorted(positions)]


def _path_starts(name: str) -> list[tuple[str, ...]]:
    path = name.split(".")
    return [tuple(path[:length]) for length in range(len(path) + 1)]


def among(tops: dict[str, Any]) -> list[Optimizer]:
    """Return those of a checkpoint's outermost objects that are optimizers to be updated.

    That leaves out a wrapper with no groups of its own, and an optimizer that another object manages.
    """
    return [
        top
        for top in tops.values()
        if isinstance(top, Optimizer) and "param_groups" in vars(top) and top not in optim.MANAGED
    ]


class OptimizerSync:
    """Notes the parameters before the transforms, so that `update` can adjust the optimizers after them.

    Args:
        optimizers: What `among` returned.
        tops: The checkpoint's outermost modules and optimizers, by name.
        index: The checkpoint before the transforms.
        saved: After an override, the parameters as the file has them, by name. Otherwise it is empty.
        unlock: The value of the option `unlock`.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        tops: dict[str, Any],
        index: Index,
        saved: dict[str, Any],
        unlock: Any,
    ) -> None:
        self._optimizers = optimizers
        self._model_names = [name for name, top in tops.items() if isinstance(top, nn.Module)]
        self._old_parameters = saved or _named_parameters(index)
        self._was_trainable = {id(old): old.requires_grad for old in self._old_parameters.values()}
        self._old_shapes = {id(old): _shape(old) for old in self._old_parameters.values()}
        self._unlocked_by_name = _ids_covered_by_name(index, unlock)

    def update(self, index: Index) -> None:
        """Change the optimizers in place to fit `index`, the checkpoint after the transforms."""
        parameters = _named_parameters(index)
        self._update_old_parameters(parameters)
        self._add_missing_parameters(parameters, index)

    def _update_old_parameters(self, parameters: dict[str, Tensor]) -> None:
        """Deal with the parameters that have been removed, replaced, reshaped or frozen."""
        present_ids = {id(parameter) for parameter in parameters.values()}
        frozen_ids = set()
        for name, old in self._old_parameters.items():
            if id(old) not in present_ids or _shape(old) != self._old_shapes[id(old)]:
                self._replace(old, parameters.get(name))
            elif self._was_trainable[id(old)] and not old.requires_grad:
                frozen_ids.add(id(old))
        for group in self._groups():
            if not frozen_ids.isdisjoint(map(id, group.entries["params"])):
                _clear_lbfgs_history(group.optimizer)

    def _replace(self, old: Tensor, new: Tensor | None) -> None:
        """Drop the state of `old`, and give its place in each group to `new`, or remove it if there is none.

        `new` is `old` itself if that was reshaped in place. The lists are changed in place, since LBFGS
        and wrappers around optimizers share them.
        """
        if new is not None and new is not old and self._groups_holding(new):
            new = None  # it has a place already, as when two weights were tied
        for group in self._groups_holding(old):
            group.optimizer.state.pop(old, None)
            _clear_lbfgs_history(group.optimizer)
            position = group.position_of(old)  # None if a group that shares this list came first
            if new is not None:
                if position is not None:
                    group.entries["params"][position] = new
                _initialise_state(group, new)
            elif position is not None:
                del group.entries["params"][position]
                if "param_names" in group.entries:
                    del group.entries["param_names"][position]

    def _add_missing_parameters(self, parameters: dict[str, Tensor], index: Index) -> None:
        """Find a group for each unlocked or new parameter that is in none."""
        first_names: dict[int, str] = {}  # a tied parameter has several names, and joins once
        for name, parameter in parameters.items():
            first_names.setdefault(id(parameter), name)
        peers = self._peers(first_names)
        if not peers:
            return
        indexed_peers = _Peers(list(peers.values()))

        for parameter_id, name in first_names.items():
            parameter = parameters[name]
            if parameter_id in peers or not parameter.requires_grad:
                continue
            # One that was trainable and yet in no optimizer was left out on purpose. It joins only if
            # `unlock` names it, and not for `unlock=True`.
            was_frozen = self._was_trainable.get(parameter_id) is False
            is_unlocked = was_frozen or parameter_id in self._unlocked_by_name
            is_new = parameter_id not in self._was_trainable and name not in self._old_parameters
            if not (is_unlocked or is_new):
                continue
            model = self._model_of(name)
            shortlist = indexed_peers.shortlist(name)
            candidates = [peer for peer in shortlist if peer.model == model]
            if not candidates and is_unlocked:  # only on request does it join another model's optimizer
                candidates = shortlist
            if candidates:
                _join_nearest_group(name, parameter, candidates, index)

    def _peers(self, names: dict[int, str]) -> dict[int, _Peer]:
        """Return those of the named parameters that are in an optimizer, by id."""
        peers = {}
        for group in self._groups():
            for parameter in group.entries["params"]:
                if id(parameter) in names:
                    name = names[id(parameter)]
                    peers[id(parameter)] = _Peer(name, parameter, group, self._model_of(name))
        return peers

    def _model_of(self, parameter_name: str) -> str:
        """Return the name of the checkpoint's model that holds a parameter, or "" if none does."""
        holders = [name for name in self._model_names if parameter_name.startswith(f"{name}.")]
        return max(holders, key=len, default="")

    def _groups(self) -> Iterator[_ParamGroup]:
        for optimizer in self._optimizers:
            for entries in optimizer.param_groups:
                yield _ParamGroup(optimizer, entries)

    def _groups_holding(self, parameter: Tensor) -> list[_ParamGroup]:
        return [group for group in self._groups() if group.position_of(parameter) is not None]


def _named_parameters(index: Index) -> dict[str, Tensor]:
    return {name: member for name, member in index.named.items() if isinstance(member, nn.Parameter)}


def _ids_covered_by_name(index: Index, unlock: Any) -> set[int]:
    """Return the ids of all that the names, globs and classes in `unlock` cover. `True` is none of these."""
    ids: set[int] = set()
    for pattern in as_patterns(unlock):
        if isinstance(pattern, str | type):
            ids.update(index.covered(pattern, "unlock"))
    return ids


def _shape(parameter: Tensor) -> torch.Size | None:
    """Return a parameter's shape, or None for a lazy one that has none yet."""
    return None if nn.parameter.is_lazy(parameter) else parameter.shape


def _ndim(parameter: Tensor) -> int:
    """Return a parameter's number of dimensions, or 0 for a lazy one."""
    return len(_shape(parameter) or ())


def _join_nearest_group(name: str, parameter: Tensor, peers: list[_Peer], index: Index) -> None:
    """Add a parameter to the group of the most similar peer, or warn if no peer's optimizer can take it."""
    owner = index.named.get(name.rpartition(".")[0])
    eligible = [peer for peer in peers if _can_optimize(peer.group.optimizer, parameter, owner)]
    if not eligible:
        warn(f"No optimizer in the checkpoint can take {name}, so it does not train.")
        return

    peer = _nearest_peer(name, parameter, eligible)
    group = peer.group
    if "param_names" in group.entries:
        # The optimizer may have "fc.bias" for the checkpoint's "model.fc.bias". Drop the same prefix.
        peer_name_in_group = group.entries["param_names"][group.position_of(peer.parameter)]
        prefix = peer.name.removesuffix(peer_name_in_group)
        group.entries["param_names"].append(name.removeprefix(prefix))
    group.entries["params"].append(parameter)
    _clear_lbfgs_history(group.optimizer)
    _initialise_state(group, parameter)


def _can_optimize(optimizer: Optimizer, parameter: Tensor, owner: nn.Module | None) -> bool:
    """Tell whether an optimizer can take a parameter of this module. Some take only one kind."""
    gpytorch = sys.modules.get("gpytorch")  # until it is imported, no optimizer is one of its
    if gpytorch is not None and isinstance(optimizer, gpytorch.optim.NGD):
        # It multiplies a gradient by the number of data, which would blow up any other parameter.
        natural = gpytorch.variational.NaturalVariationalDistribution
        return isinstance(owner, natural | gpytorch.variational.TrilNaturalVariationalDistribution)
    if isinstance(optimizer, torch.optim.SparseAdam):
        return getattr(owner, "sparse", False) is True
    if isinstance(optimizer, torch.optim.Muon):
        return _ndim(parameter) == 2
    return True


def _nearest_peer(name: str, parameter: Tensor, peers: list[_Peer]) -> _Peer:
    """Choose the peer whose group a parameter joins: first the optimizer, and then the peer within it.

    Optimizers tend to divide a model by its parts, as into a GAN's generator and discriminator, so there
    the name weighs most. The groups of one optimizer tend to divide it into matrices and vectors.
    """
    path = name.split(".")
    is_matrix = _ndim(parameter) > 1

    def similarity(peer: _Peer) -> _Similarity:
        peer_path = peer.name.split(".")
        peer_is_matrix = _ndim(peer.parameter) > 1
        return _Similarity(
            same_kind=peer_is_matrix == is_matrix,
            common_path_length=len(os.path.commonprefix([path, peer_path])),
            same_attribute=peer_path[-1] == path[-1],
        )

    def similarity_by_name_first(peer: _Peer) -> tuple[int, bool]:
        score = similarity(peer)
        return score.common_path_length, score.same_kind

    nearest_by_name = max(peers, key=similarity_by_name_first)
    optimizer = nearest_by_name.group.optimizer
    peers_in_optimizer = [peer for peer in peers if peer.group.optimizer is optimizer]
    return max(peers_in_optimizer, key=similarity)


def _initialise_state(group: _ParamGroup, parameter: Tensor) -> None:
    """Give a parameter the state that the optimizer's constructor would have made for it.

    Most optimizers make state in their first step. Some, such as Adagrad, expect it to be there.
    """
    optimizer = group.optimizer
    with contextlib.suppress(TypeError, ValueError, AttributeError):  # a constructor of another form
        keywords = optim.keywords(optimizer, group.entries)
        fresh_optimizer = type(optimizer)([parameter], **keywords)
        optimizer.state.update(fresh_optimizer.state)


def _clear_lbfgs_history(optimizer: Optimizer) -> None:
    """Make an LBFGS start afresh, and leave any other optimizer alone.

    LBFGS has one history for all its parameters. That no longer fits when one joins or leaves, and would
    go on moving one that was frozen.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        optimizer.state.clear()
        optimizer._numel_cache = None
