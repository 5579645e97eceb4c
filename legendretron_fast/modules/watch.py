"""Warn when a loss's parameters take gradients but never change.

A hook on one parameter looks on during the first steps of training and then removes itself, so
the forward pass does no work for this and later steps none at all. Counting optimiser steps, not
backward passes, keeps gradient accumulation from looking like a forgotten parameter.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_PATIENCE = 5  # backward passes that follow an optimiser's step
_PATIENCE_WITHOUT_OPTIMISER = 1024  # backward passes, for updates written by hand


class _Steps:
    """Counts the steps of all optimisers, from the first time that a watch asks."""

    def __init__(self) -> None:
        self.count = 0
        self.optimisers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hook: Any = None

    def now(self) -> int:
        if self._hook is None:
            self._hook = register_optimizer_step_post_hook(self._record)
        return self.count

    def _record(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.count += 1
            self.optimisers.add(optimiser)

    def covers(self, parameter: Tensor) -> bool:
        groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        return any(parameter is p for group in groups for p in group["params"])


_steps = _Steps()
_SETTLED = "_legendretron_watched"  # an attribute of the parameters whose watch is over


class _Watch:
    def __init__(self, parameter: Tensor, owner: str) -> None:
        self.owner = owner
        self.start: Tensor | None = None
        self.passes = self.rounds = self.last_step = 0
        self.handle = parameter.register_post_accumulate_grad_hook(self)

    def __call__(self, parameter: Tensor) -> None:
        step = _steps.now()
        if self.start is None:
            self.start, self.last_step = parameter.detach().clone(), step
        self.passes += 1
        self.rounds += step != self.last_step
        self.last_step = step
        if self.rounds < _PATIENCE and self.passes < _PATIENCE_WITHOUT_OPTIMISER:
            return
        if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self.handle.remove()
        setattr(parameter, _SETTLED, True)
        if not _steps.covers(parameter) and torch.equal(parameter, self.start.to(parameter)):
            warnings.warn(
                f"{self.owner}'s parameters get gradients but have not changed, so the loss is "
                "not being learned. Add them to the optimiser, as in "
                "torch.optim.AdamW([*model.parameters(), *criterion.parameters()]), or freeze "
                "them with criterion.requires_grad_(False).",
                stacklevel=1,
            )


def _watches(parameter: Tensor) -> list[_Watch]:
    hooks = getattr(parameter, "_post_accumulate_grad_hooks", None) or {}
    return [hook for hook in hooks.values() if isinstance(hook, _Watch)]


def watch(parameter: Tensor, owner: str) -> None:
    """Start watching `parameter`, unless it is or was watched, or takes no gradient."""
    watchable = parameter.requires_grad and parameter.is_leaf and parameter.numel() > 0
    if (
        watchable
        and not parameter.is_meta
        and not hasattr(parameter, _SETTLED)
        and not _watches(parameter)
    ):
        _Watch(parameter, owner)


def unwatch(parameter: Tensor) -> None:
    for hook in _watches(parameter):
        hook.handle.remove()
