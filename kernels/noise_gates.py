"""`reference/noise_gates.py`, for the kernels of the noise table."""

import triton
import triton.language as tl
from triton.language import tensor

from legendretron_fast.reference import noise_gates as reference
from legendretron_fast.reference import noise_table

# Where the `Sums` stand, after the classes' totals.
STRAY, COUNTS, OWN, SEEN, AGED, CREDIT, SURE, WEIGHT, MISSED = map(
    tl.constexpr, range(len(reference.Sums._fields))
)
FLOOR_GAIN, BLEND, BOUND = map(
    tl.constexpr, (reference.FLOOR_GAIN, reference.BLEND, reference.BOUND)
)
_UNIT, _FINE = tl.constexpr(noise_table.UNIT), tl.constexpr(float(noise_table.FINE))
_HONEST, _YOUTH, _HEAVY_SURE = map(
    tl.constexpr, (reference.HONEST, reference.YOUTH, reference.HEAVY_SURE)
)
_CLASSES_A_CREDIT = tl.constexpr(reference.CLASSES_A_CREDIT)
_SETTLED, _MOSTLY = tl.constexpr(reference.SETTLED), tl.constexpr(reference.MOSTLY)
_CREDIT, _PATIENCE, _AVERAGED = map(
    tl.constexpr, (reference.CREDIT, reference.PATIENCE, reference.AVERAGED)
)
_OLD, _OLD_ENDS, _OLD_SURE = map(
    tl.constexpr, (reference.OLD, reference.OLD_ENDS, reference.OLD_SURE)
)
_EARLY, _EVEN, _HEAVY_EARLY = map(
    tl.constexpr, (reference.EARLY, reference.EVEN, reference.HEAVY_EARLY)
)
_STEADY, _TRUST, _HEAVY, _CALM, _FITTED = map(
    tl.constexpr,
    (reference.STEADY, reference.TRUST, reference.HEAVY, reference.CALM, reference.FITTED),
)


@triton.jit
def _amount(PARTS: tl.constexpr, classes: tensor) -> tensor:
    """In units."""
    return (classes.to(tl.int64) * PARTS[0] + PARTS[1]) * _UNIT


@triton.jit
def _enough_credit(classes: tensor) -> tensor:
    return (classes.to(tl.int64) // _CLASSES_A_CREDIT + _CREDIT) * _UNIT


@triton.jit
def _ramp(x: tensor, ENDS: tl.constexpr) -> tensor:
    start, slope = tl.full((), ENDS[0], x.dtype), tl.full((), 1 / (ENDS[1] - ENDS[0]), x.dtype)
    return tl.minimum(tl.maximum((x - start) * slope, 0.0), 1.0)


@triton.jit
def gates(sums: tensor, classes: tensor, contest: tensor) -> tuple[tensor, tensor]:
    """The trust in the table, and each line's push."""
    REAL: tl.constexpr = contest.dtype
    counts, seen = tl.load(sums + COUNTS), tl.load(sums + SEEN)
    wrong, weight = (counts - tl.load(sums + OWN)).to(REAL), tl.load(sums + WEIGHT).to(REAL)
    d = tl.where(weight > 0, tl.load(sums + MISSED).to(REAL) / weight, 0.0)
    steadiness = tl.where(wrong > 0, d * counts.to(REAL) / wrong, 1.0)
    settled = (steadiness >= _SETTLED) & (d < _MOSTLY) & (seen >= _amount(_PATIENCE, classes))
    is_open = settled | (tl.load(sums + CREDIT) >= _enough_credit(classes))
    sure = tl.load(sums + SURE).to(REAL) * (1 / _FINE)
    old = _ramp(seen.to(REAL) / _amount(_OLD, classes).to(REAL), _OLD_ENDS) * _ramp(sure, _OLD_SURE)
    steady = tl.where(is_open, _ramp(old + (1 - old) * steadiness, _STEADY), 0.0)
    youth = classes.to(REAL) * _YOUTH / tl.maximum(seen.to(REAL) * (1 / _UNIT), 1.0)
    fitted = _ramp(sure * (1 + youth * _ramp(contest, _CALM)), _FITTED)
    early = _ramp(seen.to(REAL) * (1 / _UNIT) / classes.to(REAL), _EARLY) * _ramp(steadiness, _EVEN)
    lift = sure * tl.full((), _HEAVY_SURE, REAL) + early * tl.full((), _HEAVY_EARLY, REAL)
    heavy = steady * _ramp(d + lift, _HEAVY)
    return steady * _ramp(d, _TRUST), heavy * fitted


@triton.jit
def observe(added: tensor, weight: tensor, total: tensor, hit: tensor) -> None:
    """Add some rows' terms to a batch's. Those that do not count have the `weight` 0."""
    c, right = 1 / total, hit.to(total.dtype)
    square, earned = c * c, right - c * tl.full((), _HONEST, total.dtype)
    terms = tl.zeros_like(c) + 1, earned, square, square * square, square * square * (1 - right)
    for k in tl.static_range(len(terms)):
        units = (terms[k] * (weight * _UNIT)).to(tl.int64)
        tl.atomic_add(added + k, tl.sum(units), None, "relaxed")


@triton.jit
def settle_gates(sums: tensor, added: tensor, classes: tensor) -> None:
    lane = tl.arange(0, 4)
    old, new = tl.load(sums + CREDIT + lane), tl.load(added + 1 + lane)
    rows, enough = tl.load(added), _enough_credit(classes)
    credit = tl.where(tl.maximum(old, old + new) >= enough, 2 * enough, tl.maximum(old + new, 0))
    kept = _amount(_AVERAGED, classes).to(tl.float64)
    averages = (old.to(tl.float64) * kept + new.to(tl.float64) * _FINE) / (
        kept + rows.to(tl.float64)
    )
    tl.debug_barrier()  # every thread has read what another is about to overwrite
    tl.store(sums + CREDIT + lane, tl.where(lane == 0, credit, averages.to(tl.int64)), rows > 0)
    tl.store(added + tl.arange(0, 8), 0)
