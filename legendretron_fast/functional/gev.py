"""The GEV loss and its link."""

from torch import Tensor

from .._core.checks import check_float, check_xi
from .._ops.operations import GEV
from .._options import Options, accumulator
from ..autograd import _apply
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
    """The loss of `GEVLoss`. The keywords are those of `binary_cross_entropy_with_logits`."""
    check_float("input", input, input)
    options = Options(reduction=reduction, backend=backend, xi=xi)
    return _apply(
        GEV, (input, target, weight, pos_weight), with_result_dtype(options, input, target)
    )


def gev_prob(input: Tensor, xi: float) -> Tensor:
    """P(y = 1) = exp(−(1 + ξ s)^(−1/ξ)), which is 0 or 1 outside the support."""
    check_float("input", input, input)
    check_xi(xi)
    dtype = with_result_dtype(Options(), input).out_dtype or input.dtype
    return gev.gev_prob(input.to(accumulator(input.dtype)), xi).to(dtype)
