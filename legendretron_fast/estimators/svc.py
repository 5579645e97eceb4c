"""The linear Weston-Watkins support vector machine."""

import math
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.checks import check_count
from .._ops.extension import native
from ..margin._checks import check_number
from ._scores import linear_scores

_INT32_MAX = 2**31 - 1


def _sample_weights(sample_weight: ArrayLike | None, count: int) -> NDArray[np.float64]:
    if sample_weight is None:
        return np.ones(count)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), got {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must be at least 0, got {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one weight above zero, got none")
    return weights


def _merge_duplicates(
    rows: sparse.csr_array, labels: NDArray[np.intp], weights: NDArray[np.float64]
) -> tuple[sparse.csr_array, NDArray[np.intp], NDArray[np.float64]]:
    """One row for each distinct example, in an order that depends on the contents alone.

    Copies of a row would only pass their duals back and forth. And a weight of 2 now gives the
    solver the very problem that a repeated row does, so the two fits agree at any tolerance.
    """
    fingerprint = rows @ np.random.RandomState(0).standard_normal(rows.shape[1])
    order = np.lexsort((fingerprint, labels))
    fingerprint, labels = fingerprint[order], labels[order]
    repeats = 1 + np.flatnonzero((np.diff(fingerprint) == 0) & (np.diff(labels) == 0))
    differences = rows[order[repeats]] != rows[order[repeats - 1]]
    first = np.delete(np.arange(len(order)), repeats[np.diff(differences.indptr) == 0])
    return rows[order[first]], labels[first], np.add.reduceat(weights[order], first)


class WestonWatkinsSVC(ClassifierMixin, BaseEstimator):
    """A linear multiclass SVM with the Weston-Watkins hinge, for dense or sparse input.

    It minimises `|W|² / 2 + C * sum(WestonWatkinsLoss)` by block coordinate descent on the dual,
    solving each example's block exactly (Wang & Scott, 2021). Ctrl-C interrupts `fit`.

    Args:
        C: the weight of the loss.
        tol: stop when the duality gap is at most this share of the objective.
        max_iter: the most iterations. Each is some passes over the duals that are still moving,
            then one over all examples and classes to measure the gap.
        fit_intercept: add a constant feature. As in `LinearSVC`, its weights are penalised.
        intercept_scaling: that feature's value. A larger one penalises the intercepts less.
        class_weight: a dict from class to a factor on `C`, or "balanced".
        verbose: print each iteration's objective and gap to standard error.
        random_state: seeds the order of the examples.

    Attributes:
        classes_: the classes of the examples whose `sample_weight` is not 0.
        coef_: (classes, features). With two classes, one row: the second's less the first's.
        intercept_: one entry for each row of `coef_`.
        objective_: the objective at the solution.
        duality_gap_: how far `objective_` can be above the minimum.
        n_iter_: the iterations run.

    The constructor checks nothing: `fit` does.

    Example:
        >>> X, y = [[0, 0], [4, 0], [0, 4]], ["a", "b", "c"]
        >>> model = lf.estimators.WestonWatkinsSVC(random_state=0).fit(X, y)
        >>> model.predict([[5, 1]]).tolist(), model.decision_function(X).shape
        (['b'], (3, 3))
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        tol: float = 1e-3,
        max_iter: int = 1000,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "WestonWatkinsSVC":
        """Fit the model. A fit that fails or is interrupted leaves the previous one in place.

        One that reaches `max_iter` before `tol` warns with `ConvergenceWarning`.

        Args:
            X: (examples, features), dense or sparse.
            y: (examples), labels of any type.
            sample_weight: (examples), factors on `C`.

        Returns:
            The estimator.

        Raises:
            ValueError: a setting or a weight is out of range, `X` is not finite or beyond ±1e100,
                the shapes do not fit, or `y` has one class.
            TypeError: a setting has the wrong type.
        """
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:
            self.__dict__ = before
            raise
        if self.duality_gap_ > self.tol * self.objective_:
            warnings.warn(
                f"after max_iter={self.max_iter} iterations the duality gap is "
                f"{self.duality_gap_ / self.objective_:.2g} of the objective, above "
                f"tol={self.tol}; centre and scale the features, lower C or raise max_iter",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _check_settings(self) -> None:
        check_number("C", self.C, zero=False)
        check_number("tol", self.tol, zero=True)
        check_count("max_iter", self.max_iter, 1, 2**63 - 1)
        check_number("intercept_scaling", self.intercept_scaling, zero=False)
        if not isinstance(self.fit_intercept, (bool, np.bool_)):
            raise TypeError(f"fit_intercept must be True or False, got {self.fit_intercept!r}")
        if not (isinstance(self.class_weight, dict) or self.class_weight in (None, "balanced")):
            raise ValueError(
                f"class_weight must be None, 'balanced' or a dict; got {self.class_weight!r}"
            )

    def _fit(self, X: Any, y: Any, sample_weight: ArrayLike | None) -> None:
        self._check_settings()
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_classification_targets(y)
        weights = _sample_weights(sample_weight, len(y))
        self.classes_ = np.unique(y[weights > 0])
        if len(self.classes_) < 2:
            raise ValueError(f"y must hold at least 2 classes, got 1 class: {self.classes_[0]}")
        weights = weights * self._class_factors(y, weights)

        kept = np.flatnonzero(weights)
        rows, used = self._design(X, kept)
        labels = np.searchsorted(self.classes_, y[kept])
        rows, labels, weights = _merge_duplicates(rows, labels, weights[kept])
        solution = self._solve(rows, labels, weights)

        if len(self.classes_) == 2:
            solution = solution[1:] - solution[:1]
        self.coef_ = np.zeros((len(solution), X.shape[1]))
        self.coef_[:, used] = solution[:, : len(used)]
        self.intercept_ = self.intercept_scaling * solution[:, len(used) :].sum(1)

    def _class_factors(self, y: NDArray[Any], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.class_weight == "balanced":
            labels = np.unique(y, return_inverse=True)[1]
            totals = np.bincount(labels, weights)
            return (totals.sum() / len(self.classes_) / np.where(totals > 0, totals, 1))[labels]
        factors = compute_sample_weight(self.class_weight, y)
        if not (np.isfinite(factors).all() and factors.min() >= 0 and (factors * weights).any()):
            raise ValueError(
                f"class_weight must be finite, at least 0 and not all 0; got {self.class_weight}"
            )
        return factors

    def _design(self, X: Any, kept: NDArray[np.intp]) -> tuple[sparse.csr_array, NDArray[np.intp]]:
        """The solver's own copy of these rows, and which features it has: those that occur."""
        rows = sparse.csr_array(X, dtype=np.float64)
        rows.check_format()  # scipy's routines, too, trust the indices
        rows = rows[kept]
        rows.sum_duplicates()
        rows.eliminate_zeros()
        used = np.flatnonzero(np.bincount(rows.indices))
        if len(used) < rows.shape[1]:
            rows = rows[:, used]
        if self.fit_intercept:
            constant = sparse.csr_array(np.full((len(kept), 1), float(self.intercept_scaling)))
            rows = sparse.hstack([rows, constant], format="csr")
        rows.sort_indices()
        return rows, used

    def _solve(
        self, rows: sparse.csr_array, labels: NDArray[np.intp], weights: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        check_count("the number of features in use", rows.shape[1], 0, _INT32_MAX)
        largest = max(rows.data.max(initial=0), -rows.data.min(initial=0))
        if largest > 1e100:
            raise ValueError(
                f"X must lie within ±1e100, got a magnitude of {largest:.3g}: scale it"
            )
        solution = np.empty((len(self.classes_), rows.shape[1]))
        self.n_iter_, self.objective_, self.duality_gap_ = native.svc_fit(
            starts=rows.indptr.astype(np.int64),
            columns=rows.indices.astype(np.int32, copy=False),
            values=rows.data,
            labels=labels.astype(np.int32),
            caps=np.clip(self.C * weights, sys.float_info.min, sys.float_info.max),
            weights=solution,
            tolerance=float(self.tol),
            max_iterations=int(self.max_iter),
            seed=int(check_random_state(self.random_state).randint(_INT32_MAX)),
            report=self._report,
        )
        if not math.isfinite(self.objective_):
            raise ValueError(f"the objective overflowed with C={self.C}: lower C or the weights")
        return solution

    def _report(self, iteration: int, objective: float, gap: float) -> None:
        if self.verbose:
            print(
                f"iteration {iteration}: objective {objective:.8g}, gap {gap:.3g}", file=sys.stderr
            )

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Each class's score.

        Args:
            X: (examples, features), dense or sparse.

        Returns:
            (examples, classes). With two classes it is (examples), and positive for the second.

        Raises:
            NotFittedError: `fit` has not been called.
            ValueError: `X` has another number of features or is not finite, or a score overflows.
        """
        check_is_fitted(self)
        features = validate_data(self, X, accept_sparse="csr", reset=False)
        scores = linear_scores(features, self.coef_.T, self.intercept_)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The label with the highest score, of shape (examples).

        It takes and raises what `decision_function` does.
        """
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]
