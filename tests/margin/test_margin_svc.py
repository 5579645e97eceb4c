import _thread
import threading

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from legendretron_fast._ops.extension import native
from legendretron_fast.estimators.svc import WestonWatkinsSVC


def exact(**settings):
    defaults = {"tol": 1e-12, "max_iter": 20_000, "fit_intercept": False, "random_state": 0}
    return WestonWatkinsSVC(**{**defaults, **settings})


def objective(W, X, y, caps):
    scores = X @ W.T
    hinges = np.maximum(1 + scores - scores[np.arange(len(y)), y, None], 0).sum(1) - 1
    return (W**2).sum() / 2 + (caps * hinges).sum()


def box_qp(A, v, caps):
    """The minimiser and minimum of |A b|² / 2 − v·b over 0 ≤ b ≤ caps, by a generic solver."""
    result = optimize.minimize(
        lambda b: (((A @ b) ** 2).sum() / 2 - v @ b, A.T @ (A @ b) - v),
        np.zeros(len(v)),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(0, caps),
        options={"ftol": 0, "gtol": 1e-12, "maxcor": 30},
    )
    return result.x, result.fun


def generic_fit(X, y, caps):
    classes = y.max() + 1
    eye = np.eye(classes)
    pairs = [(i, j) for i in range(len(y)) for j in range(classes) if j != y[i]]
    A = np.array([np.outer(eye[y[i]] - eye[j], X[i]).ravel() for i, j in pairs]).T
    b, value = box_qp(A, np.ones(len(pairs)), np.repeat(caps, classes - 1))
    return (A @ b).reshape(classes, -1), -value


