"""Float32 updates for a loss's parameters that have to be in half precision.

A cast leaves them in float32, but FSDP2 wants one dtype in a group, and a model may be built or
loaded in bfloat16. An update of less than 0.2% of a value would then be rounded away. So the
optimiser steps on a float32 stand-in, and what the rounding leaves over is kept for the next step.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import optimisers
from .._core.torch_state import HALVES


class _StandIns:
    """The hooks around the steps of one optimiser."""

    def __init__(self, optimiser: Optimizer) -> None:
        self.remainders: dict[Tensor, Tensor | float] = {}
        # A group's list, a place in it, the parameter that belongs there, and its value.
        self.replaced: list[tuple[list[Tensor], int, Tensor, Tensor]] = []
        optimiser.register_step_pre_hook(self.before_step)
        optimiser.register_step_post_hook(self.take_out)

    def before_step(self, optimiser: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        def outside(closure: Callable[[], Any]) -> Any:
            self.take_out(optimiser)
            result = closure()
            self.put_in(optimiser)
            return result

        def wrapped(value: Any) -> Any:
            return (lambda: outside(value)) if callable(value) else value

        self.put_in(optimiser)
        if len(args) > 1:
            args = args[0], wrapped(args[1]), *args[2:]
        if "closure" in kwargs:
            kwargs = {**kwargs, "closure": wrapped(kwargs["closure"])}
        return args, kwargs

    @torch.no_grad()
    def put_in(self, optimiser: Optimizer) -> None:
        for held in (group["params"] for group in optimiser.param_groups):
            for i, p in enumerate(held):
                if p.dtype not in HALVES or p not in self.remainders:
                    continue
                held[i] = wide = nn.Parameter(p.float() + self.remainders[p], p.requires_grad)
                wide.grad = None if p.grad is None else p.grad.float()
                self.replaced.append((held, i, p, p.clone()))
                if p in optimiser.state:
                    state = optimiser.state[wide] = optimiser.state.pop(p)
                    for key, value in state.items():  # loading casts them to the parameter's dtype
                        if isinstance(value, Tensor) and value.dtype in HALVES:
                            state[key] = value.float()

    @torch.no_grad()
    def take_out(self, optimiser: Optimizer, *_: Any) -> None:
        while self.replaced:
            held, i, p, before = self.replaced.pop()
            wide, held[i] = held[i], p
            rounded = wide.to(p.dtype)
            # An optimiser that wraps another, as ZeRO's does, writes to the parameter itself.
            p.copy_(rounded.where(p == before, p))
            self.remainders[p] = wide - rounded
            if wide in optimiser.state:
                optimiser.state[p] = optimiser.state.pop(wide)


_stand_ins: weakref.WeakKeyDictionary[Optimizer, _StandIns] = weakref.WeakKeyDictionary()


def _enrol(loss: nn.Module, optimiser: Optimizer) -> None:
    for p in loss.parameters():
        if p.dtype in HALVES and optimisers.group_of(optimiser, p) is not None:
            if optimiser not in _stand_ins:
                _stand_ins[optimiser] = _StandIns(optimiser)
            _stand_ins[optimiser].remainders.setdefault(p, 0.0)


def keep(loss: nn.Module) -> None:
    """Do this for `loss` under any optimiser, if it has parameters in half precision."""
    if any(p.dtype in HALVES for p in loss.parameters()):
        optimisers.listen(loss, _enrol)
