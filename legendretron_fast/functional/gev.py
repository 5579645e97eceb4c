"""The GEV loss and its link."""

from torch import Tensor

from .._core.checks import check_float, check_xi
from .._ops.dispatch import run
from .._ops.operations import GEV
from .._options import Operands, Options, accumulator
from ..reference import gev
from ._rows import with_result_dtype


def gev_loss(
    input: Tensor,
    target: Tensor,
    xi: float,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """The loss of `GEVLoss`, whose errors it raises.

    Args:
        input: scores of any shape.
        target: floating-point labels from 0 to 1, in the shape of `input`.
        xi, weight, pos_weight, reduction, backend: as in `GEVLoss`.

    Returns:
        A scalar (), or the shape of `input` under `reduction="none"`.

    Example:
        >>> scores, labels = torch.zeros(2, requires_grad=True), torch.tensor([0.0, 1.0])
        >>> lf.functional.gev_loss(scores, labels, 0.5, reduction="sum").backward()
        >>> scores.grad  # the probability less the label
        tensor([ 0.3679, -0.6321])
    """
    check_float("input", input, input)
    options = Options(reduction=reduction, backend=backend, xi=xi)
    operands = Operands(input, target, weight, pos_weight=pos_weight)
    return run(GEV, operands, with_result_dtype(options, input, target))[0]


def gev_prob(input: Tensor, xi: float) -> Tensor:
    """P(y = 1) = exp(−(1 + ξ s)^(−1/ξ)), which is 0 or 1 outside the support.

    Args:
        input: scores s of any shape.
        xi: ξ, from −4 up to but not including 1.

    Returns:
        The probabilities, in the shape of `input`.

    Raises:
        ValueError: `xi` is out of range.
        TypeError: `input` is not a floating-point tensor.

    Example:
        >>> lf.functional.gev_prob(torch.tensor([-3.0, 0.0, 2.0]), 0.5)
        tensor([0.0000, 0.3679, 0.7788])
    """
    check_float("input", input, input)
    check_xi(xi)
    dtype = with_result_dtype(Options(), input).out_dtype or input.dtype
    return gev.gev_prob(input.to(accumulator(input.dtype)), xi).to(dtype)
