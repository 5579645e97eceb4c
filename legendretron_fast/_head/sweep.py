"""One sweep over the chunks: the rows' losses and, if wanted, every gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_labels
from .._ops.operations import LOSS, NOISY, Operation
from .._ops.planning import planned
from .._options import Options, accumulator, class_count
from ..reference.noisy import FIELDS
from .chunks import Head, Plan, chunks, products_for, spread, with_plan_dtype

Gradients = list[Tensor | None]


def _chunk_loss(
    operation: Operation,
    operands: tuple[Any, ...],
    options: Options,
    upstream: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor, Sequence[Tensor | None], Tensor]:
    plan = planned(operation, operands, options, ())
    losses, saved = plan.forward(operands, any(needs))
    return losses, plan.backward(upstream, saved, operands, needs) if any(needs) else (), saved


def _check_labels(head: Head, options: Options) -> None:
    """A chunk's own error would count rows from its start. Triton gives NaN, and no error."""
    if not head.target.is_floating_point() and options.backend != "triton":
        check_labels(head.target, class_count(len(head.weight), options), options.ignore_index)


def evidence_shape(head: Head) -> tuple[int, int]:
    assert head.rows is not None
    return head.rows.shape[0], FIELDS + head.rows.shape[1]


def sweep(
    head: Head, plan: Plan, upstream: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor, Gradients, Tensor | None]:
    """The loss, a gradient wherever `needs` says, and the noisy-label loss's evidence.

    The loss is summed unless the reduction is "none". Everything comes back in the accumulator's
    dtype. `upstream` is the loss's gradient; None is 1.
    """
    _check_labels(head, plan.options)
    wide, features = accumulator(plan.dtype), head.features
    options = plan.options._replace(reduction="none", out_dtype=wide)
    losses = features.new_zeros(len(features), dtype=wide)
    upstream = (losses.new_ones(()) if upstream is None else upstream).expand(len(losses))
    grads = spread([losses.new_empty(t.shape) for t in head.marked(needs)], needs)
    d_features, d_weight, d_bias, d_target, _, *d_learned = grads
    for grad in grads:
        if grad is not None and grad is not d_weight:  # the first chunk overwrites that one
            grad.zero_()

    evidence = losses.new_zeros(evidence_shape(head)) if head.noisy else None
    first = True
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        head = with_plan_dtype(head, plan)
        products, chunk_needs = products_for(head, plan), (any(needs[:3]), *needs[3:])
        for which, part, logits in chunks(head, plan, products):
            operands: tuple[Any, ...]
            operation, operands = LOSS, (logits, head.target[which], *head[4:])
            if evidence is not None:
                lines: Any = head[5:7]
                operation, operands = NOISY, (*operands[:3], *[t[which] for t in lines])
            got: Any
            losses[which], got, saved = _chunk_loss(
                operation, operands, options, upstream[which], chunk_needs
            )
            if evidence is not None:
                evidence[which] = saved[: len(part) * evidence.shape[1]].view(len(part), -1)
            if d_features is not None:
                d_features[which] = products.features_gradient(got[0]).to(wide)
            if d_weight is not None:
                products.add_weight_gradient(d_weight, got[0], part, first)
            if d_bias is not None:
                d_bias += got[0].sum(0, dtype=wide)
            if d_target is not None:
                d_target[which] = got[1].to(wide)
            for i, total in enumerate(d_learned, 3):
                if total is not None:
                    total += got[i]
            first, got = False, None  # frees this chunk's gradient before the next is made
    if first and d_weight is not None:
        d_weight.zero_()
    if options.shard is not None and d_features is not None:
        options.shard.all_reduce(d_features)
    return losses if plan.options.reduction == "none" else losses.sum(), grads, evidence
