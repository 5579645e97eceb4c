"""A model's predictions for a file's rows, and its scores on their labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files.data import Data
from .._files.text import spelling
from .._train.metrics import Outcomes

_SCORES_PER_CHUNK, _MOST_ROWS = 2**21, 2**15
_UNSEEN, _BLANK = -1, -2


def class_indices(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Labels match as they are written, or else in another spelling, as 1.0 matches 1."""

    def text(label: object) -> str:
        return label.decode(errors="replace") if isinstance(label, bytes) else str(label)

    exact = {text(label): at for at, label in enumerate(classes.tolist())}
    alike = {"0": 0, "1": 1} if classes.dtype == bool else {}
    alike |= {spelling(label): at for label, at in exact.items()}
    labels, codes = np.unique(y, return_inverse=True)
    found = [
        exact.get(label, alike.get(spelling(label), _UNSEEN if label else _BLANK))
        for label in map(text, labels.tolist())
    ]
    return np.array(found)[codes]


class Scoring:
    """Goes through the rows once, since encoding text may be slow, and in bounded memory."""

    def __init__(self, model: Any, data: Data, path: str) -> None:
        self.model, self.data, self.path = model, data, path
        blank = np.full(len(data.rows), _BLANK)
        self.labels = blank if data.y is None else class_indices(data.y, model.classes_)
        self.parts: list[Outcomes] = []

    def chunks(self, probabilities: bool = False) -> Iterator[tuple[np.ndarray, Any]]:
        """Class indices, with their probabilities if those are asked for."""
        model, classes = self.model, np.arange(len(self.model.classes_))
        scored = hasattr(model, "predict_proba") and (self.labels != _BLANK).any()
        size = int(np.clip(_SCORES_PER_CHUNK // len(classes), 1, _MOST_ROWS))
        for start in range(0, len(self.labels), size):
            part, labels = self.data.take(rows := slice(start, start + size)), self.labels[rows]
            try:
                p = model.predict_proba(part.X) if probabilities or scored else None
                best = model.classes_.searchsorted(model.predict(part.X)) if p is None else None
            except ValueError as error:
                if (row := getattr(error, "row", None)) is None:
                    raise ValueError(f"{self.path}: {error}") from error
                cause = "its features are too large for the model, and its scores overflow"
                raise ValueError(f"{self.path}, {part.place(row)}: {cause}") from error
            if p is None:
                sure = np.ones(len(labels))
                found = Outcomes(sure, sure, np.asarray(best) == labels)
            else:
                best, found = p.argmax(1), Outcomes.of(p, classes, labels)
            self.parts.append(Outcomes(*(values[labels != _BLANK] for values in found)))
            yield np.asarray(best), p

    def predictions(self) -> np.ndarray:
        return np.concatenate([best for best, _ in self.chunks()])

    def report(self, prefix: str = "") -> dict[str, str]:
        """Accuracy and, where the loss gives probabilities, log loss and calibration error."""
        outcomes, report = Outcomes.joined(self.parts), {}
        if not (count := len(outcomes.correct)):
            return {}
        if count < len(self.labels):
            report["labelled rows"] = f"{count:,} of {len(self.labels):,}"
        report[prefix + "accuracy"] = f"{outcomes.correct.mean():.2%}"
        if hasattr(self.model, "predict_proba"):
            report[prefix + "log loss"] = f"{outcomes.log_loss():.4f}"
            report["calibration error"] = f"{outcomes.calibration_error():.2%}"
        if unseen := np.count_nonzero(self.labels == _UNSEEN):
            report["unseen labels"] = f"{unseen:,} rows, counted as wrong"
        return report


def describe(report: dict[str, str]) -> str:
    return "\n".join(f"{name:<18} {value}" for name, value in report.items())
