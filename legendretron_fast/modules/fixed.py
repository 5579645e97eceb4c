"""The multiclass losses that have nothing to learn."""

from torch import Tensor

from .._core.allowed import rule_out
from .._core.torch_state import legacy_reduction
from .._ops.operations import SQUASH
from .._options import Options
from ..functional._rows import row_map, with_result_dtype
from ..reference import pipeline
from .base import MulticlassLoss


class CrossEntropyLoss(MulticlassLoss):
    """`nn.CrossEntropyLoss`, fused. See `functional.cross_entropy` for the extra arguments."""

    def __init__(
        self,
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
    ) -> None:
        if size_average is not None or reduce is not None:
            reduction = legacy_reduction(size_average, reduce)
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, z_loss, softcap, backend, class_dim
        )
        self._validate()

    def _options(self) -> Options:
        return self._options_of("softmax")

    def log_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Log-probabilities, in the shape of `input`."""
        dim, options = self._dim(input), with_result_dtype(self._options(), input)
        z = rule_out(pipeline.net(input, None, None, options), allowed, dim)
        return z.log_softmax(dim, dtype=options.out_dtype)

    def prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Probabilities, in the shape of `input`."""
        return self.log_prob(input, allowed=allowed).exp()


class EntmaxLoss(MulticlassLoss):
    """The Fenchel-Young loss of entmax, whose probabilities are sparse for 1 < `alpha` ≤ 2."""

    def __init__(
        self,
        alpha: float = 1.5,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        class_dim: int = 1,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, 0.0, softcap, backend, class_dim
        )
        self.alpha = float(alpha)
        self._validate()

    def _options(self) -> Options:
        return self._options_of("entmax", alpha=self.alpha)

    def prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Probabilities, in the shape of `input`."""
        dim = self._dim(input)
        return row_map(SQUASH, rule_out(input, allowed, dim), (None,), self._options(), dim)

    def log_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Log-probabilities: −inf, with no gradient, outside the support."""
        p = self.prob(input, allowed=allowed)
        return p.masked_fill(p == 0, 1.0).log().masked_fill(p == 0, float("-inf"))

    def extra_repr(self) -> str:
        return self._describe("alpha")


class SparsemaxLoss(EntmaxLoss):
    """`EntmaxLoss(alpha=2)`."""

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        class_dim: int = 1,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            2.0,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
            class_dim=class_dim,
            backend=backend,
        )
