"""Pairs that are won, lost or drawn."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_choice, check_float
from .._options import accumulator
from ..modules.init.draw import write_back
from ..reference.targets import reduce
from ._checks import check_number, check_tensor, poison, result_dtype
from ._scalars import ScalarLearner

_REDUCTIONS = ("mean", "sum", "none")


class ComparisonLoss(ScalarLearner):
    """The loss of support vector comparison machines (Venuto et al., 2017), with its threshold τ.

    An outcome is 1 if `second` wins, −1 if `first` wins and 0 for a draw; the sign is the paper's,
    and the opposite of `nn.MarginRankingLoss`'s. With d = second − first, a pair costs::

        relu(1 + τ - outcome * d)              if it was decided,
        relu(1 - τ + d) + relu(1 - τ - d)      if it was drawn.

    τ is learned, so give this module's parameters to the optimiser, without weight decay. It is
    the softplus of `raw_threshold`, and stays positive even when draws are rare.

    Args:
        threshold: τ at the start.
        reduction: "mean", "sum" or "none".
        device, dtype: of the parameter.

    Shape:
        first, second, outcome: two tensors of scores and one of outcomes, all of one shape.
        output: a scalar (), or that shape under `reduction="none"`.

    Raises:
        ValueError: `threshold` is not above 0, `reduction` is another, the shapes differ, or an
            outcome is not −1, 0 or 1. On a GPU or under `torch.compile`, such an outcome makes the
            loss NaN instead.
        TypeError: the scores are not floating-point tensors.

    Example:
        >>> criterion = lf.ComparisonLoss(threshold=1.0)
        >>> first, second = torch.zeros(3), torch.tensor([3.0, 0.5, -3.0])
        >>> criterion(first, second, torch.tensor([1, 0, -1])).backward()
        >>> criterion.predict(first, second), criterion.threshold.detach()
        (tensor([ 1,  0, -1]), tensor(1.))
    """

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_number("threshold", threshold, zero=False)
        check_choice("reduction", reduction, _REDUCTIONS)
        self.reduction = reduction
        self._start = threshold
        self.raw_threshold = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Put τ back to its start, as is needed after `to_empty`."""
        raw = self.raw_threshold
        nn.init.constant_(raw, self._start + math.log(-math.expm1(-self._start)))
        write_back(self, "raw_threshold", raw)
        self._renewed()

    @property
    def threshold(self) -> Tensor:
        """τ, of shape (). Between scores divided by it, a difference of 1 decides a pair."""
        raw = self.raw_threshold.to(accumulator(self.raw_threshold.dtype)).squeeze()
        # The softplus alone underflows to 0, and by default turns linear too early for float64.
        return F.softplus(raw, threshold=40) + torch.finfo(raw.dtype).tiny

    def _difference(self, first: Tensor, second: Tensor) -> Tensor:
        check_float("first", first, first)
        check_float("second", second, first)
        check_tensor("the loss module", self.raw_threshold, first)
        if first.shape != second.shape:
            raise ValueError(
                f"first and second must have one shape, got {tuple(first.shape)} and "
                f"{tuple(second.shape)}"
            )
        return second.to(accumulator(second.dtype)) - first.to(accumulator(first.dtype))

    def forward(self, first: Tensor, second: Tensor, outcome: Tensor) -> Tensor:
        check_choice("reduction", self.reduction, _REDUCTIONS)
        d, tau = self._difference(first, second), self.threshold
        check_tensor("outcome", outcome, first)
        if outcome.shape != d.shape:
            raise ValueError(
                f"outcome must have the scores' shape {tuple(d.shape)}, got {tuple(outcome.shape)}"
            )
        sign = outcome.to(d.dtype)
        drawn = sign == 0
        factor = poison("outcome", outcome, drawn | (sign.abs() == 1), "-1, 0 or 1")
        decisive = (1 + tau - sign * d).relu()
        losses = torch.where(drawn, (1 - tau + d).relu() + (1 - tau - d).relu(), decisive)
        return reduce(factor * losses, d.numel(), self.reduction).to(result_dtype(first, second))

    def predict(self, first: Tensor, second: Tensor) -> Tensor:
        """The outcome: the sign of `second - first` beyond the threshold, and 0 within it.

        Args:
            first, second: as in a call of the module, whose errors it raises.

        Returns:
            int64, in the scores' shape.
        """
        with torch.no_grad():
            d, tau = self._difference(first, second), self.threshold
            return (d > tau).long() - (d < -tau).long()

    def extra_repr(self) -> str:
        return "" if self.reduction == "mean" else f"reduction={self.reduction!r}"
