"""The fused operations as `torch.autograd.Function`s.

They take logits of shape (N, K) and an `Options`. `legendretron_fast.functional` adds the other
shapes, autocast and the `torch.func` transforms.
"""

from typing import Any

import torch
from torch import Tensor

from ._ops import execute, library
from ._ops.operations import GEV, LOSS, NET, SQUASH, Operands, Operation
from ._options import Options

__all__ = ["FusedGEV", "FusedLoss", "FusedNet", "FusedSquash", "Options"]

_Gradients = tuple[Tensor | None, ...]
_PLAIN = (Tensor, torch.nn.Parameter)


def _traced(input: Tensor, options: Options) -> bool:
    """Whether a tracer or a tensor subclass must see the call as an op."""
    if options.shard is not None or options.backend == "reference":
        return False
    return (
        torch.compiler.is_compiling()
        or type(input) not in _PLAIN
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _forward(ctx: Any, operation: Operation, operands: Operands, options: Options) -> Tensor:
    ctx.options = options
    traced = ctx.traced = isinstance(operands[0], Tensor) and _traced(operands[0], options)
    run = library.run_forward if traced else execute.forward
    result, saved = run(operation, operands, options, True)
    ctx.save_for_backward(saved, *operands)
    return result


def _backward(ctx: Any, operation: Operation, grad: Tensor) -> _Gradients:
    tensors = ctx.saved_tensors
    traced = ctx.traced or _traced(tensors[1], ctx.options)
    run = library.run_backward if traced else execute.backward
    return *run(operation, grad, tensors[0], tensors[1:], ctx.options, ctx.needs_input_grad), None


class FusedLoss(torch.autograd.Function):
    """`apply(input, target, weight, rows, scalars, link, options)`: every multiclass loss.

    `options.loss` names the squash. `rows` and `scalars` are the monotone net's parameters, or
    None for no net. `link` is the canonical link's weights and rates, stacked, or else None.
    Gradients reach `input`, a probability `target`, `rows`, `scalars` and `link`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        rows: Tensor | None,
        scalars: Tensor | None,
        link: Tensor | None,
        options: Options,
    ) -> Tensor:
        return _forward(ctx, LOSS, (input, target, weight, rows, scalars, link), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:  # type: ignore[override]
        return _backward(ctx, LOSS, grad)


class FusedNet(torch.autograd.Function):
    """`apply(input, rows, scalars, options)`: the monotone net alone."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, scalars: Tensor, options: Options) -> Tensor:
        return _forward(ctx, NET, (input, rows, scalars), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:  # type: ignore[override]
        return _backward(ctx, NET, grad)


class FusedSquash(torch.autograd.Function):
    """`apply(input, link, options)`: entmax's probabilities, or the canonical link's logs."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, link: Tensor | None, options: Options) -> Tensor:
        return _forward(ctx, SQUASH, (input, link), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:  # type: ignore[override]
        return _backward(ctx, SQUASH, grad)


class FusedGEV(torch.autograd.Function):
    """`apply(input, target, weight, pos_weight, options)`: the GEV loss, on input of any shape."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        pos_weight: Tensor | None,
        options: Options,
    ) -> Tensor:
        return _forward(ctx, GEV, (input, target, weight, pos_weight), options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:  # type: ignore[override]
        return _backward(ctx, GEV, grad)
