"""How a loss finds the optimiser that trains it, which nobody introduces to it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

Listener = Callable[[Any, Optimizer], None]  # of the module that asked, and the optimiser


class _Hook:
    """Stays on all optimisers of the process for as long as some module holds it.

    The modules share one, as a hook that the garbage collector removed while another ran would
    break torch's loop over them.
    """

    def __init__(self) -> None:
        weakref.finalize(self, register_optimizer_step_pre_hook(_before_step).remove)
        _hooks.add(self)


_hooks: weakref.WeakSet[_Hook] = weakref.WeakSet()  # at most one
_listening: weakref.WeakKeyDictionary[nn.Module, dict[Listener, _Hook]]
_listening = weakref.WeakKeyDictionary()


def _before_step(optimiser: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for reference in _listening.keyrefs():  # a copy, since another thread may add to it
        if (module := reference()) is not None:
            for listener in list(_listening[module]):
                listener(module, optimiser)


def listen(module: nn.Module, listener: Listener) -> None:
    """Call `listener(module, optimiser)` before any optimiser's steps, while `module` lives."""
    _listening.setdefault(module, {})[listener] = next(iter(_hooks), None) or _Hook()


def stop_listening(module: nn.Module, listener: Listener) -> None:
    _listening.get(module, {}).pop(listener, None)


def held_by(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def group_of(optimiser: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    groups = optimiser.param_groups
    return next((g for g in groups if any(p is parameter for p in g["params"])), None)
