"""What a fitted `LegendreTronClassifier` can tell: predictions, and reports on the labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array, check_consistent_length, column_or_1d, gen_batches
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._options import TRAITS
from .._train import named_losses
from ..modules.noisy.loss import Confusion, NoisyLabelLoss
from . import _frames
from ._calibration import calibrated
from ._scores import linear_scores
from ._unmasked import without_masks

INPUT = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_SCORES_PER_CHUNK = 2**21  # bounds the memory of a prediction


def has_probabilities(model: Any) -> bool:
    return model.loss not in TRAITS or TRAITS[model.loss].probabilistic


class Fitted:
    loss: str
    loss_: Any
    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray
    temperature_: float
    floor_: float
    _encoding: list[dict[str, Any]] | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def encode(self, X: Any) -> Any:
        """The features that `coef_` applies to, (rows, features), as an array or a sparse matrix.

        It takes and raises what `predict` does.
        """
        check_is_fitted(self)
        if self._encoding is None:
            return validate_data(self, X, reset=False, **INPUT)
        validate_data(self, X, reset=False, skip_check_array=True)
        return check_array(_frames.transform(self._encoding, X), **INPUT)

    @property
    def columns_(self) -> dict[str, str]:
        """The kind that each column was taken as, after a fit to a DataFrame."""
        check_is_fitted(self)
        if self._encoding is None:
            raise AttributeError("only a model fitted to a DataFrame has columns")
        return {column["name"]: column["kind"] for column in self._encoding}

    def _logits(self, X: Any) -> Iterator[Tensor]:
        """The linear model's output, some rows at a time."""
        X = self.encode(X)
        coef = np.ascontiguousarray(self.coef_.T)
        for rows in gen_batches(X.shape[0], max(1, _SCORES_PER_CHUNK // len(self.classes_))):
            yield torch.from_numpy(linear_scores(X[rows], coef, self.intercept_, rows.start))

    def _unmasked(self, X: Any) -> Iterator[tuple[Any, Tensor]]:
        """`_logits`, each with a form of the loss that takes none of them for a mask."""
        return ((without_masks(self.loss_, x), x) for x in self._logits(X))

    def _best(self, X: Any) -> np.ndarray:
        """Each row's index into `classes_`."""
        best = [loss.predict(x).long().flatten().numpy() for loss, x in self._unmasked(X)]
        return np.concatenate(best)

    def _probabilities(self, X: Any) -> Iterator[np.ndarray]:
        for loss, x in self._unmasked(X):
            p = loss.prob(x).numpy()
            p = np.hstack([1 - p, p]) if named_losses.is_binary(self.loss) else p
            yield calibrated(p, self.temperature_, self.floor_)

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores (rows, classes), whose largest is the prediction; for two classes (rows), by sign.

        It takes and raises what `predict` does.
        """
        if named_losses.is_binary(self.loss):
            return self.predict_proba(X)[:, 1] - 0.5
        scores = np.concatenate([loss._scores(x).numpy() for loss, x in self._unmasked(X)])
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row.

        Args:
            X: as in `fit`.

        Returns:
            Labels from `classes_`, (rows).

        Raises:
            ValueError: the model is not fitted, or `X` has other features, or some not finite.
                If a row's scores overflow, the error's `row` is its position.
        """
        best = self._best(X)  # first, as it says if the model is not fitted
        return self.classes_[best]

    @available_if(has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (rows, classes), in the order of `classes_`.

        It takes and raises what `predict` does.
        """
        return np.concatenate(list(self._probabilities(X)))

    @available_if(has_probabilities)
    def label_quality(self, X: Any, y: Any) -> np.ndarray:
        """The model's probability of each row's label, which is low where that is probably wrong.

        A model that has memorised its training rows trusts their labels. `estimators.audit`
        scores each row by a model that never saw it.

        Args:
            X, y: as in `fit`.

        Returns:
            The probabilities, (rows). A label that is not in `classes_` gets 0.

        Raises:
            ValueError: as `predict` does, or `y` has another length.
        """
        check_is_fitted(self)
        check_consistent_length(X, y := column_or_1d(y))
        index = {label: at for at, label in enumerate(self.classes_.tolist())}
        given, parts = np.array([index.get(label, -1) for label in y.tolist()]), []
        for p in self._probabilities(X):
            own, given = given[: len(p)], given[len(p) :]
            parts.append(np.where(own < 0, 0, p[np.arange(len(p)), own]))
        return np.concatenate(parts)

    def _noisy_loss(self) -> NoisyLabelLoss:
        check_is_fitted(self)
        if not isinstance(self.loss_, NoisyLabelLoss):
            raise AttributeError('only a model fitted with loss="noisy_label" estimates the noise')
        return self.loss_

    @property
    def noise_rate_(self) -> float:
        """The estimated share of wrong training labels, under `loss="noisy_label"`."""
        return self._noisy_loss().noise_rate()

    @property
    def confusions_(self) -> list[Confusion]:
        """`NoisyLabelLoss.confusions()`, with labels in place of class indices."""
        pairs, names = self._noisy_loss().confusions(), self.classes_.tolist()
        return [Confusion(names[true], names[given], rate) for true, given, rate in pairs]
