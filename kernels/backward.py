"""The row pipeline's backward kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from .losses.link import store_link_gradient
from .net.gradients import (
    add_row_gradients,
    no_row_gradients,
    store_row_gradients,
    store_rows_gradient,
    store_share,
)
from .net.scalar_gradients import store_scalars_gradient
from .numerics import INF, product, store_rounded, widen
from .records import Outputs, Record, recall_rows, records_of, vector
from .runtime import span
from .tiles import (
    Call,
    Operands,
    Rows,
    call_scalars,
    class_weights,
    form_tile,
    project_up,
    read_coefficients,
    read_columns,
    read_mass,
)


class Upstream(NamedTuple):
    """The gradient of the reduced loss, or of each row's. A map has its own as the target."""

    total: Any = None
    divisor: Any = None
    by_row: Any = None
    stride: Any = None


@triton.jit
def _shared_upstream(upstream: Upstream, C: tl.constexpr) -> tensor:
    g = tl.full((), 1, C.acc)
    if upstream.total is not None:
        g = widen(tl.load(upstream.total), C.acc) / tl.load(upstream.divisor)
    return g


@triton.jit
def _upstream(upstream: Upstream, shared: tensor, rows: Rows, C: tl.constexpr) -> tensor:
    g = shared
    if upstream.by_row is not None:
        pointer = upstream.by_row + rows.index * upstream.stride
        g = widen(tl.load(pointer, rows.inside, other=0.0), C.acc)
    return tl.where(rows.bad, INF - INF, tl.where(rows.live, g, 0.0))[:, None]


