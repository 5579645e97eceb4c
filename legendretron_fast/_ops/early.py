"""Gradients that come with the loss: the rules that `FusedLoss` and the linear head share.

A forward pass that has the logits at hand can find the gradients for an upstream gradient of 1,
which the backward pass then only has to scale.

- Not under saved-tensor hooks: checkpointing and offloading could not free what waits.
- The backward pass gives them away, so a second one finds them again.
- An upstream gradient that is not finite would turn the ignored rows' zeros to NaN, so it must
  not simply multiply them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._core.torch_state import offloading


def allowed() -> bool:
    return not offloading()


def take(ctx: Any, again: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """What the forward pass left as `ctx.prepared`, or else the second result of `again`."""
    # Atomic, since two threads may run backward through one retained graph.
    return ctx.__dict__.pop("prepared", None) or again(*arguments)[1]


def scale(grads: Sequence[Tensor | None], grad: Tensor) -> bool:
    """Multiply in place by a `grad` that the host can read, unless it is not finite."""
    factor = grad.item()
    if factor != 1:
        if not math.isfinite(factor):
            return False
        for each in grads:
            if each is not None:
                each.mul_(factor)
    return True
