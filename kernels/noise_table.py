"""The steps of `reference/noise_table.py`, one launch each.

Programs meet only in atomic sums and maxima of integers, whose results do not depend on the order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from legendretron_fast._ops.plan import TablePlan
from legendretron_fast.reference import noise_table as reference
from legendretron_fast.reference import noisy
from legendretron_fast.reference.noise_table import Table

from . import runtime
from .config import ceil_div
from .numerics import exp
from .runtime import span
from .schedule import Schedule

_SLOTS = tl.constexpr(reference.SLOTS)
_STRAY, _CLAIM = tl.constexpr(reference.STRAY), tl.constexpr(reference.CLAIM)
_COLUMNS = tl.constexpr(reference.SLOTS + 2)  # of the counts, and of the rates
_FIELDS = tl.constexpr(noisy.FIELDS)
_UNIT, _MEMORY = tl.constexpr(reference.UNIT), tl.constexpr(reference.MEMORY)
_PRIOR_OWN, _PRIOR_STRAY = tl.constexpr(reference.PRIOR_OWN), tl.constexpr(reference.PRIOR_STRAY)
_CAP, _DOUBT = tl.constexpr(reference.CAP), tl.constexpr(reference.DOUBT)
_LINES = tl.constexpr(1024 if runtime.INTERPRETED else 32)  # rows or labels that a program takes
_RUN = tl.constexpr(1024)  # totals that a program clears, and rows that one counts at a time


class _Buffers(NamedTuple):
    table: Table
    labels: Any = None
    sources: Any = None
    rates: Any = None
    evidence: Any = None
    rows: Any = None


@triton.jit
def _lines() -> tuple[tensor, tensor]:
    """This program's rows or labels, and the slots' numbers."""
    index = tl.program_id(0).to(tl.int64) * _LINES + tl.arange(0, _LINES)
    return index, tl.arange(0, _SLOTS)[None, :]


@triton.jit
def _named(table: Table, label: tensor, lane: tensor, inside: tensor) -> tensor:
    """The class that each slot names, whatever its count."""
    pointer = table.rivals + label[:, None] * (_SLOTS - 1) + (lane - 1)
    rivals = tl.load(pointer, inside[:, None] & (lane > 0), other=0)
    return tl.where(lane == 0, label[:, None], rivals.to(tl.int64))


@triton.jit
def _held(named: tensor, counts: tensor, lane: tensor, classes: tensor) -> tensor:
    return (lane == 0) | ((counts > 0) & (named >= 0) & (named < classes))


@triton.jit
def _capped(counts: tensor, own: tensor, lane: tensor) -> tensor:
    most = (own + _PRIOR_OWN * _UNIT) // 5 * 4
    return tl.where(lane == 0, counts, tl.minimum(counts, most[:, None]))


@triton.jit
def _in_rows(counts: tensor, like: tensor) -> tensor:
    return counts.to(like.dtype.element_ty) * (1 / _UNIT)


@triton.jit(do_not_specialize=["n", "classes"])
def noise_look_up(
    table: Table, labels: tensor, sources: tensor, rates: tensor, n: tl.int32, classes: tl.int64
) -> None:
    """Reads the table, and writes `sources` and `rates`. A program has some rows."""
    index, lane = _lines()
    inside = index < n
    label = tl.load(labels + index, inside, other=0)
    label = tl.where((label >= 0) & (label < classes), label, 0)
    line = table.counts + label * _COLUMNS
    counts, own = tl.load(line[:, None] + lane), tl.load(line)
    named = _named(table, label, lane, inside)
    held = _held(named, counts, lane, classes)

    count = classes.to(rates.dtype.element_ty)
    stray = _in_rows(tl.load(table.totals + classes), rates) + _PRIOR_STRAY * count
    every = _in_rows(tl.load(table.totals + classes + 1), rates)
    uniform = stray / (every + (_PRIOR_OWN + _PRIOR_STRAY) * count)
    shares = _in_rows(_capped(counts, own, lane), rates) + tl.where(lane == 0, _PRIOR_OWN, 0)
    sizes = _in_rows(tl.load(table.totals + named, held, other=0), rates) + _PRIOR_OWN
    rivals = tl.where(lane == 0, 0.0, _in_rows(counts, rates))
    lead = (_in_rows(own, rates) + _DOUBT) / tl.sqrt(tl.sum(rivals * rivals, 1))
    plain = tl.maximum(1 - tl.full((), _CAP, lead.dtype) * lead, 0.0)

    out = rates + index * _COLUMNS
    tl.store(sources + index[:, None] * _SLOTS + lane, tl.where(held, named, -1), inside[:, None])
    chances = tl.where(held, (1 - uniform) * (shares / sizes), 0.0)
    tl.store(out[:, None] + lane, chances, inside[:, None])
    tl.store(out + _SLOTS, uniform / count, inside)
    tl.store(out + (_SLOTS + 1), plain, inside)


@triton.jit
def _live(
    labels: tensor, evidence: tensor, index: tensor, n: tensor, classes: tensor
) -> tuple[tensor, tensor, tensor]:
    """The rows' labels, their Σ e, and whether they count. Ignored and NaN rows do not."""
    label = tl.load(labels + index, index < n, other=-1)
    total = tl.load(evidence + index * (_FIELDS + _SLOTS) + 1, index < n, other=0.0)
    return label, total, (label >= 0) & (label < classes) & (total >= 1)


