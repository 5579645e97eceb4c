"""Entmax: p = [1 + ε t]₊^(1/ε) with ε = α − 1 and t = z − top − τ. Nothing is sorted.

Newton's method on (Σ p)^ε − 1, which is convex in τ, rises to the root from τ = 0. Each step reads
the row again, so one program has the whole row. A class's loss is level − t with
level = (Σ p^α − 1) / α, a form that an error in τ changes only to second order.

    state   top, τ, 1 / Σ p, M, level, Σ m log_ε(m / M)
"""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import INF, expm1, log1p
from ..records import Closed, Parts, Record, add_field, field, no_maximum, store_fields
from ..runtime import span
from ..tiles import Call, Rows, Tile, at_label, counted, read_mass, read_tile, weigh

_NEWTON_STEPS = tl.constexpr(100)  # at most; only a bound on the loop


@triton.jit
def _deformed_exp(call: Call, t: tensor, C: tl.constexpr) -> tuple[tensor, tensor]:
    """p, and its slope p^(1 − ε)."""
    base = 1 + call.eps * t
    outside = base <= 0
    if C.variant == "exp":
        p = tl.exp(t)
        slope = p
    elif C.variant == "square":
        slope = tl.where(outside, 0.0, base)
        p = slope * slope
    elif C.variant == "linear":
        p, slope = tl.where(outside, 0.0, base), (base > 0).to(C.acc)
    else:
        p = tl.where(outside, 0.0, tl.exp(log1p(call.eps * t) * (1 / call.eps)))
        slope = tl.where(outside, 0.0, p / base)
    return p, slope


@triton.jit
def _deformed_log(call: Call, q: tensor, C: tl.constexpr) -> tensor:
    """The inverse of `_deformed_exp`. At q = 0 and ε = 0 it is 0, since it then multiplies q."""
    if C.variant == "exp":
        result = tl.where(q == 0, 0.0, tl.log(q))
    else:
        result = expm1(call.eps * tl.log(q)) / call.eps
    return result


@triton.jit
def _solve(
    call: Call, rows: Rows, last: tensor, top: tensor, C: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """τ, and Σ p and Σ p^α there."""
    TOLERANCE: tl.constexpr = 4e-16 if C.acc == tl.float64 else 2e-7
    zero = tl.full(top.shape, 0, C.acc)
    tau, total, power = zero, zero, zero
    moving = tl.full(top.shape, 1, tl.int32)
    steps = 0
    while tl.max(moving) > 0:
        total, power, slopes = zero, zero, zero
        for start in span(0, last, C.tiles.columns):
            t = (read_tile(call, rows, top, start, C).z - top[:, None]) - tau[:, None]
            p, slope = _deformed_exp(call, t, C)
            total += tl.sum(p, 1)
            slopes += tl.sum(slope, 1)
            power += tl.sum(weigh(p, 1 + call.eps * t), 1)
        moved = tau - _deformed_log(call, 1 / total, C) * total / slopes
        steps += 1
        moves = rows.live & (total - 1 > TOLERANCE) & (moved > tau) & (steps < _NEWTON_STEPS)
        tau = tl.where(moves, moved, tau)
        moving = moves.to(tl.int32)
    return tau, total, power


@triton.jit
def sweep(
    call: Call,
    rows: Rows,
    first: tensor,
    last: tensor,
    earlier: Record,
    out: Record,
    C: tl.constexpr,
) -> None:
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    top, picked, entropy = no_maximum(zero), zero, zero
    total_mass = zero if C.dense else rows.weight
    for start in span(0, last, C.tiles.columns):
        tile = read_tile(call, rows, zero, start, C)
        top = tl.maximum(top, tl.max(tile.z, 1))
        if C.dense:
            total_mass += tl.sum(read_mass(call, rows, tile, C), 1)
        else:
            picked += tl.sum(tl.where(at_label(rows, tile), tile.z, 0.0), 1)

    tau, total, power = _solve(call, rows, last, top, C)
    # A wholly masked row has no probabilities, and shows it as NaN.
    level = tl.where(total == 0, INF - INF, power - 1) / (1 + call.eps)
    if C.dense:
        loss = total_mass * level
        for start in span(0, last, C.tiles.columns):
            again = read_tile(call, rows, zero, start, C)
            mass = read_mass(call, rows, again, C)
            loss += tl.sum(weigh(mass, (top[:, None] - again.z) + tau[:, None]), 1)
            entropy += tl.sum(weigh(mass, _deformed_log(call, mass / total_mass[:, None], C)), 1)
        loss += entropy / (1 + call.eps)
    else:
        loss = total_mass * (level + ((top - picked) + tau))
    store_fields(out, 0, (top, tau, 1 / total, total_mass, level, entropy, loss))


@triton.jit
def close(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    fields = ()
    for k in tl.static_range(6):
        fields += (field(parts.first, k),)
    return Closed(field(parts.first, 6), fields, (rows.weight, rows.weight), rows.weight)


@triton.jit
def _shifted(state: Record, tile: Tile) -> tensor:
    return (tile.z - field(state, 0)[:, None]) - field(state, 1)[:, None]


@triton.jit
def value(call: Call, state: Record, tile: Tile, C: tl.constexpr) -> tensor:
    # τ is only as fine as its dtype, which a wide support feels: dividing by Σ p makes up for it.
    return _deformed_exp(call, _shifted(state, tile), C)[0] * field(state, 2)[:, None]


@triton.jit
def gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    if not C.dense:
        mass = tl.where(at_label(rows, tile), rows.weight[:, None], 0.0)
    return field(state, 3)[:, None] * value(call, state, tile, C) - mass


@triton.jit
def class_loss(call: Call, state: Record, tile: Tile, mass: tensor, C: tl.constexpr) -> tensor:
    total_mass = field(state, 3)[:, None]
    divisor = tl.where(total_mass == 0, 1.0, total_mass)
    own = _deformed_log(call, mass / divisor, C)
    if C.variant == "exp":
        own = tl.where(mass == 0, -1.0, own)  # finite, as in the reference
    shared = call.eps / (1 + call.eps) * field(state, 5)[:, None] / divisor
    slope = tl.where(total_mass == 0, _deformed_log(call, mass, C) / (1 + call.eps), own - shared)
    return counted(mass, field(state, 4)[:, None] - _shifted(state, tile) + slope)


@triton.jit
def sweep_map(
    call: Call,
    rows: Rows,
    first: tensor,
    last: tensor,
    earlier: Record,
    out: Record,
    C: tl.constexpr,
) -> None:
    """The map's Jacobian is diag(ψ) − ψψᵀ / Σ ψ for the slopes ψ. Leaves Σ ψ m and Σ ψ."""
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    weighted, total = zero, zero
    for start in span(first, last, C.tiles.columns):
        tile = read_tile(call, rows, zero, start, C)
        slope = _deformed_exp(call, _shifted(earlier, tile), C)[1]
        weighted += tl.sum(weigh(slope, read_mass(call, rows, tile, C)), 1)
        total += tl.sum(slope, 1)
    store_fields(out, 0, (weighted, total))


@triton.jit
def close_map(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    mean = add_field(parts, 0) / add_field(parts, 1)
    return Closed(mean, (field(earlier, 0), field(earlier, 1), mean), (mean, mean), mean)


@triton.jit
def map_gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    slope = _deformed_exp(call, _shifted(state, tile), C)[1]
    return weigh(slope, field(state, 2)[:, None] - mass)
