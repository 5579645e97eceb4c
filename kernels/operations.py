"""The backend's interface for the operations on the row pipeline. See `_ops/backends.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from legendretron_fast._core.checks import check_labels
from legendretron_fast._options import Options, accumulator, class_count

from . import losses
from .losses import Plug
from .pipeline import Pipeline, Problem, saved_sizes
from .runtime import INTERPRETED, on_device_of

_Gradients = tuple[Tensor | None, ...]


def _forward(
    problem: Problem, options: Options, plug: Plug, differentiable: bool
) -> tuple[Tensor, Tensor]:
    input = problem.input
    shape = input.shape if plug.value else input.shape[: options.reduction == "none"]
    result = input.new_empty(shape, dtype=options.out_dtype or input.dtype)
    # `saved` must be wholly written, and the net's adjoints are then left out.
    allocate = input.new_empty if differentiable or problem.rows is None else input.new_zeros
    saved = allocate(sum(saved_sizes(problem, options, plug)), dtype=accumulator(input.dtype))
    with on_device_of(input):
        pipeline = Pipeline(problem, options, plug, saved, differentiable)
        pipeline.run_forward(result, options.reduction)
    return result, saved


def _backward(
    grad: Tensor,
    saved: Tensor,
    problem: Problem,
    options: Options,
    plug: Plug,
    needs: Sequence[bool],
) -> _Gradients:
    grads = tuple(
        torch.empty_like(t, memory_format=torch.contiguous_format)
        if need and t is not None
        else None
        for t, need in zip(problem, needs, strict=False)
    )
    if plug.value:
        problem = problem._replace(target=grad if grad.stride(1) == 1 else grad.contiguous())
    with on_device_of(problem.input):
        pipeline = Pipeline(problem, options, plug, saved, True)
        pipeline.run_backward(None if plug.value else grad, grads)
    return grads


def _loss_plug(problem: Problem, options: Options) -> Plug:
    assert problem.target is not None
    dense = problem.target.is_floating_point() or options.label_smoothing > 0
    return losses.for_loss(options, dense, problem.rows is not None)


def loss_saved_size(*arguments: Any) -> int:
    problem, options = Problem(*arguments[:-1]), arguments[-1]
    return sum(saved_sizes(problem, options, _loss_plug(problem, options)))


def loss_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
    differentiable: bool,
) -> tuple[Tensor, Tensor]:
    if INTERPRETED and input.is_cpu and not target.is_floating_point():
        check_labels(target, class_count(input.shape[1], options), options.ignore_index)
    problem = Problem(input, target, weight, rows, scalars, link)
    return _forward(problem, options, _loss_plug(problem, options), differentiable)


def loss_backward(grad: Tensor, saved: Tensor, *arguments: Any) -> _Gradients:
    *operands, options, needs = arguments
    problem = Problem(*operands)
    return _backward(grad, saved, problem, options, _loss_plug(problem, options), needs)


def net_saved_size(input: Tensor, rows: Tensor, scalars: Tensor, options: Options) -> int:
    return sum(saved_sizes(Problem(input, rows=rows, scalars=scalars), options, losses.NET))


def net_forward(
    input: Tensor, rows: Tensor, scalars: Tensor, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    # Nothing is done ahead for the backward pass, so one compiled form serves both cases.
    return _forward(Problem(input, rows=rows, scalars=scalars), options, losses.NET, True)


def net_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    problem = Problem(input, rows=rows, scalars=scalars)
    wanted = needs[0], False, False, needs[1], needs[2], False
    grads = _backward(grad, saved, problem, options, losses.NET, wanted)
    return grads[0], grads[3], grads[4]


def squash_saved_size(input: Tensor, link: Tensor | None, options: Options) -> int:
    return sum(saved_sizes(Problem(input, link=link), options, losses.for_squash(options)))


def squash_forward(
    input: Tensor, link: Tensor | None, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    return _forward(Problem(input, link=link), options, losses.for_squash(options), differentiable)


def squash_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    link: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    problem, plug = Problem(input, link=link), losses.for_squash(options)
    grads = _backward(grad, saved, problem, options, plug, (needs[0], *[False] * 4, needs[1]))
    return grads[0], grads[5]
