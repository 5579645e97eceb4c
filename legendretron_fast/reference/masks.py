"""A logit of `MASKED` or less is a mask, which goes round the softcap and the net."""

import torch
from torch import Tensor

from .._options import MASKED


def clear_masks(x: Tensor) -> Tensor:
    """The logits as the net reads them."""
    return x.masked_fill(x <= MASKED, 0.0)


def pass_masks(x: Tensor, z: Tensor) -> Tensor:
    """`z` with the masks of `x` as they came. The finite ones take their gradient, −inf none."""
    return torch.where(x <= MASKED, x.masked_fill(x == -torch.inf, -torch.inf), z)
