"""The operands of a linear head, and its logits a chunk of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import Options, accumulator
from . import products

# A chunk's logits and their gradient together. At 50,257 classes this is 256 rows, and leaves
# room under 128 MiB for the net's gradient and the matrix product's own buffers.
_BUDGET = 100 * 2**20
# Every chunk streams the whole weight, so with fewer rows than this the products wait for memory.
_EFFICIENT_ROWS = 256
_ROW_TILE = 16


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


def chunk_rows(head: Head, plan: Plan) -> int:
    """Rows in a chunk. Ranks that share the classes all get the same answer."""
    if plan.chunk_rows is not None:
        return plan.chunk_rows
    logits, width = head.weight.shape
    if (shard := plan.options.shard) is not None:
        logits = -(-shard.total // shard.world)
    rows = _BUDGET // (2 * logits * accumulator(plan.dtype).itemsize)
    if rows > _ROW_TILE:
        rows -= rows % _ROW_TILE
    # Past the budget, a chunk and its gradient may grow to a quarter of a float32 weight's size.
    return max(rows, min(width // 8, _EFFICIENT_ROWS), 1)


def with_plan_dtype(head: Head, plan: Plan) -> Head:
    """`head`, with the parameters converted once rather than for every chunk."""
    wide = accumulator(plan.dtype)
    bias = None if head.bias is None else head.bias.to(plan.dtype)
    learned = [None if t is None else t.to(wide).contiguous() for t in head[4:]]
    return Head(head.features, head.weight.to(plan.dtype), bias, head.target, *learned)


def chunks(head: Head, plan: Plan) -> Iterator[tuple[slice | Tensor, Tensor, Tensor]]:
    """Which rows a chunk has, their features, and their logits, which the next may overwrite.

    `head` comes from `with_plan_dtype`. An ignored row's features may hold anything, so on the
    CPU such rows are left out. Finding them would stall a GPU, so there they are zeroed.
    """
    features, weight, bias, target = head[:4]
    count, step = len(features), chunk_rows(head, plan)
    kept = ignored = None
    if target is not None and not target.is_floating_point():
        ignored = target == plan.options.ignore_index
        if features.is_cpu:
            kept, ignored = (~ignored).nonzero()[:, 0] if ignored.any() else None, None
            count = count if kept is None else len(kept)
    buffer = weight.new_empty(min(count, step), len(weight))
    for start in range(0, count, step):
        which = slice(start, start + step) if kept is None else kept[start : start + step]
        part = features[which].to(plan.dtype)
        if ignored is not None:
            part = part.masked_fill(ignored[which, None], 0.0)
        yield which, part, products.logits(part, weight, bias, buffer)
