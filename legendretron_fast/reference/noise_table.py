"""Which classes get which labels, learned by running counts as batch norm learns its statistics.

Each label y has a line of `SLOTS` slots. The first is y itself, and the others name its rivals:
classes that are often mislabelled as y. A row adds w = max(p)² to its label's counts, shared among
the slots and "stray" by the posterior under q = softmax(4 z). The sharp q takes the model at its
word; without it p and the table could trade their uncertainty for ever. The small w keeps early
guesses out.

Counts are integers in units of 1 / `UNIT`, so sums do not depend on their order, on a GPU or across
processes. A step is `look_up` and the loss, and in the backward pass `tally` and `settle`. Each
touches only the lines of the batch's labels. `noise_gates.py` says how far the loss believes them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import noise_gates
from .noise_gates import Sums, amount
from .noisy import FIELDS

# Chosen on validation rows: see docs/noisy-results.md. csrc/noise.h repeats them.
SLOTS = 16
MEMORY = 200  # rows of a label, over which its line's proportions are averaged
HISTORY = 8  # or over one in so many of all its rows, if that is more, as under large batches
PRIOR_OWN, PRIOR_STRAY = 10, 3  # rows that each line starts with, and that each `MEMORY` gets
CAP = 0.8  # the most that a rival counts, as a share of the label's own class
DOUBT = 2  # rows by which the rivals must lead before λ leaves 0
RECENT = 8  # calls against which an upstream gradient is measured

UNIT = 2**24  # also above every class index, so that a claim can hold a count and a class
FULL = 2**60  # rows seen, in units, from which the counts stop growing
STRAY, SEEN, CLAIM = SLOTS, SLOTS + 1, SLOTS + 2  # the columns that follow the slots
RATES = SLOTS + 5  # columns of a line's rates
SUMS, GATES = 5, 4  # of the `Sums` that follow the classes' totals: of the lines, and the others
FINE = 2**48  # the unit of the moving averages


class NoiseCounts(NamedTuple):
    """All zeros is a table that has seen nothing. The first two and the gates give the rest."""

    rivals: Tensor  # (C, SLOTS − 1), int32. One whose count is 0 is absent.
    counts: Tensor  # (C, SLOTS + 2), int64
    totals: Tensor  # (C + SUMS + GATES), int64: each true class's capped counts, then `Sums`
    # (C + 1, SLOTS + 3), int64: what a batch adds to each line, and then `noise_gates.observed`.
    # It is 0 between steps.
    pending: Tensor
    # (2 RECENT + 2), float32: the recent calls' largest upstream gradients, then their summed ones,
    # newest first; then the latest call's weight, and whether the counts still grow.
    recent: Tensor


Lines = tuple[Tensor, Tensor, Tensor]  # see `look_up`


class Lesson(NamedTuple):
    """What a batch teaches, but for its upstream gradient."""

    sources: Tensor  # (N, SLOTS), as `look_up` gave them
    chances: Tensor
    evidence: Tensor  # starts with `noisy.evidence`, flattened
    dominance: Tensor | None  # (N), from 0 to 1: how far each row's label is its only one


def _slots(rivals: Tensor, counts: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The class in each slot of these labels' lines, or −1."""
    held = (counts[:, 1:SLOTS] > 0) & (rivals >= 0) & (rivals < classes)
    return torch.cat([labels[:, None], rivals.long().where(held, -1)], 1)


def _aged(counts: Tensor) -> Tensor:
    return (counts[:, SEEN:] - MEMORY * UNIT).clamp_min(0)


def _capped(counts: Tensor) -> Tensor:
    """The slots' counts with the prior but for its start, and no rival above `CAP` of the first."""
    own = counts[:, :1] + _aged(counts) // (MEMORY // PRIOR_OWN)
    most = (own + PRIOR_OWN * UNIT) // 5 * 4  # `CAP`, exactly
    return torch.cat([own, counts[:, 1:SLOTS].minimum(most)], 1)


