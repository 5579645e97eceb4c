"""The loss of labels that may be wrong, at a fixed table. `noise_table.py` learns the table.

p = softmax(z) is about the true class. A label y has a line of the table, which says that class
`sources[k]` gets that label with the chance S_k, and any class at all with the chance f:

    ℓ_T  = −log(f Σ p^T + Σ_k S_k p[sources[k]]^T) / T        ℓ_1 is forward correction
    ℓ    = ℓ_1 + β (ℓ_2 − ℓ_1)
    loss = a (1 − exp(−q ℓ)) / q − λ log p_y                  a ℓ − λ log p_y at q = 0

A line of `rates` holds its S, f and λ, and then perhaps a, β and q, which are otherwise 1, 0 and 0.

A probability target has two lines, for the two classes that lead them. The target's mass on any
other class, and under smoothing all but the label's, takes plain cross-entropy.
"""

import torch
from torch import Tensor

from .._options import Options
from .pipeline import net
from .targets import read_labels, reduce, spoil, target_mass

FIELDS = 4  # of a row's evidence, before its slots


def _at(values: Tensor, classes: Tensor, empty_value: float) -> Tensor:
    """`values` (N, C) at `classes` (N, …), of which any that is out of range is empty."""
    empty = (classes < 0) | (classes >= values.shape[1])
    found = values.gather(1, classes.masked_fill(empty, 0).flatten(1)).view(classes.shape)
    return found.masked_fill(empty, empty_value)


def _times(factor: Tensor, loss: Tensor) -> Tensor:
    """A product in which 0 outweighs an infinite loss."""
    return factor * loss.masked_fill(factor == 0, 0.0)


def _corrected(log_p: Tensor, sources: Tensor, chances: Tensor, power: int) -> Tensor:
    """ℓ_T of each line, (N, lines). `chances` holds S and then f."""
    anywhere = (power * log_p).logsumexp(1) / power
    anywhere = anywhere[:, None, None].expand(*sources.shape[:2], 1)
    terms = torch.cat([_at(log_p, sources, -torch.inf), anywhere], 2)
    terms = terms.masked_fill(chances == 0, -torch.inf)
    # The gradient of an empty logsumexp is NaN.
    impossible = (terms == -torch.inf).all(2)
    # Measured from the best term, since a mask's size would swallow the rates.
    lead = terms.detach().amax(2).masked_fill(impossible, 0.0)
    terms = power * (terms - lead[..., None]) + chances.log()
    log_chance = lead + terms.masked_fill(impossible[..., None], 0.0).logsumexp(2) / power
    return -log_chance.masked_fill(impossible, -torch.inf)


def _line_losses(log_p: Tensor, labels: Tensor, sources: Tensor, rates: Tensor) -> Tensor:
    slots = sources.shape[2]
    chances, plain = rates[..., : slots + 1], rates[..., slots + 1]
    losses = _corrected(log_p, sources, chances, 1)
    if rates.shape[2] > slots + 2:
        trust, blend, bound = rates[..., slots + 2 :].unbind(2)
        losses = _times(1 - blend, losses) + _times(blend, _corrected(log_p, sources, chances, 2))
        bounded = -torch.expm1(-_times(bound, losses)) / bound.masked_fill(bound == 0, 1.0)
        losses = _times(trust, losses.where(bound == 0, bounded))
    return losses + _times(plain, -_at(log_p, labels, 0.0))


def loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sources: Tensor,
    rates: Tensor,
    options: Options,
) -> Tensor:
    """The twin of `autograd.FusedNoisyLabel.apply`'s loss, in the dtype of its arguments."""
    count: Tensor | int = input.shape[0]
    if target.is_floating_point():
        ignored = bad = torch.zeros_like(input[:, 0], dtype=torch.bool)
        first, second = sources[:, :, 0].unbind(1)
        peaks = torch.stack([first, second.masked_fill(second == first, -1)], 1)
    else:
        target, ignored, bad = read_labels(target, input.shape[1], options.ignore_index)
        peaks, sources, rates = target[:, None], sources[:, None], rates[:, None]
        weights = (input.new_ones(input.shape[1]) if weight is None else weight).gather(0, target)
        count = (weights * ~ignored).sum()
    z = net(input.masked_fill(ignored[:, None], 0.0), None, None, options)
    log_p = z.log_softmax(1)
    by_line = _line_losses(log_p, peaks, sources, rates)
    if target.is_floating_point() or options.label_smoothing:
        mass = target_mass(target, weight, options.label_smoothing, z)
        is_peak = (torch.arange(z.shape[1], device=z.device) == peaks[..., None]).any(1)
        losses = _times(_at(mass, peaks, 0.0), by_line).sum(1)
        losses = losses + _times(mass.masked_fill(is_peak, 0.0), -log_p).sum(1)
        weights = mass.sum(1)
    else:
        losses = weights * by_line[:, 0]
    if options.z_loss:
        losses = losses + options.z_loss * weights * z.logsumexp(1).square()
    # Through log p as well, so that all of a bad row's gradient is NaN whatever its slots hold.
    losses = losses + log_p[:, 0].masked_fill(~bad, 0.0)
    return reduce(spoil(losses, bad).masked_fill(ignored, 0.0), count, options.reduction)


def evidence(input: Tensor, target: Tensor, sources: Tensor, options: Options) -> Tensor:
    """What the table learns from. With e = exp(z − max z), a row holds

        Σ e,  Σ e²,  Σ e⁴,  the first class with the highest z,  z − max z for each slot

    of its first line. An ignored row holds zeros.
    """
    z = net(input, None, None, options)
    top, best = z.max(1)
    gaps = z - top[:, None]
    fields = torch.stack([*[(T * gaps).exp().sum(1) for T in (1, 2, 4)], best.to(z.dtype)], 1)
    if target.is_floating_point():
        return torch.cat([fields, _at(gaps, sources[:, 0], -torch.inf)], 1)
    rows = torch.cat([fields, _at(gaps, sources, -torch.inf)], 1)
    return rows.masked_fill((target.long() == options.ignore_index)[:, None], 0.0)


def evidence_size(sources: Tensor) -> int:
    return sources.shape[0] * (FIELDS + sources.shape[-1])
