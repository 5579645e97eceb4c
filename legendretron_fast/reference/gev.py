"""The GEV Fenchel-Young loss (Bao & Sugiyama, 2021), and its two baselines.

With u = 1 + ξ s and t = u^(−1/ξ), the link is F(s) = exp(−t). A negative label's loss is
L0 = ∫ F = Γ(−ξ, t), the upper incomplete gamma function, and a positive's is L1 = L0 + c − s.
Small t uses a series for L1, and large t a continued fraction for L0.
"""

import math

import torch
from torch import Tensor

from .._core.checks import check_choice, check_xi
from .._options import Options
from .targets import reduce

_SWITCH = 1.5  # of t
_LARGEST_LOG_T = 7.0  # exp(−t) is 0 from here on
_GUMBEL = 1e-18  # a smaller |ξ| is 0
_LIKELIHOOD_FLOOR = 0.01  # on u, as Bao & Sugiyama have it


def _series(t: Tensor, xi: float, terms: int) -> Tensor:
    total = torch.zeros_like(t)
    for n in range(terms, 0, -1):
        total = (total - (-1) ** n / (math.factorial(n) * (n - xi))) * t
    return total


def _fraction(t: Tensor, xi: float, depth: int) -> Tensor:
    r = t + (2 * depth + 1 + xi)
    for n in range(depth, 0, -1):
        r = t + (2 * n - 1 + xi) - n * (n + xi) / r
    return r


def _constant(xi: float) -> float:
    """c = (Γ(1 − ξ) − 1) / ξ, found as L1 − L0 at s = 0 since that form cancels near ξ = 0."""
    r = 302 + xi
    for n in range(150, 0, -1):
        r = 2 * n + xi - n * (n + xi) / r
    series = sum([-((-1) ** n) / (math.factorial(n) * (n - xi)) for n in range(1, 26)])
    return series - math.exp(-1) / r


def _tail(s: Tensor, xi: float) -> Tensor:
    """t. Outside the support it is 0, or so large that F is 0."""
    if abs(xi) < _GUMBEL:
        return (-s).clamp(max=_LARGEST_LOG_T).exp()
    x = (xi * s).clamp(max=torch.finfo(s.dtype).max)
    log_t = -torch.log1p(x.masked_fill(x <= -1, 0.0)) / xi
    log_t = log_t.masked_fill(x <= -1, _LARGEST_LOG_T if xi > 0 else -math.inf)
    return log_t.clamp(max=_LARGEST_LOG_T).exp()


def gev_prob(input: Tensor, xi: float) -> Tensor:
    return torch.exp(-_tail(input, xi))


def _label_losses(s: Tensor, xi: float) -> tuple[Tensor, Tensor]:
    """L0 and L1."""
    terms, depth = (21, 64) if s.dtype is torch.float64 else (12, 16)
    t, gap = _tail(s, xi), s - _constant(xi)
    u = (1 + xi * s).clamp(0, torch.finfo(s.dtype).max) if xi else torch.ones_like(s)
    small = t <= _SWITCH
    l1 = u * _series(t.masked_fill(~small, 0.0), xi, terms)
    l0 = u * (torch.exp(-t) / _fraction(t.masked_fill(small, _LARGEST_LOG_T**2), xi, depth))
    return torch.where(small, l1 + gap, l0), torch.where(small, l1, l0 - gap)


def _floor(positive: Tensor, negative: Tensor, xi: float) -> tuple[Tensor, Tensor]:
    """L0 and L1 where a soft label has its least loss: F = positive / (positive + negative)."""
    zero, one = positive <= 0, negative <= 0
    odds = negative.masked_fill(zero | one, 1.0) / positive.masked_fill(zero | one, 1.0)
    log_t = odds.clamp(max=torch.finfo(odds.dtype).max).log1p().log()
    l0, l1 = _label_losses(-log_t if abs(xi) < _GUMBEL else torch.expm1(-xi * log_t) / xi, xi)
    c = _constant(xi)
    l0 = l0.masked_fill(zero, 0.0).masked_fill(one, -1 / xi - c if xi < 0 else math.inf)
    return l0, l1.masked_fill(one, 0.0).masked_fill(zero, c + 1 / xi if xi > 0 else math.inf)


