"""The gradient of the net's raw scalars.

Every effective parameter but the biases is a product of positive factors, so the chain rule is
simplest in logarithms: a `log_` variable here is the loss's derivative in one.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call
from ..numerics import add_up, sigmoid, softplus
from ..records import Subtotals
from ..runtime import span
from .gradients import add_traces, unit_sums
from .table import CHUNK, LEAST_RAW, SCALE_FLOOR, locate, locate_links


@triton.jit
def _through_softplus(
    raw: tensor, out: tensor, offset: tensor, log_gradient: tensor, mask: tensor
) -> None:
    value = tl.maximum(tl.load(raw + offset, mask, other=0.0), LEAST_RAW)
    tl.store(out + offset, log_gradient * sigmoid(value) / softplus(value), mask)


@triton.jit
def _through_scale(
    raw: tensor, out: tensor, offset: tensor, log_gradient: tensor, mask: tensor
) -> None:
    value = tl.exp(tl.load(raw + offset, mask, other=0.0))
    tl.store(out + offset, log_gradient * value / (value + SCALE_FLOOR), mask)


@triton.jit
def store_scalars_gradient(
    call: Call, partial: Subtotals, summers: tensor, traces: tensor, out: tensor, C: tl.constexpr
) -> None:
    NET: tl.constexpr = C.net
    raw, table = call.ops.scalars, call.table
    unit, block = tl.arange(0, NET.lanes), tl.arange(0, NET.block_lanes)
    place = locate(unit, NET)
    linked = place.start + place.slot

    d_bias = unit_sums(partial.sums, summers, 0, unit, C)
    tl.store(out + place.start + NET.raw.bias + unit % NET.block_units, d_bias, place.real)
    tl.store(out + linked + NET.raw.link_bias, d_bias / NET.width, place.linked)
    tl.store(out + linked + NET.raw.shift, d_bias, place.linked)

    # In the last layer d is proportional to ω. Everywhere, d and t are to the unit's scale.
    log_d = unit_sums(partial.sums, summers, 1, unit, C)
    log_t = unit_sums(partial.sums, summers, 2, unit, C) / tl.load(table + NET.table.scale + unit)
    _through_scale(raw, out, linked + NET.raw.log_scale, log_d + log_t, place.linked)
    out_weight = place.start + NET.raw.out_weight + unit % NET.width
    _through_softplus(raw, out, out_weight, log_d, place.last)

    # A block's gain multiplies its ω, and its ℓ on the way to z and to the later blocks.
    own = place.last[None, :] & (place.block[None, :] == block[:, None])
    mixed = tl.load(table + NET.table.linear_mix + block[:, None] * NET.lanes + unit[None, :])
    log_gain = tl.sum(tl.where(own, log_d[None, :], 0.0) + mixed * d_bias[None, :], 1)
    along_linear = add_traces(partial.traces + NET.lanes, traces, NET.block_lanes, NET)
    log_gain += tl.load(table + NET.table.linear + block) * along_linear
    head, real = block * NET.raw.size, block < NET.blocks
    _through_softplus(raw, out, head + 1, log_gain, real)
    _through_scale(raw, out, head + 2, log_gain, real)

    if NET.learn_scale:
        # Scaling a_j and the gains from block j on is the same as scaling z and every later q.
        log_q = unit_sums(partial.sums, summers, 3, unit, C)
        log_a = tl.sum(tl.where(place.block[None, :] > block[:, None], log_q[None, :], 0.0), 1)
        log_a += add_traces(partial.traces + (NET.lanes + NET.block_lanes), traces, 1, NET)
        log_a -= tl.sum(tl.where(block[None, :] >= block[:, None], log_gain[None, :], 0.0), 1)
        _through_softplus(raw, out, head, log_a, real)
    else:
        tl.store(out + head, 0.0, real)

    for first in span(0, NET.lanes, CHUNK):
        some = first + tl.arange(0, CHUNK)
        offset, exists = locate_links(some, NET)
        entry = partial.sums + some[:, None] * NET.lanes + unit[None, :]
        slope = sigmoid(tl.load(raw + offset, exists, other=0.0)) / NET.width
        tl.store(out + offset, add_up(entry, exists, summers, C.record.sums) * slope, exists)
