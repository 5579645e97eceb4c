"""The Triton backend. docs/gpu.md describes the launches."""

from .operations import (
    loss_backward,
    loss_forward,
    loss_saved_size,
    net_backward,
    net_forward,
    net_saved_size,
    squash_backward,
    squash_forward,
    squash_saved_size,
)
from .runtime import INTERPRETED

__all__ = [
    "INTERPRETED",
    "loss_backward",
    "loss_forward",
    "loss_saved_size",
    "net_backward",
    "net_forward",
    "net_saved_size",
    "squash_backward",
    "squash_forward",
    "squash_saved_size",
]
