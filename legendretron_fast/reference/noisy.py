"""The loss of labels that may be wrong, at a fixed table. `noise_table.py` learns the table.

p = softmax(z) is about the true class. A row's label y comes from class `sources[k]` with the
chance S_k, and from any class at all with the chance f:

    P = f + Σ_k S_k p[sources[k]]
    loss = −log P − λ log p_y
    ∂loss/∂z = (Σ_k r_k + λ) p − Σ_k r_k e[sources[k]] − λ e_y,   r_k = S_k p[sources[k]] / P

A row of `rates` holds its S, then f, then λ.
"""

import torch
from torch import Tensor

from .._options import Options
from .pipeline import net
from .targets import read_labels, reduce, spoil

FIELDS = 4  # of a row's evidence, before its slots


def _at_sources(values: Tensor, sources: Tensor) -> Tensor:
    """−inf in the empty slots."""
    empty = (sources < 0) | (sources >= values.shape[1])
    return values.gather(1, sources.masked_fill(empty, 0)).masked_fill(empty, -torch.inf)


def loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sources: Tensor,
    rates: Tensor,
    options: Options,
) -> Tensor:
    """The twin of `autograd.FusedNoisyLabel.apply`'s loss, in the dtype of its arguments."""
    labels, ignored, bad = read_labels(target, input.shape[1], options.ignore_index)
    z = net(input.masked_fill(ignored[:, None], 0.0), None, None, options)
    log_p, plain = z.log_softmax(1), rates[:, -1]
    terms = torch.cat([_at_sources(log_p, sources), torch.zeros_like(plain)[:, None]], 1)
    terms = terms.masked_fill(rates[:, :-1] == 0, -torch.inf)
    # The gradient of an empty logsumexp is NaN.
    impossible = (terms == -torch.inf).all(1)
    # Measured from the best term, since a mask's size would swallow the rates.
    lead = terms.detach().amax(1).masked_fill(impossible, 0.0)
    terms = terms - lead[:, None] + rates[:, :-1].log()
    log_chance = lead + terms.masked_fill(impossible[:, None], 0.0).logsumexp(1)
    own = log_p.gather(1, labels[:, None])[:, 0].masked_fill(plain == 0, 0.0)
    losses = -log_chance.masked_fill(impossible, -torch.inf) - plain * own
    if options.z_loss:
        losses = losses + options.z_loss * z.logsumexp(1).square()
    # Through log p as well, so that all of a bad row's gradient is NaN whatever its slots hold.
    losses = losses + log_p[:, 0].masked_fill(~bad, 0.0)
    row_weight = (z.new_ones(z.shape[1]) if weight is None else weight).gather(0, labels)
    losses = spoil(row_weight * losses, bad).masked_fill(ignored, 0.0)
    return reduce(losses, (row_weight * ~ignored).sum(), options.reduction)


def evidence(input: Tensor, target: Tensor, sources: Tensor, options: Options) -> Tensor:
    """What the table learns from. With e = exp(z − max z), a row holds

        max z,  Σ e,  Σ e⁴,  the first class with the highest z,  z − max z for each slot.

    An ignored row holds zeros.
    """
    z = net(input, None, None, options)
    top, best = z.max(1)
    gaps = z - top[:, None]
    fields = torch.stack([top, gaps.exp().sum(1), (4 * gaps).exp().sum(1), best.to(z.dtype)], 1)
    rows = torch.cat([fields, _at_sources(gaps, sources)], 1)
    return rows.masked_fill((target.long() == options.ignore_index)[:, None], 0.0)


def evidence_size(rows: int, slots: int) -> int:
    return rows * (FIELDS + slots)
