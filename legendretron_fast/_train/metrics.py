"""How good a classifier's probabilities are."""

from typing import NamedTuple

import numpy as np

_BINS = 15
_SMALLEST = 1e-15  # a sparse loss, or a label that training never saw, can get probability 0


class Outcomes(NamedTuple):
    """For each row: its label's probability, its largest one, and whether the two are one class."""

    of_label: np.ndarray
    confidence: np.ndarray
    correct: np.ndarray

    @classmethod
    def of(cls, p: np.ndarray, classes: np.ndarray, y: np.ndarray) -> "Outcomes":
        """The columns of `p` are the sorted `classes`."""
        column = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        of_label = np.where(classes[column] == y, p[np.arange(len(y)), column], 0.0)
        return cls(of_label, p.max(1), classes[p.argmax(1)] == y)

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def log_loss(self) -> float:
        return float(-np.log(self.of_label.clip(min=_SMALLEST)).mean())

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Mean confidence, accuracy and share of the rows, in each occupied bin of confidence."""
        bins = np.minimum((self.confidence * _BINS).astype(int), _BINS - 1)
        rows, sure, right = (np.bincount(bins, w) for w in (None, self.confidence, self.correct))
        used = rows > 0
        return sure[used] / rows[used], right[used] / rows[used], rows[used] / len(bins)

    def calibration_error(self) -> float:
        """The expected gap between confidence and accuracy, over 15 equal bins."""
        confidence, accuracy, share = self.reliability()
        return float(share @ np.abs(confidence - accuracy))