@triton.jit(do_not_specialize=["n", "classes", "blocks"])
def noise_tally(
    table: Table,
    labels: tensor,
    sources: tensor,
    rates: tensor,
    evidence: tensor,
    rows: tensor,
    n: tl.int32,
    classes: tl.int64,
    blocks: tl.int32,
) -> None:
    """Each of the first `blocks` programs adds some rows to the counts.

    The next one writes how many `rows` count, and the rest clear the totals for `noise_settle`.
    """
    program = tl.program_id(0)
    if program < blocks:
        index, lane = _lines()
        label, total, live = _live(labels, evidence, index, n, classes)
        record, line = evidence + index * (_FIELDS + _SLOTS), rates + index * _COLUMNS
        sharp = tl.load(record + 2, live, other=1.0)
        best = tl.load(record + 3, live, other=0.0).to(tl.int64)
        gaps = tl.load(record[:, None] + _FIELDS + lane, live[:, None], other=0.0)
        parts = tl.load(line[:, None] + lane, live[:, None], other=0.0) * exp(4 * gaps)
        stray = tl.load(line + _SLOTS, live, other=1.0) * sharp
        scale = tl.where(live, _UNIT / (total * total * (tl.sum(parts, 1) + stray)), 0.0)
        seen = tl.load(sources + index[:, None] * _SLOTS + lane, live[:, None], other=-1)
        kept = live[:, None] & (seen == _named(table, label, lane, live))
        added, counts = (parts * scale[:, None]).to(tl.int64), table.counts + label * _COLUMNS
        tl.atomic_add(counts[:, None] + lane, added, kept & (added > 0), "relaxed")
        tl.atomic_add(counts + _STRAY, (stray * scale).to(tl.int64), live, "relaxed")
        claim = (stray * scale / sharp).to(tl.int64)
        homeless = tl.max((seen == best[:, None]).to(tl.int32), 1) == 0
        tl.atomic_max(counts + _CLAIM, claim * _UNIT + best, homeless & (claim > 0), "relaxed")
    elif program == blocks:
        counted = tl.full((_RUN,), 0, tl.int32)
        for start in span(0, n, _RUN):
            run = start + tl.arange(0, _RUN).to(tl.int64)
            counted += _live(labels, evidence, run, n, classes)[2].to(tl.int32)
        tl.store(rows, tl.sum(counted).to(tl.int64))
    else:
        entry = (program - blocks - 1) * _RUN + tl.arange(0, _RUN)
        tl.store(table.totals + entry, 0, entry < classes + 2)


