"""How good a classifier's predictions are."""

import numpy as np

_BINS = 15
_SMALLEST = 1e-15  # a sparse loss, or a label that training never saw, can get probability 0


def log_loss(p: np.ndarray, classes: np.ndarray, y: np.ndarray) -> float:
    """The mean of −log p_y, where the columns of `p` are the sorted `classes`."""
    column = np.searchsorted(classes, y).clip(max=len(classes) - 1)
    of_label = np.where(classes[column] == y, p[np.arange(len(y)), column], 0.0)
    return float(-np.log(of_label.clip(min=_SMALLEST)).mean())


def reliability(p: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean confidence, accuracy and share of the rows, in each occupied bin of confidence."""
    confidence = p.max(1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts, sure, right = (np.bincount(bins, w, _BINS) for w in (None, confidence, correct))
    used = counts > 0
    return sure[used] / counts[used], right[used] / counts[used], counts[used] / len(p)


def calibration_error(p: np.ndarray, correct: np.ndarray) -> float:
    """The expected gap between confidence and accuracy, over 15 equal bins."""
    confidence, accuracy, share = reliability(p, correct)
    return float(share @ np.abs(confidence - accuracy))
