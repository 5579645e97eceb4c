"""Softmax, and the paper's softmax+."""

import torch
import torch.nn.functional as F
from torch import Tensor


def softmax_plus(z: Tensor) -> Tensor:
    """The paper's squash: softmax with a last logit fixed at 0. It checks nothing.

    Args:
        z: logits (…, C − 1).

    Returns:
        Probabilities (…, C).

    Example:
        >>> lf.reference.softmax_plus(torch.tensor([1.0]))
        tensor([0.7311, 0.2689])
    """
    return F.pad(z, (0, 1)).softmax(-1)


def log_softmax_plus(z: Tensor) -> Tensor:
    """The logarithm of `softmax_plus`. It checks nothing.

    Args:
        z: logits (…, C − 1).

    Returns:
        Log-probabilities (…, C).

    Example:
        >>> lf.reference.log_softmax_plus(torch.zeros(1))
        tensor([-0.6931, -0.6931])
    """
    return F.pad(z, (0, 1)).log_softmax(-1)


def class_losses(z: Tensor, z_loss: float) -> Tensor:
    """The loss that each class would incur as the label."""
    losses = -z.log_softmax(-1)
    if z_loss:
        losses = losses + z_loss * torch.logsumexp(z, -1, keepdim=True).square()
    return losses
