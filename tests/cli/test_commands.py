"""`bench` and `demo`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from legendretron_fast._benchmark import cases, measure
from legendretron_fast._train.loop import Recipe
from legendretron_fast.cli import demo, main


def test_bench_json(capsys):
    arguments = "--shape 8x20 4x33 --dtype bfloat16 --against paper reference --seconds 0.01"
    assert main(["bench", *arguments.split(), "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["machine"]["torch"] == torch.__version__
    found = [(r["rows"], r["classes"], r["case"]) for r in report["results"]]
    names = ["torch", "fused", "paper", "reference"]
    assert found == [(*shape, name) for shape in [(8, 20), (4, 33)] for name in names]
    assert all(0 < r["p20_ms"] <= r["median_ms"] <= r["p80_ms"] for r in report["results"])


def test_bench_table(capsys):
    arguments = "--shape 8x20 --loss entmax gev --against entmax-package --seconds 0.01"
    assert main(["bench", *arguments.split(), "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert (out.count("fused"), out.count("entmax-package")) == (2, 1)


def test_bench_of_the_papers_squash(capsys):
    arguments = "--shape 8x20 --loss-option squash=softmax+ --against reference --seconds 0.01"
    assert main(["bench", *arguments.split(), "--device", "cpu"]) == 0
    assert "reference" in capsys.readouterr().out


def test_bench_refusals(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", "64"])
    assert "ROWSxCLASSES" in capsys.readouterr().err
    assert main(["bench", "--shape", "2x2", "--loss-option", "alpha=2"]) == 2
    assert "has no option 'alpha'" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_fused_loss_holds_little_but_the_gradient():
    steps = cases.steps("legendretron", cases.Problem(1024, 16384))
    logits = 1024 * 16384 * 4
    steps["fused"]()
    assert 0.9 * logits < measure.peak_bytes(steps["fused"], "cpu") < 1.2 * logits
    assert measure.peak_bytes(steps["torch"], "cpu") > 2 * logits


def test_demo(capsys, monkeypatch):
    for name, value in [("_CLASSES", 20), ("_TRAIN_ROWS", 2000), ("_RECIPE", Recipe(epochs=4))]:
        monkeypatch.setattr(demo, name, value)
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "synthetic" in out and "the paper's way" in out
    accuracies = [float(found) for found in re.findall(r"([\d.]+)% test accuracy", out)]
    assert len(accuracies) == 5 and min(accuracies) > 50


def test_a_source_folder_without_kernels_says_so():
    # The editable install's finder is dropped, which leaves what a wheel's user has in the root.
    program = """
import runpy, sys
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
sys.argv[1:] = ["demo"]
runpy.run_module("legendretron_fast", run_name="__main__")
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 2
    assert "imported from the source folder" in done.stderr
