"""How every kernel of the row pipeline reads its operands: rows, columns and tiles of z."""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from .numerics import INF, product, tanh, widen


class Operands(NamedTuple):
    """The arguments that all launches of a call share. An absent tensor is None."""

    x: Any
    x_stride: Any
    target: Any
    target_stride: Any
    weight: Any
    rows: Any
    scalars: Any
    link: Any
    table: Any  # the net's effective parameters
    hidden: Any  # the small net's q, t, d and c for each row
    logits: Any  # on this shard
    offset: Any  # of this shard
    total: Any  # logits on all shards
    classes: Any
    ignore_index: Any


class Call(NamedTuple):
    ops: Operands
    n: tensor
    logits: tensor
    smoothing: tensor
    z_loss: tensor
    softcap: tensor
    eps: tensor  # entmax's α − 1


class Rows(NamedTuple):
    index: tensor  # int64
    inside: tensor
    live: tensor  # inside, and not ignored
    bad: tensor  # the label is out of range
    label: tensor  # its column on this shard, or −1
    weight: tensor  # the row's share in the mean's divisor


class Columns(NamedTuple):
    index: tensor
    units: tensor  # the net's centred rows (R, columns)
    bias: tensor  # b
    alpha: tensor


class Tile(NamedTuple):
    columns: Columns
    x: tensor  # what the net reads: capped, and 0 where masked
    open: tensor  # neither masked nor past the last class
    unmasked: tensor  # z, finite under a mask
    z: tensor  # −inf where not open


