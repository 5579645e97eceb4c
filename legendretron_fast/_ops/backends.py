"""The one place that chooses among the backends, and what each of them offers.

A backend is a module with a pair of functions for each operation:

    loss    (input, target, weight, rows, scalars, link)   the row losses, reduced
    net     (input, rows, scalars)                         z, after the softcap
    squash  (input, link)                                  p for entmax, log p for "canonical"
    gev     (input, target, weight, pos_weight)            the elementwise losses, reduced

    <operation>_forward(*operands, options, differentiable) -> (result, saved)
    <operation>_backward(grad, saved, *operands, options, needs) -> a gradient for each operand
    <operation>_saved_size(*operands, options) -> len(saved), by arithmetic that a symbolic row
        count can pass through

Operands arrive checked. `input` is (N, K) with unit column stride and any row stride, as is a
probability target, which may have any float dtype. Labels are contiguous int64. Class weights,
`rows`, `scalars` and `link` are contiguous, in the accumulator's dtype, or None. `grad` has the
result's shape, any float dtype and any strides. No backend writes to an operand, `grad` or `saved`.
For `gev`, `input` and `target` are contiguous and of one shape, and element i of them, flattened,
has weight `weight[i % len(weight)]`; `pos_weight` likewise.

The result is contiguous, in `options.out_dtype or input.dtype`. `saved` is a flat, wholly written
tensor in the accumulator's dtype, of O(N · R) entries that only the same backend reads. Without
`differentiable`, no work is done for a backward pass. A gradient is contiguous and has its
operand's shape and dtype, or is None where `needs` is false.

Under `options.shard`, `loss` and `net` call `all_reduce` in the same order on every rank. The loss
and the gradients of `scalars` and `link` come out whole and equal on all ranks; the other
gradients cover the local columns. Entmax and the hinges are never sharded.
"""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import Tensor

from . import cpu, reference

_KERNELS = "legendretron_fast.kernels"


@functools.cache
def _load_triton() -> ModuleType:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        raise RuntimeError(
            "the 'triton' backend needs the triton package, which is not installed; install it, "
            "or pass backend='reference'"
        ) from error
    if importlib.util.find_spec(_KERNELS) is None:
        # A checkout that was never installed has the folder beside the package.
        folder = Path(__file__).parents[2] / "kernels"
        spec = importlib.util.spec_from_file_location(_KERNELS, folder / "__init__.py")
        assert spec is not None and spec.loader is not None
        module = sys.modules[_KERNELS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return importlib.import_module(_KERNELS)


def wants_reference(name: str, input: Tensor) -> bool:
    """Whether plain PyTorch runs this call: by name, or on a device that has no kernels."""
    return name == "reference" or (name == "auto" and not (input.is_cpu or input.is_cuda))


def choose(name: str, input: Tensor) -> ModuleType:
    """The backend for `input`. A named one is returned or refused, never replaced."""
    if input.is_cpu and name in ("auto", "cpu"):
        return cpu
    if wants_reference(name, input):
        return reference
    if name == "cpu":
        raise ValueError(f"backend 'cpu' takes CPU tensors, but input is on {input.device}")
    kernels = _load_triton()
    if not (input.is_cuda or (input.is_cpu and kernels.INTERPRETED)):
        raise ValueError(
            f"backend 'triton' takes GPU tensors, but input is on {input.device}; it takes CPU "
            "tensors only if TRITON_INTERPRET=1 is set before triton is imported"
        )
    return kernels
