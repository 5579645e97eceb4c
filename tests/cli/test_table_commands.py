"""train, predict and audit on tables."""

import csv
import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from legendretron_fast.cli import _noise
from legendretron_fast.estimators import LegendreTronClassifier

pytestmark = pytest.mark.slow

QUICK = "--epochs", "10", "--learning-rate", "0.1", "--weight-decay", "0.001"
TRAIN = "train", "rows.csv", "--label", "kind", "--save", "model", *QUICK
FEATURES = ["a", "b", "c"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def table(labels=("007", "n-a", "1e3"), rows=90):
    index = np.arange(rows) % 3
    X = 8 * np.eye(3)[index] + np.random.default_rng(0).normal(size=(rows, 3))
    frame = pd.DataFrame(X, columns=FEATURES).assign(kind=np.array(labels)[index])
    return frame.assign(id=[f"r{row}" for row in range(rows)])


@pytest.fixture
def frame(command):
    (frame := table()).to_csv("rows.csv", index=False)
    return frame


@pytest.mark.parametrize("labels", [("007", "n-a", "1e3"), (10, 9, -1)])
def test_every_format_gives_the_same_model(command, labels):
    frame = table(labels).drop(columns="id")
    frame.to_csv("plain", index=False)
    frame.to_csv("german", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_parquet("parquet")
    np.savez("arrays.npz", X=np.ascontiguousarray(frame[FEATURES]), y=np.array(list(frame.kind)))
    command("train", "arrays.npz", "--save", "model", *QUICK)
    expected = LegendreTronClassifier.load("model")
    for name in "plain", "german", "parquet":
        command("train", name, "--label", "Kind", "--save", "model", *QUICK)
        model = LegendreTronClassifier.load("model")
        assert model.classes_.tolist() == sorted(labels)
        np.testing.assert_array_equal(model.coef_, expected.coef_)


def test_predict_finds_the_features_and_the_label_by_name(command, frame):
    command(*TRAIN)
    frame.iloc[:, ::-1].rename(columns=str.upper).to_parquet("new")
    out, err = command("predict", "model", "new")
    assert out.split() == list(frame.kind) and re.search("accuracy +100.00%", err)
    frame[["c", "a", "b"]].to_csv("new", sep="\t")
    assert command("predict", "model", "new") == (out, "")
    model = LegendreTronClassifier.load("model")
    assert model.predict(frame[FEATURES]).tolist() == list(frame.kind)
    model.save("again")
    assert command("predict", "again", "rows.csv").out == out


def test_predict_scores_the_rows_that_have_a_label(command, frame):
    command(*TRAIN)
    frame[:4].assign(truth=["007", "", "7", "007"]).drop(columns="kind").to_csv("new")
    out, err = command("predict", "model", "new", "--label", "truth")
    assert out.split() == ["007", "n-a", "1e3", "007"]
    assert re.search(r"labelled rows +3 of 4\naccuracy +66.67%", err)
    assert re.search("unseen labels +1 ", err)


@pytest.mark.parametrize(
    ("trained", "tested"),
    [((1, 2, 3), ("1.0", "2", "3")), (("1.0", "2.0", "3.0"), (1, 2, 3)), (("1", "2", "x"),) * 2],
)
def test_a_test_files_numbers_match_as_numbers_or_text(command, trained, tested):
    table(trained).to_csv("rows.csv", index=False)
    table(tested)[:2].iloc[:, ::-1].to_csv("test", index=False)
    assert re.search("test accuracy +100.00%", command(*TRAIN, "--test", "test").out)


def test_a_model_without_names_takes_the_columns_in_order_only_if_asked(command, frame):
    path = str(FIXTURES / "classifier-v1.npz")
    frame.assign(d=1).to_csv("rows.csv", index=False)
    argv = "predict", path, "rows.csv", "--drop", "id,kind"
    assert "give --by-position" in command(*argv, "--drop", "d", status=2).err
    argv += ("--by-position",)
    assert "has 4 features, but the model has 3" in command(*argv, status=2).err
    out = command(*argv, "--drop", "d").out
    expected = LegendreTronClassifier.load(path).predict(frame[FEATURES].to_numpy())
    assert out.split() == list(map(str, expected))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train rows.csv", "has no column for the labels. Its columns are 'a', 'b'"),
        ("audit rows.csv", "Give --label"),
        ("audit rows.csv --label kind --numeric id", "row 2, column 'id': 'r0' is not a finite"),
        ("audit rows.csv --label kind --copy name", "no column 'name' to copy"),
        ("audit rows.csv --label kind --skip-rows 9-3", "must be such as 7,20-25,301-"),
        ("audit rows.csv --label kind --embed model", "needs a column of text"),
        ("audit rows.csv --label kind --probabilities objects.npz", "plain numbers"),
        ("train rows.csv --label kind --save one", "one, which is no saved model"),
        ("train rows.csv --label kind --drop a,b,c", "no column left for the features"),
        ("audit rows.csv --label kind --encoding ansi", "must be such as cp1252"),
        ("audit rows.csv --label kind --plot plot.txt", "--plot must end in .png"),
        ("audit one --label kind", "two classes or more"),
        ("audit book.xlsx --label kind", "Save the sheet as CSV"),
        ("audit objects.npz", "Save it as numpy.asarray(y).astype(str)"),
    ],
)
def test_a_mistake_gets_a_message(command, frame, argv, message):
    Path("one").write_text("x,kind\n1,a\n2,a\n")
    np.savez("objects.npz", X=frame[FEATURES], y=frame.kind.to_numpy())
    with zipfile.ZipFile("book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    assert message in command(*argv.split(), status=2).err


@pytest.fixture
def wrong(command):
    """The rows of rows.csv, 30 of the 100 of its first class, that have the second's label."""
    frame, wrong = table(("=1+1", "b, $c$", "007"), rows=300), np.arange(0, 90, 3)
    frame.loc[wrong, "kind"] = "b, $c$"
    Path("rows.csv").write_text("Title\n\n" + frame.to_csv(index=False, lineterminator="\n"))
    return wrong


def assert_reports_the_noise(text):
    assert float(re.search(r"noise rate +([\d.]+)%", text)[1]) == pytest.approx(10, abs=2)
    rows, rate, pair = re.search(r"(\d+) +([\d.]+)% +(.* -> .*)", text).groups()
    assert [int(rows), float(rate)] == pytest.approx([30, 30], abs=5)
    assert pair == "=1+1 -> b, $c$"


def test_train_reports_the_noise_that_its_loss_found(command, wrong):
    flags = "--loss", "noisy-label", "--test-fraction", "0", "--epochs", "200"
    assert_reports_the_noise(command(*TRAIN, *flags, "--weight-decay", "0.01").out)


def test_the_commonest_confusions_have_the_most_rows():
    predicted = ["a\n"] * 4 + ["b"] * 100 + ["c"] * 50
    given = ["b"] * 2 + ["a\n"] * 2 + ["c"] * 30 + ["b"] * 70 + ["c"] * 50
    rates = ("a\n", "b", 0.5), ("b", "c", 0.2), ("c", "b", 0.1)  # no row of c has the label b
    assert _noise.of_model(rates, predicted, given) == [
        ("b", "c", 20, 0.2),
        ("'a\\n'", "b", 2, 0.5),
    ]


def test_audit_lists_the_wrong_labels_first(command, wrong):
    out, err = command("audit", "rows.csv", "--label", "kind", "--drop", "id", "--plot", "p.svg")

    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["row", "given_label", "suggested_label", "quality"]
    numbers, quality = [int(row[0]) for row in rows], [float(row[3]) for row in rows]
    assert sorted(numbers) == list(range(4, 304)) and sorted(numbers[:30]) == list(wrong + 4)
    assert {tuple(row[1:3]) for row in rows[:30]} == {("b, $c$", "'=1+1")}
    assert all(row[1] == row[2] for row in rows[30:])
    assert quality == sorted(quality) and 0 <= quality[29] < 0.5 < quality[30] <= 1

    assert_reports_the_noise(err)
    assert "=1+1 → b, $c$" in Path("p.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "first"), [("rows.npz", 1), ("rows.libsvm", 3)])
def test_audit_numbers_the_rows_of_the_other_formats(command, name, first):
    frame = table((1, 2, 3), rows=60)
    frame.loc[7, "kind"] = 3
    np.savez("rows.npz", X=frame[FEATURES], y=frame.kind)
    lines = [f"{row.kind} 1:{row.a} 2:{row.b} 3:{row.c}\n" for row in frame.itertuples()]
    Path("rows.libsvm").write_text("".join(["# a comment\n\n", *lines]))
    assert command("audit", name).out.split()[1].startswith(f"{first + 7},3,2,")


@pytest.mark.parametrize("form", ["predict", "reversed", "numbered", "bare", "npy"])
def test_audit_takes_probabilities_and_copies_columns_as_text(command, form):
    truth, classes = (
        np.arange(60) % 3,
        np.array([1, 2, 3] if form == "numbered" else ["=a", "b", "c"]),
    )
    labels, p = classes[np.where(np.arange(60) == 7, 0, truth)], 0.85 * np.eye(3)[truth] + 0.05
    texts = ["=SUM(A1)", "007", 'a, "b"\nc', "", "NA"] * 12
    pd.DataFrame({"kind": labels, "note": texts}).to_csv("rows.csv", index=False)
    named = pd.DataFrame(p, columns=classes)
    if form == "predict":
        named.rename(columns={"=a": "'=a"}).set_index(pd.Index(labels, name="label")).to_csv(
            "p.npy"
        )
    elif form == "numbered":
        named.iloc[:, ::-1].to_csv("p.npy", index=False)
    elif form == "reversed":
        named.iloc[:, ::-1].to_parquet("p.npy")
    else:
        (np.save if form == "npy" else np.savetxt)("p.npy", p)
    argv = "audit", "rows.csv", "--label", "kind", "--probabilities", "p.npy", "--copy", "note"
    header, *rows = csv.reader(io.StringIO(command(*argv).out))
    assert header[4:] == ["note"] and rows[0][:3] in (["9", "'=a", "b"], ["9", "1", "2"])
    copies = [row[4] for row in sorted(rows, key=lambda row: int(row[0]))]
    assert copies == ["'=SUM(A1)", *texts[1:5]] * 12
    assert "59 labels, but 60 rows" in command(*argv, "--skip-rows", "2", status=2).err


def mixed(rows=60):
    """Each of the three features alone tells the class."""
    kind = np.array(["oak", "elm", "fir"])[index := np.arange(rows) % 3]
    notes = [f"tree {row} has {('acorns', 'seeds', 'cones')[row % 3]} on it" for row in range(rows)]
    frame = pd.DataFrame({"key": np.arange(rows), "girth": 10.5 * index, "note": notes})
    frame = frame.assign(
        bark=np.array(["rough", "grey", "red"])[index], day="2024-05-01", kind=kind
    )
    frame.loc[4, "girth"] = frame.loc[5, "bark"] = None
    return frame


def test_real_columns_are_named_and_predicted_from(command):
    mixed().to_csv("rows.csv", index=False)
    err = command(*TRAIN).err
    for said in "numbers: 'girth'", "categories: 'bark'", "text: 'note'", "'girth' (1), 'bark' (1)":
        assert said in err
    assert re.search("ids, .*: 'key'", err) and re.search("dates, .*: 'day'", err)
    Path("new").write_text("bark,girth,note\nRED,21,\n,,\nblue,0,\n,?,it has acorns\n,,\n")
    out, err = command("predict", "model", "new", "--probabilities")
    rows = [[21, None, "red"], [None] * 3, [0, None, "new"], [None, "it has acorns", None]]
    model = LegendreTronClassifier.load("model")
    expected = model.predict_proba(pd.DataFrame(rows, columns=["girth", "note", "bark"]))
    np.testing.assert_allclose((found := pd.read_csv(io.StringIO(out))).iloc[:, 1:], expected, 1e-5)
    assert list(found.label[::2]) == ["fir", "oak"] and "as empty: row 6" in err
    assert "numbers: 'key', 'girth'" in command(*TRAIN, "--numeric", "key").err


def test_the_model_remembers_the_marks_of_a_missing_cell(command, frame):
    command(*TRAIN, "--missing", "-999")
    Path("new").write_text("a,b,c\n-999,1,2\n,1,2\n")
    _, marked, blank = command("predict", "model", "new", "--probabilities").out.split()
    assert marked == blank


def test_predict_reads_a_file_without_a_header_as_training_did(command):
    (frame := mixed().drop(columns="note")).to_csv("rows", header=False, index=False)
    command("train", "rows", "--label", "5", "--save", "model", *QUICK)
    frame.drop(columns="kind").to_csv("new", header=False, index=False)
    for name in "rows", "new":
        assert command("predict", "model", name).out.split() == list(frame.kind)
    frame.iloc[:, :3].to_csv("new", header=False, index=False)
    assert "the training file had 5" in command("predict", "model", "new", status=2).err


def test_a_model_of_an_earlier_release_finds_its_columns_and_fills_no_gap(command):
    Path("new").write_text("Größe,b,a,kind\n0,1.5,2,007\n1,0.5,0,NA\n", encoding="utf-8")
    out, err = command("predict", path := str(FIXTURES / "classifier-v2.npz"), "new")
    assert out.split() == ["007", "café"] and "50.00%" in err
    Path("new").write_text("Größe,b,a\n0,,2\n", encoding="utf-8")
    assert (
        "row 2, column 'b': the value is missing" in command("predict", path, "new", status=2).err
    )


@pytest.mark.slow
def test_only_a_table_needs_pyarrow(tmp_path):
    (tmp_path / "rows").write_text("1 1:1\n")
    (tmp_path / "rows.csv").write_text("x,kind\n1,a\n")
    program = f"""import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "pyarrow":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
from legendretron_fast.cli import main
print([main(["predict", {str(FIXTURES / "classifier-v1.npz")!r}, name]) for name in sys.argv[1:]])
"""
    argv = sys.executable, "-c", program, tmp_path / "rows", tmp_path / "rows.csv"
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[0, 2]\n") and "needs pyarrow: run pip install" in result.stderr
