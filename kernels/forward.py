"""The row pipeline's forward kernels. A loss plugs its own functions in: see `losses/`."""

import triton
import triton.language as tl
from triton.language import tensor

from .net.small import small_backward
from .numerics import INF, store_rounded
from .records import Closed, Parts, records_of, store_state
from .runtime import span
from .tiles import (
    Call,
    Operands,
    Rows,
    call_scalars,
    read_coefficients,
    read_rows,
    read_tile,
    split_bounds,
)

_TOTAL_ROWS = tl.constexpr(512)  # that the one reducing program takes at a time


@triton.jit(do_not_specialize=["n", "splits", "slot"])
def sweep(
    ops: Operands,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    earlier: tensor,
    partials: tensor,
    splits: tl.int32,
    slot: tl.int32,
    SWEEP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits, and writes a partial record for each row and class split.

    A program has one block of rows and one split. This shard's splits go to `partials` from
    `slot` on. `earlier` is the state that the stage before this one left, if there was one.
    """
    call = Call(ops, n, *call_scalars(ops, (smoothing, z_loss, softcap, eps), C))
    split = tl.program_id(0) % splits
    rows = read_rows(call, tl.program_id(0) // splits, C.tiles.rows, C)
    first, last = split_bounds(call, split, splits, C)
    out = records_of(partials + (slot + split).to(tl.int64) * n * C.record.size, rows, C)
    SWEEP(call, rows, first, last, records_of(earlier, rows, C), out, C)


@triton.jit
def _close(
    call: Call,
    rows: Rows,
    earlier: tensor,
    partials: tensor,
    parts: tensor,
    CLOSE: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tensor, Closed]:
    own = Parts(records_of(partials, rows, C), parts, call.n.to(tl.int64) * C.record.size)
    closed = CLOSE(call, rows, own, records_of(earlier, rows, C), C)
    return tl.where(rows.bad, INF - INF, tl.where(rows.live, closed.loss, 0.0)), closed


@triton.jit(do_not_specialize=["n", "parts", "blocks", "subtotal_count"])
def finish(
    ops: Operands,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    earlier: tensor,
    partials: tensor,
    parts: tl.int32,
    state: tensor,
    result: tensor,
    divisor: tensor,
    subtotals: tensor,
    blocks: tl.int32,
    subtotal_count: tl.int32,
    REDUCTION: tl.constexpr,
    FOLD: tl.constexpr,
    CLOSE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Merges each row's partial records into its loss and its `state`, and reduces the losses.

    Each of the first `blocks` programs has a block of rows, and leaves a subtotal. One further
    program reduces. In a later launch it adds `subtotal_count` subtotals. In the same launch
    (`FOLD`, with a count of 0) it may not read them, and works the losses out again.
    """
    call = Call(ops, n, *call_scalars(ops, (smoothing, z_loss, softcap, eps), C))
    program = tl.program_id(0)
    if program < blocks:
        rows = read_rows(call, program, C.tiles.small_rows, C)
        loss, closed = _close(call, rows, earlier, partials, parts, CLOSE, C)
        record = records_of(state, rows, C)
        store_state(record, rows, closed, C)
        if C.net is not None and C.differentiable and REDUCTION != "unfinished":
            small_backward(call, rows, closed.dc, record, C)
        if REDUCTION == "none":
            store_rounded(result + rows.index, loss, rows.inside)
        elif subtotals is not None:
            tl.store(subtotals + 2 * program, tl.sum(loss))
            tl.store(subtotals + 2 * program + 1, tl.sum(rows.weight))
    elif result is not None:
        count = tl.full((), 1, C.acc)
        if subtotals is not None:
            losses = tl.full((_TOTAL_ROWS,), 0, C.acc)
            weights = tl.full((_TOTAL_ROWS,), 0, C.acc)
            for start in span(0, subtotal_count, _TOTAL_ROWS):
                index = start + tl.arange(0, _TOTAL_ROWS)
                losses += tl.load(subtotals + 2 * index, index < subtotal_count, other=0.0)
                weights += tl.load(subtotals + 2 * index + 1, index < subtotal_count, other=0.0)
            if FOLD:
                for block in span(0, tl.where(blocks > 0, (n - 1) // _TOTAL_ROWS + 1, 0)):
                    again = read_rows(call, block, _TOTAL_ROWS, C)
                    losses += _close(call, again, earlier, partials, parts, CLOSE, C)[0]
                    weights += again.weight
            if REDUCTION == "mean":
                count = tl.sum(weights)
            store_rounded(result, tl.sum(losses) / count, None)
        tl.store(divisor + tl.arange(0, 4), count)


@triton.jit(do_not_specialize=["n"])
def emit(
    ops: Operands,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    state: tensor,
    result: tensor,
    VALUE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits and writes a map's result. A program has one tile."""
    call = Call(ops, n, *call_scalars(ops, (smoothing, z_loss, softcap, eps), C))
    strips = (call.logits + (C.tiles.columns - 1)) // C.tiles.columns
    rows = read_rows(call, tl.program_id(0) // strips, C.tiles.rows, C)
    start = tl.program_id(0) % strips * C.tiles.columns
    tile = read_tile(call, rows, read_coefficients(call, rows, C), start, C)
    column = tile.columns.index[None, :]
    store_rounded(
        result + rows.index[:, None] * call.logits + column,
        VALUE(call, records_of(state, rows, C), tile, C),
        rows.inside[:, None] & (column < call.logits),
    )
