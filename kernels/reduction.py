"""From the rows' losses to the result, and the divisor that the backward pass reads."""

import triton
import triton.language as tl
from triton.language import tensor

from .call import HEADER, Rows, record_at
from .numerics import store_rounded
from .runtime import span

_SUBTOTALS = tl.constexpr(2048)  # that the one reducing program takes at a time


@triton.jit
def store_losses(result: tensor, subtotals: tensor, rows: Rows, loss: tensor) -> None:
    """Each row's loss if there is a `result` for it, or else this program's subtotal."""
    if result is not None:
        store_rounded(record_at(result, rows, 1), loss, rows.inside)
    else:
        tl.store(subtotals + 2 * tl.program_id(0), tl.sum(loss))
        tl.store(subtotals + 2 * tl.program_id(0) + 1, tl.sum(rows.weight))


@triton.jit
def store_divisor(header: tensor, divisor: tensor) -> None:
    tl.store(header + tl.arange(0, HEADER), divisor)


@triton.jit
def store_total(header: tensor, result: tensor, loss: tensor, weight: tensor, mean: tensor) -> None:
    divisor = tl.where(mean != 0, weight, 1.0)
    store_rounded(result, loss / divisor, None)
    store_divisor(header, divisor)


@triton.jit(do_not_specialize=["header", "count", "mean"])
def total(
    saved: tensor,
    scratch: tensor,
    result: tensor,
    header: tl.int64,
    subtotals: tl.int64,
    count: tl.int32,
    mean: tl.int32,
) -> None:
    """One program adds up the `count` subtotals that an earlier launch left."""
    sums = tl.full((_SUBTOTALS, 2), 0, scratch.dtype.element_ty)
    for start in span(0, count, _SUBTOTALS):
        index = start + tl.arange(0, _SUBTOTALS)[:, None]
        pointer = scratch + subtotals + 2 * index + tl.arange(0, 2)[None, :]
        sums += tl.load(pointer, index < count, other=0.0)
    losses, weights = tl.split(sums)
    store_total(saved + header, result, tl.sum(losses), tl.sum(weights), mean)
