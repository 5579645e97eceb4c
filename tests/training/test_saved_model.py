"""The classifier's file format."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from legendretron_fast._train import named_losses
from legendretron_fast.estimators import LegendreTronClassifier, WestonWatkinsSVC

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "classifier-v1.npz"
VERSION_2 = VERSION_1.with_name("classifier-v2.npz")
X = np.random.default_rng(0).normal(size=(40, 3))


def fitted(loss="legendretron", X=X, y=None, **settings):
    y = np.arange(len(X)) % (2 if loss == "gev" else 3) * 5 if y is None else y
    return LegendreTronClassifier(loss, epochs=3, learning_rate=0.2, **settings).fit(X, y)


def edited(tmp_path, header=(), **changes):
    with np.load(VERSION_1) as archive:
        arrays = {**archive, **changes}
    arrays["header"] = json.dumps({**json.loads(arrays["header"].item()), **dict(header)})
    np.savez(tmp_path / "edited.npz", **{k: v for k, v in arrays.items() if v is not None})
    return tmp_path / "edited.npz"


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss": loss} for loss in named_losses.NAMES),
        {"recipe": "paper"},
        {"loss": "cross_entropy", "recipe": "paper"},
        {"loss": "gev", "loss_options": {"xi": -0.5}},
        {"loss_options": {"blocks": 1, "width": 4}, "early_stopping": True},
        {"class_weight": {5: 2.0}, "batch_size": np.int64(7), "dtype": "float32"},
    ],
    ids=str,
)
def test_a_loaded_model_is_the_saved_one(tmp_path, settings):
    model = fitted(**settings)
    model.save(tmp_path / "model")
    loaded = LegendreTronClassifier.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert loaded.loss_curve_ == model.loss_curve_
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    if hasattr(model, "predict_proba"):
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_column_names_and_text_labels_survive(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "ç"])
    model = fitted(X=frame, y=pd.Series(["no", "sí"] * 20))
    model.save(tmp_path / "model")
    loaded = LegendreTronClassifier.load(tmp_path / "model")
    assert loaded.feature_names_in_.tolist() == ["a", "b", "ç"]
    assert loaded.predict(frame).tolist() == model.predict(frame).tolist()


def test_version_1_still_predicts_what_it_did():
    model = LegendreTronClassifier.load(VERSION_1)
    rows = [[1.0, -0.5, 0.25], [-2.0, 0.0, 1.0]]
    expected = [
        [0.3653107456, 0.1568356431, 0.4778536113],
        [0.08223033, 0.1278625893, 0.7899070806],
    ]
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-9)
    assert model.classes_.tolist() == [0, 5, 10]


def test_version_2_still_predicts_what_it_did():
    model = LegendreTronClassifier.load(VERSION_2)
    assert model.metadata_ == {"file": {"first_index": None, "label": "kind"}}
    rows = pd.DataFrame([[2, 1.5, 0], [0, 0.5, 1]], columns=["a", "b", "Größe"])
    expected = [
        [0.5058371256, 0.4628102537, 0.0313526208],
        [0.2192359857, 0.3726418155, 0.4081221988],
    ]
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-9)
    assert model.classes_.tolist() == ["007", "NA", "café"]
    assert model.loss_.noise_rate() == pytest.approx(0.1111927)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_a_noisy_label_model_of_release_0_1_0_opens_whole(tmp_path):
    stored = pickle.loads(VERSION_1.with_name("classifier-v2-noisy.pickle").read_bytes())
    stored["model"].save(tmp_path / "again")
    paths = VERSION_1.with_name("classifier-v2-noisy.npz"), tmp_path / "again"
    for model in stored["model"], *map(LegendreTronClassifier.load, paths):
        np.testing.assert_allclose(model.predict_proba(stored["X"]), stored["proba"], rtol=1e-9)
        assert model.noise_rate_ == pytest.approx(stored["noise_rate"])
        # That release shared a label's strays out in another way.
        assert model.confusions_[0] == pytest.approx(stored["confusion"], abs=0.005)
        assert (
            model.get_params() == LegendreTronClassifier("noisy_label", random_state=0).get_params()
        )


def test_version_3_still_predicts_what_it_did():
    model = LegendreTronClassifier.load(VERSION_1.with_name("classifier-v3.npz"))
    rows = [[1, 0.5, "red", "a tall oak"], [2, None, "blue", "cones"]]
    expected = [
        [0.0736540823, 0.0774887996, 0.848857118],
        [0.1136154696, 0.8057413264, 0.080643204],
    ]
    found = model.predict_proba(pd.DataFrame(rows, columns=["id", "girth", "bark", "note"]))
    np.testing.assert_allclose(found, expected, atol=1e-9)
    assert model.metadata_ == {"file": {"label": "kind"}}


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ValueError, match=r"format version 4, .* upgrade"):
        LegendreTronClassifier.load(edited(tmp_path, header={"version": 4}))


@pytest.mark.parametrize(
    "changes",
    [{"coef": None}, {"loss.rows": None}, {"coef": np.zeros((4, 3))}, {"classes": np.arange(4)}],
    ids=["no coef", "no net", "wrong coef", "wrong classes"],
)
def test_an_inconsistent_file_is_refused(tmp_path, changes):
    with pytest.raises(ValueError, match="not a saved model, or is damaged"):
        LegendreTronClassifier.load(edited(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"coef": np.full((3, 3), np.nan)}, "coef holds NaN"),
        ({"intercept": np.array([0, np.inf, 0])}, "intercept holds NaN or infinity"),
        ({"loss.rows": np.array(np.nan)}, "loss.rows holds NaN"),
        ({"coef": np.full((3, 3), "a")}, "coef is <U1"),
        ({"classes": np.array([5, 0, 10])}, "classes must be"),
        ({"feature_names": np.array(["a"])}, "it has 1 names for 3 features"),
        ({"header": {"temperature": 0}}, "its temperature is 0"),
        ({"columns": np.frombuffer(b"[]", np.uint8)}, "its columns give 0 features, not 3"),
        ({"columns": np.frombuffer(b'[{"kind": "x", "name": "a"}]', np.uint8)}, "the column 'a'"),
        ({"classes": np.arange(1000)}, r"loss.rows has shape \(.*3\), not \(.*1000\)"),
    ],
)
def test_a_model_that_would_predict_nonsense_is_refused(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=f"edited.npz is not a saved model, .*: {cause}"):
        LegendreTronClassifier.load(edited(tmp_path, **changes))


@pytest.mark.parametrize("estimator", [LegendreTronClassifier(epochs=1), WestonWatkinsSVC()])
def test_scores_that_are_not_finite_give_no_label(estimator):
    estimator.fit(X, np.arange(40) % 3).coef_[:] = 2
    with pytest.raises(ValueError, match=r"the scores of X\[1\] overflow"):
        estimator.predict([[0, 0, 0], [1e308, 0, 0]])
    estimator.coef_[1, 1] = np.nan
    with pytest.raises(ValueError, match="coef_ or intercept_ holds NaN"):
        estimator.predict(X)


def test_a_damaged_shape_does_not_load_as_a_smaller_model(tmp_path):
    path = edited(tmp_path, coef=np.ones((3, 9000)))
    path.write_bytes(path.read_bytes().replace(b"(3, 9000)", b"(3, 1000)"))
    with pytest.raises(ValueError, match="is damaged: coef has 216,000 bytes"):
        LegendreTronClassifier.load(path)


@pytest.mark.parametrize("length", [0, 3, 500, -30])
def test_a_cut_file_is_refused(tmp_path, length):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(ValueError, match="not a saved model, or is damaged"):
        LegendreTronClassifier.load(tmp_path / "cut")


def test_pickled_objects_are_not_loaded(tmp_path):
    path = edited(tmp_path, classes=np.array([0, 5, 10], dtype=object))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        LegendreTronClassifier.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        fitted().save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
