"""Find the wrong labels of a data set. See docs/estimator.md."""

from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_X_y

from ..modules.noisy.loss import Confusion
from .classifier import LegendreTronClassifier


class Audit(NamedTuple):
    """What `audit` found. Each class is given as an index into `classes`."""

    classes: np.ndarray  # the distinct labels, sorted
    given: np.ndarray  # for each row
    suggested: np.ndarray  # each row's most probable true class, which may be the given one
    quality: np.ndarray  # the probability that each row's true class is the given one
    noise_rate: float  # the estimated share of wrong labels
    confusions: list[Confusion]  # largest rate first


def audit(X: Any, y: Any, *, seed: int = 0, verbose: bool = False) -> Audit:
    """Judge each label of `y`, given the dense or sparse features `X`."""
    X, y = check_X_y(X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
    classes, given = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"an audit needs two classes or more, but every label is {classes[0]}")
    settings: dict[str, Any] = {"weight_decay": 30 / len(y), "dtype": "float32"}
    model = LegendreTronClassifier("noisy_label", random_state=seed, verbose=verbose, **settings)
    loss, logits = model.fit(X, given).loss_, torch.cat(list(model._logits(X)))
    quality = loss.label_quality(logits, torch.from_numpy(given)).numpy()
    suggested = logits.argmax(1).numpy()
    return Audit(classes, given, suggested, quality, loss.noise_rate(), loss.confusions())
