"""LegendreTronClassifier and the training loop under it."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks
from support import HINGES

import legendretron_fast as lf
from legendretron_fast._train import loop, metrics, named_losses
from legendretron_fast.estimators import (
    LegendreTronClassifier,
    _fitted,
)

pytestmark = pytest.mark.slow


def blobs(rows=300, classes=4, features=6, spread=3.0):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    return spread * rng.normal(size=(classes, features))[y] + rng.normal(size=(rows, features)), y


def quick(loss="legendretron", **settings):
    return LegendreTronClassifier(
        loss, **{"epochs": 40, "learning_rate": 0.1, "random_state": 0, **settings}
    )


@parametrize_with_checks(
    [quick(loss, epochs=25, weight_decay=0.01) for loss in ("legendretron", "gev")]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_scikit_learn_checks_with_the_search():
    for estimator, check in estimator_checks_generator(quick(epochs=25)):
        if not re.search("sparse_(array|matrix)|classifiers_train|array_api", check.func.__name__):
            check(estimator)


@pytest.mark.parametrize("step_decay", [None, 0.5])
def test_the_loop_takes_the_steps_of_torch_adam(step_decay):
    X, y = map(torch.from_numpy, blobs(50))
    recipe = loop.Recipe(9, 16, 0.05, 0.01, step_decay)
    ours = loop.Linear(6, 4, X.dtype), lf.CanonicalLinkLoss(4, dtype=X.dtype)
    model, criterion = copy.deepcopy(ours)
    torch.manual_seed(1)
    loop.train(*ours, X, y, recipe)

    torch.manual_seed(1)
    parameters = [*model.parameters(), *criterion.parameters()]
    adam = torch.optim.Adam(parameters, lr=0.05, weight_decay=0.01)
    schedulers = torch.optim.lr_scheduler
    if step_decay is None:
        schedule = schedulers.CosineAnnealingLR(adam, 9 * 4)
    else:
        schedule = schedulers.StepLR(adam, 4 * 4, step_decay)
    for _ in range(9):
        for rows in torch.randperm(50).split(16):
            adam.zero_grad()
            criterion(model(X[rows]), y[rows]).backward()
            adam.step()
            schedule.step()
    torch.testing.assert_close([*ours[0].parameters(), *ours[1].parameters()], parameters)


def test_label_noise_moves_labels_evenly_to_the_other_classes():
    noisy = loop.with_label_noise(np.full(100_000, 2), 5, 0.4, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(noisy) / 1e5, [0.1, 0.1, 0.6, 0.1, 0.1], atol=0.005)


@pytest.mark.parametrize("loss", named_losses.NAMES)
def test_every_loss_learns(loss):
    X, y = blobs(classes=2 if loss == "gev" else 4)
    model = quick(loss).fit(X, y)
    assert model.score(X, y) > 0.9
    assert hasattr(model, "predict_proba") == (loss not in HINGES)
    if hasattr(model, "predict_proba"):
        p = model.predict_proba(X)
        np.testing.assert_allclose(p.sum(1), 1)
        np.testing.assert_array_equal(p.argmax(1), model.predict(X))


def test_the_defaults_need_no_scaling():
    X, y = blobs()
    wild = X * np.logspace(-6, 6, 6) + np.logspace(-3, 9, 6)
    plain, unscaled = (LegendreTronClassifier(random_state=0).fit(x, y) for x in (X, wild))
    assert unscaled.score(wild, y) > 0.95
    np.testing.assert_allclose(unscaled.predict_proba(wild), plain.predict_proba(X), atol=1e-5)


def test_cross_entropy_reaches_logistic_regression():
    X, y = blobs(200, spread=0.7)
    X = np.c_[X, np.ones(len(X))]  # scikit-learn leaves the intercept out of its penalty
    ours = quick("cross_entropy", scaling="none", epochs=500, weight_decay=1 / 200)
    ours.fit(X[:, :-1], y)
    exact = LogisticRegression(fit_intercept=False, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X[:, :-1]), exact.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("scaling", ["standard", "max", "none"])
def test_a_sparse_matrix_gives_the_dense_model(scaling):
    X, y = blobs()
    X[X < 1] = 0
    X[:, 3] = 0
    matrix = sparse.csc_matrix(X)
    dense, kept = (quick(scaling=scaling, epochs=10).fit(x, y) for x in (X, matrix))
    np.testing.assert_allclose(kept.predict_proba(matrix), dense.predict_proba(X), atol=1e-8)
    np.testing.assert_array_equal(matrix.toarray(), X)


def test_a_sparse_matrix_stays_sparse():
    rows, features = 60_000, 1_000_000  # 480 GB if dense
    y = np.arange(rows) % 2
    X = sparse.csr_array((np.ones(rows), (np.arange(rows), y * (features - 1))))
    model = quick("cross_entropy", epochs=3, batch_size=rows, dtype="float32").fit(X, y)
    assert model.score(X, y) == 1


@pytest.mark.parametrize("names", [["b", "a", "é", ""], [7, -1, 10**12, 0], [True, False] * 2])
def test_labels_of_any_type_come_back(names):
    X, y = blobs()
    labels = np.array(names)[y]
    predicted = quick(weight_decay=0.01).fit(X, labels).predict(X)
    assert predicted.dtype == labels.dtype
    assert (predicted == labels).mean() > 0.9


def test_a_data_frame_has_its_columns_checked():
    pandas = pytest.importorskip("pandas")
    X, y = blobs()
    frame, labels = pandas.DataFrame(X, columns=list("abcdef")), pandas.Series(y).map("k{}".format)
    model = quick().fit(frame, labels.astype("category"))
    assert model.score(frame, labels) > 0.95
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("bacdef")])


def test_class_weights_are_sample_weights_by_class():
    X, y = blobs(spread=0.5)
    plain, weighted = (quick(weight_decay=0.01, class_weight=w) for w in (None, {2: 5}))
    by_row = plain.fit(X, y, np.where(y == 2, 5.0, 1.0)).predict_proba(X)
    np.testing.assert_allclose(weighted.fit(X, y).predict_proba(X), by_row)
    assert by_row[:, 2].mean() > plain.fit(X, y).predict_proba(X)[:, 2].mean() + 0.1


def test_balanced_weights_undo_the_class_sizes():
    y = np.repeat([0, 1], [190, 10])
    model = quick("cross_entropy", class_weight="balanced", epochs=200).fit(np.ones((200, 1)), y)
    np.testing.assert_allclose(model.predict_proba([[1]]), 0.5, atol=1e-3)


def test_early_stopping_keeps_the_best_epoch():
    X, y = blobs(120, features=60, spread=0.15)
    model = quick(early_stopping=True, n_iter_no_change=4, weight_decay=0, learning_rate=0.01)
    model.set_params(validation_fraction=0.3, epochs=200)
    by_epoch = []
    model.fit(X, y, monitor=lambda _: by_epoch.append(model.predict_proba(X)))
    best = int(np.argmin(model.validation_curve_))
    assert model.n_iter_ == best + 5 == len(model.loss_curve_) < 200
    np.testing.assert_array_equal(model.predict_proba(X), by_epoch[best])


@pytest.mark.parametrize("loss", ["legendretron", "cross_entropy"])
def test_the_papers_recipe_fixes_the_last_logit(loss):
    X, y = blobs(60)
    model = LegendreTronClassifier(loss, recipe="paper", random_state=0).fit(X, y)
    assert model.n_iter_ == 240
    assert model.score(X, y) > 0.9
    if loss == "legendretron":
        assert (model.loss_.squash, model.loss_.init, len(model.coef_)) == ("softmax+", "paper", 3)
    else:
        assert not model.coef_[-1].any() and model.coef_[:-1].all()


def test_a_seed_repeats_the_fit_and_leaves_torch_alone():
    X, y = blobs()
    state = torch.get_rng_state()
    first, again, other = (quick(epochs=3, random_state=seed).fit(X, y) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).coef_, again.coef_)
    assert not np.allclose(first.coef_, other.coef_)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_fits_in_threads_share_no_generator(recipe):
    def fit(seed):
        return quick(recipe=recipe, epochs=3, random_state=seed).fit(*blobs(60)).coef_

    alone, state = list(map(fit, range(4))), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, range(4))), alone)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("scaling", loop.SCALINGS)
def test_a_read_only_sparse_matrix_with_unsorted_indices(scaling):
    X, y = blobs(60, features=3)
    matrix = sparse.csr_matrix(X)[:, [2, 0, 1]]
    for array in matrix.data, matrix.indices, matrix.indptr:
        array.flags.writeable = False
    ours, dense = (quick(scaling=scaling, epochs=2).fit(x, y) for x in (matrix, X[:, [2, 0, 1]]))
    np.testing.assert_allclose(ours.coef_, dense.coef_, atol=1e-8)


def test_a_monitor_ends_the_training():
    assert quick(weight_decay=0).fit(*blobs(), monitor=lambda done: done == 3).n_iter_ == 3


def test_every_backend_trains_the_same_model(fused):
    X, y = blobs(12)
    ours, plain = (quick(epochs=2, backend=name).fit(X, y) for name in (fused.name, "reference"))
    np.testing.assert_allclose(ours.predict_proba(X), plain.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "hinge"}, "'loss' parameter .* 'hinge'"),
        ({"epochs": 0}, "'epochs' parameter .* 0"),
        ({"loss": "entmax", "loss_options": {"xi": 1}}, "no option 'xi'; it has alpha"),
        ({"loss": "entmax", "loss_options": {"alpha": 3}}, "alpha must be from 1 to 2"),
        ({"loss": "gev"}, "binary .* got 4 classes"),
        ({"class_weight": {0: -1}}, "class_weight must be finite and at least 0"),
        ({"learning_rate": 1e30, "dtype": "float32"}, "lower the learning rate"),
    ],
)
def test_a_refused_fit_names_its_cause_and_leaves_no_model(settings, message):
    X, y = blobs()
    model = quick(**settings)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_predicting_in_chunks_changes_nothing(monkeypatch):
    X, y = blobs(50, spread=0.5)
    model = quick(epochs=5).fit(X, y)
    whole = model.predict_proba(X)
    scores = model.decision_function(X)
    monkeypatch.setattr(_fitted, "_SCORES_PER_CHUNK", 4 * 7)
    np.testing.assert_allclose(model.predict_proba(X), whole)
    np.testing.assert_allclose(model.decision_function(X), scores)


def test_metrics_by_hand():
    p = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.0, 1.0]])
    classes, y = np.array([3, 8]), np.array([3, 8, 8, 9])
    expected = -np.log([0.9, 0.1, 0.7, 1e-15]).mean()
    outcomes = metrics.Outcomes.of(p, classes, y)
    assert outcomes.log_loss() == pytest.approx(expected)
    assert outcomes.calibration_error() == pytest.approx((2 * 0.4 + 0.3 + 1) / 4)
