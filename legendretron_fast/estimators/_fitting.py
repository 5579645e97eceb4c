"""The pieces of a fit: its recipe, its row weights, and early stopping."""

import copy
import math
from typing import Any

import numpy as np
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor, nn

from .._train.loop import Recipe

_MIN_STEPS = 3000  # on letter's validation rows, half as many cost the net a point
_EVALUATION_ROWS = 1024


def default_recipe(rows: int, total_weight: float, batch_size: int | None = None) -> Recipe:
    """Our recipe for a training set. Its decay is a standard normal prior on each parameter."""
    recipe = Recipe(weight_decay=1 / total_weight)
    batch_size = batch_size or recipe.batch_size
    epochs = max(recipe.epochs, math.ceil(_MIN_STEPS / math.ceil(rows / batch_size)))
    return recipe._replace(epochs=epochs, batch_size=batch_size)


def class_weights(
    class_weight: Any, classes: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """A weight for each class. "balanced" gives every class the same total weight."""
    if class_weight == "balanced":
        totals = np.bincount(labels, weights, len(classes))
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
    result = compute_class_weight(class_weight, classes=classes, y=classes[labels])
    if not (np.isfinite(result).all() and (result >= 0).all()):
        raise ValueError(f"class_weight must be finite and at least 0, got {class_weight}")
    return result


def hold_out(labels: np.ndarray, fraction: float, rng: np.random.RandomState) -> np.ndarray:
    """A mask of random validation rows that leaves every class a training row."""
    order = rng.permutation(len(labels))
    spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
    if not len(spare):
        raise ValueError("early_stopping needs a class with two rows, to hold one of them out")
    held = np.zeros(len(labels), dtype=bool)
    held[spare[: math.ceil(fraction * len(labels))]] = True
    return held


class EarlyStopping:
    """Follows the weighted validation loss, and remembers the best parameters."""

    def __init__(
        self, model: nn.Module, criterion: nn.Module, rows: Any, labels: Tensor, weights: Tensor
    ) -> None:
        self.pair = nn.ModuleList([model, criterion])
        self.rows, self.labels, self.weights = rows, labels, weights / weights.sum()
        self.losses: list[float] = []
        self.best: dict[str, Any] = {}

    @torch.no_grad()
    def epochs_since_best(self) -> int:
        """Evaluate the epoch that has just ended."""
        model, criterion = self.pair
        total = 0.0
        for rows in torch.arange(len(self.labels)).to(self.labels.device).split(_EVALUATION_ROWS):
            losses = criterion(model(self.rows.index_select(0, rows)), self.labels[rows])
            total += float(losses.flatten() @ self.weights[rows])
        self.losses.append(total)
        since = len(self.losses) - 1 - int(np.argmin(self.losses))
        if since == 0:
            self.best = copy.deepcopy(self.pair.state_dict())
        return since

    def restore(self) -> None:
        self.pair.load_state_dict(self.best)
