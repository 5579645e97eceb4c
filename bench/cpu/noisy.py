"""Time a training step of NoisyLabelLoss against the faster of eager and compiled cross-entropy.

python bench/cpu/noisy.py [--seconds 2]

The step includes the table's update, and the table is full, which is its slowest state.
"""

import argparse

import numpy as np
import torch

import legendretron_fast as lf
from legendretron_fast._benchmark import cases, markdown, measure
from legendretron_fast._benchmark.cases import SHAPES, Problem
from legendretron_fast.reference.noise_table import SEEN, UNIT


def full(classes: int) -> lf.NoisyLabelLoss:
    criterion = lf.NoisyLabelLoss(classes)
    state = criterion.state_dict()
    state["rivals"].random_(classes)
    state["counts"][:, :SEEN].random_(UNIT, 10 * UNIT)
    state["counts"][:, SEEN] = 0  # as in format 1, which loads with the gates open
    criterion.load_state_dict(state)
    return criterion


def column(problem: Problem, seconds: float) -> list[str]:
    torch.compiler.reset()
    steps = cases.steps("cross_entropy", problem, [cases.COMPILED])
    steps["noisy"] = cases._step(full(problem.classes), *cases._data(problem, binary=False))
    rounds = measure.times(steps, "cpu", seconds)
    peer = measure.best_of_torch(rounds)
    peak = measure.peak_bytes(steps["noisy"], "cpu")
    return [
        f"{np.median(peer) * 1e3:.3g}",
        f"{np.median(rounds['noisy'] / peer):.2f}",
        f"{np.median(rounds['fused'] / peer):.2f}",
        "–" if peak is None else f"{peak / 2**20:,.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each case for")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "C"))
    args = parser.parse_args()
    shapes = args.shape or [*SHAPES, (64, 1_000_000)]
    print(measure.level_the_field(), measure.machine("cpu"), end="\n\n")
    names = [
        "The faster of torch's, ms",
        "`NoisyLabelLoss`, × that",
        "`lf.CrossEntropyLoss`, × that",
        "`NoisyLabelLoss`'s peak extra MiB",
    ]
    columns = [column(Problem(*shape), args.seconds) for shape in shapes]
    header = ["Rows × classes", *(f"{n:,} × {c:,}" for n, c in shapes)]
    print(markdown.table(header, zip(names, *columns, strict=True)))


if __name__ == "__main__":
    main()
