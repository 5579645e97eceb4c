"""The net's small part, R numbers a row: the equations of `net/__init__.py` and their adjoints."""

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import add_up, sigmoid, softplus
from ..records import Parts, Record, add_field, add_vector, store_vector, vector
from ..runtime import span
from ..tiles import Call, Rows, linear_rows, unit_rows
from .table import CHUNK


@triton.jit
def _add_chunk(total: tensor, v: tensor, chunk: tensor, matrix_rows: tensor) -> tensor:
    """total + v[:, chunk] · matrix_rows. A whole 128 × 128 operand would not fit shared memory."""
    CHUNKS: tl.constexpr = v.shape[1] // CHUNK
    if CHUNKS > 1:
        chosen = tl.arange(0, CHUNKS)[None, :, None] == chunk
        v = tl.sum(tl.where(chosen, tl.reshape(v, (v.shape[0], CHUNKS, CHUNK)), 0.0), 1)
    return tl.dot(v, matrix_rows, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def _matrix(start: tensor, TRANSPOSED: tl.constexpr, NET: tl.constexpr) -> tuple[tensor, tensor]:
    """Pointers to the first chunk of a matrix's rows, and the step to the next chunk."""
    down, across = (1, NET.lanes) if TRANSPOSED else (NET.lanes, 1)
    offset = tl.arange(0, CHUNK)[:, None] * down + tl.arange(0, NET.lanes)[None, :] * across
    return start + offset, CHUNK * down


@triton.jit
def _add_product(total: tensor, v: tensor, matrix: "tuple[tensor, tensor]") -> tensor:
    for chunk in span(0, v.shape[1] // CHUNK):
        total = _add_chunk(total, v, chunk, tl.load(matrix[0] + chunk * matrix[1]))
    return total


@triton.jit
def _by_unit(table: tensor, START: tl.constexpr, NET: tl.constexpr) -> tensor:
    return tl.load(table + START + tl.arange(0, NET.lanes))[None, :]


@triton.jit
def _centered(parts: Parts, mean: tensor, NET: tl.constexpr) -> tuple[tensor, tensor]:
    """Some rows' products with the centred unit rows, and their sums."""
    total = add_field(parts, NET.lanes)
    return add_vector(parts, 0, NET.lanes) - total[:, None] * mean[None, :], total


@triton.jit(do_not_specialize=["n", "splits", "total"])
def small_forward(
    table: tensor,
    hidden: tensor,
    projections: tensor,
    n: tl.int32,
    splits: tl.int32,
    total: tl.int32,
    SIZE: tl.constexpr,
    NET: tl.constexpr,
) -> None:
    """Reads the partial projections, and writes q, t, d and c. A program has `SIZE` rows.

    Each program works out the entries of the table that depend on the Gram matrix for itself.
    Program 0 also stores them, for later launches.
    """
    WIDTH: tl.constexpr = NET.projection
    OWN: tl.constexpr = NET.units + NET.blocks
    keeper = tl.program_id(0) == 0
    stride = (n.to(tl.int64) + OWN) * WIDTH
    unit, block = tl.arange(0, NET.lanes), tl.arange(0, NET.block_lanes)

    sums = projections + unit_rows(unit, NET) * WIDTH + NET.lanes
    mean = add_up(sums, unit < NET.units, splits, stride) / total
    linear = Record(projections + linear_rows(block, NET) * WIDTH, block < NET.blocks)
    linear_mix, linear_sum = _centered(Parts(linear, splits, stride), mean, NET)
    entry = table + block[:, None] * NET.lanes + unit[None, :]
    linear_mix *= tl.load(entry + NET.table.linear_ratio)
    tl.store(table + NET.table.mean + unit, mean, keeper)
    tl.store(table + NET.table.linear_mean + block, linear_sum / total, keeper)
    tl.store(entry + NET.table.linear_mix, linear_mix, keeper)

    index = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    inputs = Record(projections + (OWN + index) * WIDTH, index < n)
    u, _sum = _centered(Parts(inputs, splits, stride), mean, NET)
    direct = _by_unit(table, NET.table.before, NET) * u + tl.sum(linear_mix, 0)[None, :]

    scale, bias = _by_unit(table, NET.table.scale, NET), _by_unit(table, NET.table.bias, NET)
    omega = tl.broadcast_to(_by_unit(table, NET.table.omega, NET), u.shape)
    up, down = (
        _matrix(table + NET.table.link, True, NET),
        _matrix(table + NET.table.link, False, NET),
    )
    q, t, d = direct, direct, direct
    for solved in span(0, NET.blocks):
        q = direct
        if solved > 0:
            for chunk in span(0, NET.chunks):
                some = chunk * CHUNK + tl.arange(0, CHUNK)
                own = Record(projections + unit_rows(some, NET) * WIDTH, some < NET.units)
                gram, _own_sum = _centered(Parts(own, splits, stride), mean, NET)
                place = table + some[:, None] * NET.lanes + unit[None, :]
                mix = gram * tl.load(place + NET.table.ratio)
                tl.store(place + NET.table.mix, mix, keeper)
                q = _add_chunk(q, d, chunk, mix)
        t = scale * (q + bias)
        for _layer in span(1, NET.depth):
            t = scale * _add_product(q + bias, softplus(t), up)
        gate = scale * sigmoid(t)
        d = gate * omega
        for _layer in span(1, NET.depth):
            d = gate * _add_product(omega, d, down)

    out = Record(hidden + index * NET.hidden, index < n)
    store_vector(out, 0, q)
    store_vector(out, NET.lanes, t)
    store_vector(out, 2 * NET.lanes, d)
    store_vector(out, 3 * NET.lanes, _by_unit(table, NET.table.after, NET) * d)


@triton.jit
def small_backward(call: Call, rows: Rows, dc: tensor, state: Record, C: tl.constexpr) -> None:
    """From c's gradient, store those of d and q in the rows' state."""
    NET: tl.constexpr = C.net
    table = call.ops.table
    hidden = Record(call.ops.hidden + rows.index * NET.hidden, rows.inside)
    t, d = vector(hidden, NET.lanes, NET.lanes), vector(hidden, 2 * NET.lanes, NET.lanes)
    scale = _by_unit(table, NET.table.scale, NET)
    gate, bend = scale * sigmoid(t), scale * d * sigmoid(-t)
    up, down = (
        _matrix(table + NET.table.link, True, NET),
        _matrix(table + NET.table.link, False, NET),
    )
    back = _matrix(table + NET.table.mix, True, NET)

    direct = _by_unit(table, NET.table.after, NET) * dc
    zero = tl.full(dc.shape, 0, C.acc)
    dd, dq = zero, zero
    for _block in span(0, NET.blocks):
        outside = _add_product(direct, dq, back)
        dd = outside
        for _layer in span(1, NET.depth):
            dd = _add_product(outside, gate * dd, up)
        dq = bend * dd
        for _layer in span(1, NET.depth):
            dq = bend * dd + gate * _add_product(zero, dq, down)
    store_vector(state, C.record.units, dd)
    store_vector(state, C.record.units + NET.lanes, dq)
