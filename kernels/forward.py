"""The forward kernels for rows of several tiles. A loss plugs its functions in: see `losses/`.

Here and in the other kernels, an argument typed `tl.int64` is where a buffer starts in `scratch`,
or in the tensor that is named after it.
"""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

from .call import (
    Call,
    Rows,
    Sizes,
    Tensors,
    read_rows,
    record_at,
    row_at,
    skips,
    state_start,
    unpack,
)
from .net.small import small_backward, store_adjoints
from .numerics import store_rounded
from .records import (
    Closed,
    Part,
    Record,
    for_live,
    no_maximum,
    read_part,
    recall,
    state_of,
    store_part,
    store_state,
)
from .reduction import store_divisor, store_losses, store_total
from .runtime import span
from .tiles import Span, Tile, edge_span, hold, read_tile, split_bounds

_FOLDED_ROWS = tl.constexpr(512)  # that the one reducing program takes at a time


@triton.jit
def state_at(call: Call, buffer: tensor, start: tensor, C: tl.constexpr) -> tensor:
    """A negative start says that the buffer is `saved`. AMD cannot select between pointers."""
    return buffer + tl.where(start < 0, state_start(call.n, call.logits, C), start)


@triton.jit
def _sweep_losses(
    call: Call,
    rows: Rows,
    own: Span,
    earlier: tensor,
    SWEEP: tl.constexpr,
    FIELDS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Part, Part]:
    """The loss's part, and that of any plain loss."""
    PLAIN: tl.constexpr = C.plain
    found = SWEEP.jit(call, rows, own, recall(earlier, rows, C), C)
    fields, others = (), ()
    for k in tl.static_range(len(found.fields)):
        if k < FIELDS:
            fields += (found.fields[k],)
        else:
            others += (found.fields[k],)
    if C.plain is not None and len(others) == 0:  # unless its one loop did both
        before = recall(earlier + C.record.plain, rows, PLAIN)
        others = SWEEP.jit(call, rows, own, before, PLAIN).fields
    return Part(fields, found.vectors), Part(others, ())


@triton.jit(do_not_specialize=["n", "splits", "slot", "round"])
def sweep(
    ops: Tensors,
    scratch: tensor,
    earlier_buffer: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    share: tl.float64,
    earlier: tl.int64,
    partials: tl.int64,
    splits: tl.int32,
    slot: tl.int32,
    round: tl.int32,
    SWEEP: tl.constexpr,
    MERGE: tl.constexpr,
    FIELDS: tl.constexpr,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits, and writes a partial record of `SIZE` numbers for each row and split.

    A program has one block of rows and one class split, and the first split any edges. This
    shard's splits go to `partials` from `slot` on. `earlier` is the state that the stage or the
    round before left, if there was one.
    """
    numbers = smoothing, z_loss, softcap, eps, share
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, numbers, C))
    split = tl.program_id(0) % splits
    rows = read_rows(call, tl.program_id(0) // splits, C.tiles.rows, C, C.tiles.step)
    first, last = split_bounds(call, split, splits, C)
    last = tl.where(skips(rows, C), first, last)
    held = hold(call, rows, C)
    own = Span(first, last, split == 0, splits == 1, round == 0, held, no_maximum(rows.weight))
    before = state_at(call, earlier_buffer, earlier, C)
    part, plain = _sweep_losses(call, rows, own, before, SWEEP, FIELDS, C)
    EDGES: tl.constexpr = C.edges
    PLAIN: tl.constexpr = C.plain
    if C.edges is not None:  # noqa: SIM102 (decided when compiling)
        if own.leads & (skips(rows, C) == 0):
            edges = edge_span(call, rows, EDGES)
            more, more_plain = _sweep_losses(call, rows, edges, before, SWEEP, FIELDS, EDGES)
            part = MERGE.jit(call, part, more, C)
            if C.plain is not None:
                plain = MERGE.jit(call, plain, more_plain, PLAIN)
    if C.plain is not None:
        part = Part(part.fields + plain.fields, part.vectors)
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
    LAST: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Closed, Closed]:
    """The rows' state, with the whole loss and link gradient; and that of any plain loss."""
    PLAIN: tl.constexpr = C.plain
    ALL: tl.constexpr = FIELDS if C.plain is None else 2 * FIELDS
    pointer, stride = record_at(partials, rows, SIZE), call.n.to(tl.int64) * SIZE
    merged = read_part(Record(pointer, rows.inside), 0, FIELDS, ALL, VECTORS, C)
    if C.plain is not None:
        plain = read_part(Record(pointer, rows.inside), FIELDS, FIELDS, ALL, 0, C)
    for index in span(1, parts, loop_unroll_factor=4):
        record = Record(pointer + index * stride, rows.inside)
        merged = MERGE.jit(call, merged, read_part(record, 0, FIELDS, ALL, VECTORS, C), C)
        if C.plain is not None:
            plain = MERGE.jit(call, plain, read_part(record, FIELDS, FIELDS, ALL, 0, C), PLAIN)
    closed = CLOSE.jit(call, rows, merged, recall(earlier, rows, C), C)
    other = closed
    if C.plain is not None:
        other = CLOSE.jit(call, rows, plain, recall(earlier + C.record.plain, rows, PLAIN), PLAIN)
        terms = closed.terms
        if LAST:  # the backward pass multiplies them by 1 − share, as it does dc
            terms = ()
            for k in tl.static_range(len(closed.terms)):
                terms += (closed.terms[k] + call.share / call.rest * other.terms[k],)
        loss = call.rest * closed.loss + call.share * other.loss
        closed = Closed(loss, closed.fields, terms, closed.dc)
    return closed, other


@triton.jit(do_not_specialize=["n", "parts", "blocks", "mean"])
def finish(
    ops: Tensors,
    scratch: tensor,
    losses: tensor,
    total: tensor,
    earlier_buffer: tensor,
    state_buffer: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    share: tl.float64,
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
    numbers = smoothing, z_loss, softcap, eps, share
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, numbers, C))
    program, before = tl.program_id(0), state_at(call, earlier_buffer, earlier, C)
    if program < blocks:
        rows = read_rows(call, program, C.tiles.small_rows, C)
        closed, plain = _close(
            call,
            rows,
            before,
            scratch + partials,
            parts,
            MERGE,
            CLOSE,
            FIELDS,
            VECTORS,
            SIZE,
            LAST,
            C,
        )
        record = state_of(state_at(call, state_buffer, state, C), rows, C)
        store_state(record, rows, closed, C)
        if C.plain is not None:
            store_state(Record(record.pointer + C.record.plain, record.inside), rows, plain, C)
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
            found, _plain = _close(
                call,
                again,
                before,
                scratch + partials,
                parts,
                MERGE,
                CLOSE,
                FIELDS,
                0,
                SIZE,
                LAST,
                C,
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
    share: tl.float64,
    VALUE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits and writes a map's result, or probabilities. A program has one tile."""
    numbers = smoothing, z_loss, softcap, eps, share
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, numbers, C))
    width = call.logits + C.fixed
    strips = (width + (C.tiles.columns - 1)) // C.tiles.columns
    rows = read_rows(call, tl.program_id(0) // strips, C.tiles.rows, C)
    start = tl.program_id(0) % strips * C.tiles.columns
    tile = read_tile(call, rows, hold(call, rows, C), start, C)
    state = recall(call.state, rows, C).fields if C.net is None or C.predicts else ()
    store_tile(result, width, rows, tile, VALUE.jit(call, state, tile, C))
    if tl.program_id(0) == 0:
        store_divisor(call.header, tl.full((), 1, C.acc))