def problem(kind, n=24, features=4, classes=4):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, features)), np.arange(n) % classes
    if kind == "integers":
        X = X.round()
    elif kind == "ties":  # the same rows again, under the same and under other labels
        X[n // 3 :] = np.tile(X[:2], (n // 3, 1))
    elif kind == "zero rows":
        X[::3] = 0
    elif kind == "tiny rows":
        X[::3] *= 1e-10
    return X, y


def test_subproblem_check_value():
    v = np.array([3, 1.9, 1.6, -0.5])
    native.svc_subproblem(v, 1.0)
    np.testing.assert_allclose(v, [1, 0.4, 0.1, 0], atol=1e-15)


def test_subproblem_meets_its_optimality_condition():
    rng = np.random.default_rng(0)
    for trial in range(600):
        cap = rng.choice([0.01, 0.5, 1.0, 100.0])
        v = rng.normal(1, 3, size=rng.integers(1, 40))
        v = v.round() if trial % 2 else v
        v[0] *= 1e18 if trial % 5 == 0 else 1
        b = v.copy()
        native.svc_subproblem(b, cap)
        np.testing.assert_allclose(b, np.clip(v - b.sum(), 0, cap), atol=1e-11)


def test_check_value():
    model = exact().fit([[1, 0], [0, 1], [-1, -1], [1, 1]], [1, 2, 3, 3])
    assert model.objective_ == pytest.approx(14 / 3, abs=1e-10)
    np.testing.assert_allclose(3 * model.coef_, [[2, -1], [-1, 2], [-1, -1]], atol=1e-6)


@pytest.mark.parametrize("C", [0.05, 3.0])
@pytest.mark.parametrize("kind", ["normal", "integers", "ties", "zero rows", "tiny rows"])
def test_matches_a_generic_solver(kind, C):
    X, y = problem(kind)
    W, minimum = generic_fit(X, y, np.full(len(y), C))
    model = exact(C=C).fit(X, y)
    assert model.objective_ == pytest.approx(minimum, rel=1e-9)
    np.testing.assert_allclose(model.coef_, W, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_more_rivals_than_one_survey_lists():
    X, y = problem("normal", n=40, features=3, classes=40)
    W, minimum = generic_fit(X, y, np.full(40, 0.02))
    model = exact(C=0.02).fit(X, y)
    assert model.objective_ == pytest.approx(minimum, rel=1e-9)
    np.testing.assert_allclose(model.coef_, W, atol=1e-4)


def test_weights_and_intercept_match_a_generic_solver():
    X, y = problem("normal")
    weights = np.arange(len(y)) % 5 / 2
    W, _ = generic_fit(np.c_[X, np.full(len(y), 3)], y, weights * np.where(y == 1, 4, 1))
    model = exact(fit_intercept=True, intercept_scaling=3, class_weight={1: 4}).fit(X, y, weights)
    np.testing.assert_allclose(np.c_[model.coef_, model.intercept_ / 3], W, atol=1e-4)


def test_two_classes_give_one_row():
    X, y = problem("normal", classes=2)
    W, _ = generic_fit(X, y, np.ones(len(y)))
    np.testing.assert_allclose(exact().fit(X, y).coef_, W[1:] - W[:1], atol=1e-4)


def test_balanced_classes_weigh_the_same():
    X, _ = problem("normal")
    y = np.repeat([0, 1, 2], [16, 4, 4])
    by_hand = exact(class_weight={0: 0.5, 1: 2, 2: 2}).fit(X, y)
    np.testing.assert_array_equal(exact(class_weight="balanced").fit(X, y).coef_, by_hand.coef_)


def test_the_reported_gap_bounds_the_distance_to_the_minimum():
    X, y = problem("normal", n=200, features=10, classes=20)
    minimum = exact(tol=1e-9).fit(X, y).objective_
    for tol in 0.3, 1e-2, 1e-4:
        model = exact(tol=tol).fit(X, y)
        assert model.objective_ == pytest.approx(objective(model.coef_, X, y, 1.0), rel=1e-12)
        assert 0 < model.objective_ - minimum <= model.duality_gap_ <= tol * model.objective_


def test_sparse_dense_and_shuffled_input_give_one_model():
    X, y = problem("integers", features=9)
    X[:, 2] = 0
    dense = WestonWatkinsSVC(random_state=0).fit(X, y)
    assert not dense.coef_[:, 2].any()
    # Columns out of order, stored zeros, and each entry stored as two halves.
    columns = np.tile(np.arange(9)[::-1], 2 * len(y))
    untidy = sparse.csr_array((np.tile(X[:, ::-1] / 2, 2).ravel(), columns, 18 * np.arange(25)))
    for rows, labels in (untidy, y), (sparse.csc_matrix(X), y), (X[::-1], y[::-1]):
        model = WestonWatkinsSVC(random_state=0).fit(rows, labels)
        np.testing.assert_array_equal(model.coef_, dense.coef_)
    assert untidy.nnz == 18 * 24


def test_nothing_but_zeros():
    model = exact().fit(np.zeros((6, 2)), [0, 1, 2] * 2)
    assert (model.objective_, model.duality_gap_, model.coef_.any()) == (12, 0, False)


def test_warns_and_reports_when_it_runs_out_of_iterations(capsys):
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        model = exact(max_iter=2, verbose=True).fit(*problem("normal"))
    assert model.n_iter_ == 2
    assert f"iteration 2: objective {model.objective_:.8g}" in capsys.readouterr().err


def test_ctrl_c_interrupts_inside_an_iteration():
    n, features, classes = 60_000, 16, 60_000  # the first survey alone takes many seconds
    values = np.ones(n * features)
    columns = np.tile(np.arange(features), n)
    rows = features * np.arange(n + 1), columns, values, np.arange(n), np.ones(n)
    weights = np.full((classes, features), np.nan)

    def interrupt_once_started():
        while np.isnan(weights[0, 0]):  # this thread runs only if the solver released the GIL
            threading.Event().wait(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_once_started, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        native.svc_fit(*rows, weights, 0.0, 1, 0, lambda *_: None)
    assert not weights.any()


def test_an_interrupted_fit_keeps_the_previous_model(monkeypatch):
    X, y = problem("normal")
    fitted, fresh = exact().fit(X, y), exact()
    before = fitted.predict(X)
    monkeypatch.setattr(WestonWatkinsSVC, "_report", lambda *_: _thread.interrupt_main())
    for model in fitted, fresh:
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:, :2], y + 10)
    np.testing.assert_array_equal(fitted.predict(X), before)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


@pytest.mark.parametrize(
    "setting",
    [
        {"C": 0},
        {"C": float("nan")},
        {"C": 1e308},
        {"tol": -1},
        {"max_iter": 0},
        {"max_iter": 1.5},
        {"fit_intercept": "no"},
        {"intercept_scaling": 0},
        {"class_weight": "auto"},
        {"class_weight": {0: -1}},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        WestonWatkinsSVC(**setting).fit(*problem("normal"))


def test_bad_data_is_refused():
    X, y = problem("normal")
    with pytest.raises(ValueError, match="sample_weight must be at least 0"):
        exact().fit(X, y, -np.ones(len(y)))
    with pytest.raises(ValueError, match="scale it"):
        exact().fit(X * 1e200, y)
    broken = sparse.csr_array(X)
    broken.indices[3] = 10**6
    with pytest.raises(ValueError, match="indices"):
        exact().fit(broken, y)


@pytest.mark.parametrize(
    "name, value",
    [
        ("starts", [0, 3]),
        ("starts", [0, 9, 3]),
        ("starts", [1, 2, 3]),
        ("columns", [0, 2, 0]),
        ("columns", [0, 1, -1]),
        ("columns", [1, 1, 0]),
        ("columns", [0, 1]),
        ("values", [1, np.nan, 1]),
        ("labels", [0, 2]),
        ("labels", [-1, 1]),
        ("caps", [1, 0]),
        ("weights", [[0.0, 0.0]]),
    ],
)
def test_the_extension_checks_its_arrays(name, value):
    arrays = {"starts": [0, 2, 3], "columns": [0, 1, 0], "values": [1, 1, 1], "labels": [0, 1]}
    arrays = {**arrays, "caps": [1, 1], "weights": np.zeros((2, 2)), name: value}
    with pytest.raises(ValueError, match=name):
        native.svc_fit(*map(np.array, arrays.values()), 0.1, 1, 0, print)


# Some checks fit features near 100 with random labels, where the dual converges slowly.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([WestonWatkinsSVC()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
