"""Keeps optimizers true to the models, after `override=` and the transforms."""

import contextlib
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from graphser.libraries.torch import optim
from graphser.transforms.patterns import Index


class Seat(NamedTuple):
    """Where a parameter is optimized."""

    optimizer: Optimizer
    group: dict[str, Any]


def among(tops: dict[str, Any]) -> list[Optimizer]:
    found = [each for each in tops.values() if isinstance(each, Optimizer) and "param_groups" in vars(each)]
    return [each for each in found if each not in optim.MANAGED]


class OptimizerSync:
    """Notes the parameters before the transforms. After an override, `saved` has them as they were."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        tops: dict[str, Any],
        index: Index,
        saved: dict[str, Any],
        unlock: Any,
    ) -> None:
        self.optimizers = optimizers
        self.models = [name for name, each in tops.items() if isinstance(each, nn.Module)]
        self.saved = saved or _parameters(index)
        self.trained = {id(parameter): parameter.requires_grad for parameter in self.saved.values()}
        self.shapes = {id(parameter): _shape(parameter) for parameter in self.saved.values()}
        # One that could train and yet had no optimizer was left out on purpose, so it joins only by name.
        patterns = unlock if isinstance(unlock, list | tuple | set | frozenset) else [unlock]
        self.named = {key for p in patterns if isinstance(p, str) for key in index.covered(p, "unlock")}

    def update(self, index: Index) -> None:
        now = _parameters(index)
        names = {id(parameter): name for name, parameter in reversed(now.items())}
        for name, old in self.saved.items():
            if id(old) not in names or _shape(old) != self.shapes[id(old)]:
                self._replace(old, now.get(name))
            elif self.trained[id(old)] and not old.requires_grad:
                for seat in self._seats_of(old):
                    _forget_history(seat.optimizer)
        seated = {id(p): Seat(o, g) for o in self.optimizers for g in o.param_groups for p in g["params"]}
        peers = [(names[key], now[names[key]], seat) for key, seat in seated.items() if key in names]
        for name, parameter in now.items() if peers else ():
            key = id(parameter)
            unlocked = self.trained.get(key) is False or key in self.named
            new = key not in self.trained and name not in self.saved
            if parameter.requires_grad and key not in seated and names[key] == name and (unlocked or new):
                own = [peer for peer in peers if self._model(peer[0]) == self._model(name)]
                if own or unlocked:
                    _join(name, parameter, own or peers, index)

    def _model(self, name: str) -> str:
        return max((model for model in self.models if name.startswith(f"{model}.")), key=len, default="")

    def _seats_of(self, parameter: Tensor | None) -> list[Seat]:
        seats = (Seat(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups)
        return [seat for seat in seats if id(parameter) in map(id, seat.group["params"])]

    def _replace(self, old: Tensor, new: Tensor | None) -> None:
        """The lists are changed in place, since LBFGS and wrappers around optimizers share them."""
        seats = self._seats_of(old)
        stays = new is not None and (new is old or not self._seats_of(new))
        for optimizer, group in seats:
            optimizer.state.pop(old, None)
            _forget_history(optimizer)
            if id(old) in (ids := list(map(id, group["params"]))):
                place = ids.index(id(old))
                group["params"][place : place + 1] = [new] if stays else []
                if "param_names" in group and not stays:
                    del group["param_names"][place]
            if new is not None and stays:
                _start(Seat(optimizer, group), new)


def _parameters(index: Index) -> dict[str, Any]:
    return {name: each for name, each in index.named.items() if isinstance(each, nn.Parameter)}


def _shape(parameter: Tensor) -> torch.Size | None:
    return None if nn.parameter.is_lazy(parameter) else parameter.shape


def _join(name: str, parameter: Tensor, peers: list[tuple[str, Any, Seat]], index: Index) -> None:
    """Take the group of the nearest parameter of the same kind: matrices and vectors often decay apart."""
    rank = len(_shape(parameter) or ())
    sparse = getattr(index.named.get(name.rpartition(".")[0]), "sparse", False) is True

    def fits(optimizer: Optimizer) -> bool:
        if isinstance(optimizer, torch.optim.SparseAdam):
            return sparse
        return rank == 2 or not isinstance(optimizer, torch.optim.Muon)

    def nearness(peer: tuple[str, Any, Seat]) -> tuple[bool, int, int]:
        other = len(_shape(peer[1]) or ())
        shared = len(os.path.commonprefix([name.split("."), peer[0].split(".")]))
        return (other > 1) == (rank > 1), shared, peer[0].rpartition(".")[2] == name.rpartition(".")[2]

    peers = [peer for peer in peers if fits(peer[2].optimizer)]
    if not peers:
        warnings.warn(f"No optimizer in the file can take {name}, so it does not train.", stacklevel=5)
        return
    optimizer = max(peers, key=lambda peer: nearness(peer)[1::-1])[2].optimizer  # by name first, as in a GAN
    peer_name, peer, seat = max((peer for peer in peers if peer[2].optimizer is optimizer), key=nearness)
    if "param_names" in seat.group:  # spelled as its peer's is, which may lack the checkpoint's key
        spelled = seat.group["param_names"][list(map(id, seat.group["params"])).index(id(peer))]
        seat.group["param_names"].append(name.removeprefix(peer_name.removesuffix(spelled)))
    seat.group["params"].append(parameter)
    _forget_history(seat.optimizer)
    _start(seat, parameter)


def _start(seat: Seat, parameter: Tensor) -> None:
    """Some optimizers make a parameter's state in their constructor, and expect it in `step`."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):  # a constructor of another form
        fresh = type(seat.optimizer)([parameter], **optim.keywords(seat.optimizer, seat.group))
        seat.optimizer.state.update(fresh.state)


def _forget_history(optimizer: Optimizer) -> None:
    """LBFGS has one history for all parameters, which would go on moving a frozen one."""
    if isinstance(optimizer, torch.optim.LBFGS):
        optimizer.state.clear()
        optimizer._numel_cache = None