def _times(mass: Tensor, loss: Tensor, floor: Tensor) -> Tensor:
    """mass · (loss − floor). An infinite part that has no mass counts for nothing."""
    excess = loss - floor
    return mass * excess.masked_fill((mass == 0) & (loss.isinf() | floor.isinf()), 0.0)


def gev_loss(
    input: Tensor,
    target: Tensor,
    xi: float,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Ω*(s) + Ω(y) − s y, the twin of `functional.gev_loss`.

    Args:
        input, target, xi, weight, pos_weight, reduction: as in `functional.gev_loss`.

    Returns:
        A scalar (), or the shape of `input` under `reduction="none"`.

    Raises:
        ValueError: `xi` is out of range, or `reduction` is another. The tensors are not checked.

    Example:
        >>> lf.reference.gev_loss(torch.zeros(2), torch.ones(2), 0.0)
        tensor(0.7966)
    """
    check_xi(xi)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    positive, negative = target if pos_weight is None else pos_weight * target, 1 - target
    l0, l1 = _label_losses(input, xi)
    floor0, floor1 = _floor(positive, negative, xi)
    losses = _times(positive, l1, floor1) + _times(negative, l0, floor0)
    return reduce(losses if weight is None else weight * losses, input.numel(), reduction)


def twin(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: Options,
) -> Tensor:
    """`gev_loss` with the arguments of `autograd.FusedGEV.apply`."""
    return gev_loss(
        input, target, options.xi, weight=weight, pos_weight=pos_weight, reduction=options.reduction
    )


def _clip(s: Tensor, xi: float, u: float) -> Tensor:
    """The nearest score at which 1 + ξ s ≥ u."""
    return s if xi == 0 else s.clamp(min=(u - 1) / xi) if xi > 0 else s.clamp(max=(u - 1) / xi)


def gev_canonical_loss(
    input: Tensor, target: Tensor, xi: float, *, reduction: str = "mean"
) -> Tensor:
    """Agarwal et al. (2014): `gev_loss` with the score clipped to the support, so flat outside.

    Args:
        input, target, xi, reduction: as in `gev_loss`, whose errors it raises.

    Returns:
        A scalar (), or the shape of `input` under `reduction="none"`.

    Example:
        >>> scores = torch.tensor([-5.0, -3.0])  # the support starts at −1 / xi
        >>> lf.reference.gev_canonical_loss(scores, torch.ones(2), 0.5, reduction="none")
        tensor([3.5449, 3.5449])
    """
    return gev_loss(_clip(input, xi, 0.0), target, xi, reduction=reduction)


def gev_likelihood_loss(
    input: Tensor, target: Tensor, xi: float, *, reduction: str = "mean"
) -> Tensor:
    """The log loss through F (Wang & Dey, 2010), with u floored at 0.01. It is not convex.

    Args:
        input, target, reduction: as in `gev_loss`.
        xi: any number.

    Returns:
        A scalar (), or the shape of `input` under `reduction="none"`.

    Raises:
        ValueError: `reduction` is another. The tensors are not checked.

    Example:
        >>> lf.reference.gev_likelihood_loss(torch.zeros(2), torch.ones(2), 0.5)  # −log(1 / e)
        tensor(1.)
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    s = _clip(input, xi, _LIKELIHOOD_FLOOR)
    log_t = -s if abs(xi) < _GUMBEL else -torch.log1p(xi * s) / xi
    t = log_t.clamp(max=math.log(torch.finfo(s.dtype).max) / 2).exp()
    # 1 − F is t to rounding long before t underflows.
    tiny = log_t < -40
    log_complement = torch.where(tiny, log_t, torch.log(-torch.expm1(-t.masked_fill(tiny, 1.0))))
    return reduce(target * t - (1 - target) * log_complement, input.numel(), reduction)