@triton.jit
def _faded(counts: tensor, fade: tensor) -> tensor:
    return counts - ((counts >> 32) * fade + ((((counts >> 1) & 0x7FFFFFFF) * fade) >> 31))


@triton.jit(do_not_specialize=["classes"])
def noise_settle(table: Table, rows: tensor, classes: tl.int64) -> None:
    """A program rewrites the lines of some labels, and adds them to the totals."""
    label, lane = _lines()
    inside, line = label < classes, table.counts + label * _COLUMNS
    counts = tl.load(line[:, None] + lane, inside[:, None], other=0)
    own, stray = tl.load(line, inside, other=0), tl.load(line + _STRAY, inside, other=0)
    packed, named = tl.load(line + _CLAIM, inside, other=0), _named(table, label, lane, inside)
    claim, claimant = packed // _UNIT, (packed % _UNIT)[:, None]

    weakest = tl.min(tl.where(lane == 0, 1 << 62, counts), 1)
    slot = tl.min(tl.where((lane > 0) & (counts == weakest[:, None]), lane, _SLOTS), 1)
    present = _held(named, counts, lane, classes) & (named == claimant)
    wins = (claim > weakest) & (tl.max(present.to(tl.int32), 1) == 0)
    taken = wins[:, None] & (lane == slot[:, None])
    named, counts = tl.where(taken, claimant, named), tl.where(taken, claim[:, None], counts)
    stray = tl.maximum(stray + tl.where(wins, weakest - claim, 0), 0)

    seen = tl.load(rows)
    fade = (seen << 32) // (seen + _MEMORY * classes)
    counts, own, stray = _faded(counts, fade), _faded(own, fade), _faded(stray, fade)
    tl.debug_barrier()  # every thread has read what another is about to overwrite
    pointer = table.rivals + label[:, None] * (_SLOTS - 1) + (lane - 1)
    tl.store(pointer, named.to(tl.int32), taken)
    tl.store(line[:, None] + lane, counts, inside[:, None])
    tl.store(line + _STRAY, stray, inside)
    tl.store(line + _CLAIM, 0, inside)
    held = _held(named, counts, lane, classes) & (counts != 0)
    tl.atomic_add(table.totals + named, _capped(counts, own, lane), held, "relaxed")
    strays = tl.sum(stray)
    tl.atomic_add(table.totals + classes, strays, None, "relaxed")
    tl.atomic_add(table.totals + classes + 1, strays + tl.sum(counts), None, "relaxed")


class NoiseTable(TablePlan):
    def __init__(self, table: Table, rows: int, dtype: torch.dtype) -> None:
        classes, device = len(table.counts), table.counts.device
        self.dtype, blocks = dtype, ceil_div(rows, _LINES.value)
        self.looks_up, self.tallies, self.settles = (Schedule(device) for _ in range(3))
        self.looks_up.add(noise_look_up, blocks, "table labels sources rates", rows, classes)
        programs = blocks + 1 + ceil_div(classes + 2, _RUN.value)
        tensors = "table labels sources rates evidence rows"
        self.tallies.add(noise_tally, programs, tensors, rows, classes, blocks)
        self.settles.add(noise_settle, ceil_div(classes, _LINES.value), "table rows", classes)

    def look_up(self, table: Table, labels: Tensor) -> tuple[Tensor, Tensor]:
        sources = labels.new_empty(len(labels), reference.SLOTS)
        rates = labels.new_empty(len(labels), reference.SLOTS + 2, dtype=self.dtype)
        self.looks_up.run(_Buffers(table, labels, sources, rates), (*table, labels))
        return sources, rates

    def tally(
        self, table: Table, labels: Tensor, sources: Tensor, rates: Tensor, evidence: Tensor
    ) -> Tensor:
        given, rows = (labels, sources, rates, evidence), labels.new_empty(1)
        self.tallies.run(_Buffers(table, *given, rows), (*table, *given))
        return rows

    def settle(self, table: Table, rows: Tensor) -> None:
        self.settles.run(_Buffers(table, rows=rows), (*table, rows))
