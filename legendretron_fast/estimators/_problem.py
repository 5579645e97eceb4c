"""A training set with its loss, from which any number of linear models can be fitted."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._train.loop import Linear, Recipe, train
from ._drawing import DrawingFrom
from ._features import Scaling


class Learner(NamedTuple):
    """`model` is `linear`, followed by any logit that is fixed at 0."""

    linear: Linear
    model: nn.Module
    criterion: Any
    generator: torch.Generator  # which drew them, and goes on to shuffle the rows


class _Subset(NamedTuple):
    """Some rows of a matrix, without a copy."""

    matrix: Any
    rows: Tensor

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        return self.matrix.index_select(0, self.rows.index_select(0, rows))


@dataclasses.dataclass
class Problem:
    """`labels` are class indices, and `weights` are positive."""

    X: Any
    labels: np.ndarray
    weights: np.ndarray
    new_loss: Callable[[], Any]
    logit_count: Callable[[Any], int]  # that a loss takes
    dtype: torch.dtype
    seed: int  # of every fit, so that only their settings differ
    device: str = "cpu"
    binary: bool = False  # the loss takes one score, and a column of 0 and 1
    padded: bool = False  # the last logit is fixed at 0
    _scaled: dict[str, tuple[Scaling, Any]] = dataclasses.field(default_factory=dict)

    def scaled(self, kind: str) -> tuple[Scaling, Any]:
        """The scaling and the scaled rows. Only the last kind is kept, as they may be large."""
        if kind not in self._scaled:
            self._scaled.clear()
            scaling = Scaling.of(self.X, self.weights, kind)
            self._scaled[kind] = scaling, scaling.apply(self.X, self.dtype, self.device)
        return self._scaled[kind]

    def targets(self, labels: np.ndarray, weights: np.ndarray) -> tuple[Tensor, Tensor]:
        """Labels as the loss takes them, and weights that average 1."""
        target = torch.from_numpy(labels).to(self.device, torch.int64)
        relative = torch.from_numpy(weights / weights.mean()).to(self.device, self.dtype)
        return target.to(self.dtype)[:, None] if self.binary else target, relative

    def learner(self, kind: str) -> Learner:
        """An untrained model and loss."""
        scaling, generator = self.scaled(kind)[0], torch.Generator().manual_seed(self.seed)
        with DrawingFrom(generator):
            criterion = self.new_loss().to(self.device, self.dtype)
            outputs = self.logit_count(criterion) - self.padded
            linear = scaling.linear(self.X, outputs, self.dtype).to(self.device)
        model = nn.Sequential(linear, nn.ZeroPad1d((0, 1))) if self.padded else linear
        return Learner(linear, model, criterion, generator)

    def subset(self, kind: str, rows: np.ndarray) -> _Subset:
        return _Subset(self.scaled(kind)[1], torch.from_numpy(rows).to(self.device))

    def train(
        self,
        learner: Learner,
        kind: str,
        recipe: Recipe,
        *,
        without: np.ndarray | None = None,
        by_row: bool = False,
        on_epoch: Callable[[int, float], object] | None = None,
    ) -> list[float]:
        """Train on all rows but those in `without`. With `by_row` the loss is never reduced."""
        rows, labels, weights = self.scaled(kind)[1], self.labels, self.weights
        if without is not None:
            kept = np.delete(np.arange(len(labels)), without)
            rows, labels, weights = self.subset(kind, kept), labels[kept], weights[kept]
        target, relative = self.targets(labels, weights)
        by_row = by_row or weights.min() < weights.max()
        learner.criterion.reduction = "none" if by_row else "mean"
        return train(
            *(learner.model, learner.criterion, rows, target, recipe),
            row_weights=relative if by_row else None,
            on_epoch=on_epoch,
            generator=learner.generator,
        )

    @torch.no_grad()
    def probabilities(self, learner: Learner, scaled: Any, rows: np.ndarray) -> Tensor:
        """Those of each class, for these rows of the `scaled` ones."""
        logits = learner.model(scaled.index_select(0, torch.from_numpy(rows).to(self.device)))
        p = learner.criterion.prob(logits)
        return torch.cat([1 - p, p], 1) if self.binary else p

    @torch.no_grad()
    def scores(self, learner: Learner, kind: str, rows: np.ndarray) -> Tensor:
        """A score for each class of these rows. The largest is the prediction."""
        scaled, index = self.scaled(kind)[1], torch.from_numpy(rows).to(self.device)
        if not self.binary:
            return learner.criterion._scores(learner.model(scaled.index_select(0, index)))
        p = self.probabilities(learner, scaled, rows)
        return p.clamp_min(torch.finfo(p.dtype).eps).log()
