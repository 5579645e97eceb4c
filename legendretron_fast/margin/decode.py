"""What a hinge's scores say beyond their argmax: a ranking with ties, or an abstention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_choice, check_count, check_float
from .._core.shapes import as_rows, class_dim
from .._options import accumulator
from ..reference.targets import read_labels, reduce, spoil
from ._checks import check_integer


def _scores(input: Tensor) -> tuple[Tensor, int]:
    """`input` with its classes last, and the dimension that they came from."""
    dim = class_dim(input)
    check_float("input", input, input)
    if input.shape[dim] == 0:
        raise ValueError(f"input must have at least 1 class, got shape {tuple(input.shape)}")
    return input.detach().movedim(dim, input.dim() - 1).to(accumulator(input.dtype)), dim


def predict_or_abstain(input: Tensor, threshold: float = 0.5) -> Tensor:
    """The top class where it leads the next by more than `threshold`, and −1 elsewhere.

    For scores trained with `CrammerSingerLoss`, this rule is consistent when an error costs 1 and
    an abstention 1/2 (Ramaswamy, Tewari & Agarwal, 2018). A row with a NaN abstains.

    Args:
        input: scores of shape (C), (N, C) or (N, C, d1, ...).
        threshold: strictly between 0 and 1.

    Returns:
        int64, in the shape of `input` without its classes.

    Raises:
        ValueError: `threshold` is out of range, or `input` has no classes.
        TypeError: `input` is not a floating-point tensor.

    Example:
        >>> lf.margin.predict_or_abstain(torch.tensor([[0.0, 2.0], [1.0, 1.2]]))
        tensor([ 1, -1])
    """
    if not 0 < threshold < 1:
        raise ValueError(f"threshold must be above 0 and below 1, got {threshold}")
    scores, _ = _scores(input)
    if scores.shape[-1] == 1:
        scores = F.pad(scores, (0, 1), value=-torch.inf)
    top, classes = scores.topk(2)
    return torch.where(top[..., 0] - top[..., 1] > threshold, classes[..., 0], -1)


def predict_ordered_partition(input: Tensor) -> Tensor:
    """Rank the classes with ties, from scores trained with `WestonWatkinsLoss`.

    The distances below the top score are rounded to whole margins, at the offset that is furthest
    from all of them. The excess `ordered_partition_loss` is then at most C times the excess
    Weston-Watkins risk.

    Args:
        input: scores of shape (C), (N, C) or (N, C, d1, ...). Classes at −inf or NaN share the
            last bucket.

    Returns:
        Each class's bucket, as int64 in the shape of `input`. The best bucket is 0, and no number
        is skipped.

    Raises:
        ValueError: `input` has no classes.
        TypeError: `input` is not a floating-point tensor.

    Example:
        >>> lf.margin.predict_ordered_partition(torch.tensor([1.2, 0.9, -0.3, 0.1]))
        tensor([0, 0, 1, 1])
    """
    scores, dim = _scores(input)
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    top = scores.amax(-1, keepdim=True)
    depth, order = torch.where(scores == top, 0.0, top - scores).sort(-1)
    whole = depth.floor()
    fraction = (depth - whole).nan_to_num(0.0)
    edges = F.pad(fraction.sort(-1).values, (0, 1), value=1.0)
    widest = edges.diff().argmax(-1, keepdim=True)
    # Counting whole margins and the cut apart keeps this exact however far down a score lies.
    level = whole + (fraction > edges.gather(-1, widest))
    buckets = F.pad((level[..., 1:] != level[..., :-1]).cumsum(-1), (1, 0))
    return torch.empty_like(buckets).scatter(-1, order, buckets).movedim(buckets.dim() - 1, dim)


def ordered_partition_loss(
    buckets: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The discrete loss that the Weston-Watkins hinge is consistent for (Wang & Scott, 2020).

    With U_i classes in the best i buckets and the label in the b-th, it is U_1 + … + U_b − 1. It
    is a metric, with no gradient.

    Args:
        buckets: integers of shape (C), (N, C) or (N, C, d1, ...), as `predict_ordered_partition`
            gives them. Lower is better, and only their order counts.
        target: integer labels, shaped as for `CrossEntropyLoss`.
        ignore_index, reduction: as in `CrossEntropyLoss`.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Raises:
        TypeError: `buckets` or `target` does not hold integers.
        ValueError: their shapes do not fit, or `reduction` is another.
        IndexError: a label is out of range. On a GPU the loss is NaN instead.

    Example:
        >>> buckets = torch.tensor([[0, 0, 1], [0, 0, 1]])
        >>> lf.margin.ordered_partition_loss(buckets, torch.tensor([0, 2]), reduction="none")
        tensor([1., 4.])
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    check_integer("buckets", buckets, buckets)
    check_integer("target", target, buckets)
    rows, labels, shape = as_rows(buckets, target.long())
    labels, ignored, bad = read_labels(labels, rows.shape[1], ignore_index)
    own = rows.gather(1, labels[:, None])

    # The last class of each bucket stands at position U_i.
    ranked = rows.sort(1).values
    last = F.pad(ranked[:, 1:] != ranked[:, :-1], (0, 1), value=True)
    position = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    counts = (position * (last & (ranked <= own))).sum(1) - 1
    losses = counts.masked_fill(ignored, 0).to(torch.get_default_dtype())
    return reduce(spoil(losses, bad).view(shape), (~ignored).sum(), reduction)
