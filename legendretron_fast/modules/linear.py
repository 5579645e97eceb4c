"""A linear head fused with its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._core.allowed import expanded
from .._core.checks import check_count
from .._core.head_checks import check_head_loss, check_head_topk
from .._core.versioned import Restores
from .._ops.head.chunks import Chunks
from .._options import MAX_CLASSES, MAX_ROWS, Operands, Options, class_count, holds_fixed_class
from ..functional._head import as_head_rows, head_loss, head_topk
from .base import MulticlassLoss
from .init import paper, streamed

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
        chunk_rows: rows whose logits exist at one time. By default they take about 50 MiB on a
            CPU, and up to 512 MiB or half the weight's size on a GPU. More rows make the matrix
            products more efficient.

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
        given = Operands(features, target, head_weight=weight, head_bias=bias)
        return self._call(self._loss, given)

    def _loss(self, given: Operands) -> Tensor:
        operands, options = self._prepare(given, True)
        if paper.is_due(self.loss):
            _initialise(self.loss, operands, options)
            # A DTensor's local view is stale once it has been written to.
            operands, options = self._prepare(given, True)
        loss = head_loss(operands, options, self.loss.running_table, self.loss.training)
        return loss.view(given.input.shape[:-1]) if options.reduction == "none" else loss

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
        if type(k) is not int:
            check_count("k", k, 1, MAX_CLASSES)
        given = Operands(features, allowed=allowed, head_weight=weight, head_bias=bias)
        return self._call(self._topk, given, k if isinstance(k, int) else int(k))

    def _topk(self, given: Operands, k: int) -> TopK:
        operands, options = self._prepare(given, False, k)
        batch = given.input.shape[:-1]
        if given.allowed is not None:
            loss: Any = self.loss
            check_head_topk(operands, options)  # a fault of the others' comes first
            classes = class_count(operands.head_weight.shape[0], options)
            mask = given.allowed, operands.input, (*batch, classes), -1
            whole = expanded(*mask) if options.shard is None else loss._expanded(*mask)
            operands = operands._replace(allowed=whole.reshape(-1, classes))
        values, indices = head_topk(operands, options)
        return TopK(values.view(*batch, k), indices.view(*batch, k))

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
        sharded = hasattr(type(loss), "_eagerly")
        return loss._eagerly(method, *arguments) if sharded else method(*arguments)

    def _prepare(self, given: Operands, has_target: bool, k: int = 1) -> tuple[Operands, Options]:
        loss: Any = self.loss
        if hasattr(type(loss), "_prepare_head"):
            return loss._prepare_head(given, has_target, self.chunk_rows, k)
        (rows, scalars, link), options = loss._learned(), loss._options()
        operands = given._replace(weight=loss.weight, rows=rows, scalars=scalars, link=link)
        prepared = as_head_rows(operands, options, has_target, chunk_rows=self.chunk_rows, k=k)
        classes, shape = getattr(loss, "num_classes", None), given.head_weight.shape
        if classes is not None and len(shape) == 2:
            fixed = holds_fixed_class(options)
            if shape[0] + fixed != classes:
                hint = " ('softmax+' fixes the last logit)" if fixed else ""
                raise ValueError(
                    f"weight has {shape[0]} rows, but a loss with num_classes={classes} takes "
                    f"{classes - fixed}{hint}"
                )
        return prepared

    def extra_repr(self) -> str:
        return "" if self.chunk_rows is None else f"chunk_rows={self.chunk_rows}"


def _initialise(loss: MulticlassLoss, operands: Operands, options: Options) -> None:
    check_head_loss(operands, options)
    features, chunks = operands.input, Chunks(operands, options)
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        each = chunks.each(features, None, chunks.products(operands))
        batch = ((which, logits) for which, _, logits in each)
        streamed.initialise(loss, operands.rows, operands.scalars, batch, operands.target, options)
