"""What every multiclass loss module shares."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import shapes
from .._core.allowed import best_class, rule_out
from .._core.checks import FLOATS, check_count, check_options
from .._core.torch_state import HALVES, TorchLoss
from .._core.versioned import LoadsWhole
from .._ops.running_table import RunningTable
from .._options import MAX_CLASSES, Options
from ..functional._rows import with_result_dtype
from ..reference import pipeline

# The net's rows and scalars, and the canonical link's raw parameters.
Learned = tuple[Tensor | None, Tensor | None, Tensor | None]


class MulticlassLoss(TorchLoss, LoadsWhole):
    """A loss on the fused row pipeline, with `nn.CrossEntropyLoss`'s options.

    A subclass's `forward` calls its functional form. For the linear head and for sharding, it says
    which loss it is through `_options`, and gives its parameters through `_learned`. As in torch,
    the options are plain attributes that may be changed between calls.
    """

    weight: Tensor | None
    class_dim = 1  # for a module that was pickled without one
    num_classes: int  # of those that call `_set_classes`
    running_table: RunningTable | None = None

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

    def _set_classes(
        self, num_classes: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        """For a loss that knows its class count: record it, and fit `weight` to it."""
        check_count("num_classes", num_classes, 2, MAX_CLASSES)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64; got {dtype}")
        if self.weight is not None:
            if self.weight.shape != (num_classes,):
                raise ValueError(
                    f"weight must have shape ({num_classes},), got {tuple(self.weight.shape)}"
                )
            self.weight = self.weight.to(device=device, dtype=dtype)
        self.num_classes = int(num_classes)

    def _with_all_classes(self, input: Tensor) -> Tensor:
        """`input`, if it has one logit for each of `num_classes`."""
        shapes.check_classes(input, self.class_dim, self.num_classes)
        return input

    def _learned(self) -> Learned:
        return None, None, None

    def _scores(self, input: Tensor) -> Tensor:
        """Scores in the order of the classes' probabilities."""
        return input

    def predict(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """The most probable class: for a hinge, the one with the highest score.

        Args:
            input: logits (C), (N, C) or (N, C, d1, …), as the loss takes them.
            allowed: a boolean mask that broadcasts to the probabilities' shape. It rules out the
                classes where it is false, after a net has seen all the logits.

        Returns:
            int64, in the shape of `input` without its classes.

        Raises:
            TypeError: `input` is no tensor, or `allowed` is not boolean.
            ValueError: `input` does not fit `num_classes`, or `allowed` does not broadcast or keeps
                no class in a row. On a GPU or under `torch.compile`, such a row predicts −1.
        """
        with torch.no_grad():
            return self._best(input, allowed)

    def _rounded_once(self, compute: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """`compute(input)`, with no step on the way rounded to half precision."""
        if not (isinstance(input, Tensor) and input.dtype in HALVES):
            return compute(input)
        dtype = with_result_dtype(Options(), input).out_dtype or input.dtype
        return compute(input.float()).to(dtype)

    def _log_softmax(self, input: Tensor, allowed: Tensor | None) -> Tensor:
        """Of the logits after the softcap."""
        dim, options = self._dim(input), self._options()

        def compute(input: Tensor) -> Tensor:
            return rule_out(pipeline.net(input, None, None, options), allowed, dim).log_softmax(dim)

        return self._rounded_once(compute, input)

    def _best(self, input: Tensor, allowed: Tensor | None) -> Tensor:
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
