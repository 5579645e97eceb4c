"""Federated AUC maximisation: each process is a client that keeps its data to itself.

Yuan, Guo, Xu, Ying & Yang, "Federated Deep AUC Maximization for Heterogeneous Data with a Constant
Communication Complexity", ICML 2021.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.checks import check_count
from .._options import accumulator
from ._checks import check_number
from .auc_margin import AUCMarginLoss
from .pesg import PESG, Group


def _exchange(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective over `tensors`, as one message for each device and dtype."""
    buckets: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        buckets.setdefault((tensor.device, accumulator(tensor.dtype)), []).append(tensor)
    for (_, dtype), bucket in buckets.items():
        flat = torch.cat([tensor.flatten().to(dtype) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


class CODAPlus(PESG):
    """CODA+: each client takes `local_steps` steps of `PESG`, then all average their parameters.

    Do not wrap the model in `DistributedDataParallel`. Construction, `step`, `end_round` and
    `next_stage` are collective: every client makes the same calls. All start from the first
    client's parameters and count equally. Buffers, such as batch norm's statistics, stay local.

    Args:
        params, lr, gamma, weight_decay: as in `PESG`.
        criterion: its `positive_rate` must be that of all clients together: the mean of their own.
        local_steps: steps in a round.
        process_group: the clients. None is all processes.

    Raises:
        RuntimeError: `torch.distributed` is not initialised.
        ValueError: `local_steps` is below 1, `positive_rate` is None, or the clients disagree on
            either, on `margin` or on the number of parameters. The other errors are `PESG`'s.

    Example:
        In each process, after `torch.distributed.init_process_group`:

        >>> model, criterion = torch.nn.Linear(4, 1), lf.AUCMarginLoss(positive_rate=0.25)
        >>> optimizer = lf.margin.CODAPlus(model.parameters(), criterion, local_steps=8)
        >>> criterion(model(torch.randn(8, 4)), torch.arange(8) < 2).backward()
        >>> optimizer.step()
        >>> optimizer.end_round()
        >>> optimizer.next_stage()
    """

    def __init__(
        self,
        params: ParamsT,
        criterion: AUCMarginLoss,
        lr: float = 0.1,
        *,
        local_steps: int,
        gamma: float = 0.002,
        weight_decay: float = 0.0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_count("local_steps", local_steps, 1, 2**31 - 1)
        super().__init__(params, criterion, lr, gamma=gamma, weight_decay=weight_decay)
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{type(self).__name__} needs torch.distributed: call init_process_group first, "
                "or use PESG in a single process"
            )
        if dist.get_rank(process_group) < 0:
            raise ValueError("process_group must include this process")
        self._local_steps = local_steps
        self._clients = process_group
        self._check_agreement(criterion)
        first = 0 if process_group is None else dist.get_global_rank(process_group, 0)
        with torch.no_grad():
            everything = [parameter for parameter, _ in self._members()]
            _exchange(everything, lambda flat: dist.broadcast(flat, first, process_group))

    def _check_agreement(self, criterion: AUCMarginLoss) -> None:
        """Refuse, on every client at once, what would hang or optimise no common objective."""
        settings = {
            "positive_rate": criterion.positive_rate or 0,
            "margin": criterion.margin,
            "local_steps": self._local_steps,
            "the number of parameters": sum(p.numel() for p, _ in self._members()),
            "the number of trained parameters": sum(p.numel() for p, _ in self._trained()),
        }
        own = torch.tensor([*settings.values()], dtype=torch.float64, device=criterion.alpha.device)
        extremes = torch.stack([own, -own])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._clients)
        highest, lowest = extremes[0].tolist(), (-extremes[1]).tolist()
        if lowest[0] == 0:
            raise ValueError(
                "the criterion's positive_rate must be the share of positives over all clients, "
                "got None"
            )
        for name, low, high in zip(settings, lowest, highest, strict=True):
            if low != high:
                raise ValueError(
                    f"{name} must be the same on every client, got from {low:.12g} to {high:.12g}"
                )

    def __getstate__(self) -> dict[str, Any]:
        own = {"_local_steps": self._local_steps, "_clients": self._clients}
        return {**super().__getstate__(), **own}

    def _trained(self) -> list[tuple[Tensor, Group]]:
        # Not those with a gradient: a client's batch may leave a parameter unused.
        return [(p, group) for p, group in self._members() if p.requires_grad]

    def _round(self) -> dict[str, Any]:
        """Where the round's step count is kept, so that a checkpoint holds it."""
        state = self.state[next(p for p, group in self._members() if group["dual"])]
        state.setdefault("round_steps", 0)
        return state

    def _average(self, tensors: list[Tensor]) -> None:
        clients = dist.get_world_size(self._clients)
        _exchange(tensors, lambda flat: dist.all_reduce(flat.div_(clients), group=self._clients))

    def _step(self) -> None:
        for parameter, group in self._trained():
            self._move(parameter, group, self._direction(parameter, group))
        self._round()["round_steps"] += 1
        if self._round()["round_steps"] >= self._local_steps:
            self.end_round()

    def _communicate(self, steps: int) -> None:
        self._average([parameter for parameter, _ in self._trained()])

    @torch.no_grad()
    def end_round(self) -> None:
        """End an unfinished round now, so that all clients hold the same parameters."""
        if steps := self._round()["round_steps"]:
            self._communicate(steps)
            self._round()["round_steps"] = 0

    @torch.no_grad()
    def next_stage(self) -> None:
        """End the round, and make the stage's average over steps and clients the reference."""
        self.end_round()
        states = [self.state[parameter] for parameter, _ in self._trained()]
        self._average([state["average"] for state in states if "average" in state])
        super().next_stage()


class CODASCA(CODAPlus):
    """`CODAPlus` with control variates, which stop clients with different data drifting apart.

    A client corrects each step by the clients' mean gradient over the last round, less its own.
    A round sends twice as much as `CODAPlus`'s. The corrections differ between clients, so each
    saves its own `state_dict()`.

    Args:
        params, criterion, lr, local_steps, gamma, weight_decay, process_group: as in `CODAPlus`.
        global_lr: the multiple of the clients' mean move that a round applies.

    Raises:
        ValueError: `global_lr` is not above 0. The other errors are those of `CODAPlus`.

    Example:
        In each process, after `torch.distributed.init_process_group`:

        >>> model, criterion = torch.nn.Linear(4, 1), lf.AUCMarginLoss(positive_rate=0.25)
        >>> optimizer = lf.margin.CODASCA(model.parameters(), criterion, local_steps=8)
        >>> criterion(model(torch.randn(8, 4)), torch.arange(8) < 2).backward()
        >>> optimizer.step()
        >>> optimizer.end_round()
    """

    def __init__(
        self,
        params: ParamsT,
        criterion: AUCMarginLoss,
        lr: float = 0.1,
        *,
        local_steps: int,
        global_lr: float = 1.0,
        gamma: float = 0.002,
        weight_decay: float = 0.0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_number("global_lr", global_lr, zero=False)
        super().__init__(
            params,
            criterion,
            lr,
            local_steps=local_steps,
            gamma=gamma,
            weight_decay=weight_decay,
            process_group=process_group,
        )
        self._global_lr = global_lr

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_global_lr": self._global_lr}

    def _variates(self, parameter: Tensor) -> dict[str, Any]:
        state = self.state[parameter]
        if "correction" not in state:
            state["round_start"] = parameter.clone()
            state["round_gradient"] = torch.zeros_like(parameter)
            state["correction"] = torch.zeros_like(parameter)
        return state

    def _direction(self, parameter: Tensor, group: Group) -> Tensor:
        direction, state = super()._direction(parameter, group), self._variates(parameter)
        state["round_gradient"].add_(direction)
        return direction.add_(state["correction"])

    def _communicate(self, steps: int) -> None:
        trained = self._trained()
        states = [self._variates(parameter) for parameter, _ in trained]
        for (parameter, _), state in zip(trained, states, strict=True):
            parameter.lerp_(state["round_start"], 1 - self._global_lr)
            state["correction"].copy_(state["round_gradient"].div_(steps))
        self._average([p for p, _ in trained] + [state["correction"] for state in states])
        for (parameter, group), state in zip(trained, states, strict=True):
            if group["dual"]:
                parameter.clamp_min_(0)  # a global rate above 1 can overshoot
            state["correction"].sub_(state["round_gradient"])
            state["round_gradient"].zero_()
            state["round_start"].copy_(parameter)
