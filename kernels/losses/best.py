"""The best class, as `torch.argmax` finds it: the first NaN, or else the first of the highest.

part    the highest z, or NaN;  its column, or −1 while no class is allowed
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows
from ..numerics import INF, finite_below
from ..records import Closed, Part
from ..runtime import span
from ..tiles import Span, read_allowed, read_tile

_FAR = tl.constexpr(2**25)  # past every column


@triton.jit
def _better(top: tensor, best: tensor, later: tensor, column: tensor) -> tuple[tensor, tensor]:
    stays = (later <= top) | (top != top)
    return tl.where(stays, top, later), tl.where(stays, best, column)


@triton.jit
def sweep(call: Call, rows: Rows, own: Span, earlier: Closed, C: tl.constexpr) -> Part:
    top = tl.full((C.tiles.rows,), -INF, C.acc)
    best = tl.full((C.tiles.rows,), -1 if C.target == "allowed" else 0, tl.int32)
    for start in span(own.first, own.last, C.tiles.columns, num_stages=C.tiles.stages):
        tile = read_tile(call, rows, own.held, start, C)
        z, column = tile.z, tile.columns.index
        if C.target == "allowed":  # an allowed class beats all others, even if its z is −inf
            z = tl.where(read_allowed(call, rows, column, C), finite_below(z), -INF)
        highest = tl.max(z, 1)
        # One minimum finds both, since a NaN's place comes before every column.
        ahead = tl.where(column < call.logits + C.fixed, column - _FAR, _FAR)
        place = tl.where(z == highest[:, None], column[None, :], _FAR)
        first = tl.min(tl.where(z != z, ahead[None, :], place), 1)
        top, best = _better(top, best, tl.where(first < 0, INF - INF, highest), first & (_FAR - 1))
    return Part((top, best.to(C.acc)), ())


@triton.jit
def merge(call: Call, a: Part, b: Part, C: tl.constexpr) -> Part:
    return Part(_better(a.fields[0], a.fields[1], b.fields[0], b.fields[1]), ())


@triton.jit
def close(call: Call, rows: Rows, part: Part, earlier: Closed, C: tl.constexpr) -> Closed:
    """The class stands in the loss's place."""
    return Closed(part.fields[1], (), (), rows.weight)
