"""Choose how an operation runs: a Function, a custom op, the bare kernel or the reference."""

from typing import Any

import torch
from torch import Tensor

from .._options import Options
from ..autograd import FusedGEV, FusedLoss, FusedNet, FusedSquash, _traced
from . import execute, library, reference
from .backends import wants_reference
from .operations import Operands, Operation

_FUNCTIONS: dict[str, Any] = {
    "loss": FusedLoss,
    "net": FusedNet,
    "squash": FusedSquash,
    "gev": FusedGEV,
}


def exporting() -> bool:
    # In torch 2.11, `is_exporting()` is true under torch.compile too.
    return torch.compiler._is_exporting_flag


def _needs_reference(input: Tensor, options: Options) -> bool:
    if wants_reference(options.backend, input):
        return True
    if not torch.compiler.is_compiling() and torch._C._is_tracing():
        return options.backend == "auto"  # torch.jit.trace, as for torch.export
    if exporting():
        # An exported program then runs where this package is not installed.
        return options.backend == "auto"
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def route(operation: Operation, operands: Operands, options: Options) -> Tensor:
    """Apply `operation` by the cheapest route that gives the derivatives in demand."""
    input = operands[0]
    if _needs_reference(input, options):
        operation.check(*operands, options)
        return reference.evaluate(operation.name, operands, options)
    differentiable = False
    if torch.is_grad_enabled():
        for tensor in operands:
            if getattr(tensor, "requires_grad", False):
                differentiable = True
                break
    if torch.compiler.is_compiling() and options.shard is None:
        return library.run_forward(operation, operands, options, differentiable)[0]
    if differentiable:
        return _FUNCTIONS[operation.name].apply(*operands, options)
    run = library.run_forward if _traced(input, options) else execute.forward
    return run(operation, operands, options, False)[0]
