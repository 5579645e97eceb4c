"""Find the wrong labels of a data set. See docs/estimator.md for the method."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_X_y, gen_batches
from torch import Tensor
from tqdm.auto import tqdm

from .._train.loop import Recipe
from ..modules.noisy.loss import Confusion, NoiseTable, NoisyLabelLoss
from ._problem import Problem
from ._search import FOLDS, deal, evenly, short_search

_EPOCHS, _FEWEST_STEPS = 4, 200  # of each fold's model
_RATE = 0.02
# The table passes over the rows twice, as more would take chance mistakes for confusions. A small
# set needs more, to outweigh the table's prior.
_PASSES, _FEWEST_TABLE_ROWS = 2, 4000
_SCORES_PER_CHUNK = 2**20


class Audit(NamedTuple):
    """What `audit` found. Each class is given as an index into `classes`."""

    classes: np.ndarray  # the distinct labels, sorted
    given: np.ndarray  # for each row
    suggested: np.ndarray  # each row's most probable true class, which may be the given one
    quality: np.ndarray  # the probability that each row's true class is the given one
    noise_rate: float  # the estimated share of wrong labels
    confusions: list[Confusion]  # largest rate first


def _cross_fit(
    problem: Problem, seed: int, verbose: bool
) -> Callable[[], Iterator[tuple[np.ndarray, Tensor]]]:
    """A source of rows with their logits, each from a model that never saw that row.

    The exception is a class's only row, which no other row can speak for.
    """
    labels, sizes = problem.labels, np.bincount(problem.labels)
    batches = math.ceil(len(labels) * (1 - 1 / FOLDS) / Recipe().batch_size)
    epochs = max(_EPOCHS, math.ceil(_FEWEST_STEPS / batches))
    recipe = Recipe(epochs, learning_rate=_RATE, weight_decay=1 / len(labels))
    scaling, recipe = short_search(problem, recipe, seed, verbose)
    rng = np.random.default_rng(seed)
    folds, fitted = deal(labels, rng), []
    for fold in tqdm(np.unique(folds), unit="fold", disable=not verbose, leave=False):
        rows, learner = rng.permutation(np.flatnonzero(folds == fold)), problem.learner(scaling)
        held = rows[sizes[labels[rows]] > 1]
        problem.train(learner, scaling, evenly(recipe, len(labels) - len(held)), without=held)
        fitted.append((rows, learner))

    def logits() -> Iterator[tuple[np.ndarray, Tensor]]:
        for rows, learner in fitted:
            for part in gen_batches(len(rows), max(1, _SCORES_PER_CHUNK // len(sizes))):
                yield rows[part], problem.scores(learner, scaling, rows[part])

    return logits


def _posterior(logits: Tensor, labels: Tensor, table: NoiseTable) -> Tensor:
    """The probability of each true class, given both the features and the label."""
    chances = table.floor[labels, None].repeat(1, logits.shape[1])
    chances.scatter_add_(1, table.sources[labels].long().clamp(min=0), table.rates[labels])
    return (logits.double() + chances.log()).softmax(1)


def audit(X: Any, y: Any, *, seed: int = 0, verbose: bool = False) -> Audit:
    """Judge each label of `y`, given the dense or sparse features `X`."""
    X, y = check_X_y(X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
    classes, given = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"an audit needs two classes or more, but every label is {classes[0]}")
    problem = Problem(
        *(X, given, np.ones(len(y))),
        new_loss=lambda: NoisyLabelLoss(len(classes), sync=False),
        logit_count=lambda _: len(classes),
        dtype=torch.float32,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        unseen = _cross_fit(problem, seed, verbose)

    # The folds' own tables have learned from rows that their models may have memorised.
    noise, labels = problem.new_loss(), torch.from_numpy(given)
    with torch.enable_grad():
        for _ in range(max(_PASSES, _FEWEST_TABLE_ROWS // len(y))):
            for rows, logits in unseen():
                for part in gen_batches(len(rows), Recipe().batch_size):
                    noise(logits[part], labels[rows[part]])
    table, suggested, quality = noise.table(), np.empty_like(given), np.empty(len(y))
    for rows, logits in unseen():
        p = _posterior(logits, labels[rows], table).numpy()
        suggested[rows], quality[rows] = p.argmax(1), p[np.arange(len(p)), given[rows]]
    return Audit(classes, given, suggested, quality, 1 - quality.mean(), noise.confusions())
