"""The train and predict commands."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from support import HINGES

from legendretron_fast import cli
from legendretron_fast._train import named_losses
from legendretron_fast.cli import _scoring
from legendretron_fast.estimators import LegendreTronClassifier

QUICK = "--epochs", "20", "--learning-rate", "0.1", "--weight-decay", "0.005"


def write(path, labels=(-1, 2, 7), rows=200, **options):
    rng = np.random.default_rng(0)
    index = rng.integers(len(labels), size=rows)
    X = 5 * np.eye(len(labels), 4)[index] + rng.normal(size=(rows, 4))
    dump_svmlight_file(X, np.array(labels)[index], path, **{"zero_based": False, **options})
    return X, np.array(labels)[index]


@pytest.fixture
def command(command):
    write("data")
    return command


def figure(text, name):
    return float(re.search(rf"{name} +([\d.]+)", text)[1])


@pytest.mark.parametrize("loss", named_losses.NAMES)
def test_train_plots_and_saves_each_loss_for_predict(command, tmp_path, loss):
    _, y = write("data", (-1, 1) if loss == "gev" else (-1, 2, 7))
    plot = ("--plot", "plot.svg") if loss in ("gev", "sparsemax", "crammer_singer") else ()
    out = command("train", "data", "--loss", loss, "--save", "model", *plot, *QUICK).out
    assert figure(out, "test rows") == 40
    assert figure(out, "test accuracy") > 90
    assert ("test log loss" in out) == (loss not in HINGES)
    assert not plot or "Learning curve" in (tmp_path / "plot.svg").read_text()

    out, err = command("predict", "model", "data")
    accuracy = 100 * (np.array(out.split(), dtype=int) == y).mean()
    assert figure(err, "accuracy") == pytest.approx(accuracy) and accuracy > 90


def test_the_plot_has_three_panels_under_the_papers_recipe(command, tmp_path):
    command("train", "data", "--recipe", "paper", "--early-stopping", "--plot", "p.svg", *QUICK)
    drawing = (tmp_path / "p.svg").read_text()
    for text in ("Learning curve", "validation loss", "Reliability on the test rows", "Link"):
        assert text in drawing


def test_probabilities_are_the_estimators(command):
    X, _ = write("data")
    command("train", "data", "--save", "model", "--test-fraction", "0", *QUICK)
    header, *rows = csv.reader(command("predict", "model", "data", "--probabilities").out.split())
    assert header == ["label", "-1", "2", "7"]
    expected = LegendreTronClassifier.load("model").predict_proba(X)
    np.testing.assert_allclose(np.array(rows, dtype=float)[:, 1:], expected, rtol=1e-5)


def test_noise_reaches_the_training_labels_only(command):
    write("data", rows=2000)
    noisy = "--loss", "canonical", "--label-noise", "0.4", "--save", "model"
    assert figure(command("train", "data", *noisy, *QUICK).out, "test accuracy") > 95
    entropy = -(0.6 * np.log(0.6) + 0.4 * np.log(0.2))
    assert LegendreTronClassifier.load("model").loss_curve_[-1] == pytest.approx(entropy, abs=0.06)


def test_loss_options_reach_the_loss(command):
    options = "--loss-option", "objective=fenchel_young", "--loss-option", "terms=2"
    command("train", "data", "--loss", "legendretron-canonical", *options, "--save", "m", *QUICK)
    loss = LegendreTronClassifier.load("m").loss_
    assert (loss.squash, loss.objective, loss.terms) == ("canonical", "fenchel_young", 2)


@pytest.mark.parametrize(("zero_based", "labels"), [(True, "2\n7\n"), (False, "-1\n2\n")])
def test_the_model_remembers_its_first_index(command, tmp_path, zero_based, labels):
    write("data", zero_based=zero_based)
    command("train", "data", "--save", "model", *QUICK)
    (tmp_path / "new").write_text("1:5\n2:5 9:1\n")
    out, err = command("predict", "model", "new")
    assert out == labels
    assert "1 values in features beyond the 4" in err
    assert ("if it counts from 1, give --first-index 1" in err) == zero_based


@pytest.mark.parametrize("first", [0, 1])
def test_a_test_file_that_counts_the_other_way(command, capsys, first):
    write("data", zero_based=bool(first))
    write("test", zero_based=not first)
    assert cli.main(["train", "data", "--test", "test", *QUICK]) == 2
    assert "--test-first-index" in capsys.readouterr().err
    out = command("train", "data", "--test", "test", "--test-first-index", str(first), *QUICK).out
    assert figure(out, "test accuracy") > 95


def test_options_in_lower_case(command):
    options = "--loss-option", "learn_scale=false", "--loss-option", "softcap=none"
    command("train", "data", *options, "--save", "model", *QUICK)
    loss = LegendreTronClassifier.load("model").loss_
    assert (loss.learn_scale, loss.softcap) == (False, None)
    with pytest.raises(TypeError, match="learn_scale must be True, False or None, got 'no'"):
        type(loss)(3, learn_scale="no")


def test_a_test_file_with_a_new_label(command, tmp_path):
    (tmp_path / "test").write_text("-1 1:5\n3 2:5\n")
    out = command("train", "data", "--test", "test", *QUICK).out
    assert [figure(out, name) for name in ("training rows", "test accuracy")] == [200, 50]
    assert figure(out, "unseen labels") == 1


def test_npz_gives_the_result_of_libsvm(command):
    X, y = write("data")
    np.savez("data.npz", X=X, y=y)
    text, arrays = (command("train", name, *QUICK).out for name in ("data", "data.npz"))
    assert figure(text, "test log loss") == figure(arrays, "test log loss")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train missing", "missing"),
        ("train data --loss hinge", "invalid choice: 'hinge'"),
        ("train data --loss gev", "got 3 classes"),
        ("train data --label-noise 50", "below 1, got '50'"),
        ("train data --epochs 0", "'epochs' parameter"),
        ("train data --seed -1", "--seed must be from 0"),
        ("train data --loss-option alpha=2", "has no option 'alpha'"),
        ("train data --loss-option width=wide", "width must be an integer, got 'wide'"),
        ("train data --test data --test-fraction 0.1", "not both"),
        ("train data --save ./data", "--save would overwrite ./data"),
        ("train data --save no/model", "there is no folder"),
        ("train data --save .", "not a regular file"),
        ("train data --plot plot.txt", "--plot must end in .png"),
        ("train one", "too few rows"),
        ("train unlabelled", "no labels to train on"),
        ("train vast", "100,000,000 features and 1,000 classes, and a model of that size has"),
        ("train measured.npz", "measured.npz: y[1] is 0.5"),
        ("predict data data", "data is not a saved model"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(command, tmp_path, argv, message):
    (tmp_path / "one").write_text("1 1:1\n")
    (tmp_path / "unlabelled").write_text("1:1\n1:2\n")
    (tmp_path / "vast").write_text("".join(f"{label} 100000000:1\n" for label in range(1000)))
    np.savez("measured.npz", X=np.eye(2), y=[1, 0.5])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in command(*argv.split(), status=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("flags", [(), ("--early-stopping",)])
def test_the_saved_model_has_seen_every_row(command, flags):
    """Each row has a feature of its own, so a model gets it right only by having trained on it."""
    y = np.r_[np.arange(30) % 2, 2:12]
    np.savez("rows.npz", X=np.eye(40), y=y)
    out = command("train", "rows.npz", "--save", "model", *QUICK, *flags).out
    model = LegendreTronClassifier.load("model")
    assert figure(out, "test rows") == 8 and model.classes_.tolist() == list(range(12))
    assert not model.validation_curve_ and (flags or model.score(np.eye(40), y) == 1)


def test_the_saved_model_has_the_tested_ones_settings(command):
    out = command("train", "data", "--save", "model", "--epochs", "5").out
    model = LegendreTronClassifier.load("model")
    assert figure(out, "temperature") == float(f"{model.temperature_:.3g}") != 1
    assert figure(out, "weight decay") == float(f"{model.weight_decay_:.3g}")


def test_saving_keeps_a_models_permissions_and_spares_a_read_only_one(command, tmp_path):
    command(*(argv := ("train", "data", "--save", "model", *QUICK)))
    (path := tmp_path / "model").chmod(0o600)
    command(*argv)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o400)
    assert "it is read-only" in command(*argv, status=2).err


def test_a_damaged_description_of_the_training_file(command):
    save_with_labels([0, 1])
    LegendreTronClassifier.load("model").save("model", {"file": {"first_index": 2}})
    assert "model is damaged" in command("predict", "model", "data", status=2).err


def test_a_hinge_has_no_probabilities(command):
    command("train", "data", "--loss", "weston_watkins", "--save", "model", *QUICK)
    assert "gives none" in command("predict", "model", "data", "--probabilities", status=2).err


def save_with_labels(labels):
    X = np.eye(len(labels))
    np.savez("rows.npz", X=X)
    model = LegendreTronClassifier("cross_entropy", epochs=30, learning_rate=0.3, random_state=0)
    model.fit(np.tile(X, (3, 1)), labels * 3).save("model")


def test_text_labels_stay_text_in_a_spreadsheet(command):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-inf", "'=1+1", '=a,"b"']
    others = ["-1", "+1.5e-3", "a=b", "'tis", "a,b", "x\r=1", "y\n=1", ""]
    save_with_labels(formulas + others)
    out = command("predict", "model", "rows.npz", "--probabilities").out
    header, *rows = csv.reader(io.StringIO(out, newline=""))
    cells = ["'" + label for label in formulas] + others
    assert [row[0] for row in rows] == cells
    assert [header[1 + np.array(row[1:], dtype=float).argmax()] for row in rows] == cells


def test_the_list_of_labels_has_them_as_written_and_one_on_a_line(command):
    save_with_labels(["=1+1", "a,b"])
    assert command("predict", "model", "rows.npz").out == "=1+1\na,b\n"
    save_with_labels(["a\nb", "c"])
    assert "does not fit on one line" in command("predict", "model", "rows.npz", status=2).err


@pytest.mark.parametrize("flags", [(), ("--probabilities",)])
def test_a_row_that_overflows_is_named(command, monkeypatch, flags):
    monkeypatch.setattr(_scoring, "_SCORES_PER_CHUNK", 4)
    save_with_labels([0, 1])
    np.savez("rows.npz", X=[[0, 1]] * 3 + [[1.7e308, -1.7e308]])
    err = command("predict", "model", "rows.npz", *flags, status=2).err
    assert "rows.npz, X[3]: its features are too large" in err


def test_the_commands_use_no_private_part_of_the_estimator():
    private = re.compile(r"estimators(\._| import .*\b_)|\b(model|tested|saved|loss_)\._[a-z]")
    sources = list(Path(cli.__file__).parent.glob("*.py"))
    assert sources and not [path for path in sources if private.search(path.read_text("utf-8"))]
