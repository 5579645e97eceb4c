"""The Triton backend. docs/gpu.md describes the launches."""

from .gev import gev_backward, gev_forward, gev_saved_size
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
    "gev_backward",
    "gev_forward",
    "gev_saved_size",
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
