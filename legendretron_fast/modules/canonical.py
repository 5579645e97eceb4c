"""The exactly canonical learned link."""

import torch
from torch import Tensor

from .._core.allowed import rule_out
from .._core.shapes import class_dim
from .._ops.operations import SQUASH
from .._options import Options
from ..functional._rows import row_map
from ..reference import pipeline
from .base import Learned
from .learned import LearnedLoss


class CanonicalLinkLoss(LearnedLoss):
    """A learned link that is the gradient of a convex function, and its loss.

    p_i = φ(z_i − τ), where φ(t) = Σ_k w_k exp(s_k t) and τ makes the probabilities sum to 1. The
    last term is fixed at w = s = 1 and the other rates stay in (0, 1), so the link cannot rescale
    the logits. The slow terms learn a floor under every class, which absorbs label noise.

    Args:
        num_classes: C.
        terms: terms in φ, from 1 (softmax) to 8.
        objective: "likelihood" is −log p_y. "fenchel_young" is convex in the logits, with gradient
            p − y. Under it the link's parameters still take the likelihood's gradient, since
            minimising a Fenchel-Young loss over its own entropy collapses the entropy.
        z_loss: adds `z_loss * τ ** 2`.

    The other arguments are those of `CrossEntropyLoss`.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        terms: int = 3,
        objective: str = "likelihood",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, ignore_index, reduction, label_smoothing, z_loss, softcap, backend)
        self.terms = terms
        self.objective = objective
        self._set_up(num_classes, terms, device, dtype)
        self._validate()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_link()
        self._renewed()

    def _options(self) -> Options:
        return self._options_of("canonical", objective=self.objective, pinned=True)

    def _learned(self) -> Learned:
        return None, None, self.link

    def _observe(self, input: Tensor, target: Tensor) -> None:
        self._scores(input)

    def _scores(self, input: Tensor) -> Tensor:
        dim = class_dim(input)
        if input.shape[dim] != self.num_classes:
            raise ValueError(
                f"input has {input.shape[dim]} classes along dimension {dim} of "
                f"{tuple(input.shape)}, but num_classes is {self.num_classes}"
            )
        return input

    def _link_input(self, input: Tensor) -> Tensor:
        return pipeline.net(self._scores(input), None, None, self._options())

    def log_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Log-probabilities, in the shape of `input`."""
        scores = rule_out(self._scores(input), allowed)
        return row_map(SQUASH, scores, (self.link,), self._options())

    def extra_repr(self) -> str:
        return self._describe("num_classes", "terms", "objective")
