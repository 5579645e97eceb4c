"""The head's Function, and the choice among it, the custom ops and the reference.

An unfused head takes three matrix products. Recomputing the logits in the backward pass would
make four, so where the upstream gradient is one number the gradients come with the loss, by the
rules of `_ops/early.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.torch_state import EAGER, TRACED, for_kernels, mode
from .._ops import early
from .._ops.backends import wants_reference
from .._ops.ways import as_op, wants_plain_torch
from . import library, scaling, top, unfused
from .chunks import Head, Plan, on_host
from .sweep import sweep

Loss = tuple[Tensor, Tensor | None]  # and, of the noisy-label loss, its evidence

_NONE = [False] * len(Head._fields)


def _early(head: Head, plan: Plan) -> list[bool]:
    """The gradients that the forward pass can take.

    float16 waits: a loss scale must multiply the logits' gradient before that is rounded. So does
    the reference, whose own use of autograd must not run inside a checkpointed forward pass.
    """
    waits = plan.options.reduction == "none" or plan.dtype is torch.float16
    if waits or not torch.is_grad_enabled() or wants_reference(plan.options.backend, head.features):
        return _NONE
    return [t is not None and t.requires_grad for t in head]


def _backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    head, plan, needs = Head(*ctx.saved_tensors), ctx.plan, ctx.needs_input_grad[2:]
    # Compiled autograd traces the backward pass of an eager forward pass.
    if mode(head) is TRACED and as_op(head.features, plan.options):
        return library.run_backward(head, plan, grad, needs)
    if (plain := for_kernels(grad)) is None:
        return unfused.differentiate(head, plan, grad, needs)
    if ctx.early:
        grads = early.take(ctx, sweep, head, plan, None, needs)
        # A rank that swept again by itself would wait for the others for ever.
        if not on_host(head, plan) or plan.options.shard is not None:
            return scaling.scaled(grads, head, plan, plain)
        if early.scale(grads, plain):
            return grads
        del grads
    return sweep(head, plan, plain, needs)[1]


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, wanted: list[bool], *tensors: Any) -> Loss:
        ctx.plan, ctx.early = plan, any(wanted)
        ctx.save_for_backward(*tensors)
        loss, ctx.prepared, evidence = sweep(Head(*tensors), plan, None, wanted)
        if evidence is not None:
            ctx.mark_non_differentiable(evidence)
        return loss, evidence

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *_backward(ctx, grad)


def head_loss(head: Head, plan: Plan) -> Loss:
    """The loss under reduction "sum" or "none", in the accumulator's dtype."""
    how, features, options = mode(head), head.features, plan.options
    # An eager call runs even the reference a chunk at a time, since memory is what a head is for.
    if features.is_meta or (how is not EAGER and wants_plain_torch(how, features, options)):
        return unfused.loss(head, plan), unfused.evidence(head, plan) if head.noisy else None
    if how is EAGER or options.shard is not None:
        return _HeadLoss.apply(plan, _early(head, plan) if early.allowed() else _NONE, *head)
    # The op saves its gradients as tensors, so hooks can free them.
    return library.run_forward(head, plan, _early(head, plan))


def head_topk(head: Head, plan: Plan, k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
    """`top.topk`. It needs no autograd, so a tracer gets the op on the reference backend too."""
    how, features, options = mode(head), head.features, plan.options
    with torch.no_grad():
        if options.shard is not None or (how is EAGER and not features.is_meta):
            return top.topk(head, plan, k, allowed)
        if how is not TRACED and wants_plain_torch(how, features, options):
            return unfused.topk(head, plan, k, allowed)
        return library.run_topk(head, plan, k, allowed)
