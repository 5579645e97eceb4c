"""Learned proper losses for PyTorch, on fused Triton and C++ kernels."""

from . import autograd, functional, reference
from .modules.canonical import CanonicalLinkLoss
from .modules.fixed import CrossEntropyLoss, EntmaxLoss, SparsemaxLoss
from .modules.legendretron import LegendreTronLoss

__version__ = "0.1.0"

__all__ = [
    "CanonicalLinkLoss",
    "CrossEntropyLoss",
    "EntmaxLoss",
    "LegendreTronLoss",
    "SparsemaxLoss",
    "autograd",
    "functional",
    "reference",
]
