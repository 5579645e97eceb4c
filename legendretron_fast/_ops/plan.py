"""What a backend makes of a call. `backends.py` has the contract."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.noise_table import Table

Operands = tuple[Any, ...]
Gradients = tuple[Tensor | None, ...]


class Plan:
    """Runs one operation on operands of one description."""

    # Whether the gradients can come with the loss, through the last two methods. See `early.py`.
    early = False

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        """The result, and `saved`."""
        raise NotImplementedError

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        """A gradient, or None, for each operand."""
        raise NotImplementedError

    def forward_early(self, operands: Operands) -> tuple[Tensor, Any]:
        """The loss, and whatever holds its gradients for an upstream gradient of 1."""
        raise NotImplementedError

    def backward_early(
        self, grad: Tensor, prepared: Any, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        """The gradients for `grad`, made in place of those that were `prepared`."""
        raise NotImplementedError

    def predict(self, operands: Operands) -> Tensor:
        """A prediction's result. Its plan has this method alone."""
        raise NotImplementedError


class TablePlan:
    """The steps of `reference/noise_table.py`, for batches of one size.

    The table's tensors are contiguous. So are `labels`, which are int64 and may be out of range.
    `settle` comes straight after `tally`, which may leave the totals cleared for it.
    """

    def look_up(self, table: Table, labels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def tally(
        self, table: Table, labels: Tensor, sources: Tensor, rates: Tensor, evidence: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def settle(self, table: Table, rows: Tensor) -> None:
        raise NotImplementedError


def pattern(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A model for `torch.empty_like`, with one element of memory.

    That is the quickest way to a new tensor, by enough to show in a small step.
    """
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def empty_gradient(operand: Tensor) -> Tensor:
    if operand.is_contiguous():
        return torch.empty_like(operand)
    return torch.empty_like(operand, memory_format=torch.contiguous_format)


def empty_gradients(operands: Operands, needs: Sequence[bool]) -> Gradients:
    return tuple(
        [empty_gradient(t) if need else None for t, need in zip(operands, needs, strict=False)]
    )
