"""An optimizer for parameters that appear while training runs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch.optim import Optimizer

from graphser.errors import GraphserError
from graphser.libraries.torch import optim
from graphser.rules import on_load, on_save

Settings = Mapping[str, Any] | Callable[[str], Mapping[str, Any] | None]
Named = list[tuple[str, torch.Tensor]]
Loss = TypeVar("Loss")


class DynamicOptimizer(Optimizer):
    """An optimizer that is given its parameters at each step, so that new ones may appear during training.

    It makes state for a parameter when that first has a gradient, and keeps the state under the parameter's
    name. That suits lazy modules, layers unlocked mid-run and growing models. A parameter that changes shape
    starts afresh. It does not work with a `GradScaler`.

    A scheduler sees one parameter group. If `args` is a function, that group's `lr` starts at 1 and
    multiplies each parameter's own rate.

    Args:
        optimizer_class: The optimizer that makes the updates, such as `torch.optim.Adam`.
        args: Its keyword arguments, or a function from a parameter's name to them.
        clip: A dict with `clip_norm`, `clip_value` or both, or a function from a parameter's name to such
            a dict or None. Each gradient is clipped on its own.

    Raises:
        GraphserError: `optimizer_class` is `LBFGS` or no class, it refuses `args`, or `clip` holds anything
            but those two positive limits. What a function returns is checked at the step.

    Example:
        >>> optimizer = graphser.DynamicOptimizer(torch.optim.Adam, {"lr": 0.01}, clip={"clip_norm": 1})
        >>> loss.backward()
        >>> optimizer(model.named_parameters())
        >>> optimizer.zero_grad()
    """

    state: dict[str, Any]  # type: ignore[assignment]
    _given: Named | None  # in the latest call
    _layout: list[Any] | None  # what the batches were arranged for
    _seen: dict[str, torch.Tensor]
    _names: dict[int, str]
    _inner: dict[int, Optimizer]  # by index into `_groups`
    _clipped: list[tuple[dict[str, float], list[torch.Tensor]]]

    def __init__(
        self, optimizer_class: Callable[..., Optimizer], args: Settings, clip: Settings | None = None
    ) -> None:
        if not callable(optimizer_class) or optimizer_class is torch.optim.LBFGS:
            raise GraphserError(
                "DynamicOptimizer needs the class of an optimizer with state for each parameter, "
                f"such as torch.optim.Adam, not {optimizer_class!r}."
            )
        self._class = optimizer_class
        self._args = args if callable(args) else _as_dict(args, "args")
        self._clip = clip if callable(clip) else _limits(clip)
        defaults = {"lr": 1.0} if callable(args) else _settings(self._make([torch.zeros(1, 1)], args))
        super().__init__([{"params": []}], defaults)
        self.state = {}
        self._kinds: dict[str, tuple[Any, ...]] = {}  # the shape, dtype and device that a state is for
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []  # args, and the group made of them
        self._release()

    def __call__(
        self, named_parameters: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
    ) -> None:
        """Take one step: update those of the parameters that have a gradient.

        Args:
            named_parameters: Pairs of a name and a parameter, as from `model.named_parameters()`, or a dict.

        Raises:
            GraphserError: The parameters have no names, or two different ones have the same name.
        """
        pairs = list(named_parameters.items() if isinstance(named_parameters, Mapping) else named_parameters)
        if isinstance(named_parameters, torch.Tensor) or (pairs and not isinstance(pairs[0], tuple | list)):
            raise GraphserError("DynamicOptimizer needs names. Call it with model.named_parameters().")
        self._given = pairs
        self.step()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Take another step with the parameters of the latest call.

        Args:
            closure: A function that computes the loss and its gradients. It runs once, before the update.

        Returns:
            What `closure` returned, or None without one.

        Raises:
            GraphserError: The optimizer has not been called with parameters since it was made or loaded.

        Example:
            >>> optimizer(model.named_parameters())
            >>> optimizer.zero_grad()
            >>> compute_loss().backward()
            >>> optimizer.step()
        """
        if self._given is None:
            raise GraphserError("This optimizer has no parameters yet. Call it: optimizer(named_parameters).")
        with torch.enable_grad():
            loss = closure() if closure else None
        named = [pair for pair in self._given if pair[1].grad is not None and pair[1].requires_grad]
        layout = [(name, id(parameter), parameter.shape) for name, parameter in named]
        if layout != self._layout:
            self._arrange(named)
            self._layout = layout
        for limits, parameters in self._clipped:
            _clip(parameters, **limits)
        for index, inner in self._inner.items():
            if inner.param_groups[0]["params"]:
                self._step_batch(inner, self._groups[index][1])
        return loss

    def _step_batch(self, inner: Optimizer, own: dict[str, Any]) -> None:
        """Lend the settings for one step, and take them back: some optimizers decay their own rate."""
        shared, group = self.param_groups[0], inner.param_groups[0]
        home, factor = (own, shared["lr"]) if callable(self._args) else (shared, 1)
        group.update(home, params=group["params"])
        if scaled := factor != 1:
            if "lr" not in group:
                raise GraphserError(f"{type(inner).__name__} has no `lr` that a scheduler could change.")
            rate = group["lr"] = home["lr"] * factor
        inner.step()
        if scaled:
            group["lr"] = home["lr"] if group["lr"] is rate or not factor else group["lr"] / factor
        home.update(_settings(inner))
        for parameter, state in inner.state.items():
            self.state[self._names[id(parameter)]] = state

    def _arrange(self, named: Named) -> None:
        """Sort the parameters into batches of equal settings, each with one inner optimizer."""
        self._layout, self._names, self._clipped = None, {}, []
        for inner in self._inner.values():
            inner.param_groups[0]["params"] = []
            inner.state.clear()
        taken: dict[str, torch.Tensor] = {}
        for name, parameter in named:
            if taken.setdefault(name, parameter) is not parameter:
                raise GraphserError(f"Two parameters are named {name!r}. Give each model a prefix.")
            if self._names.setdefault(id(parameter), name) == name:  # a tied parameter moves once
                self._place(name, parameter)
        self._seen |= taken
        self.param_groups[0]["params"] = list(dict.fromkeys(self._seen.values()))

    def _place(self, name: str, parameter: torch.Tensor) -> None:
        args = _as_dict(self._args(name), f"args({name!r})") if callable(self._args) else self._args
        index = next((i for i, (known, _) in enumerate(self._groups) if known == args), len(self._groups))
        if index not in self._inner:
            self._inner[index] = self._make([parameter], args)
            self._inner[index].param_groups[0]["params"] = []
            self._inner[index].state.clear()
        inner = self._inner[index]
        if index == len(self._groups):
            self._groups.append((args, _settings(inner)))
        before, kind = (
            self._kinds.get(name),
            (tuple(parameter.shape), f"{parameter.dtype} {parameter.device}"),
        )
        if before is None or before[0] != kind[0]:  # some optimizers make state in their constructor
            self.state[name] = self._make([parameter], args).state.get(parameter, {})
        self._kinds[name] = kind
        inner.param_groups[0]["params"].append(parameter)
        if state := self.state.get(name):
            moved = before != kind or optim.lies_elsewhere(state, parameter)  # as after a load onto the CPU
            optim.follow(state, parameter, inner.param_groups[0], convert=moved)
            inner.state[parameter] = state
        if limits := _limits(self._clip(name)) if callable(self._clip) else self._clip:
            if not any(known == limits for known, _ in self._clipped):
                self._clipped.append((limits, []))
            next(batch for known, batch in self._clipped if known == limits).append(parameter)

    def _make(self, parameters: list[torch.Tensor], args: Any) -> Optimizer:
        try:
            return self._class(parameters, **args)
        except (TypeError, ValueError) as error:
            name = getattr(self._class, "__name__", self._class)
            raise GraphserError(f"{name} does not accept the args {args}: {error}") from error

    def _release(self) -> None:
        """Let go of the live parameters. Their state waits under their names."""
        self._given = self._layout = None
        self._seen, self._names, self._inner, self._clipped = {}, {}, {}, []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a further parameter group. Pass new parameters in the next call instead.

        Args:
            param_group: The group. Only the first is accepted, which torch's constructor adds.

        Raises:
            GraphserError: Always, once the optimizer is constructed.
        """
        if self.param_groups:
            raise GraphserError("DynamicOptimizer takes new parameters in its call, not in a new group.")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state and settings, for `load_state_dict`.

        Returns:
            A dict whose "state" is keyed by parameter name, and includes loaded state that still waits for
            its parameter. As with torch's optimizers, it is not a copy.

        Example:
            >>> optimizer.state_dict()["state"]["fc.weight"]["exp_avg"]
        """
        groups: list[dict[str, Any]] = [{**self.param_groups[0], "params": []}]
        return {"state": self.state, "param_groups": groups, "kinds": self._kinds, "groups": self._groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the optimizer's state by a copy of a saved one.

        The state of each name waits until a call brings a parameter of that name.

        Args:
            state_dict: What a `DynamicOptimizer`'s `state_dict` returned.

        Raises:
            GraphserError: It is the state of another kind of optimizer.

        Example:
            >>> resumed = graphser.DynamicOptimizer(torch.optim.Adam, {"lr": 0.01})
            >>> resumed.load_state_dict(optimizer.state_dict())
        """
        if "kinds" not in state_dict:
            raise GraphserError("This state is not keyed by name. Load a DynamicOptimizer's state_dict().")
        saved = copy.deepcopy(state_dict)
        self.state, self._kinds, self._groups = saved["state"], saved["kinds"], saved["groups"]
        self.param_groups[0].update(_without_params(saved["param_groups"][0]))
        self._release()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "step"}
        _leave_out_parameters(self, state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._release()


@on_save(DynamicOptimizer)
def _leave_out_parameters(optimizer: DynamicOptimizer, state: dict[str, Any]) -> None:
    for key in ("_given", "_layout", "_seen", "_names", "_inner", "_clipped"):
        del state[key]
    state["param_groups"] = [state["param_groups"][0] | {"params": []}]


on_load(DynamicOptimizer)(DynamicOptimizer._release)


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    return _without_params(optimizer.param_groups[0])


def _without_params(group: dict[str, Any]) -> dict[str, Any]:
    settings = group.copy()
    del settings["params"]
    return settings


def _as_dict(settings: Any, what: str) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise GraphserError(f"{what} must be a dict, such as {{'lr': 0.01}}, not {settings!r}.")
    return dict(settings)


def _limits(clip: Any) -> dict[str, float]:
    limits = {key: limit for key, limit in _as_dict(clip or {}, "clip").items() if limit is not None}
    if limits.keys() - {"clip_norm", "clip_value"} or not all(limit > 0 for limit in limits.values()):
        raise GraphserError(f"clip takes a positive 'clip_norm' or 'clip_value', or both, not {clip!r}.")
    return limits


@torch.no_grad()
def _clip(parameters: list[Any], clip_norm: float | None = None, clip_value: float | None = None) -> None:
    for parameter in parameters:
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    gradients = [p.grad._values() if p.grad.is_sparse else p.grad for p in parameters]
    if clip_norm is not None:
        factors = torch._foreach_norm(gradients)
        torch._foreach_add_(factors, 1e-6)
        torch._foreach_reciprocal_(factors)
        torch._foreach_mul_(factors, clip_norm)
        torch._foreach_clamp_max_(factors, 1.0)
        torch._foreach_mul_(gradients, factors)
    if clip_value is not None:
        torch._foreach_clamp_min_(gradients, -clip_value)
        torch._foreach_clamp_max_(gradients, clip_value)
