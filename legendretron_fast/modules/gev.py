"""The GEV loss for rare labels."""

import torch
from torch import Tensor

from .._core.checks import check_options, check_xi
from .._core.versioned import LoadsWhole
from .._options import Options
from ..functional.gev import gev_loss, gev_prob


class GEVLoss(LoadsWhole):
    """A convex loss with a skewed link, in place of `nn.BCEWithLogitsLoss`.

    It is the Fenchel-Young loss of the generalised extreme value distribution (Bao & Sugiyama,
    2021): finite for every score, with gradient `prob(input) − target`. A score of 0 means a
    probability of 1/e, not 1/2, so take predictions from `prob` or `predict`.

    Args:
        xi: the shape, from −4 up to but not including 1. Choose it by cross-validation.
        weight, pos_weight, reduction: as in `nn.BCEWithLogitsLoss`.
        backend: as in `CrossEntropyLoss`.
    """

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
        xi: float,
        *,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_xi(xi)
        check_options(Options(reduction=reduction, backend=backend))
        self.xi = float(xi)
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)
        self.reduction = reduction
        self.backend = backend

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return gev_loss(
            input,
            target,
            self.xi,
            weight=self.weight,
            pos_weight=self.pos_weight,
            reduction=self.reduction,
            backend=self.backend,
        )

    def prob(self, input: Tensor) -> Tensor:
        """The probability that each label is 1."""
        return gev_prob(input, self.xi)

    def predict(self, input: Tensor) -> Tensor:
        """1 where that probability is above a half, and 0 elsewhere."""
        with torch.no_grad():
            return (self.prob(input) > 0.5).long()

    def extra_repr(self) -> str:
        return f"xi={self.xi}"
