"""Cross-entropy: the fused kernels with no net."""

from torch import Tensor

from .._core.torch_state import legacy_reduction
from .._options import Operands, Options
from ._rows import row_loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
    class_dim: int = 1,
    backend: str = "auto",
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, fused, with its arguments and its values.

    Args:
        input: logits (C), (N, C) or (N, C, d1, …).
        target: integer labels (), (N) or (N, d1, …), or probabilities in the shape of `input`.
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: as in torch.
        z_loss, softcap, class_dim, backend: as in `CrossEntropyLoss`, whose errors it raises.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Example:
        >>> logits, labels = torch.zeros(4, 7, 2), torch.randint(2, (4, 7))
        >>> lf.functional.cross_entropy(logits, labels, class_dim=-1)
        tensor(0.6931)
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    options = Options(
        loss="softmax",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        backend=backend,
    )
    return row_loss(Operands(input, target, weight), options, class_dim)
