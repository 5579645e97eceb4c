"""The temperature at which a model is as sure as it is right. See docs/estimator.md."""

from collections.abc import Iterable

import numpy as np
import torch
from sklearn.utils import gen_batches

from .._train.loop import DivergedError
from ._problem import Learner, Problem
from ._search import RANDOM_SHARES, SHARPNESS, Choice, chances_of, evenly, validation_folds

_SCORES_PER_CHUNK = 2**21
_MOST_STEPS = 1500  # over all folds, though one is always fitted


def tempered(p: np.ndarray, temperature: float) -> np.ndarray:
    """Each row to the power 1 / temperature. The order of the classes stays, and so does a zero."""
    if temperature == 1:
        return p
    powers = (p / p.max(1, keepdims=True)) ** (1 / temperature)
    return powers / powers.sum(1, keepdims=True)


def temperature_on(
    problem: Problem, parts: Iterable[tuple[Learner, object, np.ndarray, np.ndarray]]
) -> float:
    """The likeliest one for these models, each with scaled rows it never saw, labels and weights."""
    chances, weights, classes, models_noise = [], [], 2, False
    for learner, rows, labels, weight in parts:
        classes, models_noise = max(classes, labels.max() + 1), hasattr(learner.criterion, "table")
        for part in gen_batches(len(labels), max(1, _SCORES_PER_CHUNK // classes)):
            p = problem.probabilities(learner, rows, np.arange(len(labels))[part])
            chances.append(chances_of(p.log(), labels[part], learner.criterion))
        weights.append(weight)
    if not chances:
        return 1.0
    # The least share only keeps a zero finite. A loss that models noise describes the true class.
    random = RANDOM_SHARES[: None if models_noise else 1, None, None]
    losses = -((1 - random) * torch.cat(chances, 1).nan_to_num(0) + random / classes).log().numpy()
    weight, logs = np.concatenate(weights), SHARPNESS.log().double().numpy()
    # A standard normal prior on its logarithm holds it where no held-out row is wrong.
    totals = (losses @ (weight / weight.mean())).min(0) + logs**2 / 2
    at = int(np.clip(totals.argmin(), 1, len(logs) - 2))
    a, b, _ = np.polyfit(logs[at - 1 : at + 2], totals[at - 1 : at + 2], 2)
    best = np.clip(-b / (2 * a), logs[at - 1], logs[at + 1]) if a > 0 else logs[totals.argmin()]
    return float(np.exp(-best))


def cross_fitted_temperature(problem: Problem, choice: Choice) -> float:
    """From fits of the chosen recipe without some rows. A shorter trial would be less sure."""
    (scaling, recipe), count = choice, len(problem.labels)
    folds = validation_folds(problem.labels, np.random.default_rng(problem.seed))
    steps = recipe.epochs * -(-count // recipe.batch_size)

    def fits() -> Iterable[tuple[Learner, object, np.ndarray, np.ndarray]]:
        for held in folds[: max(1, _MOST_STEPS // steps)]:
            learner = problem.learner(scaling)
            try:
                problem.train(learner, scaling, evenly(recipe, count - len(held)), without=held)
            except DivergedError:  # the final fit says so, if it does too
                return
            yield (
                learner,
                problem.subset(scaling, held),
                problem.labels[held],
                problem.weights[held],
            )

    return temperature_on(problem, fits())
