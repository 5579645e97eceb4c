"""Matrix products on tensor cores, from factors split into bfloat16 digits.

A number is the sum of its digits: itself rounded to bfloat16, then what that left, rounded again,
and so on. Each adds 8 bits and has float32's range, so nothing needs scaling. bfloat16 logits are
their own one digit. More digits in a small factor cost tensor-core time, and no instruction for
each logit. `config.Digits` says how many each factor gets.
"""

# Tuples grow in unrolled loops here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import tensor

Factor = tuple[tensor, ...]


@triton.jit
def digits(x: tensor, COUNT: tl.constexpr) -> "Factor":
    if COUNT == 0:
        factor = (x,)
    else:
        factor = ()
        for _ in tl.static_range(COUNT):
            digit = x.to(tl.bfloat16)
            factor += (digit,)
            x -= digit.to(tl.float32)
    return factor


@triton.jit
def joined(factor: "Factor") -> tensor:
    """The number that the digits stand for."""
    total = factor[0].to(tl.float32) if factor[0].dtype == tl.bfloat16 else factor[0]
    for k in tl.static_range(1, len(factor)):
        total += factor[k].to(tl.float32)
    return total


@triton.jit
def _first_digit(start: tensor, NET: tl.constexpr) -> tensor:
    if NET.digits > 0:
        start = start.to(tl.pointer_type(tl.bfloat16))
    return start[:, None] + tl.arange(0, NET.lanes)[None, :]


@triton.jit
def store_factor(start: tensor, values: tensor, mask: tensor, NET: tl.constexpr) -> None:
    """Leave vectors over the units as digits, so that no loop over tiles has to split them."""
    factor, pointer = digits(values, NET.digits), _first_digit(start, NET)
    for k in tl.static_range(len(factor)):
        tl.store(pointer + k * NET.lanes, factor[k], mask[:, None])


@triton.jit
def load_factor(start: tensor, mask: tensor, C: tl.constexpr) -> "Factor":
    """Zeros outside the `mask`, which may be None."""
    NET: tl.constexpr = C.net
    factor, pointer = (), _first_digit(start, NET)
    for k in tl.static_range(max(C.digits.small, 1)):
        if mask is None:
            factor += (tl.load(pointer + k * NET.lanes),)
        else:
            factor += (tl.load(pointer + k * NET.lanes, mask[:, None], other=0.0),)
    return factor


@triton.jit
def transposed(factor: "Factor") -> "Factor":
    result = ()
    for k in tl.static_range(len(factor)):
        result += (tl.trans(factor[k]),)
    return result


@triton.jit
def _add_product(total: tensor, a: "Factor", b: "Factor") -> tensor:
    """total + a @ b, to the precision of the longer factor, with the smallest terms first."""
    LONGER: tl.constexpr = len(a) if len(a) > len(b) else len(b)
    for order in tl.static_range(LONGER - 1, -1, -1):
        for i in tl.static_range(len(a)):
            if order - i >= 0 and order - i < len(b):
                total = tl.dot(
                    a[i], b[order - i], total, input_precision="ieee", out_dtype=total.dtype
                )
    return total


@triton.jit
def product(a: "Factor", b: "Factor") -> tensor:
    DTYPE: tl.constexpr = tl.float64 if a[0].dtype == tl.float64 else tl.float32
    return _add_product(tl.full((a[0].shape[0], b[0].shape[1]), 0, DTYPE), a, b)


@triton.jit
def add_product(total: tensor, a: "Factor", b: "Factor", C: tl.constexpr) -> tensor:
    """total + a @ b. A tensor core truncates its sums, which only 16-bit logits can afford."""
    return _add_product(total, a, b) if C.digits.dz == 1 else total + product(a, b)


@triton.jit
def small_product(a: tensor, b: tensor, C: tl.constexpr) -> tensor:
    """a @ b, where neither is a tile of logits."""
    return product(digits(a, C.digits.small), digits(b, C.digits.small))
