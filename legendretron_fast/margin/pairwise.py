"""AUC surrogates over all positive-negative pairs, without forming the pairs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_choice
from .._core.devices import in_float64
from ._checks import binary_batch, check_number, result_dtype


def _square(scores: Tensor, positive: Tensor, margin: float) -> Tensor:
    """The two classes' variances, plus the squared shortfall between their means."""
    means, variances = [], []
    for member in positive, ~positive:
        count = member.sum().clamp_min(1)
        means.append((scores * member).sum() / count)
        variances.append(((scores - means[-1]).square() * member).sum() / count)
    return variances[0] + variances[1] + (margin - means[0] + means[1]).square()


def _running(increments: Tensor) -> Tensor:
    """A total at each sorted score, from its increments between neighbours."""
    return F.pad(increments.cumsum(0), (1, 0))


def _hinge(scores: Tensor, positive: Tensor, margin: float, cubed: bool = False) -> Tensor:
    """Lift the negatives by the margin, then walk up the sorted scores.

    A negative pays a power of its distance to each positive below it. The count of those positives
    and the sums of each power of their distances all grow by non-negative steps, so nothing
    cancels, wherever the scores lie.
    """
    lifted, order = torch.where(positive, scores, scores + margin).sort()
    positive = positive[order]
    step = lifted.diff()
    growth = positive.cumsum(0)[:-1] * step
    distances = _running(growth)[:-1]
    powers = _running(step * (2 * distances + growth))
    if cubed:
        powers = _running(step * (3 * powers[:-1] + step * (3 * distances + growth)))
    pairs = positive.sum() * (~positive).sum()
    return (powers * ~positive).sum() / pairs.clamp_min(1)


def _cubed_hinge(scores: Tensor, positive: Tensor, margin: float) -> Tensor:
    return _hinge(scores, positive, margin, cubed=True)


_SURROGATES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "squared_hinge": _hinge,
    "cubed_hinge": _cubed_hinge,
    "square": _square,
}


def pairwise_auc_loss(
    scores: Tensor, labels: Tensor, *, margin: float = 1.0, surrogate: str = "squared_hinge"
) -> Tensor:
    """The functional form of `PairwiseAUCLoss`, whose errors it raises.

    Args:
        scores, labels, margin, surrogate: as in `PairwiseAUCLoss`.

    Returns:
        A scalar ().

    Example:
        >>> lf.margin.pairwise_auc_loss(torch.tensor([1.0, 0.5]), torch.tensor([1, 0]))
        tensor(0.2500)
    """
    check_number("margin", margin, zero=True)
    check_choice("surrogate", surrogate, tuple(_SURROGATES))
    flat, positive, factor = binary_batch(scores, labels)
    # In float32, a score near 1,000 would round the margin added to it to four digits.
    wide = in_float64(flat)
    positive = positive.to(wide.device)
    has_pairs = positive.any() & ~positive.all()
    loss = _SURROGATES[surrogate](torch.where(has_pairs, wide, 0.0), positive, margin)
    return (loss * has_pairs * factor.to(wide.device)).to(result_dtype(scores)).to(scores.device)


class PairwiseAUCLoss(nn.Module):
    """The mean of a surrogate over every pair of a positive's score p and a negative's score q.

    A batch that lacks a class has no pairs: its loss and its gradient are 0. After
    Rust & Hocking (2023).

    Args:
        margin: by how much a positive should outscore a negative.
        surrogate: "squared_hinge" is `relu(margin - p + q) ** 2`, and "cubed_hinge" has power 3
            (Yan et al., 2003), both in O(N log N) time. "square" is `(margin - p + q) ** 2`,
            in O(N).

    Shape:
        scores: (N,) or (N, 1).
        labels: (N,) or (N, 1), each 0 or 1, in any dtype.
        output: a scalar ().

    Raises:
        ValueError: `margin` is negative, `surrogate` is another, a shape does not fit, or a label
            is neither 0 nor 1. On a GPU or under `torch.compile`, such a label makes the loss NaN
            instead.
        TypeError: `scores` is not a floating-point tensor.

    Example:
        >>> lf.PairwiseAUCLoss()(torch.tensor([1.0, 0.5, -1.0]), torch.tensor([1, 0, 0]))
        tensor(0.1250)
    """

    def __init__(self, margin: float = 1.0, *, surrogate: str = "squared_hinge") -> None:
        super().__init__()
        check_number("margin", margin, zero=True)
        check_choice("surrogate", surrogate, tuple(_SURROGATES))
        self.margin = margin
        self.surrogate = surrogate

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return pairwise_auc_loss(scores, labels, margin=self.margin, surrogate=self.surrogate)

    def extra_repr(self) -> str:
        return f"margin={self.margin}, surrogate={self.surrogate!r}"
