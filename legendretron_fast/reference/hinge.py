"""Multiclass hinges: one loss for each row of scores (N, C) and labels (N,)."""

import torch
from torch import Tensor

from .._options import MASKED


def _centred(scores: Tensor) -> Tensor:
    """The scores less the mean of the unmasked ones, or of the finite ones if all are masked."""
    top = scores.detach().amax(-1, keepdim=True)
    left_out = torch.where(top > MASKED, scores <= MASKED, scores == -torch.inf)
    below = scores - top  # so that equal huge scores are exact
    members = (~left_out).sum(-1, keepdim=True)
    return below - below.masked_fill(left_out, 0.0).sum(-1, keepdim=True) / members


def hinge_losses(kind: str, scores: Tensor, labels: Tensor) -> Tensor:
    if kind not in ("weston_watkins", "crammer_singer", "lee_lin_wahba"):
        raise ValueError(f"the reference has no loss {kind!r}")
    own = scores.gather(-1, labels[:, None])
    lead = _centred(scores) if kind == "lee_lin_wahba" else scores - own
    is_own = torch.arange(scores.shape[-1], device=scores.device) == labels[:, None]
    margins = (1 + lead).masked_fill(is_own, 0.0).relu()
    losses = margins.max(-1).values if kind == "crammer_singer" else margins.sum(-1)
    return torch.where(own[:, 0] == -torch.inf, torch.inf, losses)
