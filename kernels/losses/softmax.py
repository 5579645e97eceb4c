"""Cross-entropy, in one online sweep. The row's maximum `top` stays apart from the log-sum.

With e = exp(z − top), the gradient is dz = scale · e − m. Under a net the sweep also adds up
`pull` = A e and `push` = A m, as attention adds up its values, so c's gradient needs no more pass.
The top class has e = 1, which rounding to 16 bits leaves alone, so a confident row loses nothing.

    part    top, Σ e, Σ m (top − z) or the label's z, Σ m;  pull, push
    state   top, scale, level, the label's dz;  a class's loss is level + top − z
"""

# Tuples grow here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call, Rows, with_labels
from ..lanes import ends_early
from ..numerics import INF, exp, fma
from ..records import Closed, Fields, Part
from ..runtime import span
from ..targets import at_label, counted, read_mass, weigh
from ..tiles import (
    Span,
    Tile,
    add_pull,
    gap_to_label,
    label_logit,
    label_score,
    read_tile,
)


@triton.jit
def sweep(call: Call, rows: Rows, own: Span, earlier: Closed, C: tl.constexpr) -> Part:
    PULLS: tl.constexpr = C.net is not None and C.differentiable
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    top, total = own.top, zero
    masses = tl.full((C.tiles.rows, C.tiles.columns), 0, C.acc)
    scores = masses
    pull = tl.full((C.tiles.rows, C.net.lanes if PULLS else 1), 0, C.acc)
    push, plain_top, plain_total = pull, top, total
    # With plain labels, one loop serves the plain loss too.
    BOTH: tl.constexpr = C.plain is not None and not C.dense
    for start in span(own.first, own.last, C.tiles.columns, num_stages=C.tiles.stages):
        tile = read_tile(call, rows, own.held, start, C)
        higher = tl.maximum(top, tl.max(tile.z, 1))
        shrink, e = exp(top - higher), exp(tile.z - higher[:, None])
        total = fma(total, shrink, tl.sum(e, 1))
        if PULLS:
            pull = add_pull(pull * shrink[:, None], e, tile, C)
        if C.dense:
            mass = read_mass(call, rows, tile, C)
            scores += weigh(masses, (higher - top)[:, None]) + weigh(mass, higher[:, None] - tile.z)
            masses += mass
            if PULLS:
                push = add_pull(push, mass, tile, C)
        top = higher
        if BOTH:
            x = tile.x
            if ends_early(call, start, C):  # a branch spares all other tiles a select
                # Given a constant −inf, Triton would read x again in a second layout.
                real = tile.columns.index - call.logits < C.fixed  # the other way round, it spills
                x = tl.where(real[None, :], x, (top - INF)[:, None])
            higher = tl.maximum(plain_top, tl.max(x, 1))
            plain_total = fma(
                plain_total, exp(plain_top - higher), tl.sum(exp(x - higher[:, None]), 1)
            )
            plain_top = higher
    if C.dense:
        fields = top, total, tl.sum(scores, 1), tl.sum(masses, 1)
    else:
        if C.net is not None:  # read only now, the labels take no registers in the loop
            rows = with_labels(call, rows, C)
        picked, units = label_score(call, rows, own, C)
        fields = top, total, picked, zero
        if BOTH:
            fields += (plain_top, plain_total, label_logit(call, rows, own.leads, C)[0], zero)
        if PULLS:
            push = rows.weight[:, None] * units
    return Part(fields, (pull, push) if PULLS else ())


@triton.jit
def merge(call: Call, a: Part, b: Part, C: tl.constexpr) -> Part:
    top = tl.maximum(a.fields[0], b.fields[0])
    rise_a, rise_b = top - a.fields[0], top - b.fields[0]
    shrink_a, shrink_b = exp(-rise_a), exp(-rise_b)
    total = fma(shrink_a, a.fields[1], shrink_b * b.fields[1])
    scored = a.fields[2] + b.fields[2]
    if C.dense:
        scored += weigh(a.fields[3], rise_a) + weigh(b.fields[3], rise_b)
    vectors = a.vectors
    if len(a.vectors) > 0:
        pull = fma(shrink_a[:, None], a.vectors[0], shrink_b[:, None] * b.vectors[0])
        vectors = pull, a.vectors[1] + b.vectors[1]
    return Part((top, total, scored, a.fields[3] + b.fields[3]), vectors)


@triton.jit
def close(call: Call, rows: Rows, part: Part, earlier: Closed, C: tl.constexpr) -> Closed:
    top, total, scored, mass = part.fields
    log_total = tl.log(total)
    tau = top + log_total
    level = log_total + call.z_loss * tau * tau
    if not C.dense:
        mass = rows.weight
    scale = mass * (1 + 2 * call.z_loss * tau) / total
    if C.dense:
        loss, own = scored + mass * level, scale
    else:
        gap = gap_to_label(top, scored, total, 1.0, C)
        loss, own = mass * (gap + level), scale * exp(-gap) - mass
        if C.net is not None or C.record.plain < C.record.size:  # or beside a net
            own = tl.where(scored == -INF, 0.0, own)
    dc = scale
    if len(part.vectors) > 0:
        dc = fma(scale[:, None], part.vectors[0], -part.vectors[1])
    return Closed(loss, (top, scale, level, own), (), dc)


@triton.jit
def gradient(
    call: Call, rows: Rows, state: "Fields", g: tensor, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    e = exp(tile.z - state[0][:, None])
    if C.dense:
        dz = g[:, None] * fma(state[1][:, None], e, -mass)
    else:
        dz = tl.where(at_label(rows, tile), (g * state[3])[:, None], (g * state[1])[:, None] * e)
    return dz


@triton.jit
def prob(call: Call, state: "Fields", tile: Tile, C: tl.constexpr) -> tensor:
    """Without a target a row's mass is 1, so the scale is 1 / Σ e."""
    return state[1][:, None] * exp(tile.z - state[0][:, None])


@triton.jit
def log_prob(call: Call, state: "Fields", tile: Tile, C: tl.constexpr) -> tensor:
    return (tile.z - state[0][:, None]) - state[2][:, None]


@triton.jit
def class_loss(call: Call, state: "Fields", tile: Tile, mass: tensor, C: tl.constexpr) -> tensor:
    return counted(mass, (state[0][:, None] - tile.z) + state[2][:, None])
