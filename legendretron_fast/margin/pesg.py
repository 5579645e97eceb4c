"""The optimiser of the AUC-margin loss."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .._core.versioned import STATE_VERSION, check_version
from ._checks import check_number
from .auc_margin import AUCMarginLoss

Group = dict[str, Any]


class PESG(Optimizer):
    """Proximal epoch stochastic gradient (Yuan, Yan, Sonka & Yang, 2021), for `AUCMarginLoss`.

    With v the model's parameters and the loss's `a` and `b`, a step is::

        v     -= lr * (v.grad + gamma * (v - reference) + weight_decay * v)
        alpha  = relu(alpha - lr * alpha.grad)  # the loss has reversed this gradient

    The reference is v at the first step. To end a stage, call `next_stage()` and shrink the rate,
    with any `torch.optim.lr_scheduler`.

    Args:
        params: the model's parameters, of any shapes, or groups of them.
        criterion: the loss. Its parameters are added if `params` lacks them, and `alpha` always
            goes in a last group of its own, marked `dual=True`.
        lr: the learning rate.
        gamma: the strength of the pull towards the reference.
        weight_decay: the strength of the pull towards 0.

    Raises:
        TypeError: `criterion` is not an `AUCMarginLoss`.
        ValueError: `lr`, `gamma` or `weight_decay` is negative or not finite.

    Example:
        >>> model, criterion = torch.nn.Linear(4, 1), lf.AUCMarginLoss(positive_rate=0.25)
        >>> optimizer = lf.margin.PESG(model.parameters(), criterion, lr=0.1)
        >>> criterion(model(torch.randn(8, 4)), torch.arange(8) < 2).backward()
        >>> optimizer.step()
        >>> optimizer.next_stage()
    """

    def __init__(
        self,
        params: ParamsT,
        criterion: AUCMarginLoss,
        lr: float = 0.1,
        *,
        gamma: float = 0.002,
        weight_decay: float = 0.0,
    ) -> None:
        if not isinstance(criterion, AUCMarginLoss):
            raise TypeError(f"criterion must be an AUCMarginLoss, got {type(criterion).__name__}")
        defaults = {"lr": lr, "gamma": gamma, "weight_decay": weight_decay, "dual": False}
        super().__init__(params, defaults)
        self._adopt(criterion)

    def _adopt(self, criterion: AUCMarginLoss) -> None:
        named = "param_names" in self.param_groups[0]
        for group in self.param_groups:
            kept = [i for i, p in enumerate(group["params"]) if p is not criterion.alpha]
            for key in ("params", "param_names") if named else ("params",):
                group[key] = [group[key][i] for i in kept]
        held = {p for p, _ in self._members()}
        for names, dual in (("a", "b"), False), (("alpha",), True):
            missing = [
                (n, p) for n, p in criterion.named_parameters() if n in names and p not in held
            ]
            if missing:
                params = missing if named else [p for _, p in missing]
                self.add_param_group({"params": params, "dual": dual})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            for name in "lr", "gamma", "weight_decay":
                check_number(name, param_group.get(name, self.defaults[name]), zero=True)
        super().add_param_group(param_group)

    def _members(self) -> Iterator[tuple[Tensor, Group]]:
        return ((p, group) for group in self.param_groups for p in group["params"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def _step(self) -> None:
        for parameter, group in self._members():
            if parameter.grad is not None:
                self._move(parameter, group, self._direction(parameter, group))

    def _direction(self, parameter: Tensor, group: Group) -> Tensor:
        """A new tensor g, such that the step is −lr · g. A missing gradient counts as 0."""
        if group["dual"]:
            return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        state = self.state[parameter]
        if "reference" not in state:
            state.update(step=0, reference=parameter.clone(), average=parameter.clone())
        direction = (parameter - state["reference"]).mul_(group["gamma"])
        direction.add_(parameter, alpha=group["weight_decay"])
        return direction if parameter.grad is None else direction.add_(parameter.grad)

    def _move(self, parameter: Tensor, group: Group, direction: Tensor) -> None:
        parameter.sub_(direction, alpha=group["lr"])
        if group["dual"]:
            parameter.clamp_(min=0)
        else:
            state = self.state[parameter]
            state["step"] += 1
            state["average"].lerp_(parameter, 1 / state["step"])

    @torch.no_grad()
    def next_stage(self) -> None:
        """Make the average of this stage's iterates the reference, and start a new average."""
        for state in self.state.values():
            if "reference" in state:
                state["reference"].copy_(state["average"])
                state["step"] = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "version": STATE_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Checkpoint tools that rebuild the dict keep only torch's own two keys.
        check_version(state_dict.get("version", STATE_VERSION))
        # torch compares only the groups' sizes, so it would take another optimiser's settings.
        for own, stored in zip(self.param_groups, state_dict["param_groups"], strict=False):
            if stored.get("dual") != own["dual"]:
                raise ValueError(
                    f"the state dict is not of a {type(self).__name__} with these parameter "
                    f"groups: one has dual={stored.get('dual')}, where this has dual={own['dual']}"
                )
        super().load_state_dict(state_dict)
