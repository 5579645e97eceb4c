"""What every multiclass loss module shares."""

from typing import Any

import torch
from torch import Tensor

from .._core import shapes
from .._core.allowed import best_class
from .._core.checks import check_options
from .._core.torch_state import Loss
from .._core.versioned import LoadsWhole
from .._options import Options
from ..functional._rows import row_loss

# The net's rows and scalars, and the canonical link's raw parameters.
Learned = tuple[Tensor | None, Tensor | None, Tensor | None]


class MulticlassLoss(Loss, LoadsWhole):
    """A loss on the fused row pipeline, with `nn.CrossEntropyLoss`'s options.

    A subclass says which loss it is through `_options`, and gives its parameters through
    `_learned`. As in torch, the options are plain attributes that may be changed between calls.
    """

    weight: Tensor | None
    class_dim = 1  # for a module that was pickled without one

    def __init__(
        self,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        z_loss: float,
        softcap: float | None,
        backend: str,
        class_dim: int = 1,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.softcap = softcap
        self.backend = backend
        shapes.check_class_dim(class_dim)
        self.class_dim = int(class_dim)

    def _options_of(self, loss: str, **own: Any) -> Options:
        """The options that every loss has, with the name and the further fields of this one."""
        return Options(
            loss=loss,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            backend=self.backend,
            **own,
        )

    def _options(self) -> Options:
        raise NotImplementedError

    def _validate(self) -> None:
        """Check the options, and make NumPy's numbers Python's, which torch.compile needs."""
        check_options(self._options())
        self.ignore_index = int(self.ignore_index)
        self.label_smoothing, self.z_loss = float(self.label_smoothing), float(self.z_loss)
        self.softcap = None if self.softcap is None else float(self.softcap)

    def _dim(self, input: Tensor) -> int:
        return shapes.class_dim(input, self.class_dim)

    def _learned(self) -> Learned:
        return None, None, None

    def _observe(self, input: Tensor, target: Tensor) -> None:
        """See a batch before its loss is taken: check its size, or initialise from it."""

    def _scores(self, input: Tensor) -> Tensor:
        """Scores in the order of the classes' probabilities."""
        return input

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        self._observe(input, target)
        return row_loss(
            input, target, self.weight, *self._learned(), self._options(), self.class_dim
        )

    def predict(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """The most probable class, in the shape of a target.

        `allowed`, here and in `prob` and `log_prob`, is a boolean mask that broadcasts to the
        probabilities' shape. It rules out the classes where it is false, after the net has seen
        all the logits.
        """
        with torch.no_grad():
            return best_class(self._scores(input), allowed, self.class_dim)

    def extra_repr(self) -> str:
        names = "reduction", "ignore_index", "label_smoothing", "z_loss", "softcap", "backend"
        changed = [n for n in names if getattr(self, n) != Options._field_defaults[n]]
        changed += ["class_dim"] if self.class_dim != 1 else []
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)

    def _describe(self, *names: str) -> str:
        """`extra_repr`, led by these attributes."""
        own = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join(filter(None, [*own, MulticlassLoss.extra_repr(self)]))
