"""The first pass over the logits: their projections on the net's units."""

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import product
from ..runtime import span
from ..tiles import (
    Call,
    Operands,
    call_scalars,
    read_logits,
    read_parameter_rows,
    read_rows,
    split_bounds,
    unit_rows,
)
from .table import build_table


@triton.jit
def _project(
    call: Call,
    block: tensor,
    split: tensor,
    splits: tensor,
    out: tensor,
    PARAMETERS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    NET: tl.constexpr = C.net
    if PARAMETERS:
        index = block.to(tl.int64) * C.tiles.rows + tl.arange(0, C.tiles.rows)
        inside = index < NET.units + NET.blocks
    else:
        rows = read_rows(call, block, C.tiles.rows, C)
        index, inside = rows.index, rows.inside
    unit = tl.arange(0, NET.lanes)
    u = tl.full((C.tiles.rows, NET.lanes), 0, C.acc)
    total = tl.full((C.tiles.rows, C.tiles.columns), 0, C.acc)
    first, last = split_bounds(call, split, splits, C)
    for start in span(first, last, C.tiles.columns):
        column = start + tl.arange(0, C.tiles.columns)
        units = read_parameter_rows(call, unit_rows(unit, NET), unit < NET.units, column)
        if PARAMETERS:
            x = read_parameter_rows(call, index, inside, column)
        else:
            x, _masked = read_logits(call, rows, column, C)
        u += product(x, tl.trans(units), C, C.exact and not PARAMETERS)
        if NET.centered:
            total += x
    out += index[:, None] * NET.projection
    tl.store(out + unit[None, :], u, inside[:, None])
    tl.store(out + NET.lanes + tl.arange(0, 4)[None, :], tl.sum(total, 1)[:, None], inside[:, None])


@triton.jit(do_not_specialize=["n", "splits"])
def project(
    ops: Operands,
    n: tl.int32,
    softcap: tl.float64,
    projections: tensor,
    splits: tl.int32,
    C: tl.constexpr,
) -> None:
    """Reads the logits, and writes each row's products with the raw unit rows, and its sum.

    A program has one block of rows and one class split. The net's own rows go ahead of the logits'
    and so yield their Gram matrix and their means. Program 0 builds the table.
    """
    NET: tl.constexpr = C.net
    call = Call(ops, n, *call_scalars(ops, (0.0, 0.0, softcap, 0.0), C))
    OWN: tl.constexpr = NET.units + NET.blocks
    OWN_BLOCKS: tl.constexpr = (OWN + C.tiles.rows - 1) // C.tiles.rows
    program = tl.program_id(0) - 1
    if program < 0:
        build_table(ops.scalars, ops.table, NET)
    else:
        block, split = program // splits, program % splits
        out = projections + split * (n.to(tl.int64) + OWN) * NET.projection
        if block < OWN_BLOCKS:
            _project(call, block, split, splits, out, True, C)
        else:
            _project(call, block - OWN_BLOCKS, split, splits, out + OWN * NET.projection, False, C)
