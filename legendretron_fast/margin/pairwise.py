"""AUC surrogates over all positive-negative pairs, without forming the pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_choice
from ._checks import binary_batch, check_number, result_dtype


def _square(scores: Tensor, positive: Tensor, margin: float) -> Tensor:
    """The two classes' variances, plus the squared shortfall between their means."""
    means, variances = [], []
    for member in positive, ~positive:
        count = member.sum().clamp_min(1)
        means.append((scores * member).sum() / count)
        variances.append(((scores - means[-1]).square() * member).sum() / count)
    return variances[0] + variances[1] + (margin - means[0] + means[1]).square()


def _squared_hinge(scores: Tensor, positive: Tensor, margin: float) -> Tensor:
    """Lift the negatives by the margin, then walk up the sorted scores.

    A negative pays the squared distance to each positive below it. The count of those positives,
    their summed distances and their summed squares all grow by non-negative steps, so nothing
    cancels, wherever the scores lie.
    """
    lifted, order = torch.where(positive, scores, scores + margin).sort()
    positive = positive[order]
    step = lifted.diff()
    count = positive.cumsum(0)[:-1]
    growth = count * step
    distances = growth.cumsum(0)
    squares = (step * (2 * distances - growth)).cumsum(0)
    pairs = positive.sum() * (~positive).sum()
    return (F.pad(squares, (1, 0))[: scores.shape[0]] * ~positive).sum() / pairs.clamp_min(1)


_SURROGATES = {"squared_hinge": _squared_hinge, "square": _square}


def pairwise_auc_loss(
    scores: Tensor, labels: Tensor, *, margin: float = 1.0, surrogate: str = "squared_hinge"
) -> Tensor:
    """The functional form of `PairwiseAUCLoss`."""
    check_number("margin", margin, zero=True)
    check_choice("surrogate", surrogate, tuple(_SURROGATES))
    flat, positive, factor = binary_batch(scores, labels)
    has_pairs = positive.any() & ~positive.all()
    # In float32, a score near 1,000 would round the margin added to it to four digits.
    wide = torch.where(has_pairs, flat.double(), 0.0)
    loss = _SURROGATES[surrogate](wide, positive, margin)
    return (loss * has_pairs * factor).to(result_dtype(scores))


class PairwiseAUCLoss(nn.Module):
    """The mean of a surrogate over every pair of a positive's score p and a negative's score q.

    Call it as `(scores, labels)`, each of shape (N,) or (N, 1), with labels of 0 or 1 in any
    dtype. A batch that lacks a class has no pairs: its loss and its gradient are 0. After
    Rust & Hocking (2023).

    Args:
        margin: by how much a positive should outscore a negative.
        surrogate: "squared_hinge" is `relu(margin - p + q) ** 2`, in O(N log N) time. "square" is
            `(margin - p + q) ** 2`, in O(N).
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
