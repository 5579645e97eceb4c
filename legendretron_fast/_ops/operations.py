"""The fused operations, and how their operands are made fit for a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import (
    check_gev,
    check_loss,
    check_net,
    check_noisy,
    check_prediction,
    check_squash,
)
from .._options import Options, accumulator, class_count
from .plan import Operands


class Operation(NamedTuple):
    name: str
    signature: str  # the operands, in torch.library's notation
    check: Callable[..., None]
    conform: Callable[..., Operands]


def result_shape(operation: str, input: Tensor, options: Options) -> Sequence[int]:
    if operation in ("loss", "gev", "noisy") and options.reduction != "none":
        return ()
    return input.shape[:1] if operation in ("loss", "noisy") else input.shape


def prediction_like(
    operation: str, input: Tensor, options: Options
) -> tuple[Sequence[int], torch.dtype]:
    """The shape and the dtype of a prediction."""
    if operation == "predict":
        return input.shape[:1], torch.int64
    return (input.shape[0], class_count(input.shape[1], options)), options.out_dtype or input.dtype


def _by_row(matrix: Tensor) -> Tensor:
    return (matrix if matrix.stride(1) == 1 else matrix.contiguous()).resolve_neg()


def _packed(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or (tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return tensor.to(dtype).contiguous().resolve_neg()


def _conform_loss(input: Tensor, target: Tensor, *parameters: Tensor | None) -> Operands:
    labels = _by_row(target) if target.is_floating_point() else _packed(target, torch.int64)
    dtype = accumulator(input.dtype)
    return _by_row(input), labels, *[_packed(p, dtype) for p in parameters]


def _conform_map(input: Tensor, *parameters: Tensor | None) -> Operands:
    dtype = accumulator(input.dtype)
    return _by_row(input), *[_packed(p, dtype) for p in parameters]


def _conform_prediction(input: Tensor, *others: Tensor | None) -> Operands:
    *parameters, allowed = others
    return *_conform_map(input, *parameters), None if allowed is None else _by_row(allowed)


def _conform_noisy(
    input: Tensor, target: Tensor, weight: Tensor | None, sources: Tensor, rates: Tensor
) -> Operands:
    input, labels, *wide = _conform_loss(input, target, weight, rates)
    return input, labels, wide[0], _packed(sources, torch.int64), wide[1]


def _cycle(weight: Tensor | None, input: Tensor) -> Tensor | None:
    """The weights as a vector that repeats along the flattened input."""
    if weight is None:
        return None
    while weight.dim() and weight.shape[0] == 1:
        weight = weight[0]
    weight = weight.expand(input.shape[input.dim() - weight.dim() :])
    return weight.to(accumulator(input.dtype)).contiguous().resolve_neg().view(-1)


def _conform_gev(input: Tensor, target: Tensor, *weights: Tensor | None) -> Operands:
    return (
        _packed(input, input.dtype),
        _packed(target, target.dtype),
        *[_cycle(w, input) for w in weights],
    )


LOSS = Operation(
    "loss",
    "Tensor input, Tensor target, Tensor? weight, Tensor? rows, Tensor? scalars, Tensor? link",
    check_loss,
    _conform_loss,
)
NET = Operation("net", "Tensor input, Tensor rows, Tensor scalars", check_net, _conform_map)
SQUASH = Operation("squash", "Tensor input, Tensor? link", check_squash, _conform_map)
GEV = Operation(
    "gev",
    "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight",
    check_gev,
    _conform_gev,
)
NOISY = Operation(
    "noisy",
    "Tensor input, Tensor target, Tensor? weight, Tensor sources, Tensor rates",
    check_noisy,
    _conform_noisy,
)

OPERATIONS = (LOSS, NET, SQUASH, GEV, NOISY)

PROB, LOG_PROB, PREDICT = PREDICTIONS = [
    Operation(
        name,
        "Tensor input, Tensor? rows, Tensor? scalars, Tensor? link, Tensor? allowed",
        check_prediction,
        _conform_prediction,
    )
    for name in ("prob", "log_prob", "predict")
]
