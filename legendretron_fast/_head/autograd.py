"""The head's derivatives, and the custom ops through which tracers see it whole.

An unfused head takes three matrix products. Recomputing the logits in the backward pass would
make four, so where the upstream gradient is one number the forward pass takes the gradients too,
and the backward pass only scales them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.torch_state import EAGER, for_kernels, mode
from .._ops import reference
from .._ops.backends import wants_reference
from .._ops.library import OPTIONS_SCHEMA, flat_options
from .._options import Options, accumulator
from ..autograd import _as_op, _wants_plain_torch
from . import top
from .chunks import Head, Plan, spread
from .sweep import Gradients, sweep

_COUNT = len(Head._fields)
_NONE = [False] * _COUNT


def _early(head: Head, plan: Plan) -> list[bool]:
    """The gradients that the forward pass takes.

    float16 waits: a loss scale must multiply the logits' gradient before that is rounded. So does
    the reference, whose own use of autograd must not run inside a checkpointed forward pass.
    """
    waits = plan.options.reduction == "none" or plan.dtype is torch.float16
    if waits or not torch.is_grad_enabled() or wants_reference(plan.options.backend, head.features):
        return _NONE
    return [t is not None and t.requires_grad for t in head]


def _unfused(head: Head, plan: Plan) -> Tensor:
    """The same loss from all the logits at once, differentiable to any order."""
    factors: list[Any] = [None if t is None else t.to(plan.dtype) for t in head[:3]]
    if not head.target.is_floating_point():
        ignored = head.target == plan.options.ignore_index
        factors[0] = factors[0].masked_fill(ignored[:, None], 0.0)
    options = plan.options._replace(out_dtype=accumulator(plan.dtype))
    return reference.evaluate("loss", (F.linear(*factors), *head[3:]), options)


def _differentiate(head: Head, plan: Plan, grad: Tensor, needs: Sequence[bool]) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views keep the gradients apart when one operand was computed from another.
        wanted = [t.view_as(t) for t in head.marked(needs)]
        own: list[Any] = [
            t if view is None else view for t, view in zip(head, spread(wanted, needs), strict=True)
        ]
        loss = _unfused(Head(*own), plan)
    return spread(torch.autograd.grad(loss, wanted, grad, create_graph=create_graph), needs)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, early: list[bool], *tensors: Any) -> Tensor:
        ctx.plan, ctx.early = plan, early
        ctx.save_for_backward(*tensors)
        loss, ctx.grads = sweep(Head(*tensors), plan, None, early)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        head, needs = Head(*ctx.saved_tensors), ctx.needs_input_grad[2:]
        # Given away, not copied: the weight's is as large as the weight.
        grads, ctx.grads = ctx.grads, None
        if (plain := for_kernels(grad)) is None:
            return None, None, *_differentiate(head, ctx.plan, grad, needs)
        if not any(ctx.early):
            return None, None, *sweep(head, ctx.plan, plain, needs)[1]
        if grads is None:  # a second pass over a retained graph
            grads = sweep(head, ctx.plan, None, ctx.early)[1]
        return None, None, *[None if g is None else g.mul_(grad) for g in grads]


def _split(arguments: Sequence[Any]) -> tuple[Head, Plan]:
    *options, dtype, chunk_rows = arguments[_COUNT:]
    return Head(*arguments[:_COUNT]), Plan(Options(*options), dtype, chunk_rows)


def _joined(head: Head, plan: Plan) -> tuple[Any, ...]:
    return *head, *flat_options(plan.options), plan.dtype, plan.chunk_rows


def _sweep_op(*arguments: Any) -> list[Tensor]:
    loss, grads = sweep(*_split(arguments[:-2]), *arguments[-2:])
    return [loss, *[g for g in grads if g is not None]]


def _fake_sweep(*arguments: Any) -> list[Tensor]:
    head, plan = _split(arguments[:-2])
    shapes = [head.features.shape[:1] if plan.options.reduction == "none" else ()]
    shapes += [t.shape for t in head.marked(arguments[-1])]
    return [head.features.new_empty(shape, dtype=accumulator(plan.dtype)) for shape in shapes]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    head, ctx.plan = _split(inputs[:-2])
    ctx.early, ctx.arguments = inputs[-1], len(inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*head, *output[1:])


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved, needs, grad = ctx.saved_tensors, list(ctx.needs_input_grad[:_COUNT]), upstream[0]
    head = Head(*saved[:_COUNT])
    if grad is None:
        grads: Gradients = [None] * _COUNT
    elif torch.is_grad_enabled():
        grads = _differentiate(head, ctx.plan, grad, needs)
    elif needs == list(ctx.early):
        grads = spread([g * grad for g in saved[_COUNT:]], needs)
    else:
        op = torch.ops.legendretron_fast.linear
        grads = spread(op(*_joined(head, ctx.plan), grad, needs)[1:], needs)
    return *grads, *[None] * (ctx.arguments - _COUNT)


def _topk_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return top.topk(*_split(arguments[:-1]), arguments[-1])


def _fake_topk(*arguments: Any) -> tuple[Tensor, Tensor]:
    (features, *_), plan = _split(arguments[:-1])
    values = features.new_empty(features.shape[0], arguments[-1], dtype=accumulator(plan.dtype))
    return values, torch.empty_like(values, dtype=torch.int64)


def _register() -> None:
    arguments = (
        "Tensor features, Tensor weight, Tensor? bias, Tensor? target, Tensor? class_weight, "
        f"Tensor? rows, Tensor? scalars, Tensor? link, {OPTIONS_SCHEMA}, ScalarType logits_dtype, "
        "SymInt? chunk_rows"
    )
    name, schema = "legendretron_fast::linear", "Tensor? upstream, bool[] needs) -> Tensor[]"
    op = torch.library.custom_op(name, _sweep_op, mutates_args=(), schema=f"({arguments}, {schema}")
    op.register_fake(_fake_sweep)
    op.register_autograd(_backward, setup_context=_setup_context)
    schema = f"({arguments}, SymInt k) -> (Tensor, Tensor)"
    op = torch.library.custom_op(name + "_topk", _topk_op, mutates_args=(), schema=schema)
    op.register_fake(_fake_topk)


_register()


def head_loss(head: Head, plan: Plan) -> Tensor:
    """The loss under reduction "sum" or "none", in the accumulator's dtype."""
    how = mode(head)
    if head.features.is_meta or (
        how is not EAGER and _wants_plain_torch(how, head.features, plan.options)
    ):
        return _unfused(head, plan)
    early = _early(head, plan)
    if how is not EAGER and _as_op(head.features, plan.options):
        return torch.ops.legendretron_fast.linear(*_joined(head, plan), None, early)[0]
    return _HeadLoss.apply(plan, early, *head)


def head_topk(head: Head, plan: Plan, k: int) -> tuple[Tensor, Tensor]:
    """`top.topk`, through the dispatcher unless the classes are sharded."""
    with torch.no_grad():
        if plan.options.shard is not None:
            return top.topk(head, plan, k)
        return torch.ops.legendretron_fast.linear_topk(*_joined(head, plan), k)
