"""Cross-entropy, in one online sweep. The row's maximum `top` stays apart from the log-sum.

With e = exp(z − top), the gradient is dz = scale · e − m. Under a net the sweep also adds up
`pull` = A e and `push` = A m, as attention adds up its values, so c's gradient needs no more pass.

    partial record   top, Σ e, Σ m (top − z) or the label's z, Σ m;  pull, push
    state            top, scale, level;  a class's loss is level + top − z
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import INF
from ..records import (
    Closed,
    Parts,
    Record,
    field,
    highest,
    no_maximum,
    part,
    store_fields,
    store_vector,
    vector,
)
from ..runtime import span
from ..tiles import (
    Call,
    Rows,
    Tile,
    at_label,
    counted,
    project_back,
    read_coefficients,
    read_mass,
    read_tile,
    unit_rows,
    weigh,
)


@triton.jit
def _label_units(call: Call, rows: Rows, here: tensor, NET: tl.constexpr) -> tensor:
    """A m for a hard label: one column of A."""
    unit = tl.arange(0, NET.lanes)
    pointer = call.ops.rows + (unit_rows(unit, NET) * call.logits)[None, :] + rows.label[:, None]
    mask = (here & (rows.label < call.logits))[:, None] & (unit < NET.units)[None, :]
    column = tl.load(pointer, mask, other=0.0)
    column -= tl.load(call.ops.table + NET.table.mean + unit)[None, :]
    return tl.where(mask, rows.weight[:, None] * column, 0.0)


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
    NET: tl.constexpr = C.net
    c = read_coefficients(call, rows, C)
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    top, total, scored, total_mass = no_maximum(zero), zero, zero, zero
    pull, push = tl.full(c.shape, 0, C.acc), tl.full(c.shape, 0, C.acc)
    for start in span(first, last, C.tiles.columns):
        tile = read_tile(call, rows, c, start, C)
        higher = tl.maximum(top, tl.max(tile.z, 1))
        shrink, e = tl.exp(top - higher), tl.exp(tile.z - higher[:, None])
        total = total * shrink + tl.sum(e, 1)
        if C.net is not None and C.differentiable:
            pull = pull * shrink[:, None] + project_back(e, tile, C)
        if C.dense:
            mass = read_mass(call, rows, tile, C)
            scored += weigh(total_mass, higher - top)
            scored += tl.sum(weigh(mass, higher[:, None] - tile.z), 1)
            total_mass += tl.sum(mass, 1)
            if C.net is not None and C.differentiable:
                push += project_back(tl.where(tile.open, mass, 0.0), tile, C)
        else:
            scored += tl.sum(tl.where(at_label(rows, tile), tile.z, 0.0), 1)
        top = higher
    store_fields(out, 0, (top, total, scored, total_mass))
    if C.net is not None and C.differentiable:
        if not C.dense:
            here = (rows.label >= first) & (rows.label < last) & (scored != -INF)
            push = _label_units(call, rows, here, NET)
        store_vector(out, C.record.units, pull)
        store_vector(out, C.record.units + NET.lanes, push)


@triton.jit
def close(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    LANES: tl.constexpr = C.net.lanes if C.net is not None else 1
    top = highest(parts)
    zero = tl.full(top.shape, 0, C.acc)
    total, scored, mass = zero, zero, zero
    pull = tl.full((top.shape[0], LANES), 0, C.acc)
    push = pull
    for index in span(0, parts.count, loop_unroll_factor=4):
        record = part(parts, index)
        rise = top - field(record, 0)
        shrink = tl.exp(-rise)
        total += shrink * field(record, 1)
        scored += field(record, 2)
        if C.dense:
            own_mass = field(record, 3)
            scored += weigh(own_mass, rise)
            mass += own_mass
        if C.net is not None and C.differentiable:
            pull += shrink[:, None] * vector(record, C.record.units, LANES)
            push += vector(record, C.record.units + LANES, LANES)

    log_total = tl.log(total)
    tau = top + log_total
    level = log_total + call.z_loss * tau * tau
    if C.dense:
        loss = scored + mass * level
    else:
        mass = rows.weight
        loss = mass * ((top - scored) + level)
    scale = mass * (1 + 2 * call.z_loss * tau) / total
    return Closed(loss, (top, scale, level), (zero, zero), scale[:, None] * pull - push)


@triton.jit
def gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    if not C.dense:
        mass = tl.where(at_label(rows, tile), rows.weight[:, None], 0.0)
    return field(state, 1)[:, None] * tl.exp(tile.z - field(state, 0)[:, None]) - mass


@triton.jit
def class_loss(call: Call, state: Record, tile: Tile, mass: tensor, C: tl.constexpr) -> tensor:
    return counted(mass, (field(state, 0)[:, None] - tile.z) + field(state, 2)[:, None])
