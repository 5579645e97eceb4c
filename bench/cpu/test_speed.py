"""The cases of `legendretron-fast bench` under pytest-benchmark: `make bench`."""

import pytest
import torch

from legendretron_fast._benchmark import cases
from legendretron_fast._train.named_losses import NAMES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [("legendretron", case) for case in (cases.BASELINE, "fused", *cases.PEERS)]
CASES += [(loss, "fused") for loss in NAMES if loss != "legendretron"]
CASES += [("gev", cases.BASELINE), ("entmax", "entmax-package"), ("sparsemax", "entmax-package")]


@pytest.mark.parametrize(("loss", "case"), CASES)
@pytest.mark.parametrize("shape", cases.SHAPES, ids=lambda shape: "{}x{}".format(*shape))
def test_forward_and_backward(benchmark, shape, loss, case):
    torch.compiler.reset()
    peers = [case] if case in cases.PEERS else []
    step = cases.steps(loss, cases.Problem(*shape, device=DEVICE), peers).get(case)
    if step is None:
        pytest.skip(f"{case} is not installed, or does not apply")

    def finished_step():
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    finished_step()
    benchmark.group = "{:,} x {:,}".format(*shape)
    benchmark(finished_step)
