"""The sums behind the gradients of the net's parameters, and the gradient of its rows.

A summing program leaves ∂link and ∂(A Aᵀ), symmetrised, then four vectors by unit: the sums over
its rows of dq, dd ⊙ d, dq ⊙ t and dq ⊙ q.

A tile program leaves its share of ∂A and ∂b, and a trace: that share summed over its classes, then
⟨dz, ℓ_j⟩ for each block, then ⟨dz, z⟩.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows, record_at
from ..numerics import add_up, sigmoid, softplus
from ..products import small_product
from ..records import Record, Subtotals, vector
from ..runtime import span
from .rows import linear_rows, read_parameter_rows, read_units, unit_rows
from .table import CHUNK

_TRACES = tl.constexpr(2048)  # entries that `add_traces` reads at a time


@triton.jit
def no_row_gradients(C: tl.constexpr) -> tuple[tensor, ...]:
    matrix = tl.full((CHUNK, C.net.lanes), 0, C.acc)
    by_row = tl.full((C.tiles.small_rows, CHUNK), 0, C.acc)
    return matrix, matrix, matrix, by_row, by_row, by_row, by_row


@triton.jit
def add_row_gradients(
    call: Call,
    rows: Rows,
    state: Record,
    g: tensor,
    chunk: tensor,
    totals: "tuple[tensor, ...]",
    C: tl.constexpr,
) -> tuple[tensor, ...]:
    """Add some rows' part, weighted by `g`, for one chunk of the units."""
    LANES: tl.constexpr = C.net.lanes
    hidden = Record(record_at(call.hidden, rows, C.net.hidden), rows.live)
    t, d = vector(hidden, LANES, LANES), vector(hidden, 2 * LANES, LANES)
    dd, dq = vector(state, C.record.units, LANES), vector(state, C.record.units + LANES, LANES)
    scale = tl.load(call.table + C.net.table.scale + tl.arange(0, LANES))[None, :]

    own = Record(hidden.pointer + chunk * CHUNK, rows.live)
    own_state = Record(state.pointer + chunk * CHUNK, rows.live)
    own_d = g * vector(own, 2 * LANES, CHUNK)
    own_dq = g * vector(own_state, C.record.units + LANES, CHUNK)
    link = small_product(tl.trans(own_dq), softplus(t), C)
    link += small_product(tl.trans(own_d), scale * sigmoid(t) * dd, C)
    return (
        totals[0] + link,
        totals[1] + small_product(tl.trans(own_d), dq, C),
        totals[2] + small_product(tl.trans(own_dq), d, C),
        totals[3] + own_dq,
        totals[4] + own_d * vector(own_state, C.record.units, CHUNK),
        totals[5] + own_dq * vector(own, LANES, CHUNK),
        totals[6] + own_dq * vector(own, 0, CHUNK),
    )


@triton.jit
def store_row_gradients(
    call: Call, out: tensor, chunk: tensor, totals: "tuple[tensor, ...]", NET: tl.constexpr
) -> None:
    some, unit = chunk * CHUNK + tl.arange(0, CHUNK), tl.arange(0, NET.lanes)[None, :]
    entry, ratio = some[:, None] * NET.lanes + unit, call.table + NET.table.ratio
    gram = totals[1] * tl.load(ratio + entry)
    gram += totals[2] * tl.load(ratio + unit * NET.lanes + some[:, None])
    tl.store(out + entry, totals[0])
    tl.store(out + NET.lanes * NET.lanes + entry, gram)
    for k in tl.static_range(4):
        tl.store(out + (2 * NET.lanes + k) * NET.lanes + some, tl.sum(totals[3 + k], 0))


@triton.jit
def unit_sums(
    sums: tensor, summers: tensor, WHICH: tl.constexpr, unit: tensor, C: tl.constexpr
) -> tensor:
    """One of the summing programs' four vectors, over all rows."""
    start = sums + (2 * C.net.lanes + WHICH) * C.net.lanes
    return add_up(start + unit, unit < C.net.units, summers, C.record.sums)


