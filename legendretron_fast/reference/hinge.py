"""Multiclass hinges: one loss for each row of scores (N, C) and labels (N,)."""

import torch
from torch import Tensor


def hinge_losses(kind: str, scores: Tensor, labels: Tensor) -> Tensor:
    if kind not in ("weston_watkins", "crammer_singer", "lee_lin_wahba"):
        raise ValueError(f"the reference has no loss {kind!r}")
    own = scores.gather(-1, labels[:, None])
    if kind == "lee_lin_wahba":
        masked = scores == -torch.inf
        total = scores.masked_fill(masked, 0.0).sum(-1, keepdim=True)
        pivot = total / (~masked).sum(-1, keepdim=True)
    else:
        pivot = own
    is_own = torch.arange(scores.shape[-1], device=scores.device) == labels[:, None]
    margins = (1 + (scores - pivot)).masked_fill(is_own, 0.0).relu()
    losses = margins.max(-1).values if kind == "crammer_singer" else margins.sum(-1)
    return torch.where(own[:, 0] == -torch.inf, torch.inf, losses)
