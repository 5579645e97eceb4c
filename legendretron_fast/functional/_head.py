"""The linear head's operations, over any leading dimensions."""

from typing import Any

import torch
from torch import Tensor

from .._core.head_checks import autocasting, check_head_shapes
from .._ops.dispatch import run
from .._ops.operations import HEAD_LOSS, HEAD_TOPK
from .._ops.running_table import RunningTable, run_with_table
from .._options import Operands, Options, accumulator


def as_head_rows(
    operands: Operands, options: Options, has_target: bool, **more: Any
) -> tuple[Operands, Options]:
    """The operands as (N, D), and the options with `more` and the dtypes that torch would give."""
    features, target, weight = operands.input, operands.target, operands.head_weight
    fits = isinstance(features, Tensor) and features.dim() > 0 and isinstance(weight, Tensor)
    spread = isinstance(target, Tensor) and target.is_floating_point()
    if fits and has_target:
        rank = features.dim() - 1
        fits = isinstance(target, Tensor) and target.dim() == rank + spread
        fits = fits and target.shape[:rank] == features.shape[:rank]
    if not fits:
        check_head_shapes(operands, options, has_target)
    if features.dim() != 2:
        if has_target:
            target = target.unsqueeze(0).flatten(0, -2) if spread else target.reshape(-1)
        operands = operands._replace(input=features.unsqueeze(0).flatten(0, -2), target=target)

    dtype, logits_dtype, autocast = features.dtype, None, autocasting(features)
    factors = features, weight, operands.head_bias
    if autocast and torch.float64 not in [getattr(t, "dtype", None) for t in factors]:
        dtype = logits_dtype = torch.get_autocast_dtype(features.device.type)
    for other in (target, operands.weight) if spread else ():
        dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    dtype = accumulator(dtype) if autocast else dtype
    return operands, options._replace(logits_dtype=logits_dtype, out_dtype=dtype, **more)


def head_loss(
    operands: Operands, options: Options, table: RunningTable | None, learns: bool
) -> Tensor:
    """Of what `as_head_rows` gave."""
    if table is None:
        return run(HEAD_LOSS, operands, options)[0]
    return run_with_table(HEAD_LOSS, operands, options, table, learns)


def head_topk(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """Log-probabilities and classes, each (N, k), of what `as_head_rows` gave."""
    with torch.no_grad():
        values, classes = run(HEAD_TOPK, operands._replace(weight=None), options)[:2]
    return values, classes
