"""Which classes get which labels, learned by running counts as batch norm learns its statistics.

Each label y has `SLOTS` slots. The first is y itself, and the others name its rivals: classes that
are often mislabelled as y. A row adds w = max(p)² to its label's counts, shared among the slots and
"stray" by the posterior under q = softmax(4 z). The sharp q takes the model at its word; without it
p and the table could trade their uncertainty for ever. The small w keeps early guesses out.

Counts are integers in units of 1 / `UNIT`, so sums do not depend on their order, on a GPU or across
processes. A step is `look_up`, the loss, `tally` and `settle`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .noisy import FIELDS

# Chosen on validation rows: see docs/noisy-labels.md. csrc/noise.h repeats them.
SLOTS = 16
MEMORY = 400  # rows for each class, over which the counts fade
PRIOR_OWN = PRIOR_STRAY = 10  # rows that each class starts with
CAP = 0.8  # the most that a rival counts, as a share of the label's own class
DOUBT = 2  # rows by which the rivals must lead before λ leaves 0

UNIT = 2**24  # also above every class index, so that a claim can hold a count and a class
STRAY, CLAIM = SLOTS, SLOTS + 1  # the columns of `counts` that follow the slots


class Table(NamedTuple):
    """All zeros is a table that has seen nothing."""

    rivals: Tensor  # (C, SLOTS − 1), int32. One whose count is 0 is absent.
    counts: Tensor  # (C, SLOTS + 2), int64. The claims are 0 between steps.
    totals: Tensor  # (C + 2), int64: each true class's capped counts, all stray, all counts


def _slots(rivals: Tensor, counts: Tensor, labels: Tensor) -> Tensor:
    """The class in each slot of these labels, or −1."""
    named = rivals[labels].long()
    held = (counts[labels, 1:SLOTS] > 0) & (named >= 0) & (named < len(rivals))
    return torch.cat([labels[:, None], named.where(held, -1)], 1)


def _capped(counts: Tensor) -> Tensor:
    """The slots' counts, with no rival above `CAP` of the label's own class and its prior."""
    most = (counts[:, :1] + PRIOR_OWN * UNIT) // 5 * 4  # `CAP`, exactly
    return torch.cat([counts[:, :1], counts[:, 1:SLOTS].minimum(most)], 1)


def shares(table: Table, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The class in each slot, and the share of that class's rows, strays aside, with this label."""
    sources = _slots(table.rivals, table.counts, labels)
    rows = _capped(table.counts[labels]).to(dtype) / UNIT
    rows = torch.cat([rows[:, :1] + PRIOR_OWN, rows[:, 1:]], 1)
    sizes = table.totals[sources.clamp_min(0)].to(dtype) / UNIT + PRIOR_OWN
    return sources, (rows / sizes).where(sources >= 0, 0.0)


def look_up(table: Table, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `sources` and `rates` of `noisy.loss`. A label out of range gets those of label 0."""
    classes = len(table.rivals)
    labels = labels.where((labels >= 0) & (labels < classes), 0)
    stray, total = table.totals[classes:].to(dtype) / UNIT
    uniform = (stray + PRIOR_STRAY * classes) / (total + (PRIOR_OWN + PRIOR_STRAY) * classes)
    sources, parts = shares(table, labels, dtype)

    # A class that its rivals have taken over gets some plain cross-entropy, which brings it back.
    raw = table.counts[labels, :SLOTS].to(dtype) / UNIT
    plain = (1 - CAP * (raw[:, 0] + DOUBT) / raw[:, 1:].square().sum(1).sqrt()).clamp_min(0)
    floor = (uniform / classes).expand(labels.shape)
    return sources, torch.cat([(1 - uniform) * parts, floor[:, None], plain[:, None]], 1)


def tally(table: Table, labels: Tensor, sources: Tensor, rates: Tensor, evidence: Tensor) -> Tensor:
    """Add a batch to `table.counts`, and give the number of rows that counted, in shape (1,).

    A row whose best class has no slot claims one, with the part of its stray count that is due to
    that class. Each label keeps its strongest claim.
    """
    rows = evidence.view(len(labels), FIELDS + SLOTS)
    live = (labels >= 0) & (labels < len(table.rivals)) & (rows[:, 1] >= 1)
    labels, rows = labels.where(live, 0), rows.where(live[:, None], 1.0)
    total, sharp, best, gaps = rows[:, 1:2], rows[:, 2:3], rows[:, 3].long(), rows[:, FIELDS:]

    parts = torch.cat([rates[:, :SLOTS] * (4 * gaps).exp(), rates[:, SLOTS, None] * sharp], 1)
    parts = (parts * (UNIT / (total * total * parts.sum(1, keepdim=True)))).where(live[:, None], 0)
    claim = (parts[:, STRAY] / sharp[:, 0]).long()
    claims = (claim * UNIT + best).where((claim > 0) & (sources != best[:, None]).all(1), 0)

    # Under checkpointing, a slot may have changed hands since the look-up.
    kept = torch.cat([live[:, None], sources[:, 1:] == table.rivals[labels], live[:, None]], 1)
    table.counts[:, :CLAIM].index_add_(0, labels, parts.long().where(kept, 0))
    table.counts[:, CLAIM].scatter_reduce_(0, labels, claims, "amax")
    return live.sum().view(1)


def settle(table: Table, rows: Tensor) -> None:
    """Give the weakest slots to stronger claims, forget as is due after `rows` rows, and add up."""
    rivals, counts, totals = table
    classes = len(rivals)
    labels = torch.arange(classes, device=rivals.device)
    claim, claimant = counts[:, CLAIM:] // UNIT, counts[:, CLAIM:] % UNIT
    weakest, slot = counts[:, 1:SLOTS].min(1, keepdim=True)
    wins = (claim > weakest) & (_slots(rivals, counts, labels) != claimant).all(1, keepdim=True)
    taken = wins & (slot == torch.arange(SLOTS - 1, device=rivals.device))
    rivals.copy_(claimant.where(taken, rivals))
    counts[:, 1:SLOTS] = claim.where(taken, counts[:, 1:SLOTS])
    counts[:, STRAY] = (counts[:, STRAY] + (weakest - claim).where(wins, 0)[:, 0]).clamp_min(0)
    counts[:, CLAIM] = 0

    # In 2⁻³² parts, and exact, so that every backend and every process forgets the same.
    fade = (rows << 32) // (rows + MEMORY * classes)
    counts -= (counts >> 32) * fade + (((counts >> 1) & (2**31 - 1)) * fade >> 31)
    totals.copy_(totals_of(rivals, counts))


def totals_of(rivals: Tensor, counts: Tensor) -> Tensor:
    sources = _slots(rivals, counts, torch.arange(len(counts), device=counts.device)).flatten()
    rows = _capped(counts).flatten().where(sources >= 0, 0)
    sizes = counts.new_zeros(len(counts)).index_add(0, sources.clamp_min(0), rows)
    return torch.cat([sizes, counts[:, STRAY].sum().view(1), counts[:, :CLAIM].sum().view(1)])
