"""The net alone: the map whose result is z."""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows
from ..records import Closed, Fields, Part
from ..runtime import span
from ..targets import read_mass
from ..tiles import Span, Tile, add_pull, read_tile


@triton.jit
def value(call: Call, state: "Fields", tile: Tile, C: tl.constexpr) -> tensor:
    return tile.z


@triton.jit
def sweep(call: Call, rows: Rows, own: Span, earlier: Closed, C: tl.constexpr) -> Part:
    dc = tl.full((C.tiles.rows, C.net.lanes), 0, C.acc)
    for start in span(own.first, own.last, C.tiles.columns, num_stages=C.tiles.stages):
        tile = read_tile(call, rows, own.held, start, C)
        dc = add_pull(dc, read_mass(call, rows, tile, C), tile, C)
    return Part((), (-dc,))


@triton.jit
def close(call: Call, rows: Rows, part: Part, earlier: Closed, C: tl.constexpr) -> Closed:
    return Closed(rows.weight, (), (), part.vectors[0])


@triton.jit
def gradient(
    call: Call, rows: Rows, state: "Fields", g: tensor, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    return -mass
