"""The estimator on a DataFrame of categories, text and missing cells."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from legendretron_fast._columns import kinds, sentences
from legendretron_fast.estimators import LegendreTronClassifier

ROWS = np.arange(60)
Y = np.array(["oak", "elm", "fir"])[ROWS % 3]
FRAME = pd.DataFrame(
    {
        "girth": np.where(ROWS == 4, np.nan, 1e6 * (ROWS % 3) + 0.5),
        "bark": np.array(["rough", "grey", "red"])[ROWS % 3],
        "note": [f"tree {row} has {('acorns', 'seeds', 'cones')[row % 3]} on it" for row in ROWS],
    }
)


def fitted(X=FRAME, **settings):
    settings = {"epochs": 15, "learning_rate": 0.1, "weight_decay": 0.01, **settings}
    return LegendreTronClassifier(**settings, random_state=0).fit(X, Y)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("x", ROWS / 7, "number"),
        ("x", ROWS**2, "number"),
        ("x", ["1.5", "?", None] * 20, "number"),
        ("x", pd.array([True, None, False] * 20), "number"),
        ("store_id", ROWS % 5, "number"),
        ("x", ROWS[::-1] + 7, "id"),
        ("PassengerId", ROWS**2, "id"),
        ("x", [f"INV-{row}" for row in ROWS], "id"),
        ("x", pd.Categorical(ROWS % 4), "category"),
        ("x", ["2", "4", "more"] * 20, "category"),
        ("x", ["does not apply", "did not answer"] * 30, "category"),
        ("x", FRAME.note, "text"),
        ("x", [f"画面が{row}回消えた" for row in ROWS], "text"),
        ("x", pd.date_range("2024-01-01", periods=60), "date"),
        ("x", ["5 Mar 2024", "March 6, 2024"] * 30, "date"),
        ("x", [None] * 60, "empty"),
    ],
)
def test_the_kind_of_a_column(name, values, kind):
    assert kinds.of(pd.DataFrame({name: values})) == {name: kind}


@pytest.mark.parametrize("name", FRAME)
def test_each_kind_alone_predicts_and_takes_missing_and_new_values(name):
    model = fitted(FRAME[[name]], epochs=60)
    assert model.score(FRAME[[name]], Y) == 1
    rows = pd.DataFrame({name: [None, "NA", "-5"]})
    np.testing.assert_allclose((p := model.predict_proba(rows)).sum(1), 1)
    np.testing.assert_array_equal(p[0], p[1])


def test_the_documented_logits():
    model = fitted(loss="cross_entropy")
    logits = model.encode(FRAME) @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.decision_function(FRAME), logits)
    assert sparse.issparse(model.encode(FRAME)) and model.n_features_in_ == 3


def test_a_frame_of_numbers_gives_the_model_of_its_array():
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = fitted(pd.DataFrame(X))
    np.testing.assert_allclose(model.coef_, fitted(X).coef_, rtol=1e-9)
    gap, mean = pd.DataFrame([[None, 1, 2]], dtype=float), [[X[:, 0].mean(), 1, 2]]
    np.testing.assert_allclose(model.predict_proba(gap), model.predict_proba(mean))


def test_an_id_is_left_out_unless_it_is_asked_for():
    with pytest.warns(UserWarning, match="column 'id' is left out"):
        model = fitted(frame := FRAME.assign(id=ROWS))
    np.testing.assert_array_equal(model.coef_, fitted().coef_)
    assert fitted(frame, columns={"id": "number"}).coef_.shape[1] == model.coef_.shape[1] + 1


def test_the_encoding_is_saved_and_pickled(tmp_path):
    model = fitted(columns={"bark": "category"}, temperature=0.5, floor=0.1)
    model.save(tmp_path / "model")
    for copy in LegendreTronClassifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert (copy.get_params(), copy.columns_) == (model.get_params(), model.columns_)
        np.testing.assert_array_equal(copy.predict_proba(FRAME), model.predict_proba(FRAME))


@pytest.mark.parametrize(
    ("X", "settings", "message"),
    [
        (FRAME.assign(x=["oops", *ROWS[1:]]), {}, "column 'x' holds numbers, but 'oops' at"),
        (FRAME.assign(x=np.inf), {}, "column 'x' holds infinity"),
        (FRAME.assign(x=[[1]] * 60), {}, "column 'x' holds containers"),
        (FRAME, {"columns": {"age": "number"}}, "columns names 'age', but the table has 'girth'"),
        (FRAME, {"columns": {"bark": "word"}}, "kind is one of .* has 'word'"),
        (FRAME[["bark"]], {"columns": {"bark": "id"}}, "no column is left"),
        (FRAME[["bark"]], {"embed": "any"}, "needs a column of text"),
        (np.eye(60), {"embed": "any"}, "need a DataFrame, got ndarray"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_column(X, settings, message):
    with pytest.raises(ValueError, match=message):
        fitted(X, **settings)


@pytest.mark.slow
def test_a_sentence_encoder_from_a_folder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    def save_encoder(weights):
        words = {word: at for at, word in enumerate(["?", "acorns", "seeds", "cones"])}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        embedding = StaticEmbedding(tokenizer, embedding_weights=weights.astype(np.float32))
        library.SentenceTransformer(modules=[embedding]).save(folder, create_model_card=False)
        sentences._load.cache_clear()

    folder = str(tmp_path / "encoder")
    save_encoder(np.diag([1, 9, 9, 9]))
    fitted(FRAME[["note"]], embed=folder).save(tmp_path / "model")
    model, rows = LegendreTronClassifier.load(tmp_path / "model"), FRAME[["note"]]
    assert model.coef_.shape == (3, 4) and model.score(rows, Y) == 1
    save_encoder(np.eye(4)[::-1])
    with pytest.raises(ValueError, match="is no longer the one of the training"):
        model.predict(rows)
