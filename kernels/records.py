"""Per-row records, which carry results from one launch to the next. See `config.RecordLayout`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from . import config
from .numerics import INF, add_up, finite_below
from .runtime import span
from .tiles import Call, Rows, read_rows

_OWN_FIELDS = tl.constexpr(config.FIELDS - 2)  # of a state; the last two describe the row
_IGNORED, _BAD = tl.constexpr(-2), tl.constexpr(-3)  # in place of the label's column


class Record(NamedTuple):
    pointer: tensor  # to each row's record
    inside: tensor


class Parts(NamedTuple):
    """The records that the class splits of all shards left for some rows."""

    first: Record
    count: tensor
    stride: tensor


class Closed(NamedTuple):
    """What a loss makes of a row's parts, for an upstream gradient of 1.

    A loss without a link, or without a net, gives any tensor for what it lacks.
    """

    loss: tensor
    fields: tuple[tensor, ...]  # for its own later use
    terms: tuple[tensor, tensor]  # in the end, the gradients of log w and s
    dc: tensor


class Outputs(NamedTuple):
    """What the backward kernel writes. Whatever no gradient needs is None."""

    x: Any
    target: Any
    shares: Any  # (groups, R + 1, logits): each row group's part of ∂A and ∂b
    traces: Any  # each tile program's sums over its classes
    sums: Any  # each summing program's sums over its rows


@triton.jit
def records_of(buffer: tensor, rows: Rows, C: tl.constexpr) -> Record:
    return Record(buffer + rows.index * C.record.size, rows.inside)


@triton.jit
def field(record: Record, INDEX: tl.constexpr) -> tensor:
    return tl.load(record.pointer + INDEX, record.inside, other=0.0)


@triton.jit
def vector(record: Record, START: tl.constexpr, LANES: tl.constexpr) -> tensor:
    pointer = record.pointer[:, None] + (START + tl.arange(0, LANES))[None, :]
    return tl.load(pointer, record.inside[:, None], other=0.0)


@triton.jit
def store_fields(record: Record, START: tl.constexpr, values: "tuple[tensor, ...]") -> None:
    for k in tl.static_range(len(values)):
        tl.store(record.pointer + (START + k), values[k], record.inside)


@triton.jit
def store_vector(record: Record, START: tl.constexpr, values: tensor) -> None:
    pointer = record.pointer[:, None] + (START + tl.arange(0, values.shape[1]))[None, :]
    tl.store(pointer, values, record.inside[:, None])


@triton.jit
def store_state(record: Record, rows: Rows, closed: Closed, C: tl.constexpr) -> None:
    store_fields(record, 0, closed.fields)
    for spare in tl.static_range(len(closed.fields), _OWN_FIELDS):
        tl.store(record.pointer + spare, 0.0, record.inside)
    label = tl.where(rows.bad, _BAD, tl.where(rows.live, tl.maximum(rows.label, -1), _IGNORED))
    store_fields(record, _OWN_FIELDS, (label.to(C.acc), rows.weight))
    if C.terms > 0:
        store_vector(record, C.record.terms, closed.terms[0])
        store_vector(record, C.record.terms + C.record.term_lanes, closed.terms[1])


@triton.jit
def recall_rows(
    call: Call, state: tensor, block: tensor, SIZE: tl.constexpr, C: tl.constexpr
) -> Rows:
    """`read_rows` from the state. Decoding labels anew would slow a walk down the columns."""
    if C.target == "labels":
        index = tl.full((), block, tl.int64) * SIZE + tl.arange(0, SIZE)
        record = Record(state + index * C.record.size, index < call.n)
        label, weight = field(record, _OWN_FIELDS).to(tl.int32), field(record, _OWN_FIELDS + 1)
        live = record.inside & (label != _IGNORED)
        rows = Rows(index, record.inside, live, label == _BAD, label, weight)
    else:
        rows = read_rows(call, block, SIZE, C)
    return rows


@triton.jit
def part(parts: Parts, index: tensor) -> Record:
    return Record(parts.first.pointer + index * parts.stride, parts.first.inside)


@triton.jit
def add_field(parts: Parts, INDEX: tl.constexpr) -> tensor:
    return add_up(parts.first.pointer + INDEX, parts.first.inside, parts.count, parts.stride)


@triton.jit
def add_vector(parts: Parts, START: tl.constexpr, LANES: tl.constexpr) -> tensor:
    pointer = parts.first.pointer[:, None] + (START + tl.arange(0, LANES))[None, :]
    return add_up(pointer, parts.first.inside[:, None], parts.count, parts.stride)


@triton.jit
def no_maximum(like: tensor) -> tensor:
    """Where a running maximum starts. It is finite, so a wholly masked tile makes no NaN."""
    return finite_below(tl.full(like.shape, -INF, like.dtype))


@triton.jit
def highest(parts: Parts) -> tensor:
    """The row's maximum, from each part's own in field 0."""
    top = field(parts.first, 0)
    for index in span(1, parts.count, loop_unroll_factor=8):
        top = tl.maximum(top, field(part(parts, index), 0))
    return top