@triton.jit
def _sum_rows(
    call: Call,
    state: tensor,
    upstream: Upstream,
    sums: tensor,
    program: tensor,
    summers: tensor,
    C: tl.constexpr,
) -> None:
    """Weigh the per-row gradients of the small net and the link, and add them up."""
    NET: tl.constexpr = C.net
    SIZE: tl.constexpr = C.tiles.small_rows
    summer, chunk = program % summers, program // summers
    if C.net is not None:
        totals = no_row_gradients(C)
    if C.terms > 0:
        link = tl.full((SIZE, 2 * C.record.term_lanes), 0, C.acc)
    shared = _shared_upstream(upstream, C)
    for block in span(summer, (call.n - 1) // SIZE + 1, summers, num_stages=1):
        rows = recall_rows(call, state, block, SIZE, C)
        g = _upstream(upstream, shared, rows, C)
        record = Record(records_of(state, rows, C).pointer, rows.live)
        if C.net is not None:
            totals = add_row_gradients(call, rows, record, g, chunk, totals, C)
        if C.terms > 0:
            link += g * vector(record, C.record.terms, 2 * C.record.term_lanes)
    out = sums + summer * C.record.sums
    if C.net is not None:
        store_row_gradients(call, out, chunk, totals, NET)
    if C.terms > 0:
        lane = tl.arange(0, 2 * C.record.term_lanes)
        tl.store(out + C.record.link_sums + lane, tl.sum(link, 0), chunk == 0)


@triton.jit
def _strip(
    call: Call,
    state: tensor,
    upstream: Upstream,
    out: Outputs,
    program: tensor,
    groups: tensor,
    GRADIENT: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Walk down one strip of columns, through every `groups`-th block of rows."""
    NET: tl.constexpr = C.net
    width = call.logits + C.fixed
    strips = (width + (C.tiles.columns - 1)) // C.tiles.columns
    group = program // strips
    columns = read_columns(call, program % strips * C.tiles.columns, C)
    column = columns.index[None, :]
    if C.net is not None:
        before = tl.load(call.ops.table + NET.table.before + tl.arange(0, NET.lanes))
    if out.shares is not None:
        d_units = tl.full((C.tiles.columns, NET.lanes), 0, C.acc)
        d_bias = tl.full((C.tiles.columns,), 0, C.acc)
        d_scale = tl.full((C.tiles.columns,), 0, C.acc)
    shared = _shared_upstream(upstream, C)
    for block in span(group, (call.n - 1) // C.tiles.rows + 1, groups):
        rows = recall_rows(call, state, block, C.tiles.rows, C)
        record = records_of(state, rows, C)
        c = read_coefficients(call, rows, C)
        tile = form_tile(call, rows, c, columns, C)
        g = _upstream(upstream, shared, rows, C)
        mass = read_mass(call, rows, tile, C) if C.dense else g
        if out.target is not None:
            factor = (1 - call.smoothing) * class_weights(call, columns.index, C)
            store_rounded(
                out.target + rows.index[:, None] * width + column,
                g * factor * CLASS_LOSS(call, record, tile, mass, C),
                rows.inside[:, None] & (column < width),
            )

        flows = rows.live[:, None] & (column < call.logits)
        if C.net is not None or C.capped:
            flows &= tile.open
        dz = tl.where(flows, g * GRADIENT(call, rows, record, tile, mass, C), 0.0)
        dx = dz
        if C.net is not None:
            dq = vector(record, C.record.units + NET.lanes, NET.lanes)
            du = tl.where(rows.live[:, None], g * dq * before[None, :], 0.0)
            if out.shares is not None:
                d_units += product(tl.trans(dz), c, C)
                d_units += product(tl.trans(tile.x), du, C, C.exact)
                d_bias += tl.sum(dz, 0)
                if NET.learn_scale:
                    d_scale += tl.sum(dz * tile.unmasked, 0)
            dx = tl.where(flows, columns.alpha * dz + project_up(du, columns, C), 0.0)
        if out.x is not None:
            if C.capped:
                squashed = tile.x * (1 / call.softcap)
                dx *= 1 - squashed * squashed
            mask = rows.inside[:, None] & (column < call.logits)
            store_rounded(out.x + rows.index[:, None] * call.logits + column, dx, mask)
    if out.shares is not None:
        share = out.shares + group.to(tl.int64) * (NET.units + 1) * call.logits
        trace = out.traces + program.to(tl.int64) * NET.trace
        store_share(call, share, trace, columns.index, d_units, d_bias, tl.sum(d_scale), NET)


@triton.jit(do_not_specialize=["n", "summers", "groups"])
def backward(
    ops: Operands,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    state: tensor,
    upstream: Upstream,
    out: Outputs,
    summers: tl.int32,
    groups: tl.int32,
    GRADIENT: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits and writes their gradient, with partial sums for the parameters'.

    The first programs, `summers` for each chunk of units, add up per-row gradients. Each of the
    others has a strip of columns and one of `groups` sets of rows, so ∂A needs no atomics.
    """
    call = Call(ops, n, *call_scalars(ops, (smoothing, z_loss, softcap, eps), C))
    program = tl.program_id(0)
    if out.sums is not None:
        summing = summers * C.net.chunks if C.net is not None else summers
        if program < summing:
            _sum_rows(call, state, upstream, out.sums, program, summers, C)
        else:
            _strip(call, state, upstream, out, program - summing, groups, GRADIENT, CLASS_LOSS, C)
    else:
        _strip(call, state, upstream, out, program, groups, GRADIENT, CLASS_LOSS, C)


@triton.jit(do_not_specialize=["summers", "groups", "traces"])
def parameters(
    ops: Operands,
    partial: Outputs,
    summers: tl.int32,
    groups: tl.int32,
    traces: tl.int32,
    d_rows: tensor,
    d_scalars: tensor,
    d_link: tensor,
    C: tl.constexpr,
) -> None:
    """Reads what `backward` added up, and writes the gradients of the raw parameters.

    Program 0 has the net's scalars and the link. The others share the net's rows.
    """
    call = Call(ops, summers, *call_scalars(ops, (0.0, 0.0, 0.0, 0.0), C))
    program = tl.program_id(0)
    if program == 0:
        if d_scalars is not None:
            store_scalars_gradient(call, partial, summers, traces, d_scalars, C)
        if d_link is not None:
            store_link_gradient(call, partial.sums + C.record.link_sums, summers, d_link, C)
    elif d_rows is not None:
        store_rows_gradient(call, partial, summers, groups, traces, d_rows, program - 1, C)
