"""The forward kernels for rows of several tiles. A loss plugs its functions in: see `losses/`.

Here and in the other kernels, an argument typed `tl.int64` is where a buffer starts in `scratch`.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .call import Call, Rows, Sizes, Tensors, read_rows, record_at, row_at, unpack
from .net.small import small_backward, store_adjoints
from .numerics import store_rounded
from .records import (
    Closed,
    Record,
    for_live,
    read_part,
    recall,
    state_of,
    store_part,
    store_state,
)
from .reduction import store_divisor, store_losses, store_total
from .runtime import span
from .tiles import Span, Tile, hold, read_tile, split_bounds

_FOLDED_ROWS = tl.constexpr(512)  # that the one reducing program takes at a time


@triton.jit
def state_at(call: Call, scratch: tensor, start: tensor) -> tensor:
    """A negative start stands for the state in `saved`."""
    return tl.where(start < 0, call.state, scratch + start)


@triton.jit(do_not_specialize=["n", "splits", "slot", "round"])
def sweep(
    ops: Tensors,
    scratch: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    earlier: tl.int64,
    partials: tl.int64,
    splits: tl.int32,
    slot: tl.int32,
    round: tl.int32,
    SWEEP: tl.constexpr,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits, and writes a partial record of `SIZE` numbers for each row and split.

    A program has one block of rows and one class split. This shard's splits go to `partials` from
    `slot` on. `earlier` is the state that the stage or the round before left, if there was one.
    """
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, (smoothing, z_loss, softcap, eps), C))
    split = tl.program_id(0) % splits
    rows = read_rows(call, tl.program_id(0) // splits, C.tiles.rows, C)
    first, last = split_bounds(call, split, splits, C)
    own = Span(first, last, split == 0, splits == 1, round == 0, hold(call, rows, C))
    part = SWEEP(call, rows, own, recall(state_at(call, scratch, earlier), rows, C), C)
    out = scratch + partials + (slot + split).to(tl.int64) * n * SIZE
    store_part(Record(record_at(out, rows, SIZE), rows.inside), part)


@triton.jit
def _close(
    call: Call,
    rows: Rows,
    earlier: tensor,
    partials: tensor,
    parts: tensor,
    MERGE: tl.constexpr,
    CLOSE: tl.constexpr,
    FIELDS: tl.constexpr,
    VECTORS: tl.constexpr,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> Closed:
    pointer, stride = record_at(partials, rows, SIZE), call.n.to(tl.int64) * SIZE
    merged = read_part(Record(pointer, rows.inside), FIELDS, VECTORS, C)
    for index in span(1, parts, loop_unroll_factor=4):
        part = read_part(Record(pointer + index * stride, rows.inside), FIELDS, VECTORS, C)
        merged = MERGE(call, merged, part, C)
    return CLOSE(call, rows, merged, recall(earlier, rows, C), C)


@triton.jit(do_not_specialize=["n", "parts", "blocks", "mean"])
def finish(
    ops: Tensors,
    scratch: tensor,
    losses: tensor,
    total: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    earlier: tl.int64,
    partials: tl.int64,
    state: tl.int64,
    subtotals: tl.int64,
    parts: tl.int32,
    blocks: tl.int32,
    mean: tl.int32,
    MERGE: tl.constexpr,
    CLOSE: tl.constexpr,
    FIELDS: tl.constexpr,
    VECTORS: tl.constexpr,
    SIZE: tl.constexpr,
    LAST: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Merges each row's partial records into its `state`, and in the `LAST` stage its loss.

    Each of the first `blocks` programs has a block of rows, and writes their `losses` or a
    subtotal. One further program can write the `total`. It may not read the subtotals of its own
    launch, and works the losses out again.
    """
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, (smoothing, z_loss, softcap, eps), C))
    program, before = tl.program_id(0), state_at(call, scratch, earlier)
    if program < blocks:
        rows = read_rows(call, program, C.tiles.small_rows, C)
        closed = _close(
            call, rows, before, scratch + partials, parts, MERGE, CLOSE, FIELDS, VECTORS, SIZE, C
        )
        record = state_of(state_at(call, scratch, state), rows, C)
        store_state(record, rows, closed, C)
        if LAST:
            store_losses(losses, scratch + subtotals, rows, for_live(rows, closed.loss))
            if C.net is not None and C.differentiable:
                small_backward(call, rows, closed.dc, record, C)
            elif C.net is not None and not C.predicts:  # `saved` is wholly written
                zeros = tl.full((C.tiles.small_rows, C.net.lanes), 0, C.acc)
                store_adjoints(call, rows, record, zeros, zeros, C)
    elif total is not None:
        loss = tl.full((_FOLDED_ROWS,), 0, C.acc)
        weight = loss
        for block in span(0, (n - 1) // _FOLDED_ROWS + 1):
            again = read_rows(call, block, _FOLDED_ROWS, C)
            found = _close(
                call, again, before, scratch + partials, parts, MERGE, CLOSE, FIELDS, 0, SIZE, C
            )
            loss += for_live(again, found.loss)
            weight += again.weight
        store_total(call.header, total, tl.sum(loss), tl.sum(weight), mean)
    else:
        store_divisor(call.header, tl.full((), 1, C.acc))


@triton.jit
def store_tile(out: tensor, width: tensor, rows: Rows, tile: Tile, values: tensor) -> None:
    """Into a contiguous array of `width` columns."""
    column = tile.columns.index[None, :]
    mask = rows.inside[:, None] & (column < width)
    store_rounded(row_at(out, rows, width)[:, None] + column, values, mask)


@triton.jit(do_not_specialize=["n"])
def emit(
    ops: Tensors,
    result: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    VALUE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits and writes a map's result, or probabilities. A program has one tile."""
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, (smoothing, z_loss, softcap, eps), C))
    width = call.logits + C.fixed
    strips = (width + (C.tiles.columns - 1)) // C.tiles.columns
    rows = read_rows(call, tl.program_id(0) // strips, C.tiles.rows, C)
    start = tl.program_id(0) % strips * C.tiles.columns
    tile = read_tile(call, rows, hold(call, rows, C), start, C)
    state = recall(call.state, rows, C).fields if C.net is None or C.predicts else ()
    store_tile(result, width, rows, tile, VALUE(call, state, tile, C))
    if tl.program_id(0) == 0:
        store_divisor(call.header, tl.full((), 1, C.acc))
