"""The row pipeline's backward kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from .call import (
    Call,
    Rows,
    Sizes,
    Tensors,
    all_rows,
    not_skipped,
    row_at,
    skips,
    tile_blocks,
    unpack,
)
from .forward import state_at, store_tile
from .lanes import tile_at
from .losses.link import store_link_gradient
from .named import store_named_gradient
from .net.gradients import (
    add_row_gradients,
    no_row_gradients,
    store_row_gradients,
    store_rows_gradient,
    store_share,
)
from .net.rows import load_coefficients
from .net.scalar_gradients import store_scalars_gradient
from .numerics import INF, finite_below, store_rounded, widen
from .products import add_product, digits, joined, load_factor, product, transposed
from .records import (
    Fields,
    Record,
    Subtotals,
    afresh,
    for_live,
    recall,
    recall_fields,
    recall_rows,
    state_of,
    vector,
)
from .runtime import span
from .sparse_targets import store_at_ids
from .targets import class_weights, read_mass, weigh
from .tiles import (
    Tile,
    clear_gradient,
    form_tile,
    gradient_stride,
    hold,
    read_columns,
    read_logits,
    read_tile,
    through_cap,
    write_gradient,
)


class Upstream(NamedTuple):
    """The gradient of the reduced loss, or of each row's. A map has its own as the target."""

    shared: tensor
    by_row: Any
    stride: tensor
    factor: tensor  # on `by_row`


@triton.jit
def _upstream(upstream: Upstream, rows: Rows, C: tl.constexpr) -> tensor:
    g = upstream.shared
    if upstream.by_row is not None:
        pointer = row_at(upstream.by_row, rows, upstream.stride)
        g = widen(tl.load(pointer, rows.inside, other=0.0), C.acc)
        if C.plain is not None:
            g *= upstream.factor
    return for_live(rows, g)


@triton.jit
def _logits_gradient(
    call: Call,
    rows: Rows,
    state: "Fields",
    g: tensor,
    tile: Tile,
    mass: tensor,
    GRADIENT: tl.constexpr,
    C: tl.constexpr,
) -> tensor:
    """g · dz. Nothing flows into an ignored row, or through the net or the softcap into −inf."""
    dz = GRADIENT.jit(call, rows, state, g, tile, mass, C)
    if C.net is None:
        dz = tl.where(tile.open & rows.live[:, None] if C.capped else rows.live[:, None], dz, 0.0)
    elif C.dense:  # `_net_strip` has made the ignored rows −inf, and only spread mass reaches that
        dz = tl.where(tile.open, dz, 0.0)
    return dz


@triton.jit
def _store_gradient(
    call: Call, d_x: tensor, rows: Rows, tile: Tile, dx: tensor, start: tensor, C: tl.constexpr
) -> None:
    """Of the tile that starts here. `dx` is the gradient after the softcap."""
    if C.overwrite:  # threads that share a logit must all have read it
        tl.debug_barrier()
    write_gradient(call, d_x, rows, start, through_cap(call, tile.x, tile.masked, dx, C), C)


