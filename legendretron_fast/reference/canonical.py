"""The canonical learned link: p_i = φ(z_i − τ), with φ(t) = Σ_k w_k exp(s_k t)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import accumulator

# Newton advances about one unit a step while a fast term hides a slow one, so this covers
# ratios of rates far beyond any that float64 can resolve in τ. A fixed count keeps vmap working.
_NEWTON_STEPS = 48
_LOWEST_RAW_RATE = -80.0  # its sigmoid is still a normal float32


def pinned_pairs(raw: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """(w, s) from a module's raw parameters (2, terms − 1). The last term is w = s = 1."""
    # Neither may underflow to 0: a logarithm of w is taken, and s is a divisor.
    w = (raw[0].exp() / classes).clamp_min(torch.finfo(accumulator(raw.dtype)).tiny)
    s = raw[1].clamp_min(_LOWEST_RAW_RATE).sigmoid()
    return F.pad(w, (0, 1), value=1.0), F.pad(s, (0, 1), value=1.0)


def _root(a: Tensor, s: Tensor) -> Tensor:
    """The τ (..., 1) at which logsumexp_k(a_k − s_k τ) = 0."""

    def newton(tau: Tensor, a: Tensor, s: Tensor) -> Tensor:
        terms = a - s * tau
        slope = (terms.softmax(-1) * s).sum(-1, keepdim=True)
        return tau + terms.logsumexp(-1, keepdim=True) / slope

    tau = (a / s).detach().amax(-1, keepdim=True)
    for _ in range(_NEWTON_STEPS):
        tau = newton(tau, a.detach(), s.detach())
    # From the root, two differentiable steps carry exact derivatives up to the third.
    return newton(newton(tau, a, s), a, s)


def _solve(z: Tensor, w: Tensor, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """t = z − τ (arbitrary but finite where masked), τ, and each term's share of probability."""
    masked = z == -torch.inf
    top = z.detach().amax(-1, keepdim=True)
    z = (z - top).masked_fill(masked, 0.0)
    a = w.log() + (z[..., None] * s).masked_fill(masked[..., None], -torch.inf).logsumexp(-2)
    tau = _root(a, s)
    return z - tau, top + tau, (a - s * tau).exp()


def _log_phi(t: Tensor, w: Tensor, s: Tensor) -> Tensor:
    return (w.log() + s * t[..., None]).logsumexp(-1)


def canonical_log_prob(input: Tensor, weights: Tensor, rates: Tensor) -> Tensor:
    """The twin of `functional.canonical_log_prob`. It checks nothing.

    Args:
        input: logits (…, C).
        weights, rates: the link's positive w and s, each (terms).

    Returns:
        Log-probabilities (…, C).

    Example:
        >>> one = torch.ones(1)
        >>> lf.reference.canonical_log_prob(torch.tensor([0.0, 1.0]), one, one).exp()
        tensor([0.2689, 0.7311])
    """
    t, _, _ = _solve(input, weights, rates)
    return _log_phi(t, weights, rates).masked_fill(input == -torch.inf, -torch.inf)


def term_shares(z: Tensor, w: Tensor, s: Tensor) -> Tensor:
    """How much of each row's probability each term holds: (..., terms)."""
    return _solve(z, w, s)[2]


def _likelihood(z: Tensor, w: Tensor, s: Tensor, z_loss: float) -> Tensor:
    t, tau, _ = _solve(z, w, s)
    return z_loss * tau * tau - _log_phi(t, w, s)


def _fenchel_young(z: Tensor, w: Tensor, s: Tensor, z_loss: float) -> Tensor:
    t, tau, shares = _solve(z, w, s)
    t1 = -_root(w.log(), s)
    constant = t1 - (w / s * (s * t1).exp()).sum()
    return z_loss * tau * tau + (shares / s).sum(-1, keepdim=True) + constant - t


def class_losses(z: Tensor, w: Tensor, s: Tensor, objective: str, z_loss: float) -> Tensor:
    """The loss that each class would incur as the label."""
    if objective == "likelihood":
        losses = _likelihood(z, w, s, z_loss)
    else:
        # The link learns from the likelihood: its own Fenchel-Young loss would collapse it.
        teacher = _likelihood(z.detach(), w, s, z_loss)
        losses = _fenchel_young(z, w.detach(), s.detach(), z_loss) + (teacher - teacher.detach())
    return losses.masked_fill(z == -torch.inf, torch.inf)
