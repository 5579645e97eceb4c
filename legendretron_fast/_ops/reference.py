"""The reference code behind the backends' interface."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_labels
from .._options import Operands, Options, accumulator, class_count
from ..reference import noise_table, noisy, ranking
from ..reference.head import with_logits
from ..reference.noise_table import Lesson, Lines, NoiseCounts
from .operations import HEAD_TOPK, LOSS, OPERATIONS, Operation, row_loss_of
from .plan import Needs, Outcome, Plan, TablePlan


def _without_autocast(input: Tensor) -> Any:
    return nullcontext() if input.is_meta else torch.autocast(input.device.type, enabled=False)


def _widened(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or tensor.dtype is torch.bool:
        return tensor
    return tensor.to(dtype if tensor.is_floating_point() else torch.int64)


def _map(name: str, operands: Operands, options: Options) -> Tensor:
    return evaluate(OPERATIONS[name], operands, options)[0]


def evaluate(operation: Operation, operands: Operands, options: Options) -> Outcome:
    """The result, differentiable to any order and in the kernels' dtype, and what `saved` shows."""
    if options.shard is not None:
        raise NotImplementedError(
            "class-sharded losses run on the 'cpu' and 'triton' backends only, and have no "
            "double backward or torch.func transforms"
        )
    dtype = operation.result(operands, options)[1]
    with _without_autocast(operands.input):
        if operation is HEAD_TOPK:
            values, classes = ranking.topk(with_logits(operands, options), options, _map)
            return values.detach().to(dtype), classes, None  # no_grad lets forward mode through
        if operation.is_head:
            operation, operands = row_loss_of(operands), with_logits(operands, options)
        input, target = operands.input, operands.target
        # After Triton's forward pass, as in a double backward, a bad label stays a NaN.
        if operation is LOSS and not target.is_floating_point() and options.backend != "triton":
            check_labels(target, class_count(input.shape[1], options), options.ignore_index)
        wide = Operands(*[_widened(t, accumulator(input.dtype)) for t in operands])
        assert operation.twin is not None
        result = operation.twin(*operation.positional(wide), options).to(dtype)
        if wide.sources is None:
            return result, wide.input.new_empty(0), None
        evidence = noisy.evidence(wide.input.detach(), target, wide.sources, options)
        return result, evidence.flatten(), None


def _apart(tensor: Tensor) -> Tensor:
    # A view keeps the gradients apart when one operand was computed from another.
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def differentiate(
    operation: Operation, grad: Tensor, operands: Operands, options: Options, needs: Needs
) -> Operands:
    """The gradients, themselves differentiable when grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = {name: _apart(getattr(operands, name)) for name in sorted(needs)}
        result = evaluate(operation, operands._replace(**own), options)[0]
    with _without_autocast(grad):
        grads = torch.autograd.grad(result, list(own.values()), grad, create_graph=create_graph)
    return Operands(**dict(zip(own, grads, strict=True)))


class _Plan(Plan):
    def forward(self, operands: Operands, upstream: Tensor | float | None = None) -> Outcome:
        return evaluate(self.operation, operands, self.options)

    def backward(
        self, grad: Tensor, saved: Tensor | None, operands: Operands, early: Operands | None = None
    ) -> Operands:
        grads = differentiate(self.operation, grad, operands, self.options, self.needs)
        if self.options.overwrite and grads.input is not None:
            return grads._replace(input=operands.input.copy_(grads.input))
        return grads


plan = _Plan


def saved_size(operation: Operation, operands: Operands, options: Options) -> int:
    return 0 if operands.sources is None else noisy.evidence_size(operands.sources)


class NoiseTablePlan(TablePlan):
    def look_up(self, table: NoiseCounts, labels: Tensor) -> Lines:
        return noise_table.look_up(table, labels, self.dtype)

    def tally(self, table: NoiseCounts, lesson: Lesson, upstream: Tensor) -> None:
        noise_table.tally(table, lesson, upstream)

    def settle(self, table: NoiseCounts, sources: Tensor) -> None:
        noise_table.settle(table, sources[:, 0])
