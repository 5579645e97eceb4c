"""Each experiment under bench/experiments, for an epoch or two on generated data."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import legendretron_fast as lf

EXPERIMENTS = Path(__file__).parents[2] / "bench" / "experiments"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    yield importlib.import_module
    torch.set_flush_denormal(False)


@pytest.fixture
def run(script, tmp_path):
    """Runs an experiment, and gives the docs page that it wrote."""
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    shapes = {"aloi": (5, 4), "iris": (4, 3), "haberman": (3, 2)}
    for name, (features, classes) in {**shapes, "mnist-10k": (9, 3), "omniglot": (784, 4)}.items():
        y = np.arange(60) % classes
        X = rng.integers(200, size=(classes, features))[y] + rng.integers(50, size=(60, features))
        np.savez(tmp_path / "data" / name, X=X, y=y, drawer=np.arange(60) // 3 + 1)

    def run(name, *argv):
        folders = [f"--{part}={tmp_path / part}" for part in ("results", "docs")]
        script(name).main([str(tmp_path / "data"), *folders, "--epochs=2", "--seeds=1", *argv])
        return (tmp_path / "docs" / "experiments.md").read_text(encoding="utf-8")

    return run


@pytest.mark.parametrize(
    ("name", "expected", "image"),
    [
        ("paper_table", "| **iris** | 1 |", None),
        ("aloi_gap", "| max | float64 | 1 |", None),
        ("fair_baselines", "| aloi | pair40% | 1 |", None),
        ("equal_settings", "| iris | 1 |", None),
        ("link_transfer", "| aloi, 4 | iris, 3 | 50% | 1 |", None),
        ("rare_classes", "| haberman | GEV-canonical | 1 |", None),
        ("training_size", "seeds: 1", "training-size.png"),
        ("omniglot", "| 40% | Both | 1 |", "omniglot.png"),
    ],
)
def test_each_experiment_writes_its_part_of_the_docs(run, tmp_path, name, expected, image):
    page = run(name)
    assert expected in page
    assert "nan" not in page
    assert image is None or (tmp_path / "docs" / image).read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_experiment_resumes(run, tmp_path):
    page = run("paper_table", "--sets", "iris")
    (record,) = (tmp_path / "results").iterdir()
    lines = record.read_text().splitlines(keepends=True)
    marked = json.dumps({**json.loads(lines[0]), "kept": True}) + "\n"
    record.write_text("".join([marked, *lines[1:3], lines[3][:20]]))
    assert run("paper_table", "--sets", "iris") == page
    resumed = record.read_text().splitlines(keepends=True)
    assert (len(resumed), resumed[0]) == (len(lines), marked)


def test_the_longer_aloi_run_starts_as_the_tables_run(run, tmp_path):
    shared = "--sets", "aloi", "--noises", "0", "--methods", "LT"
    own = run("paper_table", *shared)
    for record in (tmp_path / "results").iterdir():
        record.unlink()
    run("aloi_gap", "--variants", "longer")
    assert run("paper_table", *shared, "--seeds=0").startswith(own)


def test_a_table_replaces_only_its_own_section(script, tmp_path):
    (tmp_path / "experiments.md").write_text("a\n<!-- t -->\nold\n<!-- /t -->\nb\n")
    script("experiment").publish(tmp_path, "t", "new")
    assert (tmp_path / "experiments.md").read_text() == "a\n<!-- t -->\n\nnew\n\n<!-- /t -->\nb\n"


def test_the_baselines_are_their_formulas(script):
    baselines = script("baselines")
    x, y = torch.randn(9, 5, dtype=torch.float64), torch.arange(9) % 5
    p, eye = x.softmax(1), torch.eye(5, dtype=x.dtype)
    expected = ((1 - p[range(9), y] ** 0.3) / 0.3).mean()
    torch.testing.assert_close(baselines.GeneralisedCrossEntropy(0.3)(x, y), expected)
    for paired, moves in (False, (1 - eye) / 4), (True, eye.roll(1, 1)):
        expected = -(p @ (0.6 * eye + 0.4 * moves))[range(9), y].log().mean()
        torch.testing.assert_close(baselines.ForwardCorrection(5, 0.4, paired)(x, y), expected)


@pytest.mark.parametrize("xi", [-0.5, 0.5])
def test_the_fused_gev_baseline_is_the_reference(script, xi):
    scores, y = torch.linspace(-5, 5, 20).double(), (torch.arange(20) % 2).double()
    fused = script("rare_classes").fused_canonical_loss(scores, y, xi)
    torch.testing.assert_close(fused, lf.reference.gev_canonical_loss(scores, y, xi))
