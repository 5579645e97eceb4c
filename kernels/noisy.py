"""The noisy-label loss. `reference/noisy.py` gives the formulas and their names.

It is cross-entropy's sweep, and what is particular to it touches only a row's few slots. So the
forward pass works out their gradients, and the backward pass stores them over its plain tile.

`saved` holds the evidence, then each row's fixes, then the mean's divisor:

    fixes   the factor on exp(z − top), the label's dz and column, a spare; the slots' dz; columns
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from legendretron_fast import _options
from legendretron_fast._ops.operations import result_shape
from legendretron_fast._ops.plan import Gradients, Operands, Plan, empty_gradient
from legendretron_fast._options import Options, accumulator
from legendretron_fast.reference import noisy as reference

from . import config, runtime
from .config import ceil_div, power_of_two
from .numerics import INF, exp, finite_below, fma, log1p, store_rounded, tanh, widen
from .reduction import store_divisor, total
from .runtime import span
from .schedule import Schedule

_MASKED = tl.constexpr(_options.MASKED)
_FIELDS = tl.constexpr(reference.FIELDS)
_FIXED = tl.constexpr(4)  # of a row's fixes, before its slots
_IGNORED = tl.constexpr(-2)  # in place of the label's column; −1 is any other column to skip
_WIDEST = 4096


class _Config(NamedTuple):
    acc: Any
    rows: int  # of a tile
    columns: int
    slots: int
    lanes: int  # the slots, padded
    align: int  # divides the number of logits, and the distance between rows
    capped: bool


class _Arrays(NamedTuple):
    x: Any
    target: Any
    weight: Any
    sources: Any
    rates: Any


class _Buffers(NamedTuple):
    arrays: _Arrays
    saved: Tensor
    divisor: Tensor  # the end of `saved`
    result: Tensor  # in the backward pass, its gradient
    losses: Tensor | None = None
    subtotals: Tensor | None = None
    d_x: Tensor | None = None


@triton.jit
def _read(starts: tensor, column: tensor, mask: tensor, softcap: tensor, C: tl.constexpr) -> tensor:
    """z, and −inf where `mask` is false."""
    z = widen(tl.load(starts + column, mask, other=-INF), C.acc)
    if C.capped:
        z = tl.where(z <= _MASKED, z, softcap * tanh(z * (1 / softcap)))
    return z


@triton.jit
def _through_cap(z: tensor, dz: tensor, softcap: tensor, C: tl.constexpr) -> tensor:
    if C.capped:
        squashed = tl.where(z <= _MASKED, 0.0, z * (1 / softcap))
        dz = tl.where(z == -INF, 0.0, dz * (1 - squashed * squashed))
    return dz


@triton.jit
def _sweep(
    starts: tensor, inside: tensor, logits: tensor, softcap: tensor, C: tl.constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """The first fields of the evidence."""
    along = tl.arange(0, C.columns)[None, :]
    sums = tl.full((C.rows,), 0, C.acc)
    top, sharp, peak = finite_below(sums - INF), sums, tl.full((C.rows,), 0, tl.int32)
    for start in span(0, logits, C.columns):
        z = _read(starts, start + along, inside & (start + along < logits), softcap, C)
        # Not of the load itself, which Triton's thread-locality pass would rewrite.
        higher = tl.maximum(top, tl.max(finite_below(z), 1))
        shrink, e = exp(top - higher), exp(z - higher[:, None])
        sums = fma(sums, shrink, tl.sum(e, 1))
        shrink, e = shrink * shrink, e * e
        sharp = fma(sharp, shrink * shrink, tl.sum(e * e, 1))
        peak, top = tl.where(higher > top, start, peak), higher
    # Reading the top's tile again costs less than an argmax in every tile.
    column = peak[:, None] + along
    z = _read(starts, column, inside & (column < logits), softcap, C)
    return top, sums, sharp, tl.min(tl.where(z == top[:, None], column, logits - 1), 1)


@triton.jit
def _mix(gaps: tensor, rates: tensor, floor: tensor, log_sum: tensor) -> tuple[tensor, ...]:
    """log P, each slot's posterior r, and their sum."""
    # Measured from the best slot, so that a table without a floor stays finite far from the top.
    gaps = tl.where(rates != 0, gaps, -INF)
    lead = finite_below(tl.max(gaps, 1))
    parts = rates * exp(gaps - lead[:, None])
    mixed = tl.sum(parts, 1)
    log_mixed, log_floor = tl.log(mixed) + lead - log_sum, tl.log(floor)
    floor_leads = log_floor > log_mixed
    high, low = (
        tl.where(floor_leads, log_floor, log_mixed),
        tl.where(floor_leads, log_mixed, log_floor),
    )
    ratio = tl.where(low == -INF, 0.0, exp(low - high))
    share = tl.where(mixed == 0, 0.0, tl.where(floor_leads, ratio, 1.0) / (1 + ratio))
    return high + log1p(ratio), parts * tl.where(mixed == 0, 0.0, share / mixed)[:, None], share


