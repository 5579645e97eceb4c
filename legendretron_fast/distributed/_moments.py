"""An optimiser's state for `rows` that were split across a process group.

Like `rows`, it is plain tensors that differ between the ranks. So the optimiser's state dict
describes them, or `torch.distributed.checkpoint` would keep one rank's and hand it to all.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._core import optimisers
from . import _state

# For each loss, the optimisers that have its hooks.
_hooked: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Optimizer]] = weakref.WeakKeyDictionary()


def follow(loss: Any) -> None:
    """An optimiser has no state before its first step, which is when it is found."""
    optimisers.listen(loss, _before_step)


def _before_step(loss: Any, optimiser: Optimizer) -> None:
    if isinstance(loss.rows, DTensor) or optimisers.group_of(optimiser, loss.rows) is None:
        return
    hooked = _hooked.setdefault(loss, weakref.WeakSet())
    if optimiser not in hooked:
        hooked.add(optimiser)
        optimiser.register_state_dict_post_hook(functools.partial(_describe, loss))
        optimiser.register_load_state_dict_post_hook(functools.partial(_localise, loss))
        _localise(loss, optimiser)  # it may have been loaded already


def _describe(loss: Any, optimiser: Optimizer, state_dict: dict[str, Any]) -> None:
    rows, peers = loss.rows, loss._peers
    places = [place for group in state_dict["param_groups"] for place in group["params"]]
    for place, parameter in zip(places, optimisers.held_by(optimiser), strict=False):
        if parameter is not rows or place not in state_dict["state"]:
            continue
        state = state_dict["state"][place] = dict(state_dict["state"][place])
        for key, value in state.items():
            if type(value) is Tensor and value.dim():
                # Adafactor keeps means over a rank's columns. Only their name tells them from
                # the columns themselves on every rank, since one may hold a single column.
                by_column = value.shape[-1] == rows.shape[-1] and "row" not in str(key)
                sizes = loss._sizes if by_column else [value.shape[-1]] * peers.world
                state[key] = _state.described(value, peers, sizes)
                # `torch.save` on each rank writes that rank's plain tensor.
                state[key].__reduce_ex__ = value.__reduce_ex__


def _localise(loss: Any, optimiser: Optimizer) -> None:
    rows = loss.rows
    state, whole = optimiser.state.get(rows, {}), loss._whole_shape("rows", rows)
    for key, value in state.items():
        state[key] = _state.loadable(value, "rows", rows, whole, loss._peers, loss._sizes)
