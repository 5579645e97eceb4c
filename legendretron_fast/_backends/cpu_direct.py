"""A short way from a training step's loss call to the C++ kernels.

At 64 × 1,000 the general route's checks and copies take longer than the kernels. This one hands
the operands over as they are. The C++ side refuses whatever it cannot take, and the caller then
goes the general way, which conforms the operands or explains the fault.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from .._options import Options
from . import reference
from .extension import AVAILABLE, native


class DirectLoss(torch.autograd.Function):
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
        loss = input.new_empty(input.shape[0] if options.reduction == "none" else ())
        threads = torch.get_num_threads()
        step = native.Step(options, threads, input, target, weight, rows, scalars, link, loss)
        ctx.state = step, options
        ctx.save_for_backward(input, target, weight, rows, scalars, link)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        step, options = ctx.state
        needs = ctx.needs_input_grad
        operands = input, target, weight, rows, scalars, link = ctx.saved_tensors
        if torch.is_grad_enabled() or not _has_storage(grad) or torch.compiler.is_compiling():
            return *reference.differentiate("loss", grad, operands, options, needs), None
        d_input = torch.empty_like(input, memory_format=torch.contiguous_format)
        d_rows = torch.empty_like(rows) if needs[3] else None
        d_scalars = torch.empty_like(scalars) if needs[4] else None
        d_link = torch.empty_like(link) if needs[5] else None
        step.backward(
            input, target, weight, rows, scalars, link, grad, d_input, d_rows, d_scalars, d_link
        )
        return d_input, None, None, d_rows, d_scalars, d_link, None


# Function.apply's Python part serves torch.func, which never comes this way.
_apply = super(torch.autograd.Function, DirectLoss).apply  # type: ignore[misc]


def try_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
) -> Tensor | None:
    """The loss of plain CPU logits that need a gradient, under integer labels; otherwise None."""
    if (
        torch.compiler.is_compiling()
        or not (AVAILABLE and type(input) is Tensor and type(target) is Tensor)
        or not (input.is_cpu and input.requires_grad and torch.is_grad_enabled())
        or input.dtype not in (torch.float32, torch.float64)
        or target.dtype is not torch.int64
        or input.dim() != 2
        or options.backend not in ("auto", "cpu")
        or options.shard is not None
        or options.out_dtype is not None
        or getattr(weight, "requires_grad", False)
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return None
    try:
        return _apply(input, target, weight, rows, scalars, link, options)
    except (TypeError, ValueError, RuntimeError):
        return None
