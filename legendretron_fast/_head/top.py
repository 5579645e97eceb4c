"""The most probable classes of each row, also when the classes are sharded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import allowed as ruling
from .._ops import reference
from .._ops.operations import NET, SQUASH, Operation
from .._ops.plan import Operands
from .._ops.planning import planned
from .._options import TRAITS, Options, Shard, accumulator, holds_fixed_class
from ..reference import canonical, pipeline
from .chunks import Head, Plan, chunk_rows, chunks, on_host, with_plan_dtype

_FEWEST_ROWS = 8  # in a slice


def gathered(shard: Shard, part: Tensor) -> Tensor:
    """Every rank's `part`, stacked along a new first dimension."""
    parts = part.new_zeros(shard.world, *part.shape)
    parts[shard.rank] = part
    shard.all_reduce(parts)
    return parts


def _mapped(operation: Operation, operands: Operands, options: Options) -> Tensor:
    if options.backend == "reference":
        return reference.evaluate(operation.name, operands, options)
    return planned(operation, operands, options, ()).forward(operands, False)[0]


def scores(logits: Tensor, rows: Tensor | None, scalars: Tensor | None, options: Options) -> Tensor:
    """z for the local classes, in the accumulator's dtype."""
    wide = accumulator(logits.dtype)
    if rows is None:
        return pipeline.net(logits.to(wide), None, None, options)
    z = _mapped(NET, (logits, rows, scalars), options._replace(out_dtype=wide))
    if holds_fixed_class(options):
        z = F.pad(z, (0, 1))
    return z


def best(z: Tensor, k: int, shard: Shard | None) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores over all ranks, and their classes."""
    local = min(k, z.shape[1])
    # Of tied classes `max` takes the first, as the losses' `predict` does.
    values, indices = z.max(1, keepdim=True) if k == 1 else z.topk(local)
    if shard is None:
        return values, indices
    values = gathered(shard, F.pad(values, (0, k - local), value=-torch.inf))
    indices = gathered(shard, F.pad(indices + shard.offset, (0, k - local), value=-1))
    values, indices = values.transpose(0, 1).flatten(1), indices.transpose(0, 1).flatten(1)
    # Padding ties with masked classes, and two stable sorts put it behind them.
    order = (indices < 0).to(torch.uint8).argsort(dim=1, stable=True)
    values, rank = values.gather(1, order).sort(dim=1, descending=True, stable=True)
    return values[:, :k], indices.gather(1, order.gather(1, rank[:, :k]))


def _sharded_log_prob(z: Tensor, top: Tensor, link: Tensor | None, shard: Shard) -> Tensor:
    """log p of the scores `top`, from each rank's logsumexp(s_k z). Softmax is w = s = 1."""
    w = s = z.new_ones(1)
    if link is not None:
        w, s = canonical.pinned_pairs(link, shard.total)
    peak = top[:, :1]
    sums = torch.stack([(z - peak).mul_(rate).exp_().sum(1) for rate in s], 1)
    shard.all_reduce(sums)
    tau = canonical._root(w.log() + sums.log(), s)
    return canonical._log_phi(top - peak - tau, w, s)


def best_allowed(z: Tensor, allowed: Tensor, k: int, shard: Shard | None) -> tuple[Tensor, ...]:
    """`z` with −inf for the classes ruled out, and `best` of it. `allowed` has all the classes."""
    own = allowed if shard is None else allowed.narrow(1, shard.offset, z.shape[1])
    top, indices = best(ruling.ranked(z, own), k, shard)
    return z.where(own, -torch.inf), top, indices.where(allowed.any(1, keepdim=True), -1)


def ranked(
    logits: Tensor, head: Head, k: int, options: Options, allowed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`topk`, for logits that are at hand."""
    z = scores(logits, head.rows, head.scalars, options)
    if allowed is None:
        top, indices = best(z, k, options.shard)
    else:
        z, top, indices = best_allowed(z, allowed, k, options.shard)
    traits, at = TRAITS[options.loss], indices if allowed is None else indices.clamp_min(0)
    if not traits.probabilistic:
        return z.gather(1, at), indices
    if options.shard is not None:
        return _sharded_log_prob(z, top, head.link, options.shard), indices
    if traits.squash is None:
        return z.log_softmax(1).gather(1, at), indices
    squashed = _mapped(SQUASH, (z, head.link), options._replace(softcap=None))
    values = squashed.gather(1, at)
    return values.log() if traits.squash == "prob" else values, indices


def topk(head: Head, plan: Plan, k: int, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Log-probabilities (scores, for a hinge) and classes, each (N, k)."""
    features = head.features
    values = features.new_empty(len(features), k, dtype=accumulator(plan.dtype))
    indices = features.new_empty(len(features), k, dtype=torch.int64)
    # Ranking makes up to three more arrays like its input, so it takes a chunk in slices. The
    # CPU's are smaller, since malloc keeps several freed blocks of this size.
    step = max(chunk_rows(head, plan) // (16 if on_host(head, plan) else 4), _FEWEST_ROWS)
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        head = with_plan_dtype(head, plan)
        for which, _, logits in chunks(head, plan):
            for start in range(0, len(logits), step):
                part = slice(start, start + step)
                mask = None if allowed is None else allowed[which][part]
                found = ranked(logits[part], head, k, plan.options, mask)
                values[which][part], indices[which][part] = found
            del logits
    return values, indices
