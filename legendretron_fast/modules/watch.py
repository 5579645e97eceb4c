"""Warn when a loss's parameters take gradients but cannot learn from them.

A hook on one parameter looks on during the first steps of training and then removes itself, so
the forward pass does no work for this and later steps none at all.
"""

import warnings
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

_PATIENCE = 5  # backward passes that follow an optimiser's step
_PATIENCE_WITHOUT_OPTIMISER = 1024  # backward passes, for updates written by hand

# By kind and by the parameter's id. Only the parameter holds a watch, so they die together.
_watches: "weakref.WeakValueDictionary[tuple[type, int], _Watch]" = weakref.WeakValueDictionary()


class _Watch:
    over: ClassVar[str]  # an attribute of the parameters on which this kind of watch has ended

    def __init__(self, parameter: Tensor, owner: str) -> None:
        self.owner = owner
        self.handle = parameter.register_post_accumulate_grad_hook(self)

    def __call__(self, parameter: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def begin(cls, parameter: Tensor, owner: str) -> None:
        if not hasattr(parameter, cls.over) and (cls, id(parameter)) not in _watches:
            _watches[cls, id(parameter)] = cls(parameter, owner)

    def end(self, parameter: Tensor) -> None:
        self.handle.remove()
        setattr(parameter, self.over, True)


class _Steps:
    """Counts the steps of all optimisers, for as long as some watch holds it.

    The watches share one, as a hook that the garbage collector removed while another ran would
    break torch's loop over them.
    """

    def __init__(self) -> None:
        self.count = 0
        self.optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        weakref.finalize(self, register_optimizer_step_post_hook(_record).remove)
        _counters.add(self)

    def covers(self, parameter: Tensor) -> bool:
        groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        return any(parameter is p for group in groups for p in group["params"])


_counters: weakref.WeakSet[_Steps] = weakref.WeakSet()  # at most one


def _record(optimiser: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for steps in _counters:
            steps.count += 1
            steps.optimisers.add(optimiser)


class _Forgotten(_Watch):
    """Counts optimiser steps, so that gradient accumulation does not look like neglect."""

    over = "_legendretron_watched"
    passes = rounds = last_step = 0

    def __call__(self, parameter: Tensor) -> None:
        if not self.passes:
            self.steps = next(iter(_counters), None) or _Steps()
            self.start, self.last_step = parameter.detach().clone(), self.steps.count
        self.passes += 1
        self.rounds += self.steps.count != self.last_step
        self.last_step = self.steps.count
        if self.rounds < _PATIENCE and self.passes < _PATIENCE_WITHOUT_OPTIMISER:
            return
        if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self.end(parameter)
        if not self.steps.covers(parameter) and torch.equal(parameter, self.start.to(parameter)):
            warnings.warn(
                f"{self.owner}'s parameters get gradients but have not changed, so the loss is "
                "not being learned. Add them to the optimiser, as in "
                "torch.optim.AdamW([*model.parameters(), *criterion.parameters()]), or freeze "
                "them with criterion.requires_grad_(False).",
                stacklevel=1,
            )


class _Rounded(_Watch):
    over = "_legendretron_warned_of_rounding"

    def __call__(self, parameter: Tensor) -> None:
        if parameter.element_size() > 2:  # it was cast back in time
            self.handle.remove()
            return
        self.end(parameter)
        warnings.warn(
            f"{self.owner}'s parameters are {parameter.dtype}, which rounds small updates away "
            "unless the optimiser keeps float32 copies. Call criterion.float() after casting the "
            "model; the loss still takes half-precision inputs.",
            stacklevel=1,
        )


def watch(loss: nn.Module, *, forgotten: bool = True) -> None:
    """Watch the smallest parameter of `loss` that learns, in each way that has not been done.

    `forgotten=False` is for a loss whose own optimiser adds its parameters.
    """
    learning = [
        p
        for p in loss.parameters()
        if p.requires_grad and p.is_leaf and p.numel() and not p.is_meta
    ]
    if not learning:
        return
    parameter = min(learning, key=Tensor.numel)
    if forgotten:
        _Forgotten.begin(parameter, type(loss).__name__)
    if parameter.element_size() <= 2:
        _Rounded.begin(parameter, type(loss).__name__)


def unwatch(parameter: Tensor) -> None:
    for kind in _Forgotten, _Rounded:
        if found := _watches.get((kind, id(parameter))):
            found.end(parameter)