@triton.jit
def call_scalars(
    ops: Operands, numbers: "tuple[tensor, ...]", C: tl.constexpr
) -> tuple[tensor, ...]:
    """A `Call`'s fields after `n`. Triton 3.6 cannot return the whole, which may hold None."""
    # Triton notices only multiples of 16. Told of smaller ones, it vectorises at C = 1,000 too.
    scalars = (tl.full((), ops.logits, tl.int32) // C.align * C.align,)
    for k in tl.static_range(len(numbers)):
        scalars += (tl.full((), numbers[k], C.acc),)
    return scalars


@triton.jit
def split_bounds(
    call: Call, split: tensor, splits: tensor, C: tl.constexpr
) -> tuple[tensor, tensor]:
    """The columns that one of `splits` programs covers, in whole tiles. There may be none."""
    tiles = (call.logits + (C.fixed + C.tiles.columns - 1)) // C.tiles.columns
    first, last = tiles * split // splits, tiles * (split + 1) // splits
    return first * C.tiles.columns, last * C.tiles.columns


@triton.jit
def read_rows(call: Call, block: tensor, SIZE: tl.constexpr, C: tl.constexpr) -> Rows:
    ops = call.ops
    index = tl.full((), block, tl.int64) * SIZE + tl.arange(0, SIZE)
    inside = index < call.n
    if C.target == "labels":
        label = tl.load(ops.target + index, inside, other=0)
        live = inside & (label != ops.ignore_index)
        known = live & (label >= 0) & (label < ops.classes)
        if ops.weight is not None:
            weight = tl.load(ops.weight + label, known, other=0.0)
        else:
            weight = known.to(C.acc)
        bad = live ^ known
        weight = tl.where(bad, 1.0, weight)
        label = label.to(tl.int32) - ops.offset
        label = tl.where(known & (label < call.logits + C.fixed), label, -1)
        rows = Rows(index, inside, live, bad, label, weight)
    else:
        nowhere = tl.full((SIZE,), -1, tl.int32)
        rows = Rows(index, inside, inside, index < 0, nowhere, inside.to(C.acc))
    return rows


@triton.jit
def unit_rows(unit: tensor, NET: tl.constexpr) -> tensor:
    """Where units lie in the parameter `rows`, which has ℓ after each block."""
    return (unit + unit // NET.block_units).to(tl.int64)


@triton.jit
def linear_rows(block: tensor, NET: tl.constexpr) -> tensor:
    return block.to(tl.int64) * (NET.block_units + 1) + NET.block_units


@triton.jit
def read_parameter_rows(call: Call, row: tensor, real: tensor, column: tensor) -> tensor:
    mask = real[:, None] & (column < call.logits)[None, :]
    return tl.load(call.ops.rows + row[:, None] * call.logits + column[None, :], mask, other=0.0)


@triton.jit
def read_units(call: Call, column: tensor, NET: tl.constexpr) -> tensor:
    """The units' centred rows. Columns past the end hold −mean, and must meet only zeros."""
    unit = tl.arange(0, NET.lanes)
    units = read_parameter_rows(call, unit_rows(unit, NET), unit < NET.units, column)
    if NET.centered:
        units -= tl.load(call.ops.table + NET.table.mean + unit)[:, None]
    return units


@triton.jit
def read_columns(call: Call, start: tensor, C: tl.constexpr) -> Columns:
    NET: tl.constexpr = C.net
    index = start + tl.arange(0, C.tiles.columns)
    if C.net is not None:
        BLOCKS: tl.constexpr = NET.blocks
        bias = tl.full((C.tiles.columns,), 0, C.acc)
        for block in tl.static_range(BLOCKS):
            row = call.ops.rows + linear_rows(tl.full((), block, tl.int32), NET) * call.logits
            factor = tl.load(call.ops.table + (NET.table.linear + block))
            bias += factor * tl.load(row + index, index < call.logits, other=0.0)
        alpha = tl.load(call.ops.table + NET.table.alpha)
        columns = Columns(index, read_units(call, index, NET), bias, alpha)
    else:
        columns = Columns(index, index, index, index)
    return columns


@triton.jit
def read_coefficients(call: Call, rows: Rows, C: tl.constexpr) -> tensor:
    """c in z = α x + b + Aᵀ c. Without a net it is a placeholder."""
    if C.net is not None:
        lane = 3 * C.net.lanes + tl.arange(0, C.net.lanes)
        pointer = call.ops.hidden + rows.index[:, None] * C.net.hidden + lane[None, :]
        c = tl.load(pointer, rows.inside[:, None], other=0.0)
    else:
        c = rows.weight
    return c


@triton.jit
def soft_cap(call: Call, x: tensor, C: tl.constexpr) -> tensor:
    if C.capped:
        x = call.softcap * tanh(x * (1 / call.softcap))
    return x


@triton.jit
def read_logits(call: Call, rows: Rows, column: tensor, C: tl.constexpr) -> tuple[tensor, tensor]:
    """Capped logits, 0 where masked or ignored, and the mask."""
    start = call.ops.x + rows.index * (call.ops.x_stride // C.align * C.align)
    # Leaving ignored rows unread would make this load wait for the labels'.
    mask = rows.inside[:, None] & (column < call.logits)[None, :]
    x = widen(tl.load(start[:, None] + column[None, :], mask, other=0.0), C.acc)
    x = tl.where(rows.live[:, None], x, 0.0)
    masked = x == -INF
    return soft_cap(call, tl.where(masked, 0.0, x), C), masked


@triton.jit
def project_up(coefficients: tensor, columns: Columns, C: tl.constexpr) -> tensor:
    """Aᵀ · coefficients for each row. Tensor cores want the tile's long side first."""
    if C.tiles.columns > C.tiles.rows:
        result = tl.trans(product(tl.trans(columns.units), tl.trans(coefficients), C))
    else:
        result = product(coefficients, columns.units, C)
    return result


@triton.jit
def form_tile(call: Call, rows: Rows, c: tensor, columns: Columns, C: tl.constexpr) -> Tile:
    x, masked = read_logits(call, rows, columns.index, C)
    z = x
    if C.net is not None:
        # One explicit rounding, so that the forward and backward kernels get the same z.
        alpha = tl.broadcast_to(columns.alpha, x.shape)
        z = tl.fma(alpha, x, project_up(c, columns, C) + columns.bias[None, :])
    open = (columns.index < call.logits + C.fixed)[None, :] & ~masked
    return Tile(columns, x, open, z, tl.where(open, z, -INF))


@triton.jit
def read_tile(call: Call, rows: Rows, c: tensor, start: tensor, C: tl.constexpr) -> Tile:
    return form_tile(call, rows, c, read_columns(call, start, C), C)


@triton.jit
def at_label(rows: Rows, tile: Tile) -> tensor:
    return tile.columns.index[None, :] == rows.label[:, None]


@triton.jit
def class_weights(call: Call, column: tensor, C: tl.constexpr) -> tensor:
    real = column < call.logits + C.fixed
    if call.ops.weight is not None:
        weights = tl.load(call.ops.weight + call.ops.offset + column, real, other=0.0)
    else:
        weights = real.to(C.acc)
    return weights[None, :]


@triton.jit
def read_mass(call: Call, rows: Rows, tile: Tile, C: tl.constexpr) -> tensor:
    """The target's mass m on each class. A map's upstream gradient counts as mass −grad."""
    ops, column = call.ops, tile.columns.index
    if C.target == "labels":
        mass = at_label(rows, tile).to(C.acc)
    else:
        stride = ops.target_stride if C.fixed else ops.target_stride // C.align * C.align
        pointer = ops.target + rows.index[:, None] * stride + column[None, :]
        mask = rows.inside[:, None] & (column < call.logits + C.fixed)[None, :]
        mass = widen(tl.load(pointer, mask, other=0.0), C.acc)
    if C.target == "gradient":
        mass = tl.where(tile.open, -mass, 0.0)
    else:
        if C.smoothed:
            mass = (1 - call.smoothing) * mass + call.smoothing / ops.classes
        if C.smoothed or ops.weight is not None:
            mass *= class_weights(call, column, C)
    return mass


@triton.jit
def weigh(mass: tensor, loss: tensor) -> tensor:
    """m · ℓ, in which a masked class without mass counts for nothing."""
    return tl.where(mass == 0, 0.0, mass * loss)


@triton.jit
def counted(mass: tensor, loss: tensor) -> tensor:
    """The derivative of `weigh` in the mass."""
    return tl.where((mass == 0) & (loss == INF), 0.0, loss)


@triton.jit
def project_back(values: tensor, tile: Tile, C: tl.constexpr) -> tensor:
    """A · values for each row: how a gradient in z, 0 where not open, reaches c."""
    return product(values, tl.trans(tile.columns.units), C)
