"""ISGP-Linkgistic, the LegendreTron paper's baseline for two classes.

After Walder & Nock, "All your loss are belong to Bayes" (NeurIPS 2020). The outline is from their
abstract. The formulas and the settings are our reading, and were not checked against their code.

A score s becomes P(y = 1) = σ(ν(s)), where ν is the integral of a squared Gaussian process:

    ν(s) = ν₀ + ∫₀ˢ (w · φ(t))² dt = ν₀ + wᵀ Ψ(s) w,    φ_i(t) = cos(o_i t − h_i)

Fitting alternates a Laplace approximation of the posterior over (w, ν₀) with updates of the scorer,
which minimise the loss that is expected under that posterior.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NEWTON_STEPS, _HALVINGS = 20, 20
_MOST_ROWS = 2048  # that a Laplace step sees, each then standing for several


def psi(s: Tensor, o: Tensor, h: Tensor) -> Tensor:
    """Ψ_ij(s) = ∫₀ˢ φ_i φ_j, in shape (len(s), M, M)."""
    s = s[:, None, None]

    def integral(o: Tensor, h: Tensor) -> Tensor:
        """Of cos(o t − h), as a product that also holds at o = 0."""
        return s * torch.sinc(o * s / (2 * math.pi)) * torch.cos(o * s / 2 - h)

    return (integral(o[:, None] - o, h[:, None] - h) + integral(o[:, None] + o, h[:, None] + h)) / 2


def nu(basis: Tensor, theta: Tensor) -> Tensor:
    """ν in shape (rows, draws), from `psi` and rows θ = (w, ν₀)."""
    w = theta[:, :-1]
    return basis.flatten(1) @ (w[:, :, None] * w[:, None]).flatten(1).T + theta[:, -1]


class ISGP(nn.Module):
    """The posterior over the link, and the scorer's loss under it. It has no parameters.

    Args:
        pairs: of a cosine and a sine, at 1, 2, … times `frequency`.
        fall: the ratio of a pair's prior variance to the one before. The variances of the pairs
            sum to 1, so that the prior mean of ν(s) is s.
        draws: from the posterior, over which the loss and the probability are averaged.
    """

    def __init__(
        self, pairs: int = 4, frequency: float = math.pi / 32, fall: float = 0.5, draws: int = 8
    ) -> None:
        super().__init__()
        k = torch.arange(pairs, dtype=torch.float64)
        self.o = (frequency * (k + 1)).repeat(2)
        self.h = torch.cat([k * 0, k * 0 + math.pi / 2])
        variances = (fall**k / (fall**k).sum()).repeat(2)
        self.variances, self.count = F.pad(variances, (0, 1), value=1.0), draws
        # w = 0 is a stationary point. From here ν starts with slope 1.
        self.mode = F.pad(variances[:pairs], (0, pairs + 1))
        self.draws = self.mode[None]

    def _energy(self, basis: Tensor, y: Tensor, theta: Tensor, scale: float) -> Tensor:
        """Minus the log-posterior, up to a constant."""
        data = F.binary_cross_entropy_with_logits(nu(basis, theta[None])[:, 0], y, reduction="sum")
        return scale * data + (theta.square() / self.variances).sum() / 2

    def _derivatives(
        self, basis: Tensor, y: Tensor, theta: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The energy's gradient, and its Gauss-Newton curvature, which is always positive."""
        p = nu(basis, theta[None])[:, 0].sigmoid()
        slopes = F.pad(2 * basis @ theta[:-1], (0, 1), value=1.0)
        gradient = scale * slopes.T @ (p - y) + theta / self.variances
        return gradient, scale * (slopes.T * (p * (1 - p))) @ slopes + (1 / self.variances).diag()

    @torch.no_grad()
    def refit(self, scores: Tensor, y: Tensor) -> None:
        """The Laplace step: move to the posterior's mode, and draw from the Gaussian there."""
        rows = torch.randperm(len(y))[:_MOST_ROWS]
        scale, theta = len(y) / len(rows), self.mode
        data = psi(scores.flatten()[rows].double(), self.o, self.h), y[rows].double()
        for _ in range(_NEWTON_STEPS):
            gradient, curvature = self._derivatives(*data, theta, scale)
            step, energy = (
                torch.linalg.solve(curvature, gradient),
                self._energy(*data, theta, scale),
            )
            trials = (theta - step / 2**i for i in range(_HALVINGS))
            better = next((t for t in trials if self._energy(*data, t, scale) < energy), None)
            if better is None or gradient @ step < 1e-3:
                break
            theta = better
        curvature = self._derivatives(*data, theta, scale)[1]
        posterior = torch.distributions.MultivariateNormal(theta, precision_matrix=curvature)
        self.mode, self.draws = theta, posterior.sample((self.count,))

    def _logits(self, scores: Tensor) -> Tensor:
        return nu(psi(scores.flatten().double(), self.o, self.h), self.draws)

    def forward(self, scores: Tensor, y: Tensor) -> Tensor:
        logits = self._logits(scores)
        return F.binary_cross_entropy_with_logits(logits, y[:, None].to(logits).expand_as(logits))

    def prob(self, scores: Tensor) -> Tensor:
        """Of the two classes, in shape (N, 2)."""
        logits = self._logits(scores)
        return torch.stack([(-logits).sigmoid().mean(1), logits.sigmoid().mean(1)], 1)
