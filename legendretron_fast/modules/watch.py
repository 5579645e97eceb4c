"""Raise when a loss's parameters take gradients but cannot learn from them as they should.

A hook on each parameter looks on during the first steps of training and then removes itself, so
the forward pass does no work for this and later steps none at all.
"""

import functools
import gc
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import optimisers
from . import remainders, replicas

_PATIENCE = 5  # backward passes that follow an optimiser's step
_PATIENCE_IN_DOUBT = 1024  # backward passes, where updates may be made by hand or to a copy

_ADD_THEM = (
    "Add them to the optimiser, as in torch.optim.AdamW([*model.parameters(), "
    "*criterion.parameters()]), or freeze them with criterion.requires_grad_(False)."
)


class _Watch:
    """Of one parameter. It counts optimiser steps, so that accumulation is no sign of neglect."""

    def __init__(self, loss: nn.Module, parameter: Tensor) -> None:
        self.parameter, self.over = parameter, False
        self.passes = self.rounds = self.optimisers_checked = 0
        self.stepped = False  # whether an optimiser has, since the last backward pass
        self.optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # all that have stepped
        self.held = False  # by one of them
        self.unaveraged = False  # whether that one was given this rank's own gradient
        self.cleared = False  # whether anything has dropped the gradient between two passes
        self.start: Any = None
        self.gradient: Any = None  # as the last backward pass left it, and a copy
        self.own_gradient: Any = None

        # A frozen parameter takes no hook, but may be thawed later.
        learning = parameter.requires_grad
        hook = functools.partial(_after_backward, weakref.ref(loss))
        self.handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(learning)

    def end(self) -> None:
        self.handle.remove()
        self.over, self.start, self.gradient, self.own_gradient = True, None, None, None

    def before_step(self, optimiser: Optimizer) -> None:
        self.stepped = True
        self.optimisers.add(optimiser)
        if optimisers.group_of(optimiser, self.parameter) is not None:
            self.held = True
            if self.own_gradient is not None:
                self.unaveraged = replicas.only_scaled(self.parameter.grad, self.own_gradient)

    def after_backward(self, loss: nn.Module) -> None:
        parameter = self.parameter
        if not self.passes:
            self.start = parameter.detach().clone()
            optimisers.listen(loss, _before_step)
            remainders.keep(loss)  # DeepSpeed and others cast parameters without telling the module
        self.passes += 1
        self.rounds += self.stepped
        self.cleared |= self.gradient is not None and self.gradient is not parameter.grad
        self.stepped, self.gradient = False, parameter.grad
        if replicas.several_ranks():
            self.own_gradient = self.gradient.detach().clone()
        if self.unaveraged and len(self.optimisers) != self.optimisers_checked:
            replicas.check_averaged(loss, parameter, list(self.optimisers))
            self.optimisers_checked = len(self.optimisers)

        out_of_patience = self.passes >= _PATIENCE_IN_DOUBT
        if self.rounds < _PATIENCE and not out_of_patience:
            # Updates by hand are looked for ever more seldom, since looking waits for a GPU.
            looks = not self.rounds and self.passes > 4 and self.passes.bit_count() == 1
            if looks and self._has_changed():
                self.end()
            return
        name = type(loss).__name__
        if self.held or self._has_changed():
            self.end()
        elif self.rounds >= _PATIENCE and not self._may_be_copied() and self.gradient.any():
            if not _in_some_optimiser(parameter):
                raise RuntimeError(
                    f"{name}'s parameters get gradients but are in no optimiser, so the loss is "
                    f"not being learned. {_ADD_THEM}"
                )
            self.end()
        elif out_of_patience:
            # This may be no training at all, but a benchmark or a search over inputs.
            message = f"{name}'s parameters get gradients but have not changed. {_ADD_THEM}"
            for each in _watches[loss].values():
                each.end()
            warnings.warn(message, stacklevel=1)

    def _has_changed(self) -> bool:
        return not torch.equal(self.parameter, self.start.to(self.parameter))

    def _may_be_copied(self) -> bool:
        """Whether an optimiser may hold a float32 copy, as DeepSpeed's and Megatron's do.

        The first updates of a warm-up then do not show. No one of these signs is enough.
        """
        held = [p for optimiser in self.optimisers for p in optimisers.held_by(optimiser)]
        has_copies = not all(isinstance(p, nn.Parameter) for p in held)
        return has_copies + self.cleared + (self.parameter.element_size() <= 2) >= 2


def _in_some_optimiser(parameter: Tensor) -> bool:
    """Also in one that has not stepped yet, as when the loss has a slower one of its own."""
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    whole = [each for each in found if hasattr(each, "param_groups")]
    return any(optimisers.group_of(each, parameter) is not None for each in whole)


# By the parameter's id. No watch holds its loss, so they die together.
_watches: weakref.WeakKeyDictionary[nn.Module, dict[int, _Watch]] = weakref.WeakKeyDictionary()


def _after_backward(reference: "weakref.ref[nn.Module]", parameter: Tensor) -> None:
    if torch.compiler.is_compiling() or (loss := reference()) is None or parameter.grad is None:
        return
    if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    watches = _watches[loss]
    if (found := watches.get(id(parameter))) and not found.over:
        found.after_backward(loss)
    if not any(each.passes and not each.over for each in watches.values()):
        optimisers.stop_listening(loss, _before_step)


def _before_step(loss: nn.Module, optimiser: Optimizer) -> None:
    for each in _watches[loss].values():
        if each.passes and not each.over:
            if each.parameter.is_cuda and torch.cuda.is_current_stream_capturing():
                return
            each.before_step(optimiser)


def watch(loss: nn.Module) -> None:
    """Watch those parameters of `loss` that have not been watched."""
    before, now = _watches.get(loss, {}), dict[int, _Watch]()
    for p in loss.parameters():
        if (
            p.is_leaf
            and p.is_floating_point()
            and p.numel()
            and not (p.is_meta or p.is_inference())
        ):
            now[id(p)] = before.pop(id(p)) if id(p) in before else _Watch(loss, p)
    for replaced in before.values():
        replaced.end()
    _watches[loss] = now
    remainders.keep(loss)


def unwatch(parameter: Tensor) -> None:
    for watches in _watches.values():
        if found := watches.get(id(parameter)):
            found.end()
