"""Run one operation's forward or backward pass on the chosen backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._options import Options
from . import reference
from .backends import choose
from .operations import Operands, Operation


def plain(grad: Tensor) -> Tensor:
    """`grad` with its values in its memory: torch negates and zeroes some tensors lazily."""
    if grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg()


def forward(
    operation: Operation, operands: Operands, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    """The result, and what `backward` needs from this pass."""
    operation.check(*operands, options)
    kernel = getattr(choose(options.backend, operands[0]), operation.name + "_forward")
    return kernel(*operation.conform(*operands), options, differentiable)


def backward(
    operation: Operation,
    grad: Tensor,
    saved: Tensor,
    operands: Operands,
    options: Options,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """A gradient, or None, for each operand."""
    backend = choose(options.backend, operands[0])
    # The kernels give first derivatives of plain tensors. A double backward turns grad mode on,
    # and a batched gradient has no storage.
    if backend is reference or torch.is_grad_enabled() or not torch._C._has_storage(grad):
        return reference.differentiate(operation.name, grad, operands, options, needs)
    kernel = getattr(backend, operation.name + "_backward")
    return kernel(plain(grad), saved, *operation.conform(*operands), options, needs)
