"""The head's reference: all the logits at once, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import reference
from .._ops.plan import Gradients
from .._options import accumulator
from . import top
from .chunks import Head, Plan


def _logits(head: Head, plan: Plan) -> Tensor:
    factors: list[Any] = [None if t is None else t.to(plan.dtype) for t in head[:3]]
    if head.target is not None and not head.target.is_floating_point():
        ignored = head.target == plan.options.ignore_index
        factors[0] = factors[0].masked_fill(ignored[:, None], 0.0)
    return F.linear(*factors)


def loss(head: Head, plan: Plan) -> Tensor:
    """Differentiable to any order."""
    options = plan.options._replace(out_dtype=accumulator(plan.dtype))
    if head.noisy:
        return reference.evaluate("noisy", (_logits(head, plan), *head[3:7]), options)
    return reference.evaluate("loss", (_logits(head, plan), *head[3:]), options)


def evidence(head: Head, plan: Plan) -> Tensor:
    return reference.saved_by("noisy", (_logits(head, plan), *head[3:7]), plan.options)


def differentiate(head: Head, plan: Plan, grad: Tensor, needs: Sequence[bool]) -> Gradients:
    with torch.autocast(grad.device.type, enabled=False):
        return reference.pull_back(lambda own: loss(Head(*own), plan), grad, head, needs)


def topk(head: Head, plan: Plan, k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
    options = plan.options._replace(backend="reference")
    values, indices = top.ranked(_logits(head, plan), head, k, options, allowed)
    return values.detach(), indices  # no_grad does not stop forward mode
