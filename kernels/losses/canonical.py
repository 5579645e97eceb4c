"""The canonical link: p = φ(t), φ(t) = Σ_k exp(a_k + s_k t), t = z − top − τ.

One online sweep finds each term's moments, and from them τ, Q_k = Σ_i exp(a_k + s_k t_i) and U_k,
the same sum weighted by t_i. The target enters through r_ki, term k's share of φ(t_i):
ρ_k = Σ_i m_i r_ki, and ν_k is weighted by t_i again. A hard label gives them at once. Spread mass,
or a net, takes a second sweep. With D = Σ s_k Q_k and J = Σ s_k ρ_k + 2 M z_loss (top + τ):

    likelihood      dz = (J / D) φ' − m φ' / φ      da = J Q / D − ρ      ds = J U / D − ν
    Fenchel-Young   dz = M (φ + lean · φ') − m      lean = 2 z_loss (top + τ) / D

The link takes the likelihood's gradient under both. A masked class's mass moves nothing.

    state   top, τ, lean, scale (J / D or M), the label's own gradient, level;  Q and U at first
"""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import INF, finite_below
from ..records import (
    Closed,
    Parts,
    Record,
    add_field,
    add_vector,
    field,
    highest,
    no_maximum,
    part,
    store_fields,
    store_vector,
    vector,
)
from ..runtime import span
from ..tiles import (
    Call,
    Rows,
    Tile,
    at_label,
    counted,
    project_back,
    read_coefficients,
    read_mass,
    read_tile,
    weigh,
)
from .link import root, shares, term_lanes, term_scalars

Terms = tuple[tensor, ...]


@triton.jit
def sweep_moments(
    call: Call,
    rows: Rows,
    first: tensor,
    last: tensor,
    earlier: Record,
    out: Record,
    C: tl.constexpr,
) -> None:
    """Leaves top and the label's z, then Σ e and Σ e (z − top) for e = exp(s_k (z − top))."""
    _a, s = term_scalars(call, C)
    c = read_coefficients(call, rows, C)
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    top, picked = no_maximum(zero), zero
    sums, moments = (zero,) * len(s), (zero,) * len(s)
    for start in span(first, last, C.tiles.columns):
        tile = read_tile(call, rows, c, start, C)
        higher = tl.maximum(top, tl.max(tile.z, 1))
        drop, t = finite_below(top - higher), finite_below(tile.z - higher[:, None])
        new_sums, new_moments = (), ()
        for k in tl.static_range(len(s)):
            shrink, e = tl.exp(s[k] * drop), tl.where(tile.open, tl.exp(s[k] * t), 0.0)
            kept, moment = sums[k] * shrink, moments[k]
            if C.differentiable:
                moment = moment * shrink + kept * drop + tl.sum(e * t, 1)
            new_sums += (kept + tl.sum(e, 1),)
            new_moments += (moment,)
        top, sums, moments = higher, new_sums, new_moments
        if C.target == "labels":
            picked += tl.sum(tl.where(at_label(rows, tile), tile.z, 0.0), 1)
    store_fields(out, 0, (top, picked))
    store_fields(out, C.record.terms, sums)
    store_fields(out, C.record.terms + C.record.term_lanes, moments)


