"""A fitted linear model's scores."""

from typing import Any

import numpy as np


class ScoresError(ValueError):
    """A row's scores are not finite. `row` is its index, if the features are at fault."""

    row: int | None = None


def linear_scores(X: Any, weights: np.ndarray, intercept: np.ndarray, start: int = 0) -> np.ndarray:
    """`X @ weights + intercept`, where `X` holds the user's rows from `start` on.

    NaN is refused, since its argmax is the first class, which looks like an answer.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        scores = X @ weights + intercept
    if np.isfinite(scores).all():
        return scores
    if not (np.isfinite(weights).all() and np.isfinite(intercept).all()):
        raise ScoresError("the model's coef_ or intercept_ holds NaN or infinity")
    row = start + np.isfinite(scores).all(1).argmin()
    error = ScoresError(
        f"the scores of X[{row}] overflow: its features are too large for the model"
    )
    error.row = int(row)
    raise error