def _add_lines(
    totals: Tensor, rivals: Tensor, counts: Tensor, labels: Tensor, sign: Tensor
) -> None:
    """Add these labels' lines to the totals, each times its `sign`."""
    classes = len(totals) - SUMS - GATES
    sources = _slots(rivals, counts, labels, classes)
    parts = (sign[:, None] * _capped(counts)).where(sources >= 0, 0)
    totals.index_add_(0, sources.clamp_min(0).flatten(), parts.flatten())
    sums = (sign[:, None] * torch.cat([counts, _aged(counts)], 1)).sum(0)
    totals[classes:-GATES] += torch.stack([sums[STRAY], sums[:SEEN].sum(), sums[0], *sums[SEEN:]])


def from_lines(rivals: Tensor, counts: Tensor, gates: Tensor | None = None) -> NoiseCounts:
    classes = len(counts)
    labels = torch.arange(classes, device=counts.device)
    totals = counts.new_zeros(classes + SUMS + GATES)
    _add_lines(totals, rivals, counts, labels, torch.ones_like(labels))
    if gates is not None:
        totals[-GATES:] = gates
    recent = counts.new_zeros(2 * RECENT + 2, dtype=torch.float32)
    return NoiseCounts(rivals, counts, totals, counts.new_zeros(classes + 1, SLOTS + 3), recent)


def sums_of(table: NoiseCounts, dtype: torch.dtype) -> Sums:
    rows, averages = table.totals[-SUMS - GATES :].to(dtype).split([SUMS + 1, GATES - 1])
    return Sums(*rows / UNIT, *averages / FINE)