@triton.jit
def store_share(
    call: Call,
    share: tensor,
    trace: tensor,
    column: tensor,
    d_units: tensor,
    d_bias: tensor,
    d_scale: tensor,
    NET: tl.constexpr,
) -> None:
    unit, block = tl.arange(0, NET.lanes), tl.arange(0, NET.block_lanes)
    real, width = column < call.logits, call.logits.to(tl.int64)
    mask = real[:, None] & (unit < NET.units)[None, :]
    tl.store(share + unit[None, :] * width + column[:, None], d_units, mask)
    tl.store(share + NET.units * width + column, d_bias, real)
    linear = read_parameter_rows(call, linear_rows(block, NET), block < NET.blocks, column)
    tl.store(trace + unit, tl.sum(d_units, 0))
    tl.store(trace + NET.lanes + block, tl.sum(linear * d_bias[None, :], 1))
    tl.store(trace + (NET.lanes + NET.block_lanes), d_scale)


@triton.jit
def add_traces(start: tensor, count: tensor, LANES: tl.constexpr, NET: tl.constexpr) -> tensor:
    """The sum of `LANES` neighbouring entries over all tile programs."""
    STEP: tl.constexpr = _TRACES // LANES
    total = tl.full((STEP, LANES), 0, start.dtype.element_ty)
    for first in span(0, count, STEP):
        program = (first + tl.arange(0, STEP))[:, None]
        pointer = start + program * NET.trace + tl.arange(0, LANES)[None, :]
        total += tl.load(pointer, program < count, other=0.0)
    return tl.sum(total, 0)


@triton.jit
def store_rows_gradient(
    call: Call,
    partial: Subtotals,
    summers: tensor,
    groups: tensor,
    traces: tensor,
    out: tensor,
    program: tensor,
    C: tl.constexpr,
) -> None:
    """Add up the shares of one chunk of units, with what reaches them through the Gram matrix."""
    NET: tl.constexpr = C.net
    table, width = call.table, call.logits.to(tl.int64)
    chunk, walkers = program % NET.chunks, (tl.num_programs(0) - 1) // NET.chunks
    some = chunk * CHUNK + tl.arange(0, CHUNK)
    unit, block = tl.arange(0, NET.lanes), tl.arange(0, NET.block_lanes)
    real, real_block = some < NET.units, block < NET.blocks

    entry = partial.sums + (NET.lanes + some[:, None]) * NET.lanes + unit[None, :]
    d_gram = add_up(entry, real[:, None], summers, C.record.sums)
    ratio = table + NET.table.linear_ratio + block * NET.lanes
    d_own = unit_sums(partial.sums, summers, 0, some, C)
    to_units = d_own[:, None] * tl.load(ratio[None, :] + some[:, None])
    d_all = unit_sums(partial.sums, summers, 0, unit, C)
    to_linear = d_all[None, :] * tl.load(ratio[:, None] + unit[None, :])
    factor = tl.load(table + NET.table.linear + block)[:, None]
    linear_mean = tl.load(table + NET.table.linear_mean + block)[:, None]
    if NET.centered:
        # Centring's adjoint is centring. The Gram matrix's terms are centred already.
        mean = add_traces(partial.traces + chunk * CHUNK, traces, CHUNK, NET) / call.sizes.total

    stride, first = (NET.units + 1) * width, program // NET.chunks * C.tiles.columns
    for start in span(first, call.logits, walkers * C.tiles.columns):
        column = start + tl.arange(0, C.tiles.columns)
        inside = column < call.logits
        mask = real[:, None] & inside[None, :]
        units = read_units(call, column, NET)
        linear = read_parameter_rows(call, linear_rows(block, NET), real_block, column)
        share = partial.shares + some[:, None] * width + column[None, :]
        d_units = add_up(share, mask, groups, stride)
        if NET.centered:
            d_units -= mean[:, None]
        d_units += small_product(d_gram, units, C)
        d_units += small_product(to_units, linear - linear_mean, C)
        tl.store(out + unit_rows(some, NET)[:, None] * width + column[None, :], d_units, mask)
        if chunk == 0:
            d_bias = add_up(partial.shares + NET.units * width + column, inside, groups, stride)
            d_linear = factor * d_bias[None, :] + small_product(to_linear, units, C)
            pointer = out + linear_rows(block, NET)[:, None] * width + column[None, :]
            tl.store(pointer, d_linear, real_block[:, None] & inside[None, :])
