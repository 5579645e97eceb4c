"""Entmax and sparsemax, and their Fenchel-Young losses."""

from torch import Tensor

from .._ops.operations import SQUASH
from .._options import Options
from ._rows import row_loss, row_map


def entmax(input: Tensor, alpha: float = 1.5, *, dim: int = -1, backend: str = "auto") -> Tensor:
    """Sparse probabilities along `dim`, for `alpha` from 1 (softmax) to 2 (sparsemax)."""
    return row_map(
        SQUASH, input, (None,), Options(loss="entmax", backend=backend, alpha=alpha), dim
    )


def sparsemax(input: Tensor, *, dim: int = -1, backend: str = "auto") -> Tensor:
    """The nearest probability vector along `dim`."""
    return entmax(input, 2.0, dim=dim, backend=backend)


def entmax_loss(
    input: Tensor,
    target: Tensor,
    alpha: float = 1.5,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    class_dim: int = 1,
    backend: str = "auto",
) -> Tensor:
    """⟨z, p − y⟩ + H(p) − H(y), with p = entmax(z) and the Tsallis entropy H."""
    options = Options(
        loss="entmax",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        backend=backend,
        alpha=alpha,
    )
    return row_loss(input, target, weight, None, None, None, options, class_dim)


def sparsemax_loss(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    class_dim: int = 1,
    backend: str = "auto",
) -> Tensor:
    """`entmax_loss` at `alpha=2`."""
    options = Options(
        loss="entmax",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        backend=backend,
        alpha=2.0,
    )
    return row_loss(input, target, weight, None, None, None, options, class_dim)
