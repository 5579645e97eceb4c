"""Which classes get which labels, learned by running counts as batch norm learns its statistics.

Each label y has a line of `SLOTS` slots. The first is y itself, and the others name its rivals:
classes that are often mislabelled as y. A row adds w = max(p)² to its label's counts, shared among
the slots and "stray" by the posterior under q = softmax(4 z). The sharp q takes the model at its
word; without it p and the table could trade their uncertainty for ever. The small w keeps early
guesses out.

Counts are integers in units of 1 / `UNIT`, so sums do not depend on their order, on a GPU or across
processes. A step is `look_up` and the loss, and in the backward pass `tally` and `settle`. Each
touches only the lines of the batch's labels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .noisy import FIELDS

# Chosen on validation rows: see docs/noisy-labels.md. csrc/noise.h repeats them.
SLOTS = 16
MEMORY = 400  # rows of a label, over which its line's proportions are averaged
BATCHES = 32  # or over this many batches, if that is more
PRIOR_OWN = PRIOR_STRAY = 10  # rows that each class starts with
CAP = 0.8  # the most that a rival counts, as a share of the label's own class
DOUBT = 2  # rows by which the rivals must lead before λ leaves 0
RECENT = 8  # calls against which an upstream gradient is measured

UNIT = 2**24  # also above every class index, so that a claim can hold a count and a class
FULL = 2**60  # rows seen, in units, from which the counts stop growing
STRAY, SEEN, CLAIM = SLOTS, SLOTS + 1, SLOTS + 2  # the columns that follow the slots
RATES = SLOTS + 5  # columns of a line's rates
SUMS = 4  # that follow the classes' totals: of stray, of all counts, of own, and of rows seen


class NoiseCounts(NamedTuple):
    """All zeros is a table that has seen nothing. The first two determine the rest."""

    rivals: Tensor  # (C, SLOTS − 1), int32. One whose count is 0 is absent.
    counts: Tensor  # (C, SLOTS + 2), int64
    totals: Tensor  # (C + SUMS), int64: each true class's capped counts, and then the sums
    pending: Tensor  # (C, SLOTS + 3), int64: what a batch adds. It is 0 between steps.
    # (2 RECENT + 2), float32: the recent calls' largest upstream gradients, then their summed ones,
    # newest first; then the latest call's weight, and whether the counts still grow.
    recent: Tensor


class Lesson(NamedTuple):
    """What a batch teaches, but for its upstream gradient."""

    sources: Tensor  # (N, SLOTS), as `look_up` gave them
    rates: Tensor
    evidence: Tensor  # starts with `noisy.evidence`, flattened
    dominance: Tensor | None  # (N), from 0 to 1: how far each row's label is its only one


def _slots(rivals: Tensor, counts: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The class in each slot of these labels' lines, or −1."""
    held = (counts[:, 1:SLOTS] > 0) & (rivals >= 0) & (rivals < classes)
    return torch.cat([labels[:, None], rivals.long().where(held, -1)], 1)


def _capped(counts: Tensor) -> Tensor:
    """The slots' counts, with no rival above `CAP` of the label's own class and its prior."""
    most = (counts[:, :1] + PRIOR_OWN * UNIT) // 5 * 4  # `CAP`, exactly
    return torch.cat([counts[:, :1], counts[:, 1:SLOTS].minimum(most)], 1)


def _add_lines(
    totals: Tensor, rivals: Tensor, counts: Tensor, labels: Tensor, sign: Tensor
) -> None:
    """Add these labels' lines to the totals, each times its `sign`."""
    classes = len(totals) - SUMS
    sources = _slots(rivals, counts, labels, classes)
    parts = (sign[:, None] * _capped(counts)).where(sources >= 0, 0)
    totals.index_add_(0, sources.clamp_min(0).flatten(), parts.flatten())
    sums = (sign[:, None] * counts).sum(0)
    totals[classes:] += torch.stack([sums[STRAY], sums[:SEEN].sum(), sums[0], sums[SEEN]])


def from_lines(rivals: Tensor, counts: Tensor) -> NoiseCounts:
    classes = len(counts)
    labels, totals = torch.arange(classes, device=counts.device), counts.new_zeros(classes + SUMS)
    _add_lines(totals, rivals, counts, labels, torch.ones_like(labels))
    recent = counts.new_zeros(2 * RECENT + 2, dtype=torch.float32)
    return NoiseCounts(rivals, counts, totals, counts.new_zeros(classes, SLOTS + 3), recent)