@triton.jit(do_not_specialize=["n", "ignore_index"])
def noisy_losses(
    arrays: _Arrays,
    saved: tensor,
    divisor: tensor,
    losses: tensor,
    subtotals: tensor,
    n: tl.int32,
    logits: tensor,
    stride: tensor,
    ignore_index: tl.int64,
    z_loss: tl.float64,
    softcap: tl.float64,
    C: tl.constexpr,
) -> None:
    """Reads the logits, and writes `saved`, and the rows' `losses` or a subtotal.

    A program has some whole rows.
    """
    z_weight, cap = tl.full((), z_loss, C.acc), tl.full((), softcap, C.acc)
    classes = tl.full((), logits, tl.int32) // C.align * C.align
    index = tl.program_id(0).to(tl.int64) * C.rows + tl.arange(0, C.rows)
    inside = index < n
    starts = arrays.x + index * (stride // C.align * C.align)
    top, sums, sharp, best = _sweep(starts[:, None], inside[:, None], classes, cap, C)

    given = tl.load(arrays.target + index, inside, other=0)
    live = inside & (given != ignore_index)
    known = live & (given >= 0) & (given < classes)
    label = tl.where(known, given, -1).to(tl.int32)
    weight = live.to(C.acc)
    if arrays.weight is not None:
        weight = tl.where(known, tl.load(arrays.weight + label, known, other=0.0), weight)
    lane = tl.arange(0, C.lanes)[None, :]
    real = inside[:, None] & (lane < C.slots)
    named = tl.load(arrays.sources + index[:, None] * C.slots + lane, real, other=-1)
    source = tl.where((named >= 0) & (named < classes), named, -1).to(tl.int32)
    line = arrays.rates + index * (C.slots + 2)
    rates = tl.load(line[:, None] + lane, real, other=0.0)
    floor = tl.load(line + C.slots, inside, other=0.0)
    plain = tl.load(line + (C.slots + 1), inside, other=0.0)
    z, own = (
        _read(starts[:, None], source, source >= 0, cap, C),
        _read(starts, label, known, cap, C),
    )

    gaps, log_sum = z - top[:, None], tl.log(sums)
    log_chance, posterior, share = _mix(gaps, rates, floor, log_sum)
    tau = top + log_sum
    loss = tl.where(plain == 0, 0.0, plain * ((top - own) + log_sum)) - log_chance
    loss += z_weight * tau * tau
    factor = (share + plain + 2 * z_weight * tau) / sums
    spoilt = tl.where(known, weight, INF - INF)

    # A class may stand in several slots, and be the label too. One store has all its terms.
    same = source[:, :, None] == source[:, None, :]
    pulls = tl.sum(tl.where(same, posterior[:, None, :], 0.0), 2)
    first = tl.min(tl.where(same, lane[:, None, :], C.lanes), 2) == lane
    is_label = source == label[:, None]
    dz = _through_cap(z, factor[:, None] * exp(gaps) - pulls, cap, C)
    own_dz = factor * exp(own - top) - (tl.sum(tl.where(is_label, posterior, 0.0), 1) + plain)
    column = tl.where(first & ~is_label & live[:, None], source, -1)

    record = saved + index * (_FIELDS + C.slots)
    fixes = saved + n.to(tl.int64) * (_FIELDS + C.slots) + index * (_FIXED + 2 * C.slots)
    fields = top, sums, sharp, best.to(C.acc)
    for k in tl.static_range(_FIELDS):
        tl.store(record + k, tl.where(live, fields[k], 0.0), inside)
    tl.store(record[:, None] + _FIELDS + lane, tl.where(live[:, None], gaps, 0.0), real)
    tl.store(fixes, tl.where(live, spoilt * factor, 0.0), inside)
    tl.store(fixes + 1, tl.where(live, spoilt * _through_cap(own, own_dz, cap, C), 0.0), inside)
    tl.store(fixes + 2, tl.where(live, label, _IGNORED).to(C.acc), inside)
    tl.store(fixes + 3, 0.0, inside)
    slots = fixes[:, None] + _FIXED + lane
    tl.store(slots, tl.where(live[:, None], spoilt[:, None] * dz, 0.0), real)
    tl.store(slots + C.slots, column.to(C.acc), real)

    loss = tl.where(live, spoilt * loss, 0.0)
    if losses is not None:
        store_rounded(losses + index, loss, inside)
        if tl.program_id(0) == 0:
            store_divisor(divisor, tl.full((), 1, C.acc))
    else:
        tl.store(subtotals + 2 * tl.program_id(0), tl.sum(loss))
        tl.store(subtotals + 2 * tl.program_id(0) + 1, tl.sum(weight))


@triton.jit(do_not_specialize=["n", "grad_stride"])
def noisy_gradients(
    arrays: _Arrays,
    saved: tensor,
    divisor: tensor,
    grad: tensor,
    d_x: tensor,
    n: tl.int32,
    logits: tensor,
    stride: tensor,
    grad_stride: tl.int64,
    softcap: tl.float64,
    C: tl.constexpr,
) -> None:
    """Reads the logits and `saved`, and writes their gradient. A program has one tile."""
    cap = tl.full((), softcap, C.acc)
    classes = tl.full((), logits, tl.int32) // C.align * C.align
    strips = (classes + (C.columns - 1)) // C.columns
    index = (tl.program_id(0) // strips).to(tl.int64) * C.rows + tl.arange(0, C.rows)
    start, inside = tl.program_id(0) % strips * C.columns, index < n
    column = start + tl.arange(0, C.columns)[None, :]
    mask = inside[:, None] & (column < classes)
    z = _read((arrays.x + index * (stride // C.align * C.align))[:, None], column, mask, cap, C)

    fixes = saved + n.to(tl.int64) * (_FIELDS + C.slots) + index * (_FIXED + 2 * C.slots)
    top = tl.load(saved + index * (_FIELDS + C.slots), inside, other=0.0)
    label = tl.load(fixes + 2, inside, other=-1.0).to(tl.int32)
    g = widen(tl.load(grad + index * grad_stride, inside, other=0.0), C.acc) / tl.load(divisor)
    factor = g * tl.load(fixes, inside, other=0.0)
    dz = _through_cap(z, factor[:, None] * exp(z - top[:, None]), cap, C)
    out = d_x + index * classes
    store_rounded(out[:, None] + column, tl.where((label == _IGNORED)[:, None], 0.0, dz), mask)

    lane = tl.arange(0, C.lanes)[None, :]
    slots, real = fixes[:, None] + _FIXED + lane, inside[:, None] & (lane < C.slots)
    source = tl.load(slots + C.slots, real, other=-1.0).to(tl.int32)
    slot_dz = g[:, None] * tl.load(slots, real, other=0.0)
    own_dz = g * tl.load(fixes + 1, inside, other=0.0)
    tl.debug_barrier()  # these stores must land on the tile's
    store_rounded(out[:, None] + source, slot_dz, (source >= start) & (source < start + C.columns))
    store_rounded(out + label, own_dz, (label >= start) & (label < start + C.columns))


def saved_size(operands: Operands) -> int:
    rows, slots = operands[3].shape
    return reference.evidence_size(rows, slots) + rows * (_FIXED.value + 2 * slots) + config.HEADER


def _configure(input: Tensor, slots: int, options: Options) -> _Config:
    classes, lanes = input.shape[1], power_of_two(slots, 2)
    columns = min(power_of_two(classes, 16), _WIDEST)
    # A row's slots are compared pair by pair, in registers.
    rows = max(1, min(1024 // columns, 1024 // lanes**2))
    if runtime.INTERPRETED:
        rows = min(power_of_two(len(input)), 2**18 // max(columns, lanes**2))
    acc = tl.float64 if input.dtype is torch.float64 else tl.float32
    align = gcd(classes, input.stride(0), 16 // input.element_size())
    return _Config(acc, rows, columns, slots, lanes, align, options.softcap is not None)


class NoisyLoss(Plan):
    def __init__(self, operation: str, operands: Operands, options: Options) -> None:
        input = operands[0]
        n, classes = input.shape
        self.options = options
        C = _configure(input, operands[3].shape[1], options)
        self.wide, self.dtype = accumulator(input.dtype), options.out_dtype or input.dtype
        self.shape, self.size = tuple(result_shape(operation, input, options)), saved_size(operands)
        self.softcap, blocks = float(options.softcap or 1), ceil_div(n, C.rows)
        self.backwards: dict[tuple[Any, ...], Schedule] = {}

        self.forwards, self.reduced = Schedule(input.device), options.reduction != "none"
        sizes = n, classes, input.stride(0)
        rest = *sizes, options.ignore_index, float(options.z_loss), self.softcap, C
        self.forwards.add(
            noisy_losses, max(blocks, 1), "arrays saved divisor losses subtotals", *rest
        )
        if self.reduced:
            start, mean = self.forwards.reserve(2 * max(blocks, 1)), options.reduction == "mean"
            self.forwards.add(total, 1, "divisor subtotals result", start, blocks, int(mean))

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        result = operands[0].new_empty(self.shape, dtype=self.dtype)
        saved = result.new_empty(self.size, dtype=self.wide)
        outputs = (None, saved.new_empty(self.forwards.scratch)) if self.reduced else (result, None)
        buffers = _Buffers(_Arrays(*operands), saved, saved[-config.HEADER :], result, *outputs)
        self.forwards.run(buffers, operands)
        return result, saved

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        # Saved-tensor hooks may give back other strides than the forward pass had.
        x, grad_stride = operands[0], 0 if self.reduced else grad.stride(0)
        key = x.stride(0), grad.dtype, grad_stride
        schedule = self.backwards.get(key)
        if schedule is None:
            schedule, C = Schedule(x.device), _configure(x, operands[3].shape[1], self.options)
            tiles = ceil_div(len(x), C.rows) * ceil_div(x.shape[1], C.columns)
            rest = *x.shape, x.stride(0), grad_stride, self.softcap, C
            schedule.add(noisy_gradients, tiles, "arrays saved divisor result d_x", *rest)
            self.backwards[key] = schedule
        d_x = empty_gradient(x)
        buffers = _Buffers(_Arrays(*operands), saved, saved[-config.HEADER :], grad, d_x=d_x)
        schedule.run(buffers, (*operands, saved, grad))
        return d_x, None, None, None, None
