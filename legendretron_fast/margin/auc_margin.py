"""The AUC-margin loss: a saddle-point objective that is a mean over single examples."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import optimisers
from .._options import accumulator
from ._checks import binary_batch, check_number, check_tensor, result_dtype
from ._scalars import ScalarLearner


class AUCMarginLoss(ScalarLearner):
    """The AUC-M loss of Yuan, Yan, Sonka & Yang (2021).

    It is minimised over the model and the class centres `a` and `b`, but maximised over
    `alpha` ≥ 0. The gradient of `alpha` is reversed, and a negative `alpha` counts as 0, so any
    optimiser that holds the three finds the saddle. `PESG` is the paper's. With positive rate ρ,
    positive scores p and negative scores q, the value at the saddle is::

        ρ (1 - ρ) (var(p) + var(q) + relu(margin - mean(p) + mean(q)) ** 2)

    Args:
        margin: by how much the positives' mean should exceed the negatives'.
        positive_rate: ρ, the share of positives in the data that batches are drawn from. Every
            batch then gives an unbiased gradient, even one that lacks a class. None takes each
            batch's own share; a batch that lacks a class then has a loss and gradient of 0, as
            an empty batch always has.
        device, dtype: of the parameters.

    Shape:
        scores: (N,) or (N, 1).
        labels: (N,) or (N, 1), each 0 or 1, in any dtype.
        output: a scalar ().

    Raises:
        ValueError: `margin` is negative, `positive_rate` is not between 0 and 1, a shape does not
            fit, or a label is neither 0 nor 1. On a GPU or under `torch.compile`, such a label
            makes the loss NaN instead.
        TypeError: `scores` is not a floating-point tensor.

    Example:
        >>> criterion = lf.AUCMarginLoss(positive_rate=0.5)
        >>> criterion(torch.tensor([1.0, 0.0]), torch.tensor([1, 0])).item()
        0.25
    """

    def __init__(
        self,
        margin: float = 1.0,
        *,
        positive_rate: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.margin = margin
        self.positive_rate = positive_rate
        self._validate()
        zero = torch.zeros(1, device=device, dtype=dtype)
        self.a, self.b, self.alpha = (nn.Parameter(zero.clone()) for _ in range(3))
        self._renewed()

    def reset_parameters(self) -> None:
        """Set `a`, `b` and `alpha` to 0, as is needed after `to_empty`."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self._renewed()

    def _renewed(self) -> None:
        super()._renewed()
        optimisers.listen(self, _refuse_ascent)

    def _validate(self) -> None:
        check_number("margin", self.margin, zero=True)
        if self.positive_rate is not None and not 0 < self.positive_rate < 1:
            raise ValueError(
                f"positive_rate must be None, or above 0 and below 1; got {self.positive_rate}"
            )

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        self._validate()
        flat, positive, factor = binary_batch(scores, labels)
        check_tensor("the loss module", self.alpha, scores)
        s = flat.to(accumulator(flat.dtype))
        a, b, alpha = (p.to(s.dtype).squeeze() for p in (self.a, self.b, self.alpha))
        count = max(s.shape[0], 1)
        rho = (
            positive.sum().to(s.dtype) / count if self.positive_rate is None else self.positive_rate
        )
        squares = torch.where(positive, (1 - rho) * (s - a).square(), rho * (s - b).square())
        gap = torch.where(positive, (rho - 1) * s, rho * s).sum() / count
        spread = rho * (1 - rho) * min(s.shape[0], 1)

        def dual(alpha: Tensor, gap: Tensor) -> Tensor:
            return alpha * (2 * gap + spread * (2 * self.margin - alpha))

        value = squares.sum() / count + dual(alpha.detach().clamp(min=0), gap)
        # This adds 0, and a gradient that leads to the maximum even from below 0.
        ascent = dual(alpha, gap.detach())
        return ((value + (ascent.detach() - ascent)) * factor).to(result_dtype(scores))

    def extra_repr(self) -> str:
        return f"margin={self.margin}, positive_rate={self.positive_rate}"


def _refuse_ascent(loss: AUCMarginLoss, optimiser: Optimizer) -> None:
    for group in optimiser.param_groups:
        if group.get("maximize") and any(p is loss.alpha for p in group["params"]):
            raise RuntimeError(
                "AUCMarginLoss reverses the gradient of alpha itself, so maximize=True would "
                "minimise over it. Give alpha to the optimiser like any other parameter"
            )
