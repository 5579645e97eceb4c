"""The custom ops through which tracers see the head whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.library import OPTIONS_SCHEMA, flat_options, read_options
from .._options import accumulator
from . import scaling, top, unfused
from .chunks import Head, Plan, spread
from .sweep import evidence_shape, sweep

_COUNT = len(Head._fields)


def _split(arguments: Sequence[Any]) -> tuple[Head, Plan]:
    *options, dtype, chunk_rows = arguments[_COUNT:]
    return Head(*arguments[:_COUNT]), Plan(read_options(options), dtype, chunk_rows)


def joined(head: Head, plan: Plan) -> tuple[Any, ...]:
    return *head, *flat_options(plan.options), plan.dtype, plan.chunk_rows


def _sweep_op(*arguments: Any) -> list[Tensor]:
    loss, grads, evidence = sweep(*_split(arguments[:-2]), *arguments[-2:])
    return [t for t in (loss, *grads, evidence) if t is not None]


def _fake_sweep(*arguments: Any) -> list[Tensor]:
    head, plan = _split(arguments[:-2])
    shapes: list[Sequence[int]] = [
        head.features.shape[:1] if plan.options.reduction == "none" else ()
    ]
    shapes += [t.shape for t in head.marked(arguments[-1])]
    shapes += [evidence_shape(head)] if head.noisy else []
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
        grads: Sequence[Tensor | None] = [None] * _COUNT
    elif needs == list(ctx.early) and not torch.is_grad_enabled():
        sums = spread(saved[_COUNT:], needs)
        scales = scaling.factors(sums, head, ctx.plan, grad)
        grads = [None if g is None else g * f for g, f in zip(sums, scales, strict=True)]
    else:
        grads = run_backward(head, ctx.plan, grad, needs)
    return *grads, *[None] * (ctx.arguments - _COUNT)


def _topk_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return top.topk(*_split(arguments[:-1]), arguments[-1])


def _allowed_topk_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return top.topk(*_split(arguments[:-2]), *arguments[-2:])


def _fake_topk(*arguments: Any) -> tuple[Tensor, Tensor]:
    (features, *_), plan = _split(arguments[:-1])
    values = features.new_empty(features.shape[0], arguments[-1], dtype=accumulator(plan.dtype))
    return values, torch.empty_like(values, dtype=torch.int64)


def run_forward(head: Head, plan: Plan, wanted: list[bool]) -> tuple[Tensor, Tensor | None]:
    """The loss and any evidence. The `wanted` gradients come too, and wait to be scaled."""
    results = torch.ops.legendretron_fast.linear(*joined(head, plan), None, wanted)
    return results[0], results[-1] if head.noisy else None


def run_backward(
    head: Head, plan: Plan, grad: Tensor, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients, from a sweep of their own."""
    if torch.is_grad_enabled():
        return unfused.differentiate(head, plan, grad, needs)
    results = torch.ops.legendretron_fast.linear(*joined(head, plan), grad, list(needs))
    return spread(results[1:], needs)


def run_topk(head: Head, plan: Plan, k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
    if allowed is None:
        return torch.ops.legendretron_fast.linear_topk(*joined(head, plan), k)
    return torch.ops.legendretron_fast.linear_topk_allowed(*joined(head, plan), k, allowed)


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
    name, schema = name + "_topk_allowed", schema.replace("SymInt k", "SymInt k, Tensor allowed")
    op = torch.library.custom_op(name, _allowed_topk_op, mutates_args=(), schema=schema)
    op.register_fake(lambda *arguments: _fake_topk(*arguments[:-1]))


_register()
