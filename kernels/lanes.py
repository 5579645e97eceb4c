"""Which columns a tile's lanes stand for, and where those lie in memory.

With an odd class count or stride, a row starts anywhere within a vector. It is then read in two
parts. Its body is its whole vectors, which tiles walk from the first one on. Its edges, the few
logits before and after those, make one narrow tile that loads them one by one. So no load leaves
the row. The rows of a tile lie `step` apart, which gives them all the same body.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .call import Call, Rows


@triton.jit
def _whole_vectors(count: tensor, VECTOR: tl.constexpr) -> tensor:
    """Round down. A division would allow for negative counts, and a mask hide the alignment."""
    BITS: tl.constexpr = (VECTOR > 1) + (VECTOR > 2) + (VECTOR > 4)
    return count >> BITS << BITS


@triton.jit
def _body(call: Call, rows: Rows, C: tl.constexpr) -> tuple[tensor, tensor]:
    """Its first column, and its length."""
    VECTOR: tl.constexpr = C.tiles.vector
    head = (-rows.first * call.sizes.x_stride).to(tl.int32) & (VECTOR - 1)
    return head, _whole_vectors(call.logits - head, VECTOR)


@triton.jit
def columns_at(call: Call, rows: Rows, start: tensor, C: tl.constexpr) -> tensor:
    """Of the tile that starts here. A lane that holds no logit has one past the last logit's."""
    VECTOR: tl.constexpr = C.tiles.vector
    lane = tl.arange(0, C.tiles.columns)
    if VECTOR == 0:
        column = start + lane
    else:
        head, length = _body(call, rows, C)
        if C.tiles.edges:
            column = tl.where(lane < head, lane, lane + length)
        else:  # by vectors, which leaves one addition for each lane
            first = start + lane // VECTOR * VECTOR
            column = tl.where(first < length, first + head, call.logits) + lane % VECTOR
    return column


@triton.jit
def ends_early(call: Call, start: tensor, C: tl.constexpr) -> tensor:
    """Whether the tile that starts here may have lanes that hold no logit."""
    return (start + (C.tiles.columns + 2 * C.tiles.vector) > call.logits) | C.tiles.edges


@triton.jit
def holds(call: Call, rows: Rows, start: tensor, column: tensor, C: tl.constexpr) -> tensor:
    """Whether these columns are those of the tile that starts here. The first has the edges too."""
    real = column >= 0
    if C.tiles.vector > 0:
        head, length = _body(call, rows, C)
        column = tl.where((column >= head) & (column < head + length), column - head, 0)
    return real & (column >= start) & (column < start + C.tiles.columns)


@triton.jit
def tile_at(
    call: Call, matrix: tensor, stride: tensor, rows: Rows, start: tensor, C: tl.constexpr
) -> tuple[tensor, tensor]:
    """A tile's pointers and their mask, in the logits or in a matrix whose rows start as theirs."""
    VECTOR: tl.constexpr = C.tiles.vector
    first, step = rows.first * stride, stride * C.tiles.step
    if not C.tiles.near:
        step = tl.cast(stride, tl.int64) * C.tiles.step
    if VECTOR == 0 or C.tiles.edges:
        column, end = columns_at(call, rows, start, C), call.logits
    else:
        column, end = start + tl.arange(0, C.tiles.columns), _body(call, rows, C)[1]
        first, step = _whole_vectors(first + (VECTOR - 1), VECTOR), _whole_vectors(step, VECTOR)
    down = (tl.arange(0, C.tiles.rows) * step)[:, None]
    if C.tiles.near:  # 32-bit offsets take half the registers
        pointer = matrix + first + (down + column[None, :])
    else:
        pointer = matrix + first + down + column[None, :]
    return pointer, rows.inside[:, None] & (column < end)[None, :]
