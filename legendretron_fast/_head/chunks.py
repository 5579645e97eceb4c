"""The operands of a linear head, and its logits a chunk of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import backends
from .._options import Options, accumulator
from .products import Products

# A chunk's logits and their gradient together. At 50,257 classes this is 256 rows, and leaves
# room under 128 MiB for the net's gradient and the matrix product's own buffers.
_BUDGET = 100 * 2**20
# Every chunk streams the whole weight, so with fewer rows than this the products wait for memory.
_EFFICIENT_ROWS = 256
_ROW_TILE = 16

# On a GPU a chunk's arrays take no more than the second of these, and the first suffices to hide
# the cost of its dozen launches. In between, the batch is cut in four.
_GPU_BUDGETS = 256 * 2**20, 2**30
_GPU_CHUNKS = 4
# For each weight, a half-precision chunk moves 12 bytes and does 6 operations a row. An H100 does
# about 300 while it moves a byte, so with this many rows memory takes under a third of the time.
_GPU_EFFICIENT_ROWS = 2048


class Head(NamedTuple):
    """The tensors of one call. From `target` on they are the operands of the row loss."""

    features: Tensor  # (N, D)
    weight: Tensor  # (K, D)
    bias: Tensor | None
    target: Any  # None when predicting
    class_weight: Tensor | None
    rows: Tensor | None
    scalars: Tensor | None
    link: Tensor | None

    @property
    def noisy(self) -> bool:
        """Whether `rows` and `scalars` are no net, but the noisy-label loss's sources and rates."""
        return self.rows is not None and not self.rows.is_floating_point()

    def marked(self, needs: Sequence[bool]) -> list[Any]:
        return [tensor for tensor, need in zip(self, needs, strict=True) if need]


def spread(tensors: Iterable[Tensor], needs: Sequence[bool]) -> list[Any]:
    """The reverse of `Head.marked`, with None in the other places."""
    remaining = iter(tensors)
    return [next(remaining) if need else None for need in needs]


class Plan(NamedTuple):
    """The rest of a call."""

    options: Options
    dtype: torch.dtype  # of the logits, and of the factors of every matrix product
    chunk_rows: int | None


def on_host(head: Head, plan: Plan) -> bool:
    return backends.on_host(plan.options.backend, head.features)


def _whole_tiles(rows: int) -> int:
    return rows - rows % _ROW_TILE if rows > _ROW_TILE else rows


def _share(rows: int, parts: int) -> int:
    """Rows in each of `parts` chunks, rounded up to whole tiles."""
    return -(-rows // (parts * _ROW_TILE)) * _ROW_TILE


def _cpu_rows(logits: int, width: int, dtype: torch.dtype) -> int:
    rows = _whole_tiles(_BUDGET // (2 * logits * accumulator(dtype).itemsize))
    # Past the budget, a chunk and its gradient may grow to a quarter of a float32 weight's size.
    return max(rows, min(width // 8, _EFFICIENT_ROWS), 1)


def _gpu_rows(count: int, logits: int, width: int, dtype: torch.dtype) -> int:
    least, most = [size // (2 * (logits + width) * dtype.itemsize) for size in _GPU_BUDGETS]
    rows = min(max(least, _share(count, _GPU_CHUNKS)), most)
    # Past the budget, a chunk and its gradient may grow to the weight's size.
    rows = _whole_tiles(max(rows, min(width // 2, _GPU_EFFICIENT_ROWS), 1))
    # The same number of chunks, evened out, takes less memory.
    return min(rows, _share(count, -(-count // rows))) if count else rows


def chunk_rows(head: Head, plan: Plan) -> int:
    """Rows in a chunk. Ranks that share the classes all get the same answer."""
    if plan.chunk_rows is not None:
        return plan.chunk_rows
    logits, width = head.weight.shape
    if (shard := plan.options.shard) is not None:
        logits = -(-shard.total // shard.world)
    # The reference holds many float32 arrays like the logits, so its chunks are small anywhere.
    if on_host(head, plan) or backends.wants_reference(plan.options.backend, head.features):
        return _cpu_rows(logits, width, plan.dtype)
    return _gpu_rows(len(head.features), logits, width, plan.dtype)


def with_plan_dtype(head: Head, plan: Plan) -> Head:
    """`head`, with the parameters converted once rather than for every chunk."""
    wide = accumulator(plan.dtype)
    bias = None if head.bias is None else head.bias.to(plan.dtype)
    learned = [
        t.to(wide).contiguous() if t is not None and t.is_floating_point() else t for t in head[4:]
    ]
    return Head(head.features, head.weight.to(plan.dtype), bias, head.target, *learned)


def products_for(head: Head, plan: Plan) -> Products:
    return Products(head.weight, head.bias, chunk_rows(head, plan), on_host(head, plan))


def chunks(
    head: Head, plan: Plan, products: Products | None = None
) -> Iterator[tuple[slice | Tensor, Tensor, Tensor]]:
    """Which rows a chunk has, their features, and their logits, which the next may overwrite.

    `head` comes from `with_plan_dtype`. An ignored row's features may hold anything, so on the
    host such rows are left out. Finding them would stall a GPU, so there they are zeroed.
    """
    products = products or products_for(head, plan)
    features, target, step = head.features, head.target, products.step
    kept = ignored = None
    if target is not None and not target.is_floating_point():
        ignored = target == plan.options.ignore_index
        if on_host(head, plan):
            kept, ignored = (~ignored).nonzero()[:, 0] if ignored.any() else None, None
    for start in range(0, len(features if kept is None else kept), step):
        which = slice(start, start + step) if kept is None else kept[start : start + step]
        part = features[which].to(plan.dtype)
        if ignored is not None:
            part = torch.where(ignored[which, None], 0.0, part)
        yield which, part, products.logits(part)
