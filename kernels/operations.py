"""The plans of the operations on the row pipeline. `_ops/backends.py` has their contract."""

from collections.abc import Sequence
from math import nan
from typing import Any

import torch
from torch import Tensor

from legendretron_fast._core.checks import check_labels
from legendretron_fast._ops import plan
from legendretron_fast._ops.operations import prediction_like, result_shape
from legendretron_fast._ops.plan import Gradients, empty_gradient
from legendretron_fast._options import Options, accumulator, class_count

from . import problem, runtime
from .call import Operands
from .pipeline import Buffers, Needs, Pipeline, has_whole_rows

# Where an operation's operands stand among the loss's.
_PLACES = {"loss": (0, 1, 2, 3, 4, 5), "net": (0, 3, 4), "squash": (0, 5)}


def _as_loss(operation: str, values: Sequence[Any]) -> tuple[Any, ...]:
    given = dict(zip(_PLACES[operation], values, strict=False))
    return tuple(map(given.get, range(6)))


def saved_size(operation: str, operands: plan.Operands, options: Options) -> int:
    return problem.saved_size(
        operation, Operands._make((*_as_loss(operation, operands), None)), options
    )


class RowLoss(plan.Plan):
    def __init__(self, operation: str, operands: plan.Operands, options: Options) -> None:
        input = operands[0]
        self.operation, self.options = operation, options
        self.wide, self.dtype = accumulator(input.dtype), options.out_dtype or input.dtype
        self.shape = tuple(result_shape(operation, input, options))
        self.saved_size = saved_size(operation, operands, options)
        ops = Operands._make((*_as_loss(operation, operands), None))
        described = problem.describe(operation, ops, options, True)
        # torch's setting may change between calls, and is slow to read where it does not matter.
        self.heeds_tf32 = ops.rows is not None and input.dtype is torch.float32
        self.pipelines: dict[tuple[Any, ...], Pipeline] = {}
        self.expected = float(len(input) if options.reduction == "mean" else 1)
        self.early = (
            has_whole_rows(described)
            and described.config.target == "labels"
            and options.reduction != "none"
            and input.dtype is not torch.float16  # which nearly always comes with a loss scale
            and (ops.weight is None or options.reduction == "sum")
        )

    def _pipeline(self, ops: Operands, differentiable: bool) -> Pipeline:
        return Pipeline(problem.describe(self.operation, ops, self.options, differentiable))

    def _forward(
        self, operands: plan.Operands, differentiable: bool, d_x: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        input, target = operands[:2]
        if runtime.INTERPRETED and target is not None and not target.is_floating_point():
            classes = class_count(input.shape[1], self.options)
            check_labels(target, classes, self.options.ignore_index)
        saved = input.new_empty(self.saved_size, dtype=self.wide)
        ops = Operands._make((*operands, saved))
        key = differentiable, d_x is None, self.heeds_tf32 and runtime.allows_tf32()
        pipeline = self.pipelines.get(key)
        if pipeline is None:
            expected = None if d_x is None else self.expected
            pipeline = self.pipelines[key] = self._pipeline(ops, differentiable).forward(expected)
        result = input.new_empty(self.shape, dtype=self.dtype)
        scratch = saved.new_empty(pipeline.scratch) if pipeline.scratch else saved
        pipeline.run(Buffers(ops, scratch, result, d_x), operands)
        return result, saved

    def _backward(
        self, grad: Tensor, ops: Operands, needs: Sequence[Any], d_x: Tensor | None
    ) -> Gradients:
        """`d_x` holds the gradient for the expected upstream gradient, if it is given."""
        x, target, _, rows, scalars, link, saved = ops
        # Saved-tensor hooks may give back other strides than the forward pass had.
        key = *needs, x.stride(), target.stride(), grad.stride(), grad.dtype, d_x is None
        key += (self.heeds_tf32 and runtime.allows_tf32(),)
        pipeline = self.pipelines.get(key)
        if pipeline is None:
            wanted = Needs(*[bool(needs[place]) for place in (0, 1, 3, 4, 5)])
            stride = grad.stride(0) if grad.dim() == 1 else None
            expected = nan if d_x is None else self.expected
            pipeline = self._pipeline(ops, True).backward(wanted, stride, expected)
            self.pipelines[key] = pipeline
        d_x = empty_gradient(x) if needs[0] and d_x is None else d_x
        d_target = empty_gradient(target) if needs[1] else None
        d_rows = torch.empty_like(rows) if needs[3] else None
        d_scalars = torch.empty_like(scalars) if needs[4] else None
        d_link = torch.empty_like(link) if needs[5] else None
        scratch = saved.new_empty(pipeline.scratch) if pipeline.scratch else saved
        buffers = Buffers(ops, scratch, grad, d_x, d_target, d_rows, d_scalars, d_link)
        pipeline.run(buffers, (*ops, grad))
        return d_x, d_target, None, d_rows, d_scalars, d_link

    def forward(self, operands: plan.Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        return self._forward(operands, differentiable, None)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: plan.Operands, needs: Sequence[bool]
    ) -> Gradients:
        return self._backward(grad, Operands._make((*operands, saved)), needs, None)

    def forward_early(self, operands: plan.Operands) -> tuple[Tensor, Any]:
        d_x = empty_gradient(operands[0])
        loss, saved = self._forward(operands, True, d_x)
        return loss, (saved, d_x)

    def backward_early(
        self, grad: Tensor, prepared: Any, operands: plan.Operands, needs: Sequence[bool]
    ) -> Gradients:
        # The host cannot read `grad`, so the kernel does, and works only if it is not 1.
        return self._backward(grad, Operands._make((*operands, prepared[0])), needs, prepared[1])


class RowMap(RowLoss):
    """The net alone, and the prediction maps."""

    def forward(self, operands: plan.Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        return self._forward(_as_loss(self.operation, operands), differentiable, None)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: plan.Operands, needs: Sequence[bool]
    ) -> Gradients:
        grad = grad if grad.stride(1) == 1 else grad.contiguous()
        ops = Operands._make((*_as_loss(self.operation, operands), saved))._replace(target=grad)
        grads = self._backward(grad, ops, _as_loss(self.operation, needs), None)
        return tuple([grads[place] for place in _PLACES[self.operation]])


class Prediction(plan.Plan):
    def __init__(self, operation: str, operands: plan.Operands, options: Options) -> None:
        input = operands[0]
        # The best class leaves as a row's loss would.
        self.operation, self.options = operation, options._replace(reduction="none")
        self.shape, self.dtype = prediction_like(operation, input, options)
        self.wide = accumulator(input.dtype)
        self.saved_size = problem.saved_size(operation, self._named(operands, None), options)
        self.heeds_tf32 = operands[1] is not None and input.dtype is torch.float32
        self.pipelines: dict[bool, Pipeline] = {}

    def _named(self, operands: plan.Operands, saved: Tensor | None) -> Operands:
        x, rows, scalars, link, allowed = operands
        link = None if self.operation == "predict" else link
        return Operands(x, allowed, None, rows, scalars, link, saved)

    def predict(self, operands: plan.Operands) -> Tensor:
        input = operands[0]
        saved = input.new_empty(self.saved_size, dtype=self.wide)
        ops, key = self._named(operands, saved), self.heeds_tf32 and runtime.allows_tf32()
        pipeline = self.pipelines.get(key)
        if pipeline is None:
            described = problem.describe(self.operation, ops, self.options, False)
            pipeline = self.pipelines[key] = Pipeline(described).forward()
        result = input.new_empty(self.shape, dtype=self.dtype)
        scratch = saved.new_empty(pipeline.scratch) if pipeline.scratch else saved
        pipeline.run(Buffers(ops, scratch, result), operands)
        return result
