"""The one training loop: minibatch Adam over a model and its loss. It needs no extras.

model = Linear(features.shape[1], classes)
train(model, criterion, features, labels, Recipe(epochs=30), on_epoch=print)
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

# How the estimator may scale features for this loop. The command lists them without its extras.
SCALINGS = ("standard", "shared", "max", "none")
_EPOCHS_PER_DECAY = 4


class DivergedError(ValueError):
    """The training loss is not finite."""


class Recipe(NamedTuple):
    """How to train.

    Attributes:
        weight_decay: L2 on every parameter, the loss's too, added to the gradient as in
            `torch.optim.Adam`.
        step_decay: what multiplies the rate every four epochs. None is a cosine down to zero.
    """

    epochs: int = 30
    batch_size: int = 256
    learning_rate: float = 0.01
    weight_decay: float = 0.0
    step_decay: float | None = None

    def rate(self, epoch: float) -> float:
        """The learning rate after this many epochs."""
        if self.step_decay is None:
            return self.learning_rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return self.learning_rate * self.step_decay ** (epoch // _EPOCHS_PER_DECAY)


# Lam, Walder, Penev & Nock's, for the LIBSVM sets.
PAPER_RECIPE = Recipe(epochs=240, batch_size=64, weight_decay=0.01, step_decay=0.95)


class Linear(nn.Module):
    """`nn.Linear` with its weight stored as (features, outputs), which sparse batches need."""

    def __init__(self, features: int, outputs: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        bound = features**-0.5
        self.weight = nn.Parameter(torch.empty(features, outputs, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, dtype=dtype))
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return torch.addmm(self.bias, input, self.weight)


class _Adam:
    """`torch.optim.Adam(fused=True)` without its bookkeeping, which outweighs a small batch."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self.parameters = [p for p in parameters if p.requires_grad and p.numel()]
        self.weight_decay = weight_decay
        self.means = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters]
        device = self.parameters[0].device
        self.counts = [torch.zeros((), dtype=torch.float32, device=device) for _ in self.parameters]

    def step(self, loss: Tensor, rate: float) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        grads: Any = [p.grad for p in self.parameters]
        with torch.no_grad():
            adam(
                self.parameters,
                grads,
                self.means,
                self.squares,
                [],
                self.counts,
                fused=True,
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=self.weight_decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )


def train(
    model: nn.Module,
    criterion: nn.Module,
    features: Any,
    labels: Tensor,
    recipe: Recipe,
    *,
    row_weights: Tensor | None = None,
    on_epoch: Callable[[int, float], object] | None = None,
    generator: torch.Generator | None = None,
) -> list[float]:
    """Train `model` and `criterion` in place, and return each epoch's mean loss.

    Args:
        features: a tensor, or anything else with a tensor's `index_select`.
        row_weights: these should average 1, and `criterion` must then have `reduction="none"`.
        on_epoch: called with the number of epochs done and the last one's loss. A true result
            stops the training.
        generator: shuffles the rows. None is torch's global one.
    """
    optimiser = _Adam([*model.parameters(), *criterion.parameters()], recipe.weight_decay)
    history: list[float] = []
    for epoch in range(recipe.epochs):
        order = torch.randperm(len(labels), generator=generator)
        batches = order.to(labels.device).split(recipe.batch_size)
        losses = []
        with torch.enable_grad():
            for index, rows in enumerate(batches):
                scores = model(features.index_select(0, rows))
                loss = criterion(scores, labels.index_select(0, rows))
                if row_weights is not None:
                    loss = (loss.flatten() * row_weights.index_select(0, rows)).mean()
                optimiser.step(loss, recipe.rate(epoch + index / len(batches)))
                losses.append(loss.detach())
        history.append(float(torch.stack(losses).mean()))
        if not math.isfinite(history[-1]):
            raise DivergedError(
                f"the loss became {history[-1]} in epoch {epoch + 1}: lower the learning rate "
                f"from {recipe.learning_rate}, or scale the features"
            )
        if on_epoch is not None and on_epoch(epoch + 1, history[-1]):
            break
    for parameter in optimiser.parameters:
        parameter.grad = None
    return history


def with_label_noise(
    labels: np.ndarray, classes: int, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Class indices, each moved with probability `rate` to one of the others, uniformly."""
    moved = (labels + rng.integers(1, classes, len(labels))) % classes
    return np.where(rng.random(len(labels)) < rate, moved, labels)
