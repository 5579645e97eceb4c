"""The multiclass hinges: a sum or a maximum of the margins [1 + z − pivot]₊ of the wrong classes.

The pivot is the label's score. For Lee-Lin-Wahba it is the mean score, which a first stage finds
as the row's maximum and a shift from it, so that a common offset costs no precision.

    part    Σ margins, the active classes, the largest margin, its class
    state   pivot, shift, the row's weight, minus the pivot's gradient, the worst class
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows
from ..numerics import INF
from ..records import Closed, Fields, Part, no_maximum
from ..runtime import span
from ..targets import at_label, weigh
from ..tiles import MASKED, Span, Tile, label_logit, read_tile


@triton.jit
def _in_mean(tile: Tile, top: tensor) -> tensor:
    """Masks stay out of the mean, unless the row holds nothing else."""
    return tile.open & ((tile.masked == 0) | (top <= MASKED)[:, None])


@triton.jit
def merge_mean(call: Call, a: Part, b: Part, C: tl.constexpr) -> Part:
    """Of parts that hold top, the mean of z − top, and how many classes are in it."""
    top = tl.maximum(a.fields[0], b.fields[0])
    count_a = tl.where((a.fields[0] > MASKED) | (top <= MASKED), a.fields[2], 0.0)
    count_b = tl.where((b.fields[0] > MASKED) | (top <= MASKED), b.fields[2], 0.0)
    count = tl.maximum(count_a + count_b, 1.0)
    shift = weigh(count_a / count, a.fields[1] + (a.fields[0] - top))
    shift += weigh(count_b / count, b.fields[1] + (b.fields[0] - top))
    return Part((top, shift, count_a + count_b), ())


@triton.jit
def sweep_mean(call: Call, rows: Rows, own: Span, earlier: Closed, C: tl.constexpr) -> Part:
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    fields = no_maximum(zero), zero, zero
    for start in span(own.first, own.last, C.tiles.columns):
        tile = read_tile(call, rows, own.held, start, C)
        top = tl.maximum(fields[0], tl.max(tile.z, 1))
        inside = _in_mean(tile, top)
        count = tl.sum(inside.to(C.acc), 1)
        shares = (tile.z - top[:, None]) * (1 / count)[:, None]
        here = top, tl.sum(tl.where(inside, shares, 0.0), 1), count
        fields = merge_mean(call, Part(fields, ()), Part(here, ()), C).fields
    return Part(fields, ())


@triton.jit
def close_mean(call: Call, rows: Rows, part: Part, earlier: Closed, C: tl.constexpr) -> Closed:
    return Closed(rows.weight, part.fields, (), rows.weight)


@triton.jit
def _margins(rows: Rows, tile: Tile, pivot: "Fields", C: tl.constexpr) -> tensor:
    above = tile.z - pivot[0][:, None]
    if C.variant == "lee_lin_wahba":
        above -= pivot[1][:, None]
    margins = 1 + above
    return tl.where((margins <= 0) | at_label(rows, tile), 0.0, margins)


@triton.jit
def _pivot(call: Call, rows: Rows, earlier: Closed, C: tl.constexpr) -> "Fields":
    """The pivot, its shift, and how many classes share its gradient."""
    if C.variant == "lee_lin_wahba":
        pivot = earlier.fields[0], earlier.fields[1], tl.maximum(earlier.fields[2], 1.0)
    else:
        zero = tl.full(rows.weight.shape, 0, C.acc)
        pivot = label_logit(call, rows, rows.inside, C)[0], zero, zero + 1
    return pivot


@triton.jit
def merge(call: Call, a: Part, b: Part, C: tl.constexpr) -> Part:
    total, active, largest, worst = a.fields
    worst = tl.where(b.fields[2] > largest, b.fields[3], worst)  # the first of equal rivals
    largest = tl.maximum(largest, b.fields[2])
    return Part((total + b.fields[0], active + b.fields[1], largest, worst), ())


@triton.jit
def sweep(call: Call, rows: Rows, own: Span, earlier: Closed, C: tl.constexpr) -> Part:
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    pivot, fields = _pivot(call, rows, earlier, C), (zero, zero, zero, zero - 1)
    for start in span(own.first, own.last, C.tiles.columns):
        tile = read_tile(call, rows, own.held, start, C)
        margins = _margins(rows, tile, pivot, C)
        if C.variant == "crammer_singer":
            largest = tl.max(margins, 1)
            ties = tl.where(margins == largest[:, None], tile.columns.index[None, :], own.last)
            here = tl.sum(margins, 1), zero, largest, tl.min(ties, 1).to(C.acc)
        else:
            here = tl.sum(margins, 1), tl.sum((margins > 0).to(C.acc), 1), zero, zero
        fields = merge(call, Part(fields, ()), Part(here, ()), C).fields
    return Part(fields, ())


@triton.jit
def close(call: Call, rows: Rows, part: Part, earlier: Closed, C: tl.constexpr) -> Closed:
    total, active, largest, worst = part.fields
    if C.variant == "crammer_singer":
        # A maximum drops NaN, and the sum does not.
        total, active = tl.where(total != total, total, largest), (largest > 0).to(C.acc)
    pivot, shift, sharing = _pivot(call, rows, earlier, C)
    impossible = label_logit(call, rows, rows.inside, C)[0] == -INF
    weight = tl.where(impossible, 0.0, rows.weight)
    loss = rows.weight * tl.where(impossible, INF, total)
    return Closed(loss, (pivot, shift, weight, active / sharing, worst), (), weight)


@triton.jit
def gradient(
    call: Call, rows: Rows, state: "Fields", g: tensor, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    if C.variant == "crammer_singer":
        active = tile.columns.index[None, :] == state[4].to(tl.int32)[:, None]
    else:
        active = _margins(rows, tile, state, C) > 0
    in_pivot = _in_mean(tile, state[0]) if C.variant == "lee_lin_wahba" else at_label(rows, tile)
    through_pivot = tl.where(in_pivot, state[3][:, None], 0.0)
    return (g * state[2])[:, None] * (active.to(C.acc) - through_pivot)
