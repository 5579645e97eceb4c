"""A linear head fused with its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._core.allowed import expanded
from .._core.checks import check_count
from .._core.versioned import Restores
from .._head.autograd import head_topk
from .._head.checks import autocasting, checked
from .._head.chunks import Head, Plan, chunks, with_plan_dtype
from .._options import MAX_ROWS, accumulator, class_count
from .base import MulticlassLoss
from .start import paper, streamed

_Result = TypeVar("_Result")


class TopK(NamedTuple):
    """The result of `LinearLoss.topk`."""

    values: Tensor
    indices: Tensor


class LinearLoss(Restores):
    """`loss(F.linear(features, weight, bias), target)`, without ever holding all the logits.

    The classes are the last dimension, as `nn.Linear` leaves them. Under "mean" and "sum" the
    forward pass computes the gradients as well, so evaluate under `torch.no_grad()`.

    Args:
        loss: any multiclass loss of this package. Its options and parameters apply.
        chunk_rows: rows whose logits exist at one time. By default they and their gradient take
            about 100 MiB on a CPU, and up to 1 GiB or the weight's size on a GPU. More rows make
            the matrix products more efficient.

    Shape:
        features: (…, D).
        weight: (C, D), or (C − 1, D) under "softmax+".
        target: integer labels (…), or probabilities (…, C).
        bias: None, or (C): one entry for each row of `weight`.
        output: a scalar (), or (…) under `reduction="none"`.

    Raises:
        TypeError: `loss` is not one of this package's, or `features`, `weight` and `bias` differ in
            dtype outside autocast.
        ValueError: `chunk_rows` is below 1, or a shape does not fit. The other errors are `loss`'s.

    Example:
        >>> output, head = torch.nn.Linear(16, 1000), lf.LinearLoss(lf.CrossEntropyLoss())
        >>> features, labels = torch.randn(4, 32, 16), torch.randint(1000, (4, 32))
        >>> head(features, output.weight, labels, output.bias).backward()
        >>> head.topk(features, output.weight, 5, output.bias).indices.shape
        torch.Size([4, 32, 5])
        >>> head.predict(features, output.weight, output.bias).shape
        torch.Size([4, 32])
    """

    def __init__(self, loss: MulticlassLoss, *, chunk_rows: int | None = None) -> None:
        super().__init__()
        if not isinstance(loss, MulticlassLoss):
            raise TypeError(
                "loss must be a multiclass loss module of legendretron_fast, such as "
                f"lf.CrossEntropyLoss(); got {type(loss).__module__}.{type(loss).__name__}"
            )
        if chunk_rows is not None:
            check_count("chunk_rows", chunk_rows, 1, MAX_ROWS)
        self.loss = loss
        self.chunk_rows = chunk_rows

    def forward(
        self, features: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return self._call(self._loss, features, weight, bias, target)

    def _loss(self, features: Tensor, weight: Tensor, bias: Tensor | None, target: Any) -> Tensor:
        head, plan = self._prepare(features, weight, bias, target, None)
        if paper.is_due(self.loss):
            _initialise(self.loss, head, plan)
            # A DTensor's local view is stale once it has been written to.
            head, plan = self._prepare(features, weight, bias, target, None)
        options = plan.options
        if options.reduction == "none":
            loss = self.loss._through_head(head, plan).view(features.shape[:-1])
        else:
            summed = plan._replace(options=options._replace(reduction="sum"))
            loss = self.loss._through_head(head, summed)
        if options.reduction == "mean":
            count = _counted(head, options.ignore_index, loss.dtype)
            # The mean of no rows is NaN with zero gradients, as in torch.
            loss = torch.where(count == 0, torch.nan, loss / count.where(count != 0, 1.0))
        return loss.to(_result_dtype(head, plan.dtype))

    def topk(
        self,
        features: Tensor,
        weight: Tensor,
        k: int,
        bias: Tensor | None = None,
        *,
        allowed: Tensor | None = None,
    ) -> TopK:
        """The k most probable classes, best first.

        Args:
            features, weight, bias: as in a call of the module.
            k: from 1 to C.
            allowed: a boolean mask that broadcasts to (…, C), and rules out the classes where it is
                false after the net. Those come last, with a value of −inf.

        Returns:
            A named tuple of `values` (…, k) and `indices` (…, k). The values are log-probabilities,
            or a hinge's scores, and take no gradient.

        Raises:
            ValueError: `k` is out of range, a shape does not fit, or `allowed` keeps no class in a
                row on a CPU.
            TypeError: `k` is no integer, or `allowed` is not boolean.
        """
        if k is None:
            raise TypeError("k must be an integer, got None")
        return self._call(self._topk, features, weight, bias, k, allowed)

    def _topk(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, k: int, allowed: Tensor | None
    ) -> TopK:
        head, plan = self._prepare(features, weight, bias, None, k, allowed is not None)
        classes = class_count(head.weight.shape[0], plan.options)
        check_count("k", k, 1, classes)
        if allowed is not None:
            loss: Any = self.loss
            mask = allowed, head.features, (*features.shape[:-1], classes), -1
            whole = expanded(*mask) if plan.options.shard is None else loss._expanded(*mask)
            allowed = whole.reshape(-1, classes)
        values, indices = head_topk(head, plan, k, allowed)
        shape = *features.shape[:-1], k
        return TopK(values.view(shape).to(_result_dtype(head, plan.dtype)), indices.view(shape))

    def predict(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        allowed: Tensor | None = None,
    ) -> Tensor:
        """The most probable class.

        Args:
            features, weight, bias, allowed: as in `topk`, whose errors it raises.

        Returns:
            int64 (…), as labels are shaped.
        """
        return self.topk(features, weight, 1, bias, allowed=allowed).indices[..., 0]

    # `distributed.shard_classes` gives a loss the methods that these look for.

    def _call(self, method: Callable[..., _Result], *arguments: Any) -> _Result:
        loss: Any = self.loss
        return (
            loss._eagerly(method, *arguments) if hasattr(loss, "_eagerly") else method(*arguments)
        )

    def _prepare(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Any,
        k: int | None,
        ruling: bool = False,
    ) -> tuple[Head, Plan]:
        loss: Any = self.loss
        head = Head(features, weight, bias, target, loss.weight, *loss._learned())
        if hasattr(loss, "_prepare_head"):
            return loss._prepare_head(head, self.chunk_rows, k, ruling)
        classes = getattr(loss, "num_classes", None)
        return checked(head, loss._options(), self.chunk_rows, classes, k)

    def extra_repr(self) -> str:
        return "" if self.chunk_rows is None else f"chunk_rows={self.chunk_rows}"


def _initialise(loss: MulticlassLoss, head: Head, plan: Plan) -> None:
    assert head.rows is not None and head.scalars is not None
    with torch.no_grad(), torch.autocast(head.features.device.type, enabled=False):
        every_row = with_plan_dtype(head._replace(target=None), plan)
        batch = ((which, logits) for which, _, logits in chunks(every_row, plan))
        streamed.initialise(loss, head.rows, head.scalars, batch, head.target, plan.options)


def _counted(head: Head, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What a mean divides by."""
    target = head.target
    if target.is_floating_point():
        return target.new_ones(target.shape[0], dtype=dtype).sum()
    kept = target != ignore_index
    if head.class_weight is None:
        return kept.sum().to(dtype)
    # A label out of range has raised already or, on a GPU, has made the loss NaN.
    labels = target.clamp(0, head.class_weight.shape[0] - 1)
    return head.class_weight.to(dtype)[labels].where(kept, 0.0).sum()


def _result_dtype(head: Head, dtype: torch.dtype) -> torch.dtype:
    """The dtype that the unfused loss has."""
    if head.target is not None and head.target.is_floating_point():
        for other in (head.target, head.class_weight):
            dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    return accumulator(dtype) if autocasting(head.features) else dtype
