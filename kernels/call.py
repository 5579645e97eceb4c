"""The arguments that the row pipeline's kernels share, and the rows' labels."""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from . import config

HEADER = tl.constexpr(config.HEADER)


class Tensors(NamedTuple):
    """The tensors of a call, or None.

    A map's upstream gradient comes as the target, and so do a prediction's allowed classes.
    """

    x: Any
    target: Any
    weight: Any
    rows: Any
    scalars: Any
    link: Any
    sources: Any
    rates: Any
    ids: Any  # of a sparse target, whose weights are the target
    saved: Any  # any evidence, then what `Call` names from `header` to `state`


class Sizes(NamedTuple):
    logits: Any  # on this shard
    x_stride: Any
    target_stride: Any
    offset: Any  # of this shard
    total: Any  # logits on all shards
    classes: Any
    ignore_index: Any


class Call(NamedTuple):
    ops: Tensors
    sizes: Sizes
    n: tensor
    logits: tensor
    header: tensor
    table: tensor  # the net's effective parameters
    units: tensor  # each class's column of A, as a stored factor
    bias: tensor  # b, and −inf past the last class
    hidden: tensor  # the small net's q, t, d and c for each row
    state: tensor
    smoothing: tensor
    z_loss: tensor
    softcap: tensor
    eps: tensor  # entmax's α − 1
    share: tensor  # of the plain loss
    rest: tensor  # 1 − share, rounded after the subtraction


class Rows(NamedTuple):
    first: tensor  # int64
    apart: tensor  # each row's distance from it
    inside: tensor
    live: tensor  # inside, and not ignored
    bad: tensor  # the label is out of range
    label: tensor  # its column on this shard, or a negative number
    weight: tensor  # the row's share in the mean's divisor


@triton.jit
def stored_columns(logits: tensor, NET: tl.constexpr) -> tensor:
    """Whole tiles, with room for a fixed class."""
    return (logits // NET.pad + 1) * NET.pad


@triton.jit
def state_start(n: tensor, logits: tensor, C: tl.constexpr) -> tensor:
    """Where the rows' state starts in `saved`."""
    NET: tl.constexpr = C.net
    NAMED: tl.constexpr = C.named
    start = tl.full((), HEADER, tl.int64)
    if C.named is not None:
        start += n.to(tl.int64) * NAMED.evidence
    if C.net is not None:
        columns = stored_columns(logits, NET).to(tl.int64)
        start += NET.table.size + columns * (NET.factor + 1) + n.to(tl.int64) * NET.hidden
    return start


@triton.jit
def unpack(
    saved: tensor, sizes: Sizes, n: tensor, numbers: "tuple[tensor, ...]", C: tl.constexpr
) -> tuple[tensor, ...]:
    """A `Call`'s fields from `n` on. Triton 3.6 cannot return the whole, which may hold None."""
    NET: tl.constexpr = C.net
    # Triton notices only multiples of 16. Told of smaller ones, it vectorises at C = 1,000 too.
    logits, header = tl.full((), sizes.logits, tl.int32) // C.align * C.align, saved
    if C.named is not None:
        NAMED: tl.constexpr = C.named
        header += n.to(tl.int64) * NAMED.evidence
    table = header + HEADER
    units, bias, hidden, state = table, table, table, saved + state_start(n, logits, C)
    if C.net is not None:
        columns = stored_columns(logits, NET).to(tl.int64)
        units = table + NET.table.size
        bias = units + columns * NET.factor
        hidden = bias + columns
    fields = n, logits, header, table, units, bias, hidden, state
    for k in tl.static_range(len(numbers)):
        fields += (tl.full((), numbers[k], C.acc),)
    fields += (tl.full((), 1 - numbers[4], C.acc),)
    return fields


@triton.jit
def all_rows(
    count: tensor, block: tensor, SIZE: tl.constexpr, C: tl.constexpr, STEP: tl.constexpr = 1
) -> Rows:
    """A block of `count` rows that have no labels. So many blocks as `STEP` interleave theirs."""
    block, lane = tl.full((), block, tl.int32), tl.arange(0, SIZE) * STEP
    first = block // STEP * (STEP * SIZE) + block % STEP
    inside, nowhere = lane < count - first, tl.full((SIZE,), -1, tl.int32)
    return Rows(first.to(tl.int64), lane, inside, inside, lane < 0, nowhere, inside.to(C.acc))


@triton.jit
def tile_blocks(call: Call, C: tl.constexpr) -> tensor:
    return ((call.n - 1) // (C.tiles.rows * C.tiles.step) + 1) * C.tiles.step


@triton.jit
def skips(rows: Rows, C: tl.constexpr) -> "Any":
    """Whether a tile is one row, and that row is ignored. It is a constant where none can be."""
    if C.target == "labels" and C.tiles.rows == 1:
        skipped = tl.max(rows.live.to(tl.int32)) == 0
    else:
        skipped = False
    return skipped


@triton.jit
def not_skipped(rows: Rows, C: tl.constexpr) -> Rows:
    """`rows`, with what the compiler may assume of them if they are not skipped."""
    if C.target == "labels" and C.tiles.rows == 1:
        true = tl.full((1,), 1, tl.int1)
        rows = Rows(rows.first, rows.apart, true, true, rows.bad, rows.label, rows.weight)
    return rows


@triton.jit
def record_at(array: tensor, rows: Rows, WIDTH: tl.constexpr) -> tensor:
    """Where each row's entries start. All that varies by block is one scalar product."""
    return array + rows.first * WIDTH + rows.apart * WIDTH


@triton.jit
def row_at(matrix: tensor, rows: Rows, stride: tensor) -> tensor:
    """`record_at` for a stride of any size."""
    return matrix + rows.first * stride + rows.apart.to(tl.int64) * stride


@triton.jit
def with_labels(call: Call, rows: Rows, C: tl.constexpr) -> Rows:
    ops, sizes = call.ops, call.sizes
    if C.target == "labels":
        inside = rows.inside
        label = tl.load(record_at(ops.target, rows, 1), inside, other=0)
        live = inside & (label != sizes.ignore_index)
        known = live & (label >= 0) & (label < sizes.classes)
        if ops.weight is not None:
            weight = tl.load(ops.weight + label, known, other=0.0)
        else:
            weight = known.to(C.acc)
        bad = live ^ known
        weight = tl.where(bad, 1.0, weight)
        label = label.to(tl.int32) - sizes.offset
        label = tl.where(known & (label < call.logits + C.fixed), label, -1)
        rows = Rows(rows.first, rows.apart, inside, live, bad, label, weight)
    return rows


@triton.jit
def read_rows(
    call: Call, block: tensor, SIZE: tl.constexpr, C: tl.constexpr, STEP: tl.constexpr = 1
) -> Rows:
    return with_labels(call, all_rows(call.n, block, SIZE, C, STEP), C)
