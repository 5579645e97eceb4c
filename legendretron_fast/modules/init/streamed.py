"""`init="paper"` for logits that are never in one place: streamed in chunks, or sharded.

The net reads a row x only through B x, where B stacks its unit weights and its ℓ's, and it scales
the rest of x. So in an orthonormal basis of B's row space, a net with about R logits has the same
activations, and that one is standardised.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._core.devices import in_float64
from ..._options import TRAITS, Options
from ...reference import pipeline
from ...reference.masks import clear_masks
from . import paper

_NEGLIGIBLE = 1e-12  # of the largest eigenvalue of B Bᵀ
_ROWS = 32  # converted to float64 at a time


@torch.no_grad()
def initialise(
    loss: Any,
    rows: Tensor,
    scalars: Tensor,
    batch: Iterable[tuple[slice | Tensor, Tensor]],
    target: Tensor,
    options: Options,
) -> None:
    """Set `scalars` from a batch that comes as pairs of row positions and their local logits."""
    paper.check_can_start(loss)
    shard = options.shard

    def total(part: Tensor) -> Tensor:
        if shard is not None:
            shard.all_reduce(part)
        return part

    basis = in_float64(rows).clone()
    if not TRAITS[options.loss].fixed_class:
        logits = rows.shape[2] if shard is None else shard.total
        basis[:, :-1] -= total(basis[:, :-1].sum(2, keepdim=True)) / logits
    basis = basis.flatten(0, 1)
    projected = basis.new_zeros(len(target), len(basis))
    for which, chunk in batch:
        parts = (pipeline.net(in_float64(x), None, None, options) for x in chunk.split(_ROWS))
        at = which if isinstance(which, slice) else which.to(basis.device)
        projected[at] = torch.cat([clear_masks(x) @ basis.T for x in parts])

    spread, directions = torch.linalg.eigh(total(basis @ basis.T))
    spanned = spread > _NEGLIGIBLE * spread[-1]
    length = spread.where(spanned, 1.0).sqrt()
    x = total(projected) @ (directions * spanned / length)
    small_rows = (directions * spanned * length).view(*rows.shape[:2], -1)
    counted = x.isfinite().all(-1)
    if not target.is_floating_point():
        counted &= target.to(x.device) != options.ignore_index
    paper.standardise(loss, scalars, x, counted, small_rows, False)