@triton.jit
def store_plain_gradient(
    call: Call,
    d_x: tensor,
    rows: Rows,
    state: "Fields",
    g: tensor,
    tile: Tile,
    start: tensor,
    GRADIENT: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Without a net: of the tile that starts here, and with the first tile of the edges."""
    EDGES: tl.constexpr = C.edges
    mass = read_mass(call, rows, tile, C) if C.dense else g
    dz = _logits_gradient(call, rows, state, g, tile, mass, GRADIENT, C)
    _store_gradient(call, d_x, rows, tile, dz, start, C)
    if C.edges is not None:  # noqa: SIM102 (decided when compiling)
        if start == 0:
            edges = read_tile(call, rows, hold(call, rows, EDGES), start, EDGES)
            own_g, label = afresh((g, rows.label))
            own = Rows(rows.first, rows.apart, rows.inside, rows.live, rows.bad, label, rows.weight)
            fields = afresh(state)
            store_plain_gradient(call, d_x, own, fields, own_g, edges, start, GRADIENT, EDGES)
    if C.named is not None and not C.tiles.edges:
        store_named_gradient(call, d_x, rows, g, start, C)


@triton.jit
def _select_after(masked: tensor, zeros: tensor, x: tensor) -> tensor:
    """`x` without its masks. Given a plain 0, Triton would find them again in a second layout."""
    BITS: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    bits = tl.where(masked, zeros.to(BITS, bitcast=True), x.to(BITS, bitcast=True))
    return bits.to(x.dtype, bitcast=True)


@triton.jit
def _fold_rows(tile: tensor) -> tensor:
    """Add the rows, 8 apart, that a tensor core leaves in one thread. It halves a running sum."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    if ROWS >= 16:
        pairs = tl.reshape(tile, (ROWS // 16, 2, 8, COLUMNS))
        tile = tl.reshape(tl.sum(pairs, 1), (ROWS // 2, COLUMNS))
    return tile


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
    summer, chunk = program, 0
    if C.net is not None:
        summer, chunk = program % summers, program // summers
        totals = no_row_gradients(C)
    if C.terms > 0:
        link = tl.full((SIZE, 2 * C.record.term_lanes), 0, C.acc)
    for block in span(summer, (call.n - 1) // SIZE + 1, summers, num_stages=1):
        rows = recall_rows(call, state, block, SIZE, C)
        g = _upstream(upstream, rows, C)[:, None]
        record = Record(state_of(state, rows, C).pointer, rows.live)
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
def _store_target_gradient(
    call: Call, d_target: tensor, rows: Rows, tile: Tile, by_class: tensor, C: tl.constexpr
) -> None:
    factor = (1 - call.smoothing) * class_weights(call, tile.columns.index, C)
    if call.ops.ids is not None:
        store_at_ids(call, d_target, rows, tile.columns.index, factor * by_class, C)
    else:
        store_tile(d_target, call.logits + C.fixed, rows, tile, factor * by_class)


@triton.jit
def _strip_of(call: Call, program: tensor, C: tl.constexpr) -> tuple[tensor, tensor]:
    """A program's first block of rows, and where its tiles start. A net's edges start before 0."""
    EXTRA: tl.constexpr = 1 if C.net is not None and C.edges is not None else 0
    strips = (call.logits + (C.fixed + C.tiles.columns - 1)) // C.tiles.columns + EXTRA
    return program // strips, (program % strips - EXTRA) * C.tiles.columns


@triton.jit
def _rescale(
    call: Call, d_x: tensor, rows: Rows, factor: tensor, start: tensor, C: tl.constexpr
) -> None:
    pointer, mask = tile_at(call, d_x, gradient_stride(call, C), rows, start, C)
    mask &= rows.live[:, None]
    dx = factor * widen(tl.load(pointer, mask, other=0.0), C.acc)
    tl.debug_barrier()  # threads that share an entry must all have read it
    store_rounded(pointer, dx, mask)


@triton.jit
def _rescale_strip(
    call: Call,
    state: tensor,
    factor: tensor,
    d_x: tensor,
    program: tensor,
    groups: tensor,
    C: tl.constexpr,
) -> None:
    """Multiply an early gradient. Ignored rows keep their zeros, even if the factor is infinite."""
    EDGES: tl.constexpr = C.edges
    group, start = _strip_of(call, program, C)
    for block in span(group, tile_blocks(call, C), groups):
        rows = recall_rows(call, state, block, C.tiles.rows, C)
        if not skips(rows, C):
            _rescale(call, d_x, not_skipped(rows, C), factor, start, C)
            if C.edges is not None:  # a whole row has one strip
                _rescale(call, d_x, not_skipped(rows, C), factor, start, EDGES)


@triton.jit
def _plain_strip(
    call: Call,
    state: tensor,
    upstream: Upstream,
    d_x: tensor,
    d_target: tensor,
    program: tensor,
    groups: tensor,
    GRADIENT: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Walk down one strip of columns, through every `groups`-th block of rows."""
    group, start = _strip_of(call, program, C)
    for block in span(group, tile_blocks(call, C), groups):
        rows = recall_rows(call, state, block, C.tiles.rows, C)
        if skips(rows, C):
            if d_x is not None:
                clear_gradient(call, d_x, rows, start, C)
        else:
            live = not_skipped(rows, C)
            fields, g = recall(state, live, C).fields, _upstream(upstream, live, C)
            tile = read_tile(call, live, g, start, C)
            if d_target is not None:
                mass = read_mass(call, live, tile, C)
                by_class = g[:, None] * CLASS_LOSS.jit(call, fields, tile, mass, C)
                _store_target_gradient(call, d_target, live, tile, by_class, C)
            if d_x is not None:
                store_plain_gradient(call, d_x, live, fields, g, tile, start, GRADIENT, C)


@triton.jit
def _net_strip(
    call: Call,
    state: tensor,
    upstream: Upstream,
    d_x: tensor,
    d_target: tensor,
    out: Subtotals,
    place: "tuple[tensor, ...]",
    GRADIENT: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    SHARES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`_plain_strip` through the net, which also adds up the strip's `SHARES` of ∂A and ∂b."""
    NET: tl.constexpr = C.net
    PLAIN: tl.constexpr = C.plain
    program, groups, group, start = place
    columns = read_columns(call, all_rows(call.n, group, C.tiles.rows, C, C.tiles.step), start, C)
    # A shared upstream gradient joins A, and xᵀ du at the end, so that du serves as it is stored.
    back = transposed(digits(upstream.shared * joined(columns.units), C.digits.small))
    if SHARES:
        by_dz = tl.full((C.tiles.columns, NET.lanes), 0, C.acc)
        by_x = by_dz
        d_bias = _fold_rows(tl.full((C.tiles.rows, C.tiles.columns), 0, C.acc))
        d_scale = tl.full((C.tiles.rows,), 0, C.acc)
    for block in span(group, tile_blocks(call, C), groups, num_stages=C.tiles.stages):
        rows = recall_rows(call, state, block, C.tiles.rows, C, C.tiles.step)
        fields = recall(state, rows, C).fields if C.plain is None else recall_fields(state, rows, C)
        g = _upstream(upstream, rows, C)
        logits = tl.where(rows.live[:, None], read_logits(call, rows, start, C), -INF)
        c = load_coefficients(call, rows, C)
        tile = form_tile(call, logits, c, columns, C)
        mass = read_mass(call, rows, tile, C) if C.dense else g
        if C.plain is not None:
            plain_fields = recall_fields(state + C.record.plain, rows, PLAIN)
            # Lanes past the last class need no −inf here, since nothing of them is stored.
            plain = Tile(columns, tile.x, tile.masked, tile.x, tile.x != -INF)
            plain_g = g * (call.share / call.rest)
        if d_target is not None:
            by_class = g[:, None] * CLASS_LOSS.jit(call, fields, tile, mass, C)
            if C.plain is not None:
                by_class += plain_g[:, None] * CLASS_LOSS.jit(
                    call, plain_fields, plain, mass, PLAIN
                )
            _store_target_gradient(call, d_target, rows, tile, by_class, C)

        dz = _logits_gradient(call, rows, fields, g, tile, mass, GRADIENT, C)
        adjoint = state_of(state, rows, C).pointer + (C.record.units + 2 * NET.lanes)
        du = load_factor(adjoint, rows.inside, C)
        if upstream.by_row is not None:
            du = digits(g[:, None] * joined(du), C.digits.small)
        if d_x is not None:
            dx = tl.where(tile.masked, dz, columns.alpha * dz) if NET.learn_scale else dz
            if C.plain is not None:
                plain_dz = GRADIENT.jit(call, rows, plain_fields, plain_g, plain, mass, PLAIN)
                dx += tl.where(plain.open, plain_dz, 0.0) if C.dense else plain_dz
            dx = tl.where(tile.masked, dx, add_product(dx, du, back, C))
            _store_gradient(call, d_x, rows, tile, dx, start, C)
        if SHARES:
            X_DIGITS: tl.constexpr = min(C.digits.logits, C.digits.small)
            dz = tl.where(tile.masked, 0.0, dz)
            x = digits(_select_after(tile.masked, dz, tile.x), X_DIGITS)
            by_dz = add_product(by_dz, transposed(digits(dz, C.digits.dz)), c, C)
            # A product that is still under way when the loop turns makes ptxas serialise them all.
            by_x += product(transposed(x), du)
            # From dz as it is: at the start, ℓ's part of a gain's gradient cancels the units'.
            d_bias += _fold_rows(dz)
            if NET.learn_scale:
                d_scale += tl.sum(dz * finite_below(tile.z), 1)
    if SHARES:
        own = out.shares + group.to(tl.int64) * (NET.units + 1) * call.logits
        trace = out.traces + program.to(tl.int64) * NET.trace
        sums = by_dz + weigh(by_x, upstream.shared), tl.sum(d_bias, 0), tl.sum(d_scale)
        store_share(call, own, trace, columns.index, *sums, NET)


@triton.jit(do_not_specialize=["n", "stride", "summers", "groups"])
def backward(
    ops: Tensors,
    scratch: tensor,
    grad: tensor,
    by_row: tensor,
    d_x: tensor,
    d_target: tensor,
    state_buffer: tensor,
    stride: tl.int64,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    share: tl.float64,
    expected: tl.float64,
    state: tl.int64,
    shares: tl.int64,
    traces: tl.int64,
    sums: tl.int64,
    summers: tl.int32,
    groups: tl.int32,
    GRADIENT: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    SHARES: tl.constexpr,
    SUMS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits and writes their gradient, with partial sums for the parameters'.

    The first programs, `summers` for each chunk of units, add up per-row gradients. Each of the
    others has a strip of columns and one of `groups` sets of rows, so ∂A needs no atomics. With no
    `GRADIENT`, `whole_rows` has written `d_x` for the `expected` divisor, and they only scale it.
    """
    numbers = smoothing, z_loss, softcap, eps, share
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, numbers, C))
    shared = tl.full((), 1, C.acc)
    if grad is not None:
        given, divisor = widen(tl.load(grad), C.acc), tl.load(call.header)
        shared = given / divisor
        if C.plain is not None:  # from here on, g is the net's part
            shared *= call.rest
    upstream = Upstream(shared, by_row, stride, call.rest)
    records = state_at(call, state_buffer, state, C)
    out = Subtotals(scratch + shares, scratch + traces, scratch + sums)
    program = tl.program_id(0)
    if SUMS:
        program -= summers * C.net.chunks if C.net is not None else summers
        if program < 0:
            _sum_rows(call, records, upstream, out.sums, tl.program_id(0), summers, C)
    if program >= 0:
        if GRADIENT is None:
            factor = given * (tl.full((), expected, C.acc) / divisor)
            if (given != 1) | (divisor != tl.full((), expected, C.acc)):
                _rescale_strip(call, records, factor, d_x, program, groups, C)
        elif C.net is None:
            _plain_strip(
                call, records, upstream, d_x, d_target, program, groups, GRADIENT, CLASS_LOSS, C
            )
        else:
            group, start = _strip_of(call, program, C)
            place = program, groups, group, start
            EDGES: tl.constexpr = C.edges
            if C.edges is not None and start < 0:
                _net_strip(
                    call,
                    records,
                    upstream,
                    d_x,
                    d_target,
                    out,
                    place,
                    GRADIENT,
                    None,
                    SHARES,
                    EDGES,
                )
            else:
                _net_strip(
                    call,
                    records,
                    upstream,
                    d_x,
                    d_target,
                    out,
                    place,
                    GRADIENT,
                    CLASS_LOSS,
                    SHARES,
                    C,
                )


@triton.jit(do_not_specialize=["summers", "groups", "count"])
def parameters(
    rows: tensor,
    scalars: tensor,
    link: tensor,
    saved: tensor,
    scratch: tensor,
    d_rows: tensor,
    d_scalars: tensor,
    d_link: tensor,
    sizes: Sizes,
    shares: tl.int64,
    traces: tl.int64,
    sums: tl.int64,
    summers: tl.int32,
    groups: tl.int32,
    count: tl.int32,
    C: tl.constexpr,
) -> None:
    """Reads what `backward` added up, with `count` traces, and writes the parameters' gradients.

    Program 0 has the net's scalars and the link. The others share the net's rows.
    """
    ops = Tensors(None, None, None, rows, scalars, link, None, None, None, saved)
    call = Call(ops, sizes, *unpack(saved, sizes, summers, (0.0, 0.0, 0.0, 0.0, 0.0), C))
    partial = Subtotals(scratch + shares, scratch + traces, scratch + sums)
    program = tl.program_id(0)
    if program == 0:
        if d_scalars is not None:
            store_scalars_gradient(call, partial, summers, count, d_scalars, C)
        if d_link is not None:
            store_link_gradient(call, partial.sums + C.record.link_sums, summers, d_link, C)
    elif d_rows is not None:
        store_rows_gradient(call, partial, summers, groups, count, d_rows, program - 1, C)
