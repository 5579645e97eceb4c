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

    Shape:
        input: scores of any shape.
        target: floating-point labels from 0 to 1, in the shape of `input`.
        output: a scalar (), or the shape of `input` under `reduction="none"`.

    Raises:
        ValueError: an option is out of range, a shape does not fit, or a weight requires a
            gradient.
        TypeError: a tensor, `target` included, is not of a floating-point dtype.

    Example:
        >>> criterion, scores = lf.GEVLoss(xi=0.5), torch.tensor([-3.0, 0.0, 2.0])
        >>> criterion(scores, torch.tensor([0.0, 0.0, 1.0])).shape
        torch.Size([])
        >>> criterion.prob(scores), criterion.predict(scores)
        (tensor([0.0000, 0.3679, 0.7788]), tensor([0, 0, 1]))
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
        """The probability that each label is 1.

        Args:
            input: scores of any shape.

        Returns:
            The probabilities, in the shape of `input`.

        Raises:
            TypeError: `input` is not a floating-point tensor.
        """
        return gev_prob(input, self.xi)

    def predict(self, input: Tensor) -> Tensor:
        """1 where that probability is above a half and 0 elsewhere, as int64 in `input`'s shape.

        It takes and raises what `prob` does.
        """
        with torch.no_grad():
            return (self.prob(input) > 0.5).long()

    def extra_repr(self) -> str:
        return f"xi={self.xi}"
