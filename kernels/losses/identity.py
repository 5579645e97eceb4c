"""The net alone: the map whose result is z."""

import triton
import triton.language as tl
from triton.language import tensor

from ..records import Closed, Parts, Record, add_vector, store_vector
from ..runtime import span
from ..tiles import Call, Rows, Tile, project_back, read_coefficients, read_mass, read_tile


@triton.jit
def value(call: Call, state: Record, tile: Tile, C: tl.constexpr) -> tensor:
    return tile.z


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
    c = read_coefficients(call, rows, C)
    dc = tl.full(c.shape, 0, C.acc)
    for start in span(first, last, C.tiles.columns):
        tile = read_tile(call, rows, c, start, C)
        dc -= project_back(read_mass(call, rows, tile, C), tile, C)
    store_vector(out, C.record.units, dc)


@triton.jit
def close(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    unused = rows.weight
    dc = add_vector(parts, C.record.units, C.net.lanes)
    return Closed(unused, (unused,), (unused, unused), dc)


@triton.jit
def gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    return -mass
