"""The monotone net as the paper computes it: autograd of each block's convex potential.

It shares no arithmetic with the closed form, so it serves as an oracle, and as the speed baseline.
"""

import torch
from torch import Tensor

from .._core.net_layout import SCALE_FLOOR, Scalars
from .masks import clear_masks, pass_masks
from .net import blocks_of, sp


def _potential(x: Tensor, units: Tensor, linear: Tensor, raw: Scalars, learn_scale: bool) -> Tensor:
    depth, width, _ = units.shape
    h = width // 2
    hidden = sp(x @ units[0].T + raw.bias[0])
    for below in range(depth - 1):
        direct = x @ units[below + 1].T + raw.bias[below + 1]
        linked = (hidden @ sp(raw.link_weight[below]).T + raw.link_bias[below]) / width
        scale = raw.log_scale[below].exp() + SCALE_FLOOR
        normed = (linked + direct[..., :h] + raw.shift[below]) * scale
        hidden = sp(torch.cat([normed, direct[..., h:]], -1))
    convex = hidden @ sp(raw.out_weight) / width + x @ linear
    convex = convex * (raw.out_log_scale.exp() + SCALE_FLOOR)
    a = sp(raw.quadratic) if learn_scale else 1.0
    return sp(raw.gain) * convex + a * x.square().sum(-1) / 2


def potential_net(
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    centered: bool = True,
    learn_scale: bool = False,
) -> Tensor:
    """The map of `monotone_net` as the paper computes it, by autograd of a convex potential.

    Training through it takes a double backward. It checks nothing.

    Args:
        input, rows, scalars, width, centered, learn_scale: as in `monotone_net`.

    Returns:
        z (…, K).

    Example:
        >>> net, logits = lf.LegendreTronLoss(5), torch.randn(8, 5)
        >>> z = lf.reference.potential_net(logits, net.rows, net.scalars)
        >>> torch.allclose(z, net.net(logits), atol=1e-5)
        True
    """
    with torch.enable_grad():
        x = clear_masks(input)
        if not x.requires_grad:
            x.requires_grad_()
        for block in blocks_of(rows, scalars, width, centered):
            (x,) = torch.autograd.grad(
                _potential(x, *block, learn_scale).sum(), x, create_graph=True
            )
    return pass_masks(input, x)
