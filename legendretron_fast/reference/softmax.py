"""Softmax, and the paper's softmax+."""

import torch
import torch.nn.functional as F
from torch import Tensor


def softmax_plus(z: Tensor) -> Tensor:
    """C probabilities from C − 1 logits: the last class's logit is fixed at 0."""
    return F.pad(z, (0, 1)).softmax(-1)


def log_softmax_plus(z: Tensor) -> Tensor:
    """The logarithm of `softmax_plus`."""
    return F.pad(z, (0, 1)).log_softmax(-1)


def class_losses(z: Tensor, z_loss: float) -> Tensor:
    """The loss that each class would incur as the label."""
    losses = -z.log_softmax(-1)
    if z_loss:
        losses = losses + z_loss * torch.logsumexp(z, -1, keepdim=True).square()
    return losses
