"""What the estimator chooses on held-out rows, what it says of label noise, and its calibration."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import legendretron_fast as lf
from legendretron_fast._train.loop import with_label_noise
from legendretron_fast._train.metrics import Outcomes
from legendretron_fast.estimators import (
    LegendreTronClassifier,
    _fitted,
    _search,
    classifier,
)

pytestmark = pytest.mark.slow


def embeddings(rows, classes=8, features=150, spread=0.35):
    """Unit vectors with more features than a class has rows, which a linear model can memorise."""
    rng = np.random.default_rng(0)
    y = np.arange(rows) % classes
    X = spread * rng.normal(size=(classes, features))[y] + rng.normal(size=(rows, features))
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32), y


def paired(y, rate):
    return np.where(np.random.default_rng(1).random(len(y)) < rate, (y + 1) % (y.max() + 1), y)


@pytest.fixture(scope="module")
def chosen():
    X, y = embeddings(2400)
    labels = with_label_noise(y[:400], 8, 0.25, np.random.default_rng(0))
    model = LegendreTronClassifier(random_state=0).fit(X[:400], labels)
    return model, (X[:400], labels), (X[400:], y[400:])


def test_the_default_does_not_memorise_wrong_labels(chosen):
    model, training, test = chosen
    fixed = LegendreTronClassifier(weight_decay=1 / 400, epochs=100, random_state=0)
    peer = LogisticRegression().fit(*training).score(*test)
    assert fixed.fit(*training).score(*test) < peer - 0.1
    assert model.score(*test) > peer - 0.015


def test_the_chosen_settings_repeat_the_fit_and_are_saved(chosen, tmp_path):
    model, training, _ = chosen
    model.save(tmp_path / "model")
    loaded = LegendreTronClassifier.load(tmp_path / "model")
    names = "weight_decay", "scaling", "learning_rate", "batch_size", "temperature", "floor"
    given = {name: getattr(loaded, name + "_") for name in names}
    again = LegendreTronClassifier(**given, epochs=loaded.n_iter_, random_state=0).fit(*training)
    np.testing.assert_array_equal(
        again.predict_proba(training[0]), model.predict_proba(training[0])
    )


@pytest.mark.parametrize("settings", [{}, {"early_stopping": True, "validation_fraction": 0.3}])
def test_the_probabilities_are_calibrated(chosen, settings):
    model, training, (X, truth) = chosen
    if settings:
        model = LegendreTronClassifier(**settings, epochs=30, random_state=0).fit(*training)
    labels = with_label_noise(truth, 8, 0.25, np.random.default_rng(1))
    outcomes = Outcomes.of(p := model.predict_proba(X), model.classes_, labels)
    assert outcomes.confidence.mean() == pytest.approx(outcomes.correct.mean(), abs=0.07)
    np.testing.assert_array_equal(p.argmax(1), model.predict(X))
    np.testing.assert_allclose(p.sum(1), 1)


def test_no_batch_is_a_handful_of_rows():
    X, y = embeddings(258, features=5)
    assert LegendreTronClassifier(epochs=1).fit(X, y).batch_size_ == 129
    assert LegendreTronClassifier(epochs=1, batch_size=256).fit(X, y).batch_size_ == 256


def test_what_is_given_is_not_searched(monkeypatch):
    X, y = embeddings(80, features=5)
    model = LegendreTronClassifier(epochs=3, scaling="max", learning_rate=0.2).fit(X, y)
    assert (model.n_iter_, model.scaling_, model.learning_rate_) == (3, "max", 0.2)
    monkeypatch.delattr(classifier, "search")
    assert model.set_params(weight_decay=0.5).fit(X, y).weight_decay_ == 0.5
    assert LegendreTronClassifier(recipe="paper", epochs=1).fit(X, y).weight_decay_ == 0.01


@pytest.mark.parametrize("sizes", [[1, 1], [1, 2, 3], [40, 1, 1, 2], [1] * 40])
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_tiny_sets_and_classes_of_one_row(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = sparse.csr_array(np.eye(len(sizes))[y])
    assert LegendreTronClassifier(epochs=60, learning_rate=0.1).fit(X, y).score(X, y) > 0.9
    for held in _search.validation_folds(y, np.random.default_rng(0)):
        assert set(np.delete(y, held)) == set(y)
    found = lf.estimators.audit(y, features=X)
    assert ((found.quality >= 0) & (found.quality <= 1)).all()


def test_a_fitted_model_reports_the_noise_by_label(tmp_path):
    X, truth = embeddings(1500, classes=3, features=20, spread=2.0)
    names = np.array(["a", "b", "c"])
    wrong = (truth == 2) & (np.arange(1500) < 450)
    y = names[np.where(wrong, 0, truth)]
    fitted = LegendreTronClassifier("noisy_label", epochs=40, random_state=0).fit(X, y)
    fitted.save(tmp_path / "model")
    for model in fitted, LegendreTronClassifier.load(tmp_path / "model"):
        assert model.noise_rate_ == pytest.approx(0.1, abs=0.02)
        assert model.confusions_[0] == ("c", "a", pytest.approx(0.3, abs=0.04))
        np.testing.assert_array_equal(model.label_quality(X, y) < 0.5, wrong)
    fitted.set_params(loss="canonical", epochs=1).fit(X, y)
    assert not hasattr(fitted, "noise_rate_") and not hasattr(fitted, "confusions_")


def test_label_quality_is_the_labels_probability(chosen, monkeypatch):
    model, (X, y), _ = chosen
    expected = model.predict_proba(X)[np.arange(len(y)), y]
    monkeypatch.setattr(_fitted, "_SCORES_PER_CHUNK", 56)
    np.testing.assert_allclose(model.label_quality(X, y), expected)
    assert model.label_quality(X[:2], [99, -1]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        model.label_quality(X, y[1:])


def taught():
    criterion, y = lf.NoisyLabelLoss(5), np.arange(500) % 5
    for _ in range(3):
        logits = (9 * torch.eye(5)[y]).requires_grad_()
        criterion(logits, torch.from_numpy(paired(y, 0.3))).backward()
    return criterion.eval(), torch.randn(20, 5), torch.arange(20) % 5


def test_the_search_reads_the_table_as_the_loss_does():
    criterion, logits, labels = taught()
    table = criterion.table()

    def chance(z):
        return lf.functional.noisy_label_loss(z, labels, *table[:3], reduction="none").neg().exp()

    uniform = 5 * table.floor[0]
    scored = _search.chances_of(logits, labels.numpy(), criterion)[_search._AS_FITTED]
    torch.testing.assert_close((1 - uniform) * scored + uniform / 5, chance(logits))
