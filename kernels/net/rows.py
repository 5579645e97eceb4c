"""The net's parameter `rows`, the A and b that are made of it, and the coefficients c."""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows, record_at
from ..numerics import INF, fma
from ..products import Factor, load_factor, store_factor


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
        units -= tl.load(call.table + NET.table.mean + unit)[:, None]
    return units


@triton.jit
def store_columns(call: Call, column: tensor, mean: tensor, fixed: tensor, C: tl.constexpr) -> None:
    """Work out A and b for some classes, as the passes over the logits read them."""
    NET: tl.constexpr = C.net
    BLOCKS: tl.constexpr = NET.blocks
    unit, real = tl.arange(0, NET.lanes), column < call.logits
    units = read_parameter_rows(call, unit_rows(unit, NET), unit < NET.units, column)
    if NET.centered:
        units = tl.where(real[None, :], units - mean[:, None], 0.0)
    store_factor(call.units + column.to(tl.int64) * NET.factor, tl.trans(units), column >= 0, NET)
    bias = tl.where(column < call.logits + fixed, 0.0, -INF).to(C.acc)
    for block in tl.static_range(BLOCKS):
        row = call.ops.rows + linear_rows(tl.full((), block, tl.int32), NET) * call.logits
        factor = tl.load(call.table + (NET.table.linear + block))
        bias = fma(factor, tl.load(row + column, real, other=0.0), bias)
    tl.store(call.bias + column, bias)


@triton.jit
def load_columns(call: Call, column: tensor, mask: tensor, C: tl.constexpr) -> "Factor":
    """The classes' columns of A, each as a row."""
    return load_factor(call.units + column.to(tl.int64) * C.net.factor, mask, C)


@triton.jit
def coefficients_at(call: Call, rows: Rows, C: tl.constexpr) -> tensor:
    return record_at(call.hidden + 3 * C.net.lanes, rows, C.net.hidden)


@triton.jit
def load_coefficients(call: Call, rows: Rows, C: tl.constexpr) -> "Factor":
    """c in z = α x + b + Aᵀ c."""
    return load_factor(coefficients_at(call, rows, C), rows.inside, C)
