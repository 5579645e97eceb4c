"""The Triton backend. docs/gpu.md describes the launches."""

from collections.abc import Sequence

from torch import Tensor

from legendretron_fast._ops.plan import Gradients, Operands, Plan
from legendretron_fast._options import Options

from . import gev, operations, runtime
from .runtime import INTERPRETED

__all__ = ["INTERPRETED", "plan", "saved_size"]


class _Plan(Plan):
    def __init__(self, operation: str, options: Options) -> None:
        module, self.options = gev if operation == "gev" else operations, options
        self.kernels = (
            getattr(module, operation + "_forward"),
            getattr(module, operation + "_backward"),
        )

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        runtime.check_device(operands[0].device)
        return self.kernels[0](*operands, self.options, differentiable)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        return self.kernels[1](grad, saved, *operands, self.options, needs)


def plan(operation: str, operands: Operands, options: Options) -> Plan:
    return _Plan(operation, options)


def saved_size(operation: str, operands: Operands, options: Options) -> int:
    module = gev if operation == "gev" else operations
    return getattr(module, operation + "_saved_size")(*operands, options)
