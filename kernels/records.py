"""Per-row records, which carry results from one launch to the next. See `config.RecordLayout`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from . import config
from .numerics import INF, add_up, finite_below
from .runtime import span
from .tiles import Rows

_FIELDS = tl.constexpr(config.FIELDS)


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
def store_closed(record: Record, closed: Closed, C: tl.constexpr) -> None:
    store_fields(record, 0, closed.fields)
    spare = tl.arange(0, _FIELDS)[None, :]
    unused = record.inside[:, None] & (spare >= len(closed.fields))
    tl.store(record.pointer[:, None] + spare, 0.0, unused)
    if C.terms > 0:
        store_vector(record, C.record.terms, closed.terms[0])
        store_vector(record, C.record.terms + C.record.term_lanes, closed.terms[1])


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
