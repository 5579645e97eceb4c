"""`estimators.audit`."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score
from test_defaults import embeddings, paired

from legendretron_fast.estimators import LegendreTronClassifier, _audit, audit

pytestmark = pytest.mark.slow


def predicted(rows=3000, classes=5, rate=0.3):
    """True classes, labels under pair noise, and what a model of those labels would give."""
    rng, truth = np.random.default_rng(0), np.arange(rows) % classes
    p = np.exp(3 * (3 * np.eye(classes)[truth] + rng.normal(size=(rows, classes))))
    p /= p.sum(1, keepdims=True)
    return truth, paired(truth, rate), (1 - rate) * p + rate * np.roll(p, 1, 1)


@pytest.mark.parametrize("classes", [2, 5, 40])
def test_the_counts_add_up(classes):
    truth, labels, p = predicted(classes=classes)
    found, wrong = audit(labels, probabilities=p), labels != truth
    assert found.noise_rate == pytest.approx(wrong.mean(), abs=0.04)
    assert found.noise_rate == pytest.approx(1 - found.quality.mean())
    assert sum(c.rows for c in found.confusions) == np.count_nonzero(found.suggested != labels)
    for true, given, rate, rows in found.confusions:
        assert rows == np.count_nonzero((found.suggested == true) & (labels == given))
        assert rate == rows / np.count_nonzero(found.suggested == true)
    own = p[np.arange(len(p)), labels]
    ours, plain = (average_precision_score(wrong, -score) for score in (found.quality, own))
    assert 1 - ours < (1 - plain) / 4 + 0.002  # with two classes, both give one order


def test_the_columns_of_probabilities_find_their_classes(monkeypatch):
    truth, labels, p = predicted(300)
    expected, names, before = audit(labels, probabilities=p), np.array(list("edcba")), p.copy()
    monkeypatch.setattr(_audit, "_SCORES_PER_CHUNK", 35)
    for given in p[:, ::-1], pd.DataFrame(p, columns=names):
        found = audit(pd.Series(names[labels]), probabilities=given)
        np.testing.assert_allclose(found.quality, expected.quality)
        assert found.suggested.tolist() == names[expected.suggested].tolist()
    np.testing.assert_array_equal(p, before)
    never = np.where(labels == 2, 3, labels)  # the model knows a class that no row is given
    assert audit(never, probabilities=p).suggested.dtype == labels.dtype
    assert len(audit(never, probabilities=p).quality) == len(truth)


@pytest.mark.parametrize(
    ("labels", "p", "message"),
    [
        ([0, 1], [[2, -1], [0, 1]], "at position 0 .* take the softmax"),
        ([0, 1], [[1, 0], [0.5, 0.2]], "at position 1 sums to 0.7"),
        ([0, 1], [[1, 0], [np.nan, 1]], "at position 1 sums to nan"),
        (["a", "b"], np.eye(3)[:2], "3 columns for 2 distinct labels"),
        (["a", "b"], pd.DataFrame(np.eye(2), columns=["p_a", "p_b"]), "named for distinct classes"),
        ([0, 1, 1], np.eye(2), "3 labels, but 2 rows of probabilities"),
        ([0, np.nan], np.eye(2), "the label at position 1 is missing"),
        ([0, 1], None, "either features or probabilities"),
    ],
)
def test_bad_probabilities_are_refused(labels, p, message):
    with pytest.raises(ValueError, match=message):
        audit(labels, probabilities=p)


def test_a_model_near_chance_gives_no_rate():
    rng = np.random.default_rng(0)
    found = audit(labels := rng.integers(3, size=900), probabilities=rng.dirichlet([5] * 3, 900))
    assert np.isnan(found.noise_rate) and not found.confusions
    np.testing.assert_array_equal(found.suggested, labels)


def test_a_rare_class_of_right_labels_is_not_called_wrong():
    rng = np.random.default_rng(0)
    p = 1 / (1 + np.exp(6 - 2 * rng.normal(size=5000)))
    found = audit(rng.random(5000) < p, probabilities=np.c_[1 - p, p])
    assert found.noise_rate < 0.02


@pytest.mark.slow
def test_an_audit_holds_where_a_model_can_memorise():
    X, y = embeddings(240, features=400, spread=0.5)
    labels = paired(y, 0.2)
    memorised = LegendreTronClassifier("noisy_label", weight_decay=0, epochs=150, random_state=0)
    assert memorised.fit(X, labels).score(X, labels) > 0.95
    state, once = torch.get_rng_state(), np.flatnonzero(labels != y)[0]
    labels[once] = 99
    with torch.no_grad():
        found = audit(labels, features=X)
    assert torch.equal(torch.get_rng_state(), state)
    assert average_precision_score(labels != y, -found.quality) > 0.95
    assert (found.suggested == y).mean() > 0.95
    assert found.noise_rate == pytest.approx((labels != y).mean(), abs=0.05)
    assert all(given == (true + 1) % 8 for true, given, *_ in found.confusions[:4])
    assert found.quality.argmin() == once and found.suggested[once] == y[once]
