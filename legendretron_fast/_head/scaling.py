"""Scaling the gradients that came with the loss, without reading the upstream gradient.

That one may be infinite, as when a summed loss is divided by a token count of 0. So what no
counted row has added to is multiplied by 0 instead, and stays zero.
"""

from typing import Any

import torch
from torch import Tensor

from .chunks import Head, Plan
from .sweep import Gradients


def factors(grads: Gradients, head: Head, plan: Plan, grad: Tensor) -> list[Any]:
    """What to multiply each of `grads` by."""
    target, sums = head.target, Head(*grads)  # type: ignore[arg-type]
    if target.is_floating_point():
        counted = target.new_ones(target.shape[0], dtype=torch.bool)
    else:
        counted = target != plan.options.ignore_index
    scales = Head(*[torch.where(counted.any(), grad, 0.0)] * len(head))
    if sums.features is not None:
        scales = scales._replace(features=torch.where(counted[:, None], grad, 0.0))
    if sums.scalars is not None:  # of which the net may hold some fixed
        scales = scales._replace(scalars=torch.where(sums.scalars != 0, grad, 0.0))
    return list(scales)


def scaled(grads: Gradients, head: Head, plan: Plan, grad: Tensor) -> Gradients:
    """`grads` times their factors: in place, or rounded to the operand's dtype in the same pass."""

    def times(total: Tensor, operand: Any, factor: Tensor) -> Tensor:
        out = total if total.dtype is operand.dtype else operand.new_empty(total.shape)
        return torch.mul(total, factor, out=out)

    each = zip(grads, head, factors(grads, head, plan, grad), strict=True)
    return [None if g is None else times(g, operand, factor) for g, operand, factor in each]
