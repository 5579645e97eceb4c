"""The reference code behind the backends' interface."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_labels
from .._options import Options, accumulator, class_count
from ..reference import gev, noisy, pipeline, prediction
from ..reference.noise_table import Table, look_up, settle, tally
from .operations import prediction_like
from .plan import Gradients, Operands, Plan, TablePlan

_TWINS: dict[str, Callable[..., Tensor]] = {
    "loss": pipeline.loss,
    "net": pipeline.net,
    "squash": pipeline.squash,
    "gev": gev.twin,
    "noisy": noisy.loss,
    "prob": prediction.prob,
    "log_prob": prediction.log_prob,
    "predict": prediction.predict,
}


def _without_autocast(input: Tensor) -> Any:
    return nullcontext() if input.is_meta else torch.autocast(input.device.type, enabled=False)


def evaluate(operation: str, operands: Sequence[Any], options: Options) -> Tensor:
    """The operation's result, differentiable to any order, with the kernels' dtypes."""
    if options.shard is not None:
        raise NotImplementedError(
            "class-sharded losses run on the 'cpu' and 'triton' backends only, and have no "
            "double backward or torch.func transforms"
        )
    input = operands[0]
    dtype = accumulator(input.dtype)
    wide = [
        None if t is None else t.to(dtype if t.is_floating_point() else torch.int64)
        for t in operands
    ]
    # After Triton's forward pass, as in a double backward, a bad label stays a NaN.
    if operation == "loss" and not operands[1].is_floating_point() and options.backend != "triton":
        check_labels(operands[1], class_count(input.shape[1], options), options.ignore_index)
    with _without_autocast(input):
        return _TWINS[operation](*wide, options).to(options.out_dtype or input.dtype)


def predict(operation: str, operands: Sequence[Any], options: Options) -> Tensor:
    """A prediction, with the kernels' dtypes."""
    *floats, allowed = operands
    input = floats[0]
    wide = [None if t is None else t.to(accumulator(input.dtype)) for t in floats]
    with _without_autocast(input):
        result = _TWINS[operation](*wide, allowed, options)
    return result.to(prediction_like(operation, input, options)[1])


def saved_by(operation: str, operands: Sequence[Any], options: Options) -> Tensor:
    """`saved`. A backward pass here needs none, so it holds only what the noise table reads."""
    input = operands[0]
    if operation != "noisy":
        return input.new_empty(0)
    x, labels, _, sources, _ = operands
    wide = x.detach().to(accumulator(x.dtype))
    return noisy.evidence(wide, labels, sources.long(), options).flatten()


def _apart(tensor: Tensor) -> Tensor:
    # A view keeps the gradients apart when one operand was computed from another.
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def pull_back(
    function: Callable[[Sequence[Any]], Tensor],
    grad: Tensor,
    operands: Sequence[Any],
    needs: Sequence[bool],
) -> Gradients:
    """Gradients of `function(operands)`, themselves differentiable when grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [_apart(t) if need else t for t, need in zip(operands, needs, strict=False)]
        result = function(own)
    wanted = [t for t, need in zip(own, needs, strict=False) if need]
    grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph))
    return tuple(next(grads) if need else None for need in needs[: len(operands)])


def differentiate(
    operation: str, grad: Tensor, operands: Sequence[Any], options: Options, needs: Sequence[bool]
) -> Gradients:
    return pull_back(lambda own: evaluate(operation, own, options), grad, operands, needs)


class _Plan(Plan):
    def __init__(self, operation: str, options: Options) -> None:
        self.operation, self.options = operation, options

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        call = self.operation, operands, self.options
        return evaluate(*call), saved_by(*call)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        return differentiate(self.operation, grad, operands, self.options, needs)

    def predict(self, operands: Operands) -> Tensor:
        return predict(self.operation, operands, self.options)


def plan(operation: str, operands: Operands, options: Options) -> Plan:
    return _Plan(operation, options)


def saved_size(operation: str, operands: Operands, options: Options) -> int:
    return noisy.evidence_size(*operands[3].shape) if operation == "noisy" else 0


class _TablePlan(TablePlan):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def look_up(self, table: Table, labels: Tensor) -> tuple[Tensor, Tensor]:
        return look_up(table, labels, self.dtype)

    def tally(
        self, table: Table, labels: Tensor, sources: Tensor, rates: Tensor, evidence: Tensor
    ) -> Tensor:
        return tally(table, labels, sources, rates, evidence)

    def settle(self, table: Table, rows: Tensor) -> None:
        settle(table, rows)


def table_plan(table: Table, rows: int, dtype: torch.dtype) -> TablePlan:
    return _TablePlan(dtype)
