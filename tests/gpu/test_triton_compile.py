"""The Triton kernels compile without a GPU, and the default step meets its static targets."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

BENCH = Path(__file__).parents[2] / "bench"
NVIDIA = ["sm_80", "sm_90"]
ALIGNED, FEW_ROWS, ODD, SMALL = "8192x131072", "64x131072", "8192x50257", "4096x1000"
SHARED_LIMIT = 99 * 1024


@functools.cache
def report(target, cases=("legendretron",), shapes=(ALIGNED, FEW_ROWS, ODD), dtype="bfloat16"):
    """Launches by case and shape. This process may be interpreting, so another compiles."""
    command = [sys.executable, BENCH / "gpu" / "report.py", "--json", "--target", target]
    command += ["--case", *cases, "--shape", *shapes, "--dtype", dtype]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = {}
    for launch in map(json.loads, done.stdout.splitlines()):
        steps.setdefault((launch["case"], launch["shape"]), []).append(launch)
    assert len(steps) == len(cases) * len(shapes)
    return steps


def default_step(target, shape):
    return report(target)["legendretron", shape]


def over_logits(step):
    launches = [launch for launch in step if launch["passes"]]
    assert [launch["kernel"] for launch in launches] == ["project", "sweep", "backward"]
    return launches


@pytest.mark.parametrize("shape", [ALIGNED, ODD])
@pytest.mark.parametrize("target", NVIDIA)
class TestDefaultStep:
    def test_six_launches_and_four_passes(self, target, shape):
        step = default_step(target, shape)
        assert len(step) <= 6
        assert sum(launch["passes"] for launch in step) == 4

    def test_no_spills(self, target, shape):
        spilling = [launch["kernel"] for launch in default_step(target, shape) if launch["spills"]]
        case = triton.__version__[:4], target, shape, spilling
        if case == ("3.9.", "sm_90", ALIGNED, ["backward"]):
            pytest.xfail("a known miss under Triton 3.9, which docs/gpu.md lists")
        assert not spilling

    def test_no_atomics_and_shared_memory_fits(self, target, shape):
        for launch in default_step(target, shape):
            assert launch["atomics"] == 0, launch
            assert launch["shared"] <= SHARED_LIMIT and not launch["serial"], launch

    def test_products_use_tensor_cores(self, target, shape):
        assert all(launch["tensor_core"] for launch in over_logits(default_step(target, shape)))

    def test_load_width(self, target, shape):
        widths = {launch["load"] for launch in over_logits(default_step(target, shape))}
        assert widths == {16}


@pytest.mark.parametrize("target", NVIDIA)
def test_few_rows_fill_the_card_with_the_same_binaries(target):
    few, many = default_step(target, FEW_ROWS), default_step(target, ALIGNED)
    assert all(launch["programs"] >= 132 for launch in over_logits(few))
    assert [launch["binary"] for launch in few] == [launch["binary"] for launch in many]


@pytest.mark.parametrize("case", ["cross_entropy", "canonical"])
def test_rows_that_fit_the_chip_are_read_once(case):
    (step,) = report("sm_90", (case,), ("1024x8192",)).values()
    assert [(launch["kernel"], launch["load"]) for launch in step[:1]] == [("whole_rows", 16)]
    assert not any(launch["spills"] or launch["atomics"] for launch in step)


@pytest.mark.emulated  # which keeps its many compilations to the sweep
@pytest.mark.parametrize("case", ["legendretron_options", "units_32", "units_64", "units_128"])
def test_float32_nets_fit_a_consumer_card(case):
    (step,) = report("sm_86", (case,), (SMALL,), "float32").values()
    assert all(launch["shared"] <= SHARED_LIMIT for launch in step), step


@pytest.mark.emulated
@pytest.mark.chosen
@pytest.mark.parametrize(
    ("target", "cases", "shape", "dtype"),
    [
        ("sm_89", "legendretron", SMALL, "bfloat16"),
        ("sm_90", "legendretron", ALIGNED, "bfloat16"),
        ("sm_100", "legendretron", SMALL, "float32"),
        ("sm_100", "legendretron", ODD, "bfloat16"),
        ("sm_100", "noisy_label", "4096x1001", "bfloat16"),
        ("sm_120", "legendretron", ODD, "bfloat16"),
        ("sm_120", "canonical", "4096x1001", "bfloat16"),
        ("gfx942", "legendretron", SMALL, "bfloat16"),
        ("gfx942", "cross_entropy canonical noisy_label", ODD, "bfloat16"),
    ],
)
def test_default_steps_fit_each_card(target, cases, shape, dtype):
    """A sample of `make test-cards`."""
    command = [sys.executable, BENCH / "gpu" / "report.py", "--check", "--target", target]
    command += ["--case", *cases.split(), "--shape", shape, "--dtype", dtype]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_run_says_that_it_needs_a_gpu():
    done = subprocess.run([sys.executable, BENCH / "gpu_run.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr and "Traceback" not in done.stderr
