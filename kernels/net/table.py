"""The map from the net's raw scalars to its table of effective parameters.

With a_j and g_j the quadratic coefficient and the gain of block j:

    before, after   the product of the a's of the blocks before, or after, the unit's own
    alpha           the product of all a's
    linear          g_j times the a's after block j: the factor of its raw ℓ in b
    ratio           at (k, i), the a's strictly between the units' blocks; 0 unless k's is earlier
    linear_ratio    the same from block j to unit i, times g_j

`mean`, `linear_mean`, `mix` = ratio ⊙ A Aᵀ and `linear_mix` = linear_ratio ⊙ ℓ Aᵀ need sums over
the classes, so `small.small_forward` fills them in.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from legendretron_fast._core import net_layout

from .. import config
from ..numerics import softplus
from ..runtime import span

CHUNK = tl.constexpr(config.CHUNK)
SCALE_FLOOR = tl.constexpr(net_layout.SCALE_FLOOR)
# Softplus is about to underflow here, and its logarithm's slope has long been 1.
LEAST_RAW = tl.constexpr(-80.0)


class Place(NamedTuple):
    """Where units stand in the net."""

    block: tensor
    start: tensor  # of the block's raw scalars
    real: tensor  # not padding
    last: tensor  # in the block's last layer
    linked: tensor  # reads the layer below
    slot: tensor  # among the block's linked units


@triton.jit
def locate(unit: tensor, NET: tl.constexpr) -> Place:
    block, real = unit // NET.block_units, unit < NET.units
    layer, position = unit % NET.block_units // NET.width, unit % NET.width
    last = real & (layer == NET.depth - 1)
    linked = real & (layer > 0) & (position < NET.width // 2)
    slot = (layer - 1) * (NET.width // 2) + position
    return Place(block, block * NET.raw.size, real, last, linked, slot)


@triton.jit
def locate_links(reader: tensor, NET: tl.constexpr) -> tuple[tensor, tensor]:
    """Offsets of the raw weights with which `reader` units read each unit, and which exist."""
    place, unit = locate(reader, NET), tl.arange(0, NET.lanes)[None, :]
    start = place.start + NET.raw.link_weight + place.slot * NET.width
    exists = place.linked[:, None] & (unit // NET.width == (reader // NET.width - 1)[:, None])
    return start[:, None] + unit % NET.width, exists


@triton.jit
def _gain(start: tensor, real: tensor) -> tensor:
    scale = tl.exp(tl.load(start + 2, real, other=0.0)) + SCALE_FLOOR
    return softplus(tl.load(start + 1, real, other=0.0)) * scale


@triton.jit
def _log_product(log_a: tensor, count: tensor) -> tensor:
    """The logarithm of the product of the first `count` a's."""
    earlier = tl.arange(0, log_a.shape[0])[None, :] < count[:, None]
    return tl.sum(tl.where(earlier, log_a[None, :], 0.0), 1)


@triton.jit
def build_table(scalars: tensor, table: tensor, NET: tl.constexpr) -> None:
    unit, block = tl.arange(0, NET.lanes), tl.arange(0, NET.block_lanes)
    place, real_block = locate(unit, NET), block < NET.blocks
    own = scalars + place.start
    linked = own + place.slot

    log_scale = tl.load(linked + NET.raw.log_scale, place.linked, other=0.0)
    scale = tl.where(place.linked, tl.exp(log_scale) + SCALE_FLOOR, place.real.to(log_scale.dtype))
    bias = tl.load(own + NET.raw.bias + unit % NET.block_units, place.real, other=0.0)
    bias += tl.load(linked + NET.raw.link_bias, place.linked, other=0.0) / NET.width
    bias += tl.load(linked + NET.raw.shift, place.linked, other=0.0)
    out_weight = tl.load(own + NET.raw.out_weight + unit % NET.width, place.last, other=0.0)
    omega = _gain(own, place.last) * softplus(out_weight) / NET.width
    tl.store(table + NET.table.scale + unit, scale)
    tl.store(table + NET.table.bias + unit, bias)
    tl.store(table + NET.table.omega + unit, tl.where(place.last, omega, 0.0))

    heads = scalars + block * NET.raw.size
    quadratic = tl.load(heads, real_block, other=0.0)
    quadratic = tl.maximum(quadratic, LEAST_RAW, propagate_nan=tl.PropagateNan.ALL)
    log_a = tl.where(real_block & NET.learn_scale, tl.log(softplus(quadratic)), 0.0)
    log_alpha, enter = tl.sum(log_a), _log_product(log_a, place.block)
    leave = _log_product(log_a, block + 1)
    gain = tl.where(real_block, _gain(heads, real_block), 0.0)
    after = log_alpha - _log_product(log_a, place.block + 1)
    tl.store(table + NET.table.before + unit, tl.exp(enter))
    tl.store(table + NET.table.after + unit, tl.exp(after))
    tl.store(table + NET.table.alpha + block, tl.exp(log_alpha))
    tl.store(table + NET.table.linear + block, gain * tl.exp(log_alpha - leave))
    later = place.real[None, :] & (place.block[None, :] > block[:, None])
    ratio = tl.where(later, gain[:, None] * tl.exp(enter[None, :] - leave[:, None]), 0.0)
    tl.store(table + NET.table.linear_ratio + block[:, None] * NET.lanes + unit[None, :], ratio)

    for first in span(0, NET.lanes, CHUNK, num_stages=1):
        some = first + tl.arange(0, CHUNK)
        entry = table + some[:, None] * NET.lanes + unit[None, :]
        offset, exists = locate_links(some, NET)
        link = softplus(tl.load(scalars + offset, exists, other=0.0)) / NET.width
        tl.store(entry + NET.table.link, tl.where(exists, link, 0.0))
        source = some // NET.block_units
        between = enter[None, :] - _log_product(log_a, source + 1)[:, None]
        reached = place.real[None, :] & (place.block[None, :] > source[:, None])
        tl.store(entry + NET.table.ratio, tl.where(reached, tl.exp(between), 0.0))
        if NET.blocks == 1:
            tl.store(entry + NET.table.mix, 0.0)