def shares(table: NoiseCounts, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The class in each slot, and the share of that class's rows, strays aside, with this label."""
    counts = table.counts[labels]
    sources = _slots(table.rivals[labels], counts, labels, table.counts.shape[0])
    rows = _capped(counts).to(dtype) / UNIT
    rows = torch.cat([rows[:, :1] + PRIOR_OWN, rows[:, 1:]], 1)
    sizes = table.totals[sources.clamp_min(0)].to(dtype) / UNIT + PRIOR_OWN
    return sources, (rows / sizes).where(sources >= 0, 0.0)


def look_up(table: NoiseCounts, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `sources` and `rates` of `noisy.loss`. A label out of range has only empty slots."""
    classes = table.counts.shape[0]
    known = (labels >= 0) & (labels < classes)
    labels = labels.where(known, 0)
    stray, total, _, _ = table.totals[classes:].to(dtype) / UNIT
    uniform = (stray + PRIOR_STRAY * classes) / (total + (PRIOR_OWN + PRIOR_STRAY) * classes)
    sources, parts = shares(table, labels, dtype)

    # A class that its rivals have taken over gets some plain cross-entropy, which brings it back.
    raw = table.counts[labels, :SLOTS].to(dtype) / UNIT
    plain = (1 - CAP * (raw[:, 0] + DOUBT) / raw[:, 1:].square().sum(1).sqrt()).clamp_min(0)
    zero = torch.zeros_like(plain)
    rest = torch.stack([zero + uniform / classes, plain, zero + 1, zero, zero], 1)
    return sources.where(known[:, None], -1), torch.cat([(1 - uniform) * parts, rest], 1)


def _weights(table: NoiseCounts, upstream: Tensor, live: Tensor) -> Tensor:
    """Each row's upstream gradient as a share of what is usual, which this call joins.

    A loss scale changes nothing, since it is in the recent calls too. A call counts fully if either
    its largest or its summed gradient leads, so a mean or a sum over fewer rows changes nothing.
    """
    sizes = upstream.abs().float().expand(len(live)).where(live, 0.0)
    own = torch.stack([torch.cat([sizes, sizes.new_zeros(1)]).max(), sizes.sum()])
    counts = own[1].isfinite() & (own[0] > 0)
    recent = table.recent[: 2 * RECENT].view(2, RECENT)
    recent.copy_(torch.cat([own[:, None], recent[:, :-1]], 1).where(counts, recent))
    return (sizes / own[0] * (own / recent.amax(1)).max()).where(counts, 0.0)


def tally(table: NoiseCounts, lesson: Lesson, upstream: Tensor) -> None:
    """Add a batch to `table.pending`.

    A row whose best class has no slot claims one, with the part of its stray count that is due to
    that class. Each label keeps its strongest claim.
    """
    sources, rates, evidence, dominance = lesson
    rows = evidence[: len(sources) * (FIELDS + SLOTS)].view(-1, FIELDS + SLOTS)
    live = (sources[:, 0] >= 0) & (rows[:, 0] >= 1)
    weight = _weights(table, upstream, live).to(rates.dtype)
    if dominance is not None:
        weight = weight * dominance
    live = live & (weight > 0)
    labels, rows = sources[:, 0].where(live, 0), rows.where(live[:, None], 1.0)
    total, sharp, best, gaps = rows[:, :1], rows[:, 2:3], rows[:, 3].long(), rows[:, FIELDS:]

    parts = torch.cat([rates[:, :SLOTS] * (4 * gaps).exp(), rates[:, SLOTS, None] * sharp], 1)
    parts = torch.cat([parts / (total * total * parts.sum(1, True)), torch.ones_like(total)], 1)
    parts = (parts * (UNIT * weight[:, None])).where(live[:, None], 0)
    claim = (parts[:, STRAY] / sharp[:, 0]).long()
    claims = (claim * UNIT + best).where((claim > 0) & (sources != best[:, None]).all(1), 0)

    # With several batches in flight, a slot may have changed hands since the look-up.
    parts[:, 1:SLOTS] *= sources[:, 1:] == table.rivals[labels]
    table.pending[:, :CLAIM].index_add_(0, labels, parts.long())
    table.pending[:, CLAIM].scatter_reduce_(0, labels, claims, "amax")


def settle(table: NoiseCounts, labels: Tensor) -> None:
    """Move what is pending for these labels into their lines, and give weak slots to strong claims.

    A line's proportions are an average over its label's last `MEMORY` rows. Its size is that of all
    the label's rows, so that rare and common labels keep their weights in the totals.
    """
    classes, labels = len(table.counts), labels.clamp_min(0).sort().values
    rivals, counts, added = table.rivals[labels], table.counts[labels], table.pending[labels]
    first = labels != torch.cat([labels.new_full((1,), -1), labels[:-1]])
    grows = table.totals[-1] < FULL
    _add_lines(table.totals, rivals, counts, labels, -first.long())

    real = torch.float32 if counts.is_mps else torch.float64
    seen, rows = counts[:, SEEN:], added[:, SEEN:CLAIM]
    size = (seen + rows).where(grows, seen.maximum((seen + rows).clamp_max(MEMORY * UNIT)))
    window = seen.minimum((BATCHES * rows).clamp_min(MEMORY * UNIT)).to(real)
    gain = size.to(real) / (window + rows.to(real))
    keep = (gain * window / seen.clamp_min(1).to(real)).where(seen > 0, 1.0)
    line = (counts[:, :SEEN].to(real) * keep + added[:, :SEEN].to(real) * gain).long()
    counts = torch.cat([line, size], 1).where(rows > 0, counts)

    claim = ((added[:, CLAIM:] // UNIT).to(real) * gain.where(rows > 0, 0.0)).long()
    claimant = added[:, CLAIM:] % UNIT
    weakest, slot = counts[:, 1:SLOTS].min(1, keepdim=True)
    wins = (claim > weakest) & (_slots(rivals, counts, labels, classes) != claimant).all(1, True)
    taken = wins & (slot == torch.arange(SLOTS - 1, device=labels.device))
    rivals = claimant.int().where(taken, rivals)
    counts[:, 1:SLOTS] = claim.where(taken, counts[:, 1:SLOTS])
    counts[:, STRAY] = (counts[:, STRAY] + (weakest - claim).where(wins, 0)[:, 0]).clamp_min(0)

    _add_lines(table.totals, rivals, counts, labels, first.long())
    table.rivals[labels], table.counts[labels] = rivals, counts
    table.pending.index_fill_(0, labels, 0)