def lines(table: NoiseCounts, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The classes in these labels' slots; their S and f; and how far rivals contest the label."""
    classes, counts, sums = table.counts.shape[0], table.counts[labels], sums_of(table, dtype)
    priors = classes + sums.aged / MEMORY
    uniform = (sums.stray + PRIOR_STRAY * priors) / (
        sums.counts + (PRIOR_OWN + PRIOR_STRAY) * priors
    )
    sources = _slots(table.rivals[labels], counts, labels, classes)
    rows = _capped(counts).to(dtype) / UNIT
    rows = torch.cat([rows[:, :1] + PRIOR_OWN, rows[:, 1:]], 1)
    sizes = table.totals[sources.clamp_min(0)].to(dtype) / UNIT + PRIOR_OWN
    chances = ((1 - uniform) * (rows / sizes)).where(sources >= 0, 0.0)
    raw, age = counts[:, :SLOTS].to(dtype) / UNIT, 1 + _aged(counts)[:, 0].to(dtype) / UNIT / MEMORY
    contest = raw[:, 1:].square().sum(1).sqrt() / (raw[:, 0] + DOUBT * age)
    floor = (uniform / classes).expand(labels.shape[0], 1)
    return sources, torch.cat([chances, floor], 1), contest


def plain_weight(contest: Tensor) -> Tensor:
    """λ. A class that its rivals have taken over gets some cross-entropy, which brings it back."""
    return (1 - CAP / contest).clamp_min(0)


def look_up(table: NoiseCounts, labels: Tensor, dtype: torch.dtype) -> Lines:
    """The `sources` and `rates` of `noisy.loss`, and the table's own chances, which it learns by.

    A label out of range has only empty slots. With no trust, the rates give cross-entropy.
    """
    classes = table.counts.shape[0]
    known = (labels >= 0) & (labels < classes)
    sources, chances, contest = lines(table, labels.where(known, 0), dtype)
    trust, push = noise_gates.gates(sums_of(table, dtype), classes, contest)
    own, rivals, floor = chances.split([1, SLOTS - 1, 1], 1)
    floor = floor * (1 + noise_gates.FLOOR_GAIN * push[:, None])
    gated = torch.cat([own, trust * rivals, trust * floor], 1) / (own + trust * (1 - own))
    rest = (
        trust * plain_weight(contest),
        1 + push,
        noise_gates.BLEND * push,
        noise_gates.BOUND * push,
    )
    return sources.where(known[:, None], -1), torch.cat([gated, torch.stack(rest, 1)], 1), chances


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
    sources, chances, evidence, dominance = lesson
    rows = evidence[: len(sources) * (FIELDS + SLOTS)].view(-1, FIELDS + SLOTS)
    live = (sources[:, 0] >= 0) & (rows[:, 0] >= 1)
    weight = _weights(table, upstream, live).to(chances.dtype)
    if dominance is not None:
        weight = weight * dominance
    live = live & (weight > 0)
    labels, rows = sources[:, 0].where(live, 0), rows.where(live[:, None], 1.0)
    total, sharp, best, gaps = rows[:, :1], rows[:, 2:3], rows[:, 3].long(), rows[:, FIELDS:]

    parts = torch.cat([chances[:, :SLOTS] * (4 * gaps).exp(), chances[:, SLOTS:] * sharp], 1)
    parts = torch.cat([parts / (total * total * parts.sum(1, True)), torch.ones_like(total)], 1)
    parts = (parts * (UNIT * weight[:, None])).where(live[:, None], 0)
    claim = (parts[:, STRAY] / sharp[:, 0]).long()
    claims = (claim * UNIT + best).where((claim > 0) & (sources != best[:, None]).all(1), 0)

    # With several batches in flight, a slot may have changed hands since the look-up.
    parts[:, 1:SLOTS] *= sources[:, 1:] == table.rivals[labels]
    table.pending[:, :CLAIM].index_add_(0, labels, parts.long())
    table.pending[:, CLAIM].scatter_reduce_(0, labels, claims, "amax")
    observed = noise_gates.observed(total[:, 0], best != labels) * (UNIT * weight[:, None])
    table.pending[-1, : GATES + 1] += observed.where(live[:, None], 0).long().sum(0)


def _settle_gates(table: NoiseCounts, real: torch.dtype) -> None:
    classes, gates = len(table.counts), table.totals[-GATES:]
    rows, earned, *_ = added = table.pending[-1, : GATES + 1]
    # Once it is earned it is doubled, so that no rounding of a stored one loses it.
    enough = noise_gates.enough_credit(classes) * UNIT
    credit = (gates[0] + earned).clamp_min(0)
    credit = credit.where((gates[0] < enough) & (credit < enough), 2 * enough)
    kept = amount(noise_gates.AVERAGED, classes) * UNIT
    averages = (gates[1:].to(real) * kept + added[2:].to(real) * FINE) / (kept + rows.to(real))
    gates.copy_(torch.cat([credit[None], averages.long()]).where(rows > 0, gates))
    added.zero_()


def settle(table: NoiseCounts, labels: Tensor) -> None:
    """Move what is pending for these labels into their lines, and give weak slots to strong claims.

    A line's proportions are an average over its label's latest rows. Its size is that of all the
    label's rows, so that rare and common labels keep their weights in the totals.
    """
    classes, labels = len(table.counts), labels.clamp_min(0).sort().values
    rivals, counts, added = table.rivals[labels], table.counts[labels], table.pending[labels]
    first = labels != torch.cat([labels.new_full((1,), -1), labels[:-1]])
    grows = table.totals[classes + Sums._fields.index("seen")] < FULL
    _add_lines(table.totals, rivals, counts, labels, -first.long())

    real = torch.float32 if counts.is_mps else torch.float64
    seen, rows = counts[:, SEEN:], added[:, SEEN:CLAIM]
    size = (seen + rows).where(grows, seen.maximum((seen + rows).clamp_max(MEMORY * UNIT)))
    window = seen.clamp_max(MEMORY * UNIT).maximum(seen // HISTORY).to(real)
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
    _settle_gates(table, real)
