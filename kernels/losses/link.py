"""The canonical link's parameters, as a = log w and s, and its normalising equation."""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

from ..numerics import INF, add_up, sigmoid
from ..tiles import Call

_NEWTON_STEPS = tl.constexpr(48)  # at most; as in the reference


@triton.jit
def read_terms(call: Call, term: tensor, C: tl.constexpr) -> tuple[tensor, tensor]:
    """a and s of some terms. A padding term has no weight."""
    STORED: tl.constexpr = C.terms - 1 if C.pinned else C.terms
    stored = term < STORED
    a = tl.load(call.ops.link + term, stored, other=1.0)
    s = tl.load(call.ops.link + STORED + term, stored, other=1.0)
    if C.pinned:
        a = tl.where(stored, a - tl.log(tl.full((), call.ops.classes, C.acc)), 0.0)
        s = tl.where(stored, sigmoid(s), 1.0)
    else:
        a = tl.log(a)
    return tl.where(term < C.terms, a, -INF), s


@triton.jit
def term_lanes(call: Call, C: tl.constexpr) -> tuple[tensor, tensor]:
    """a and s as (1, terms) tiles, for work on per-row vectors."""
    return read_terms(call, tl.arange(0, C.record.term_lanes)[None, :], C)


@triton.jit
def term_scalars(call: Call, C: tl.constexpr) -> tuple[tuple[tensor, ...], tuple[tensor, ...]]:
    """a and s as tuples of scalars, for work on tiles of logits."""
    TERMS: tl.constexpr = C.terms
    a, s = (), ()
    for k in tl.static_range(TERMS):
        one_a, one_s = read_terms(call, tl.full((), k, tl.int32), C)
        a += (one_a,)
        s += (one_s,)
    return a, s


@triton.jit
def shares(exponents: tensor) -> tuple[tensor, tensor]:
    """The softmax and the logsumexp of each row."""
    top = tl.max(exponents, 1)
    e = tl.exp(exponents - top[:, None])
    total = tl.sum(e, 1)
    return e / total[:, None], top + tl.log(total)


@triton.jit
def root(a: tensor, s: tensor) -> tensor:
    """The τ at which logsumexp_k(a_k − s_k τ) = 0. Newton's steps rise to it, so it is safe."""
    # Convergence is quadratic: a step under this leaves an error under the dtype's precision.
    TOLERANCE: tl.constexpr = 1e-8 if a.dtype == tl.float64 else 1e-4
    tau, fastest = tl.max(a / s, 1), tl.max(s, 1)
    moving = tl.full(tau.shape, 1, tl.int32)
    steps = 0
    while (tl.max(moving) > 0) & (steps < _NEWTON_STEPS):
        share, excess = shares(a - s * tau[:, None])
        step = excess / tl.sum(share * s, 1)
        # A row that has settled stays put, so that its result does not depend on its neighbours.
        moved = tl.where(moving > 0, tau + step, tau)
        moving = ((moved - tau) * fastest > TOLERANCE).to(tl.int32)
        tau = moved
        steps += 1
    return tau


@triton.jit
def store_link_gradient(
    call: Call, sums: tensor, summers: tensor, out: tensor, C: tl.constexpr
) -> None:
    STORED: tl.constexpr = C.terms - 1 if C.pinned else C.terms
    term = tl.arange(0, C.record.term_lanes)
    stored = term < STORED
    da = add_up(sums + term, stored, summers, C.record.sums)
    ds = add_up(sums + C.record.term_lanes + term, stored, summers, C.record.sums)
    if C.pinned:
        raw = tl.load(call.ops.link + STORED + term, stored, other=0.0)
        ds *= sigmoid(raw) * sigmoid(-raw)
    else:
        da /= tl.load(call.ops.link + term, stored, other=1.0)
    tl.store(out + term, da, stored)
    tl.store(out + STORED + term, ds, stored)