@triton.jit
def close_root(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    LANES: tl.constexpr = C.record.term_lanes
    a, s = term_lanes(call, C)
    real = (tl.arange(0, LANES) < C.terms)[None, :] & rows.inside[:, None]
    top = highest(parts)
    sums = tl.full(real.shape, 0, C.acc)
    moments = sums
    for index in span(0, parts.count, loop_unroll_factor=4):
        record = part(parts, index)
        drop = finite_below(field(record, 0) - top)[:, None]
        shrink = tl.exp(s * drop)
        kept = shrink * vector(record, C.record.terms, LANES)
        moments += shrink * vector(record, C.record.terms + LANES, LANES) + kept * drop
        sums += kept
    a += tl.log(tl.where(real, sums, 1.0))
    tau = root(a, s)
    Q = tl.exp(a - s * tau[:, None])
    U = tl.where(real, Q * (moments / sums - tau[:, None]), 0.0)
    lean = 2 * call.z_loss * (top + tau) / tl.sum(s * Q, 1)
    return Closed(tau, (top, tau, lean), (Q, U), tau)


@triton.jit
def _settle(
    call: Call,
    solved: Closed,
    mass: tensor,
    scored: tensor,
    rho: tensor,
    nu: tensor,
    C: tl.constexpr,
) -> Closed:
    """The loss and the state. `scored` is Σ m (ℓ − level), and `mass` is M."""
    top, tau, lean = solved.fields
    Q, U = solved.terms
    a, s = term_lanes(call, C)
    level = call.z_loss * (top + tau) * (top + tau)
    own = tl.sum(s * rho, 1)
    scale = own / tl.sum(s * Q, 1) + mass * lean
    d_link = scale[:, None] * Q - rho, scale[:, None] * U - nu
    if C.variant == "fenchel_young":
        certain = -root(a, s)  # the t at which φ = 1
        level += tl.sum((Q - tl.exp(a + s * certain[:, None])) / s, 1) + certain
        scale, own = mass, mass
    return Closed(scored + mass * level, (top, tau, lean, scale, own, level), d_link, tau)


@triton.jit
def close_label(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    solved = close_root(call, rows, parts, earlier, C)
    a, s = term_lanes(call, C)
    picked = add_field(parts, 1)
    masked = picked == -INF
    t = tl.where(masked, 0.0, (picked - solved.fields[0]) - solved.fields[1])
    share, log_phi = shares(a + finite_below(s * t[:, None]))
    scored = rows.weight * tl.where(masked, INF, -t if C.variant == "fenchel_young" else -log_phi)
    mass = tl.where(masked, 0.0, rows.weight)
    rho = mass[:, None] * share
    return _settle(call, solved, mass, scored, rho, rho * t[:, None], C)


@triton.jit
def _shifted(state: Record, tile: Tile) -> tensor:
    """t, and 0 where the tile is not open."""
    t = (tile.unmasked - field(state, 0)[:, None]) - field(state, 1)[:, None]
    return tl.where(tile.open, t, 0.0)


@triton.jit
def _mixture(t: tensor, a: "Terms", s: "Terms") -> tuple[tensor, "Terms", tensor]:
    """log φ, each term's share r_k, and φ' / φ. They hold where φ itself underflows."""
    exponents = ()
    for k in tl.static_range(len(s)):
        exponents += (finite_below(a[k] + s[k] * t),)
    top = exponents[0]
    for k in tl.static_range(1, len(s)):
        top = tl.maximum(top, exponents[k])
    terms, total = (), tl.full(t.shape, 0, t.dtype)
    for k in tl.static_range(len(s)):
        terms += (tl.exp(exponents[k] - top),)
        total += terms[k]
    inverse, r, rate = 1 / total, (), tl.full(t.shape, 0, t.dtype)
    for k in tl.static_range(len(s)):
        r += (terms[k] * inverse,)
        rate += s[k] * r[k]
    return top + tl.log(total), r, rate


@triton.jit
def _spread(
    state: Record, tile: Tile, t: tensor, a: "Terms", s: "Terms", C: tl.constexpr
) -> tensor:
    """What the state's scale multiplies in dz: φ', or φ + lean · φ'."""
    total, lean = tl.full(t.shape, 0, C.acc), field(state, 2)[:, None]
    for k in tl.static_range(len(s)):
        factor = 1 + lean * s[k] if C.variant == "fenchel_young" else s[k]
        total += factor * tl.exp(a[k] + s[k] * t)
    return tl.where(tile.open, total, 0.0)


@triton.jit
def sweep_mass(
    call: Call,
    rows: Rows,
    first: tensor,
    last: tensor,
    earlier: Record,
    out: Record,
    C: tl.constexpr,
) -> None:
    """Leaves M and Σ m (ℓ − level), then ρ and ν, then A times each of the two parts of dz."""
    a, s = term_scalars(call, C)
    c = read_coefficients(call, rows, C)
    zero = tl.full((C.tiles.rows,), 0, C.acc)
    total_mass, scored = zero, zero
    rho, nu = (zero,) * len(s), (zero,) * len(s)
    pull, push = tl.full(c.shape, 0, C.acc), tl.full(c.shape, 0, C.acc)
    for start in span(first, last, C.tiles.columns):
        tile = read_tile(call, rows, c, start, C)
        t, mass = _shifted(earlier, tile), read_mass(call, rows, tile, C)
        log_phi, r, rate = _mixture(t, a, s)
        loss = -t if C.variant == "fenchel_young" else -log_phi
        scored += tl.sum(weigh(mass, tl.where(tile.open, loss, INF)), 1)
        mass = tl.where(tile.open, mass, 0.0)
        total_mass += tl.sum(mass, 1)
        if C.differentiable:
            new_rho, new_nu = (), ()
            for k in tl.static_range(len(s)):
                new_rho += (rho[k] + tl.sum(mass * r[k], 1),)
                new_nu += (nu[k] + tl.sum(mass * r[k] * t, 1),)
            rho, nu = new_rho, new_nu
            if C.net is not None:
                pull += project_back(_spread(earlier, tile, t, a, s, C), tile, C)
                push += project_back(mass if C.variant == "fenchel_young" else mass * rate, tile, C)
    store_fields(out, 0, (total_mass, scored))
    store_fields(out, C.record.terms, rho)
    store_fields(out, C.record.terms + C.record.term_lanes, nu)
    if C.net is not None:
        store_vector(out, C.record.units, pull)
        store_vector(out, C.record.units + C.net.lanes, push)


@triton.jit
def close_mass(call: Call, rows: Rows, parts: Parts, earlier: Record, C: tl.constexpr) -> Closed:
    LANES: tl.constexpr = C.record.term_lanes
    START: tl.constexpr = C.record.terms
    fields = field(earlier, 0), field(earlier, 1), field(earlier, 2)
    moments = vector(earlier, START, LANES), vector(earlier, START + LANES, LANES)
    real = (tl.arange(0, LANES) < C.terms)[None, :]
    rho = tl.where(real, add_vector(parts, START, LANES), 0.0)
    nu = tl.where(real, add_vector(parts, START + LANES, LANES), 0.0)
    solved = Closed(fields[1], fields, moments, fields[1])
    closed = _settle(call, solved, add_field(parts, 0), add_field(parts, 1), rho, nu, C)
    if C.net is not None:
        dc = closed.fields[3][:, None] * add_vector(parts, C.record.units, C.net.lanes)
        dc -= add_vector(parts, C.record.units + C.net.lanes, C.net.lanes)
        closed = Closed(closed.loss, closed.fields, closed.terms, dc)
    return closed


@triton.jit
def gradient(
    call: Call, rows: Rows, state: Record, tile: Tile, mass: tensor, C: tl.constexpr
) -> tensor:
    a, s = term_scalars(call, C)
    t = _shifted(state, tile)
    if not C.dense:
        own = tl.where(at_label(rows, tile), field(state, 4)[:, None], 0.0)
    elif C.variant == "fenchel_young":
        own = tl.where(tile.open, mass, 0.0)
    else:
        own = tl.where(tile.open, mass * _mixture(t, a, s)[2], 0.0)
    return field(state, 3)[:, None] * _spread(state, tile, t, a, s, C) - own


@triton.jit
def value(call: Call, state: Record, tile: Tile, C: tl.constexpr) -> tensor:
    a, s = term_scalars(call, C)
    return tl.where(tile.open, _mixture(_shifted(state, tile), a, s)[0], -INF)


@triton.jit
def class_loss(call: Call, state: Record, tile: Tile, mass: tensor, C: tl.constexpr) -> tensor:
    if C.variant == "fenchel_young":
        score = tl.where(tile.open, _shifted(state, tile), -INF)
    else:
        score = value(call, state, tile, C)
    return counted(mass, field(state, 5)[:, None] - score)
