"""The forward kernel for rows that fit one tile, without a net."""

import triton
import triton.language as tl
from triton.language import tensor

from .backward import logits_gradient, store_gradient
from .call import Call, Sizes, Tensors, read_rows, unpack
from .forward import store_tile
from .records import for_live, nothing_yet, state_of, store_state
from .reduction import store_divisor, store_losses
from .targets import read_mass
from .tiles import Span, hold, read_tile


@triton.jit(do_not_specialize=["n"])
def whole_rows(
    ops: Tensors,
    scratch: tensor,
    losses: tensor,
    out: tensor,
    grad: tensor,
    sizes: Sizes,
    n: tl.int32,
    smoothing: tl.float64,
    z_loss: tl.float64,
    softcap: tl.float64,
    eps: tl.float64,
    share: tl.float64,
    expected: tl.float64,
    FIRST_SWEEP: tl.constexpr,
    FIRST_CLOSE: tl.constexpr,
    SWEEP: tl.constexpr,
    CLOSE: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads the logits once, and runs every stage on them in registers. A program has some rows.

    It writes their state, and their `losses` or a subtotal. `out` takes a map's `VALUE`, or the
    logits' gradient for the upstream gradient `grad`, or else 1, and a mean's `expected` divisor.
    """
    numbers = smoothing, z_loss, softcap, eps, share
    call = Call(ops, sizes, *unpack(ops.saved, sizes, n, numbers, C))
    rows = read_rows(call, tl.program_id(0), C.tiles.rows, C)
    zero, held = tl.full((), 0, tl.int32), hold(call, rows, C)
    own = Span(zero, zero + C.tiles.columns, zero == 0, zero == 0, zero == 0, held)
    earlier = nothing_yet(rows, C)
    if FIRST_SWEEP is not None:
        earlier = FIRST_CLOSE(call, rows, FIRST_SWEEP(call, rows, own, earlier, C), earlier, C)
    closed = CLOSE(call, rows, SWEEP(call, rows, own, earlier, C), earlier, C)
    store_state(state_of(call.state, rows, C), rows, closed, C)

    tile = read_tile(call, rows, held, 0, C)
    if VALUE is not None:
        store_tile(out, call.logits, rows, tile, VALUE(call, closed.fields, tile, C))
    else:
        store_losses(losses, scratch, rows, for_live(rows, closed.loss))
        if out is not None:
            upstream = 1 if grad is None else tl.load(grad)
            g = for_live(rows, upstream / tl.full((), expected, C.acc))
            mass = read_mass(call, rows, tile, C) if C.dense else g
            dz = logits_gradient(call, rows, closed.fields, g, tile, mass, GRADIENT, C)
            store_gradient(call, out, rows, g, tile, dz, zero, C)
    if scratch is None:  # noqa: SIM102 (decided when compiling: no reduction follows)
        if tl.program_id(0) == 0:
            store_divisor(call.header, tl.full((), 1, C.acc))
