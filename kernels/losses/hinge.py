"""The multiclass hinges: a sum or a maximum of the margins [1 + z − pivot]₊ of the wrong classes.

The pivot is the label's score, or for Lee-Lin-Wahba the mean score. One program has a whole row.

    state   pivot, the row's weight, minus the pivot's gradient, the worst class, the loss
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import INF, widen
from ..records import Closed, Parts, Record, field, store_fields
from ..runtime import span
from ..tiles import Call, Rows, Tile, at_label, read_tile, soft_cap


@triton.jit
def _margins(rows: Rows, tile: Tile, pivot: tensor) -> tensor:
    margins = 1 + (tile.z - pivot[:, None])
    return tl.where((margins <= 0) | at_label(rows, tile), 0.0, margins)


@triton.jit
def sweep(
    call: Call,
    rows: Rows,
    first: tensor,
    last: tensor,
    earlier: Record,
    out: Record,
    C: tl.constexpr,
) -> None:
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    pointer = call.ops.x + rows.index * call.ops.x_stride + rows.label
    own = widen(tl.load(pointer, rows.label >= 0, other=0.0), C.acc)
    if C.variant == "lee_lin_wahba":
        scores, sharing = zero, zero
        for start in span(0, last, C.tiles.columns):
            early = read_tile(call, rows, zero, start, C)
            scores += tl.sum(early.x, 1)
            sharing += tl.sum(early.open.to(C.acc), 1)
        pivot = scores / sharing
    else:
        pivot, sharing = soft_cap(call, own, C), zero + 1

    total, active, largest, worst = zero, zero, zero, zero - 1
    for start in span(0, last, C.tiles.columns):
        tile = read_tile(call, rows, zero, start, C)
        margins = _margins(rows, tile, pivot)
        total += tl.sum(margins, 1)
        if C.variant == "crammer_singer":
            here = tl.max(margins, 1)
            ties = tl.where(margins == here[:, None], tile.columns.index[None, :], last)
            worst = tl.where(here > largest, tl.min(ties, 1).to(C.acc), worst)
            largest = tl.maximum(largest, here)
        else:
            active += tl.sum((margins > 0).to(C.acc), 1)
    if C.variant == "crammer_singer":
        # A maximum drops NaN, and the sum does not.
        total, active = tl.where(total != total, total, largest), (largest > 0).to(C.acc)

    loss = rows.weight * tl.where(own == -INF, INF, total)
    weight = tl.where(own == -INF, 0.0, rows.weight)
    store_fields(out, 0, (pivot, weight, active / tl.maximum(sharing, 1.0), worst, loss))


@triton.jit
def close(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    own = parts.first
    fields = field(own, 0), field(own, 1), field(own, 2), field(own, 3)
    return Closed(field(own, 4), fields, (rows.weight, rows.weight), rows.weight)


@triton.jit
def gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    if C.variant == "crammer_singer":
        active = tile.columns.index[None, :] == field(state, 3).to(tl.int32)[:, None]
    else:
        active = _margins(rows, tile, field(state, 0)) > 0
    in_pivot = tile.open if C.variant == "lee_lin_wahba" else at_label(rows, tile)
    through_pivot = tl.where(in_pivot, field(state, 2)[:, None], 0.0)
    return field(state, 1)[:, None] * (active.to(C.acc) - through_pivot)
