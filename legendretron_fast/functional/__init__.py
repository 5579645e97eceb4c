"""Stateless forms of the losses and their prediction maps."""

from .cross_entropy import cross_entropy
from .gev import gev_loss, gev_prob
from .learned import canonical_link_loss, canonical_log_prob, legendretron_loss, monotone_net
from .noisy import noisy_label_loss, online_noisy_label_loss
from .sparse import entmax, entmax_loss, sparsemax, sparsemax_loss

__all__ = [
    "canonical_link_loss",
    "canonical_log_prob",
    "cross_entropy",
    "entmax",
    "entmax_loss",
    "gev_loss",
    "gev_prob",
    "legendretron_loss",
    "monotone_net",
    "noisy_label_loss",
    "online_noisy_label_loss",
    "sparsemax",
    "sparsemax_loss",
]
