"""Entmax and sparsemax, and their Fenchel-Young losses."""

from torch import Tensor

from .._ops.operations import SQUASH
from .._options import Operands, Options
from ._rows import row_loss, row_map


def entmax(input: Tensor, alpha: float = 1.5, *, dim: int = -1, backend: str = "auto") -> Tensor:
    """Sparse probabilities along `dim`.

    Args:
        input: logits of any shape.
        alpha: from 1 (softmax) to 2 (sparsemax).
        dim: the dimension of the classes.
        backend: as in `CrossEntropyLoss`.

    Returns:
        The probabilities, in the shape of `input`.

    Raises:
        ValueError: `alpha` is out of range, or `input` is a scalar.
        TypeError: `input` is not a floating-point tensor.

    Example:
        >>> lf.functional.entmax(torch.tensor([1.0, 0.0, -2.0]))
        tensor([0.8307, 0.1693, 0.0000])
    """
    options = Options(loss="entmax", backend=backend, alpha=alpha)
    return row_map(SQUASH, Operands(input), options, dim)


def sparsemax(input: Tensor, *, dim: int = -1, backend: str = "auto") -> Tensor:
    """The nearest probability vector along `dim`.

    Args:
        input, dim, backend: as in `entmax`, whose errors it raises.

    Returns:
        The probabilities, in the shape of `input`.

    Example:
        >>> lf.functional.sparsemax(torch.tensor([1.0, 0.5, -2.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """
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
    """⟨z, p − y⟩ + H(p) − H(y), with p = entmax(z) and the Tsallis entropy H.

    Args:
        input, target: as in `cross_entropy`.
        alpha, weight, ignore_index, reduction, label_smoothing, softcap, class_dim, backend: as in
            `EntmaxLoss`, whose errors it raises.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Example:
        >>> lf.functional.entmax_loss(torch.tensor([[1.0, 1.0, -2.0]]), torch.tensor([0]))
        tensor(0.3905)
    """
    options = Options(
        loss="entmax",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        backend=backend,
        alpha=alpha,
    )
    return row_loss(Operands(input, target, weight), options, class_dim)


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
    """`entmax_loss` at `alpha=2`.

    Args:
        input, target: as in `cross_entropy`.
        weight, ignore_index, reduction, label_smoothing, softcap, class_dim, backend: as in
            `SparsemaxLoss`, whose errors it raises.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Example:
        >>> lf.functional.sparsemax_loss(torch.tensor([[1.0, 1.0, -2.0]]), torch.tensor([0]))
        tensor(0.2500)
    """
    options = Options(
        loss="entmax",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        backend=backend,
        alpha=2.0,
    )
    return row_loss(Operands(input, target, weight), options, class_dim)
