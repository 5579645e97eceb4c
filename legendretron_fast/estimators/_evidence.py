"""From held-out probabilities and labels to each row's true class. See docs/audit.md.

A row's true class has the probabilities q ∝ p ** sharpness. Class k gets the label y at the rate
T[k, y]. So a label's likelihood is Σ q[k] T[k, y], and Bayes' rule gives the true class.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import xlogy

CANDIDATES = 16  # the likeliest other classes that are kept of a row, so that memory follows rows
_TINY = 1e-30
_LEAST_SHARE, _LEAST_NATS = 0.05, 3  # of the labels' entropy that a model must explain
_BOLDNESS = 1  # nats for each e-fold of sharpness, or a few rows would excuse a lone wrong label
# The rest were chosen on the validation rows of bench/experiments/audit_scores.py.
_SURE = 0.5  # the share of a class's rows, the surest, from which its rates are counted
_PRIOR_ROWS = 3, 10, 30, 100, 1000  # with even noise, added to each class; the likeliest is taken
_REFUTED = 0.03  # nats a row by which the rates explain the labels worse than the model alone
_EVENNESS, _HARDNESS = 0.75, 2.5  # the powers of the even rates and of a row's entropy, if so


class Rows(NamedTuple):
    """For each row, its label's class and then the likeliest others, with their probabilities.

    The last column of `p` is the mean of all the classes that are left.
    """

    classes: np.ndarray
    p: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[tuple[np.ndarray, np.ndarray]], labels: np.ndarray) -> "Rows":
        """From chunks of row indices and their probabilities, which this overwrites."""
        order, classes, kept = [], [], []
        for rows, p in chunks:
            given, count = labels[rows, None], min(CANDIDATES, p.shape[1] - 1)
            own, total = np.take_along_axis(p, given, 1), p.sum(1, keepdims=True)
            np.put_along_axis(p, given, -1, 1)
            others = np.argpartition(-p, count - 1, 1)[:, :count]
            named = np.hstack([own, np.take_along_axis(p, others, 1)])
            rest = (total - named.sum(1, keepdims=True)) / max(p.shape[1] - 1 - count, 1)
            order.append(rows)
            classes.append(np.hstack([given, others]))
            kept.append(np.hstack([named, rest]).clip(_TINY) / total)
        back = np.concatenate(order).argsort()
        return cls(np.concatenate(classes)[back], np.concatenate(kept)[back])


class Verdict(NamedTuple):
    suggested: np.ndarray
    quality: np.ndarray
    informed: bool  # the model is clearly better than chance


def _surest(rows: Rows, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's predicted class, and whether it is among the surest rows of that class."""
    named = rows.p[:, :-1]
    best = np.take_along_axis(rows.classes, named.argmax(1)[:, None], 1)[:, 0]
    order, sizes = np.lexsort([-named.max(1), best]), np.bincount(best, minlength=count)
    rank = np.empty(len(best))
    rank[order] = np.arange(len(best)) - (sizes.cumsum() - sizes)[best[order]]
    return best, rank < _SURE * sizes[best]


def _votes(rows: Rows, count: int, best: np.ndarray, sure: np.ndarray) -> tuple[np.ndarray, ...]:
    """What gives T[k, y], for each row's label y and each column k of `rows.p`.

    That is the sure rows of class k with the label y, all its sure rows, and the rate under even
    noise. A row has no vote on itself.
    """
    labels = rows.classes[:, 0]
    pairs, votes = np.unique(best[sure] * count + labels[sure], return_counts=True)
    wanted = rows.classes * count + labels[:, None]
    at = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    own = sure[:, None] & (rows.classes == best[:, None])
    seen = np.where(pairs[at] == wanted, votes[at], 0) - own
    totals = np.bincount(best[sure], minlength=count)[rows.classes] - own

    wrong = (np.count_nonzero(best[sure] != labels[sure]) + 0.5) / (sure.sum() + 1)
    even = np.where(np.arange(rows.p.shape[1]) == 0, 1 - wrong, wrong / (count - 1))
    return np.pad(seen, ((0, 0), (0, 1))), np.pad(totals, ((0, 0), (0, 1))), even


def judge(rows: Rows, count: int) -> Verdict:
    """`count` is the number of classes."""
    labels, (best, sure) = rows.classes[:, 0], _surest(rows, count)
    seen, totals, even = _votes(rows, count, best, sure)
    logs = np.log(rows.p / rows.p.max(1, keepdims=True))

    def true_class(log_sharpness: float) -> np.ndarray:
        q = np.exp(np.exp(log_sharpness) * logs)
        q[:, -1] *= count - rows.classes.shape[1]
        return q / q.sum(1, keepdims=True)

    def loss_at(log_sharpness: float, rates: np.ndarray) -> float:
        return -np.log((true_class(log_sharpness) * rates).sum(1).clip(_TINY)).sum()

    def fitted(rates: np.ndarray) -> tuple[float, float]:
        """The logarithm of the likeliest sharpness, and the labels' log loss at it."""
        found = minimize_scalar(
            lambda x: loss_at(x, rates) - _BOLDNESS * x, bounds=(-2, 4), options={"xatol": 0.05}
        )
        return found.x, loss_at(found.x, rates)

    at_best = np.nonzero(sure[:, None] & (rows.classes == best[:, None]))
    tables = ((seen + prior * even) / (totals + prior) for prior in _PRIOR_ROWS)
    rates = max(tables, key=lambda table: np.log(table[at_best]).sum())
    (log_sharpness, loss), (_, alone) = fitted(rates), fitted(np.eye(len(even))[0])
    sizes = np.bincount(labels)
    entropy = -xlogy(sizes, sizes / len(labels)).sum()
    if entropy - min(loss, alone) < max(_LEAST_SHARE * entropy, _LEAST_NATS):
        return Verdict(labels, rows.p[:, 0], informed=False)
    q = true_class(log_sharpness)
    # Noise may follow the row rather than its class. Then the rates fit badly, and the labels that
    # go against the model crowd among its unsure rows.
    easy, hard = (np.sum((best != labels) & part) / max(part.sum(), 1) for part in (sure, ~sure))
    if loss - alone > _REFUTED * len(labels) and hard > max(0.5, 2 * easy):
        rates, spread = (
            rates ** (1 - _EVENNESS) * even**_EVENNESS,
            -xlogy(q, q).sum(1, keepdims=True),
        )
        rates[:, 1:] *= (spread / spread.mean().clip(_TINY) + 1e-3) ** _HARDNESS
    joint = q * rates
    suggested = np.take_along_axis(rows.classes, joint[:, :-1].argmax(1)[:, None], 1)[:, 0]
    return Verdict(suggested, joint[:, 0] / joint.sum(1), informed=True)
