"""Cross-entropy: the fused kernels with no net."""

from torch import Tensor

from .._core.torch_state import legacy_reduction
from .._options import Options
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
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each row's loss, before class weights.
        softcap: logits become `softcap * tanh(logits / softcap)` first, but for masks.
        class_dim: the dimension of the classes, such as −1 for logits (batch, time, classes).
        backend: "auto" goes by the device; "cpu", "triton" and "reference" run or raise.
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
    return row_loss(input, target, weight, None, None, None, options, class_dim)
