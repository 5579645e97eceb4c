"""Launching, and the differences between Triton's compiler and its interpreter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)


def _interpreted_span(*bounds: Any, **hints: int) -> Iterator[int]:
    # Triton 3.6's interpreter cannot turn a scalar into an index under NumPy 2.4.
    return iter(range(*[b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds]))


span: Any = _interpreted_span if INTERPRETED else tl.range


def check_device(device: torch.device) -> None:
    """Refuse a device that is not the active driver's, or that Triton does not support."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:  # there is no GPU
        driver = None
    if driver is None or driver.get_active_torch_device().type != device.type:
        raise ValueError(
            f"backend 'triton' takes GPU tensors, but input is on {device}; it takes CPU "
            "tensors only if TRITON_INTERPRET=1 is set before triton is imported"
        )
    target = driver.get_current_target()
    if target.backend == "cuda" and target.arch < 80:
        raise RuntimeError(
            f"backend 'triton' needs compute capability 8.0 or later, which is what Triton "
            f"supports, but {device} has {target.arch / 10}; backend='auto' runs plain PyTorch"
        )


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """The context for launches on `tensor`: Triton itself takes the current device."""
    if INTERPRETED:
        return np.errstate(all="ignore")  # lanes that a select discards may overflow
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def product_precision(accumulator: torch.dtype) -> str:
    """How `numerics.product` multiplies."""
    if INTERPRETED or accumulator is torch.float64 or torch.version.hip:
        return "ieee"  # AMD's matrix cores take float32 as it is
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "split"


def launch(kernel: Any, programs: int, *arguments: Any, stages: int = 1) -> None:
    """Every launch comes through here. Grids are flat: the other two axes stop at 65,535."""
    if programs:
        kernel[(programs,)](*arguments, num_stages=stages)
