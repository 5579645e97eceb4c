"""The monotone net in closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.net_layout import SCALE_FLOOR, Scalars, unpack
from .masks import clear_masks, pass_masks


def sp(t: Tensor) -> Tensor:
    """Softplus. torch's default turns linear at 20, which float64 can tell."""
    return F.softplus(t, threshold=40.0)


def blocks_of(
    rows: Tensor, scalars: Tensor, width: int, centered: bool
) -> list[tuple[Tensor, Tensor, Scalars]]:
    """Each block's raw unit weights (depth, width, K), raw ℓ (K,) and scalars."""
    depth = (rows.shape[1] - 1) // width
    units = rows[:, :-1].unflatten(1, (depth, width))
    if centered:
        units = units - units.mean(-1, keepdim=True)
    return [(units[j], rows[j, -1], unpack(scalars[j], width, depth)) for j in range(len(rows))]


def block_map(x: Tensor, units: Tensor, linear: Tensor, raw: Scalars, learn_scale: bool) -> Tensor:
    depth, width, _ = units.shape
    h = width // 2

    # The effective parameters. Layer 0, and the units that are not linked, have scale 1.
    s = raw.log_scale.exp() + SCALE_FLOOR
    scale = F.pad(s, (0, h, 1, 0), value=1.0)
    gain = sp(raw.gain) * (raw.out_log_scale.exp() + SCALE_FLOOR)
    A = (scale[..., None] * units).flatten(0, 1)
    beta = scale * (raw.bias + F.pad(raw.link_bias / width + raw.shift, (0, h, 1, 0)))
    P = F.pad(s[..., None] * sp(raw.link_weight) / width, (0, 0, 0, h))
    omega = gain * sp(raw.out_weight) / width

    # t = A x + β + P sp(t), upwards
    t = list(((x @ A.T).unflatten(-1, (depth, width)) + beta).unbind(-2))
    for layer in range(1, depth):
        t[layer] = t[layer] + sp(t[layer - 1]) @ P[layer - 1].T

    # δ = σ(t) ⊙ (ω + Pᵀ δ), downwards
    delta = [torch.sigmoid(t[-1]) * omega]
    for layer in range(depth - 1, 0, -1):
        delta.insert(0, torch.sigmoid(t[layer - 1]) * (delta[0] @ P[layer - 1]))

    return (sp(raw.quadratic) * x if learn_scale else x) + gain * linear + torch.cat(delta, -1) @ A


def monotone_net(
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    centered: bool = True,
    learn_scale: bool = False,
) -> Tensor:
    """The twin of `functional.monotone_net`, in closed form. It checks nothing.

    Args:
        input: logits (…, K). A mask, of −9,000 or less, is read as 0 and comes out unchanged.
        rows, scalars, width, centered, learn_scale: as in `functional.monotone_net`.

    Returns:
        z (…, K).

    Example:
        >>> net, logits = lf.LegendreTronLoss(5), torch.randn(8, 5)
        >>> z = lf.reference.monotone_net(logits, net.rows, net.scalars)
        >>> torch.allclose(z, net.net(logits), atol=1e-5)
        True
    """
    x = clear_masks(input)
    for block in blocks_of(rows, scalars, width, centered):
        x = block_map(x, *block, learn_scale)
    return pass_masks(input, x)
