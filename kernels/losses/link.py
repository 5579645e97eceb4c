"""The canonical link's parameters, as a = log w and s, and its normalising equation.

A link has few terms, so they are tuples: of scalars, of a number for each row, or of tiles.
"""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

from ..call import Call
from ..numerics import add_up, exp, fma, sigmoid

Terms = tuple[tensor, ...]

_NEWTON_STEPS = tl.constexpr(48)  # at most; as in the reference
_LEAST_RAW_RATE = tl.constexpr(-80.0)


@triton.jit
def read_terms(call: Call, C: tl.constexpr) -> "tuple[Terms, Terms]":
    """a and s."""
    STORED: tl.constexpr = C.terms - 1 if C.pinned else C.terms
    a, s = (), ()
    for k in tl.static_range(STORED):
        first, second = tl.load(call.ops.link + k), tl.load(call.ops.link + (STORED + k))
        if C.pinned:
            a += (first - tl.log(tl.full((), call.sizes.classes, C.acc)),)
            s += (sigmoid(tl.where(second < _LEAST_RAW_RATE, _LEAST_RAW_RATE, second)),)
        else:
            a += (tl.log(first),)
            s += (second,)
    if C.pinned:
        a += (tl.full((), 0, C.acc),)
        s += (tl.full((), 1, C.acc),)
    return a, s


@triton.jit
def largest(values: "Terms") -> tensor:
    top = values[0]
    for k in tl.static_range(1, len(values)):
        top = tl.maximum(top, values[k])
    return top


@triton.jit
def inner(s: "Terms", values: "Terms") -> tensor:
    total = s[0] * values[0]
    for k in tl.static_range(1, len(s)):
        total = fma(s[k], values[k], total)
    return total


@triton.jit
def shares(exponents: "Terms") -> "tuple[Terms, tensor]":
    """Their softmax, and their logsumexp."""
    top = largest(exponents)
    terms, total = (), tl.full(top.shape, 0, top.dtype)
    for k in tl.static_range(len(exponents)):
        terms += (exp(exponents[k] - top),)
        total += terms[k]
    inverse, share = 1 / total, ()
    for k in tl.static_range(len(exponents)):
        share += (terms[k] * inverse,)
    return share, top + tl.log(total)


@triton.jit
def root(a: "Terms", s: "Terms") -> tensor:
    """The τ at which logsumexp_k(a_k − s_k τ) = 0. Newton's steps rise to it, so it is safe."""
    # Convergence is quadratic: a step under this leaves an error under the dtype's precision.
    TOLERANCE: tl.constexpr = 1e-8 if a[0].dtype == tl.float64 else 1e-4
    tau, fastest = a[0] / s[0], largest(s)
    for k in tl.static_range(1, len(s)):
        tau = tl.maximum(tau, a[k] / s[k])
    moving = tl.full(tau.shape, 1, tl.int32)
    steps = 0
    while (tl.max(moving) > 0) & (steps < _NEWTON_STEPS):
        exponents = ()
        for k in tl.static_range(len(s)):
            exponents += (fma(-s[k], tau, a[k]),)
        share, excess = shares(exponents)
        # A row that has settled stays put, so that its result does not depend on its neighbours.
        moved = tl.where(moving > 0, tau + excess / inner(s, share), tau)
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
    ds = add_up(sums + C.terms + term, stored, summers, C.record.sums)
    if C.pinned:
        raw = tl.load(call.ops.link + STORED + term, stored, other=0.0)
        ds = tl.where(raw < _LEAST_RAW_RATE, 0.0, ds * (sigmoid(raw) * sigmoid(-raw)))
    else:
        da /= tl.load(call.ops.link + term, stored, other=1.0)
    tl.store(out + term, da, stored)
    tl.store(out + STORED + term, ds, stored)
