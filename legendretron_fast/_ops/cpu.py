"""The C++ backend: allocates the outputs and calls the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import TRAITS, Options, accumulator
from ..reference.noise_table import SLOTS, Table
from ..reference.noisy import evidence_size
from . import early
from .extension import native
from .operations import prediction_like, result_shape
from .plan import Gradients, Operands, Plan, TablePlan, empty_gradient, empty_gradients, pattern

# Up to this size of the net's rows, or without a net of one row of logits, a thread's working set
# fits a 1 MiB cache.
_ONE_PASS_NET_BYTES, _ONE_PASS_ROW_BYTES = 320_000, 2**17
# An upstream gradient other than 1 takes a further pass over the logits' gradient. Without a net
# or a link that outweighs the saving, unless the logits and their gradient fit a 32 MiB cache.
_ONE_PASS_INPUT_BYTES = 2**24


def saved_size(operation: str, operands: Operands, options: Options) -> int:
    if operation == "gev":
        return 0
    if operation == "noisy":
        return evidence_size(*operands[3].shape)
    rows = {"loss": operands[-3:], "net": operands[1:]}.get(operation, [None])[0]
    link = None if operation == "net" else operands[-1]
    blocks, units = (0, 0) if rows is None else (rows.shape[0], rows.shape[1] - 1)
    terms = 0 if link is None else link.shape[1] + 1
    fixed, per_row = native.saved_size(int(blocks), int(blocks * units), int(terms))
    return fixed + per_row * operands[0].shape[0]


class _Plan(Plan):
    """The net alone and the prediction maps, and what the losses share with them."""

    def __init__(self, operation: str, operands: Operands, options: Options) -> None:
        input, shard = operands[0], options.shard
        self.options = options
        self.exchange = shard and (lambda array: shard.all_reduce(torch.from_numpy(array)))
        dtype = options.out_dtype or input.dtype
        self.result = pattern(result_shape(operation, input, options), dtype, input.device)
        size = saved_size(operation, operands, options)
        self.saved = pattern([size], accumulator(input.dtype), input.device)
        self.kernels = (
            getattr(native, operation + "_forward"),
            getattr(native, operation + "_backward"),
        )

    def launch(self, kernel: Any, *tensors: Tensor | None) -> None:
        kernel(self.options, torch.get_num_threads(), self.exchange, *tensors)

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        result, saved = torch.empty_like(self.result), torch.empty_like(self.saved)
        self.launch(self.kernels[0], *operands, saved, result)
        return result, saved

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        grads = empty_gradients(operands, needs)
        by_row = grad if grad.stride(1) == 1 else grad.contiguous()
        self.launch(self.kernels[1], *operands, saved, by_row, *grads)
        return grads


def _suits_one_pass(operands: Operands, options: Options) -> bool:
    input, target, _, rows, _, link = operands
    # float16 must be scaled before it is rounded, or it underflows. bfloat16 is then rounded twice,
    # which is only worth it where a second pass takes the net's products.
    if rows is None:
        fits = (
            input.element_size() >= 4
            and input.nbytes <= len(input) * _ONE_PASS_ROW_BYTES
            and (link is not None or input.nbytes <= _ONE_PASS_INPUT_BYTES)
            and not TRAITS[options.loss].fixed_class
        )
    else:
        fits = input.dtype is not torch.float16 and rows.nbytes <= _ONE_PASS_NET_BYTES
    return (
        fits
        and not (target.is_floating_point() or options.label_smoothing)
        and options.reduction != "none"
        and options.shard is None
    )


class _Loss(_Plan):
    def __init__(self, operation: str, operands: Operands, options: Options) -> None:
        super().__init__(operation, operands, options)
        self.early = _suits_one_pass(operands, options)

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        loss, saved = torch.empty_like(self.result), torch.empty_like(self.saved)
        self.launch(
            self.kernels[0] if differentiable else native.loss_value, *operands, saved, loss
        )
        return loss, saved

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        grads = d_input, d_target, _, d_rows, d_scalars, d_link = empty_gradients(operands, needs)
        outputs = d_input, d_target, d_rows, d_scalars, d_link
        self.launch(self.kernels[1], *operands, saved, grad, *outputs)
        return grads

    def forward_early(self, operands: Operands) -> tuple[Tensor, Gradients]:
        input, _, _, rows, scalars, link = operands
        loss, d_input = torch.empty_like(self.result), empty_gradient(input)
        d_rows = d_scalars = d_link = None
        if rows is not None:
            d_rows, d_scalars = torch.empty_like(rows), torch.empty_like(scalars)
        if link is not None:
            d_link = torch.empty_like(link)
        outputs = loss, d_input, d_rows, d_scalars, d_link
        native.loss_with_gradients(self.options, torch.get_num_threads(), None, *operands, *outputs)
        return loss, (d_input, None, None, d_rows, d_scalars, d_link)

    def backward_early(
        self, grad: Tensor, prepared: Gradients, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        if early.scale(prepared, grad):
            return prepared
        return self.backward(grad, self.forward(operands, True)[1], operands, needs)


class _GEV(_Plan):
    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        loss = torch.empty_like(self.result)
        self.launch(self.kernels[0], *operands, loss)
        return loss, torch.empty_like(self.saved)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        grads = empty_gradients(operands, needs)
        self.launch(self.kernels[1], *operands, grad.contiguous(), *grads[:2])
        return grads


class _Noisy(_Plan):
    def __init__(self, operation: str, operands: Operands, options: Options) -> None:
        super().__init__(operation, operands, options)
        self.early = _suits_one_pass((*operands[:3], None, None, None), options)

    def launch(self, kernel: Any, *tensors: Tensor | None) -> None:
        kernel(self.options, torch.get_num_threads(), *tensors)

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        loss, saved = torch.empty_like(self.result), torch.empty_like(self.saved)
        self.launch(self.kernels[0], *operands, saved, loss, None)
        return loss, saved

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        d_input = empty_gradient(operands[0])
        self.launch(self.kernels[1], *operands, saved, grad, d_input)
        return d_input, None, None, None, None

    def forward_early(self, operands: Operands) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        loss, saved = torch.empty_like(self.result), torch.empty_like(self.saved)
        d_input = empty_gradient(operands[0])
        self.launch(native.noisy_with_gradient, *operands, saved, loss, d_input)
        return loss, (d_input, saved)

    def backward_early(
        self, grad: Tensor, prepared: Any, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        d_input, saved = prepared
        if early.scale([d_input], grad):
            return d_input, None, None, None, None
        return self.backward(grad, saved, operands, needs)


class _Prediction(Plan):
    def __init__(self, operation: str, operands: Operands, options: Options) -> None:
        self.options, self.kernel = options, getattr(native, operation)
        self.result = pattern(*prediction_like(operation, operands[0], options), operands[0].device)

    def predict(self, operands: Operands) -> Tensor:
        result = torch.empty_like(self.result)
        self.kernel(self.options, torch.get_num_threads(), None, *operands, result)
        return result


class _TablePlan(TablePlan):
    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self.sources = pattern([rows, SLOTS], torch.int64, device)
        self.rates = pattern([rows, SLOTS + 2], dtype, device)
        self.counted = pattern([1], torch.int64, device)

    def look_up(self, table: Table, labels: Tensor) -> tuple[Tensor, Tensor]:
        sources, rates = torch.empty_like(self.sources), torch.empty_like(self.rates)
        native.noise_look_up(torch.get_num_threads(), *table, labels, sources, rates)
        return sources, rates

    def tally(
        self, table: Table, labels: Tensor, sources: Tensor, rates: Tensor, evidence: Tensor
    ) -> Tensor:
        rows = torch.empty_like(self.counted)
        native.noise_tally(*table, labels, sources, rates, evidence, rows)
        return rows

    def settle(self, table: Table, rows: Tensor) -> None:
        native.noise_settle(*table, rows)


def table_plan(table: Table, rows: int, dtype: torch.dtype) -> TablePlan:
    return _TablePlan(rows, dtype, table.counts.device)


def plan(operation: str, operands: Operands, options: Options) -> Plan:
    kinds: dict[str, Callable[..., Plan]]
    kinds = {"loss": _Loss, "net": _Plan, "squash": _Plan, "gev": _GEV, "noisy": _Noisy}
    kinds |= dict.fromkeys(("prob", "log_prob", "predict"), _Prediction)
    return kinds[operation](operation, operands, options)
