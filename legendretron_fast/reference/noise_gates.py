"""How far the noisy-label loss believes its table, from four running numbers.

With c = max p and a miss where a row's best class is not its label, they are

    credit    Σ (1 − miss − 0.9 c), which rises once the model is no surer than it is right
    sure      a moving average of c²
    weight    one of c⁴
    missed    one of c⁴ · miss, so that d = missed / weight is the share of confident rows missed

A model that is confident before it is right, or whose misses are still falling fast, is blaming the
labels for its own mistakes. Then the loss stays cross-entropy. A sure model that goes on missing
many labels is about to memorise them, and is pushed away from those that it disbelieves.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Chosen on validation rows: see docs/noisy-results.md. csrc/simd/noise_gates.h repeats them.
# Amounts have a part for each class, and a fixed one. A ramp goes from 0 to 1 between its two ends.
HONEST = 0.9
CREDIT, CLASSES_A_CREDIT = 170, 16  # that opens the gates for good: so much, and 1 for so many
PATIENCE = 50, 500  # rows after which misses that are steady, and not most rows, open them too
SETTLED, MOSTLY = 0.8, 0.6  # of d over the table's rate, and of d
AVERAGED = 10, 500  # rows that the moving averages remember
STEADY = 0.4, 0.65  # of `belief`
OLD, OLD_ENDS, OLD_SURE = (500, 1000), (1, 2), (0.55, 0.7)  # rows, their multiples, and of sure
TRUST = 0.02, 0.08  # of d
# A model that is sure after few rows is about to memorise them, so fewer misses call for a push.
# They must be even: a wrong label is missed however sure its row is, and a hard one is not.
EARLY, EVEN = (70, 45), (0.75, 0.85)  # of the rows for each class, and of d over the table's rate
HEAVY, HEAVY_SURE, HEAVY_EARLY = (0.19, 0.25), 0.1, 0.07  # of d plus so much of sure and of early
CALM = 0.4, 0.15  # of a label's rivals over its own class
FITTED, YOUTH = (0.5, 0.8), 250  # of sure · (1 + calm · YOUTH / rows for each class)
REPORTED = 0.05  # of sure, below which no row is confident and d tells nothing of the labels
FLOOR_GAIN, BLEND, BOUND = 9, 0.9, 0.5  # at a full push: the floor's further multiple, β and q


class Sums(NamedTuple):
    """What follows the classes' totals, as numbers of rows or as shares."""

    stray: Tensor
    counts: Tensor
    own: Tensor
    seen: Tensor
    aged: Tensor  # rows seen beyond the lines' memories
    credit: Tensor
    sure: Tensor
    weight: Tensor
    missed: Tensor


def amount(parts: tuple[int, int], classes: int) -> int:
    return parts[0] * classes + parts[1]


def enough_credit(classes: int) -> int:
    return CREDIT + classes // CLASSES_A_CREDIT


def _ramp(x: Tensor, ends: tuple[float, float]) -> Tensor:
    return ((x - ends[0]) / (ends[1] - ends[0])).clamp(0, 1)


def miss_rate(sums: Sums) -> Tensor:
    return (sums.missed / sums.weight).where(sums.weight > 0, 0.0)


def _steadiness(sums: Sums) -> Tensor:
    """The recent misses as a share of those that the table remembers."""
    wrong = sums.counts - sums.own
    return (miss_rate(sums) * sums.counts / wrong).where(wrong > 0, 1.0)


def belief(sums: Sums, classes: int) -> Tensor:
    """The share of the table's wrong rows that is noise, and not the model's early mistakes.

    An old table has forgotten those. If the model is sure too, d falls short only because a class
    with wrong labels has less confident rows.
    """
    old = _ramp(sums.seen / amount(OLD, classes), OLD_ENDS) * _ramp(sums.sure, OLD_SURE)
    return old + (1 - old) * _steadiness(sums)


def noise_rate(sums: Sums, classes: int) -> Tensor:
    return belief(sums, classes) * (1 - sums.own / sums.counts).where(sums.counts > 0, 0.0)


def is_open(sums: Sums, classes: int) -> Tensor:
    """Whether enough has been seen for an estimate of the noise."""
    settled = (_steadiness(sums) >= SETTLED) & (miss_rate(sums) < MOSTLY)
    waited = sums.seen >= amount(PATIENCE, classes)
    return (sums.credit >= enough_credit(classes)) | (waited & settled)


def gates(sums: Sums, classes: int, contest: Tensor) -> tuple[Tensor, Tensor]:
    """The trust in the table, and each line's push, given how far its rivals contest its class."""
    d, steady = miss_rate(sums), is_open(sums, classes) * _ramp(belief(sums, classes), STEADY)
    youth = YOUTH * classes / sums.seen.clamp_min(1)
    fitted = _ramp(sums.sure * (1 + youth * _ramp(contest, CALM)), FITTED)
    early = _ramp(sums.seen / classes, EARLY) * _ramp(_steadiness(sums), EVEN)
    heavy = _ramp(d + HEAVY_SURE * sums.sure + HEAVY_EARLY * early, HEAVY)
    return steady * _ramp(d, TRUST), steady * heavy * fitted


def observed(total: Tensor, missed: Tensor) -> Tensor:
    """What rows with this Σ e add: 1, and then their terms of the four numbers."""
    c = 1 / total
    return torch.stack(
        [torch.ones_like(c), (~missed).to(c.dtype) - HONEST * c, c**2, c**4, c**4 * missed], 1
    )
