"""A short way from a training step's loss call to the C++ kernels.

At 64 × 1,000 the general route's checks take longer than the kernels. This one hands the operands
over as they are. The C++ side refuses whatever it cannot take, and the caller then goes the general
way, which conforms the operands or explains the fault.

The forward pass prepares the backward one, which uses that up; a second backward prepares again.
Where the work fits the caches, it prepares the gradients themselves, in one pass over the logits.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd import forward_ad

from .._options import MAX_ROWS, Options
from . import library, reference
from .execute import plain
from .extension import AVAILABLE, native
from .operations import LOSS, Operands

_Gradients = tuple[Tensor | None, ...]

# Up to this size of the net's rows, or without a net of one row of logits, a thread's working set
# fits a 1 MiB cache.
_ONE_PASS_NET_BYTES, _ONE_PASS_ROW_BYTES = 320_000, 2**17
# An upstream gradient other than 1 takes a further pass over the logits' gradient. Without a net
# that would outweigh the saving, unless the logits and their gradient fit a 32 MiB cache.
_ONE_PASS_INPUT_BYTES = 2**24

# A bare `empty_like` is the quickest way to a new tensor, by enough to show in a small step.
_SCALARS = {t: torch.empty((), dtype=t, device="cpu") for t in (torch.float32, torch.float64)}


def _prepare(operands: Operands, options: Options, one_pass: bool) -> tuple[Tensor, Any]:
    """The loss, and either its gradients or a `native.Step` that can find them."""
    (input, _, _, rows, scalars, link), threads = operands, torch.get_num_threads()
    reduced = options.reduction != "none"
    loss = torch.empty_like(_SCALARS[input.dtype]) if reduced else input.new_empty(input.shape[0])
    if not one_pass:
        return loss, native.Step(options, threads, *operands, loss)
    grads: _Gradients
    if rows is not None:
        grads = torch.empty_like(input), torch.empty_like(rows), torch.empty_like(scalars), None
    else:
        d_link = None if link is None else torch.empty_like(link)
        grads = torch.empty_like(input), None, None, d_link
    native.loss_with_gradients(options, threads, None, *operands, loss, *grads)
    return loss, grads


def _indirect(
    grad: Tensor, operands: Operands, options: Options, needs: Sequence[bool]
) -> _Gradients:
    """Gradients for compiled autograd, a double backward or a batched upstream gradient."""
    if not torch.compiler.is_compiling():
        return reference.differentiate("loss", grad, operands, options, needs)
    _, saved = library.run_forward(LOSS, operands, options, True)
    return library.run_backward(LOSS, grad, saved, operands, options, needs)


class DirectLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, one_pass: bool, *operands: Any) -> Tensor:
        loss, ctx.prepared = _prepare(operands, options, one_pass)
        ctx.settings = options, one_pass
        ctx.save_for_backward(*operands)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:  # type: ignore[override]
        options, one_pass = ctx.settings
        operands, needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not _has_storage(grad):
            return None, None, *_indirect(grad, operands, options, needs[2:])
        prepared = ctx.__dict__.pop("prepared", None)
        if one_pass and not math.isfinite(scale := grad.item()):
            one_pass, prepared = False, None  # scaling would turn the ignored rows' zeros to NaN
        prepared = prepared or _prepare(operands, options, one_pass)[1]
        if one_pass:
            d_input, d_rows, d_scalars, d_link = prepared
            if scale != 1:
                torch._foreach_mul_([each for each in prepared if each is not None], scale)
        else:
            d_input = torch.empty_like(operands[0], memory_format=torch.contiguous_format)
            d_rows = torch.empty_like(operands[3]) if needs[5] else None
            d_scalars = torch.empty_like(operands[4]) if needs[6] else None
            d_link = torch.empty_like(operands[5]) if needs[7] else None
            prepared.backward(*operands, plain(grad), d_input, d_rows, d_scalars, d_link)
        return None, None, d_input, None, None, d_rows, d_scalars, d_link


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
        or input.dtype not in _SCALARS
        or target.dtype is not torch.int64
        or input.dim() != 2
        or input.numel() > MAX_ROWS  # or a gradient would be allocated before the size is refused
        or input.is_neg()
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
        if rows is None:
            most = min(_ONE_PASS_INPUT_BYTES, input.shape[0] * _ONE_PASS_ROW_BYTES)
            fits = input.nbytes <= most and options.loss != "softmax+"
        else:
            fits = link is None and not options.z_loss and rows.nbytes <= _ONE_PASS_NET_BYTES
        one_pass = (
            fits
            and options.reduction != "none"
            and not options.label_smoothing
            # Checkpointing and offloading could not free gradients that wait for the backward pass.
            and _top_saved_tensors_default_hooks(False) is None
        )
        return _apply(options, one_pass, input, target, weight, rows, scalars, link)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
