"""Look for cliffs in LegendreTronLoss's CPU time, and measure how near the hardware's limit it is.

python bench/cpu/sweep.py [--plot docs/time-against-classes.png]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from legendretron_fast._benchmark import cases, markdown, measure
from legendretron_fast._benchmark.cases import BASELINE, Problem

CLASSES = [2, 3, 10, 16, 63, 64, 255, 256, 257, 1000, 1024, 4095, 4096, 16384, 50257, 65536, 262144]
ROWS = [1, 4, 16, 63, 256, 1024, 4096, 16384, 65536]
MIDDLE = Problem(4096, 1000)
SWEEP_ROWS = 256
FLOPS = 6 * 2 * 16  # an element: the one-pass kernel's six products with the default 16 units
SECONDS = 0.5


def on_threads(count: int, step: Callable[[], Any]) -> None:
    torch.set_num_threads(count)
    step()


def row(label: str, problem: Problem, **options: Any) -> dict[str, float]:
    """Print and return the seconds of torch, of ours, and of ours on one thread."""
    threads = torch.get_num_threads()
    steps = cases.steps("legendretron", problem, options=options)
    steps["alone"] = steps["fused"]
    steps = {k: partial(on_threads, 1 if k == "alone" else threads, s) for k, s in steps.items()}
    rounds = measure.times(steps, "cpu", SECONDS)
    torch.set_num_threads(threads)
    seconds = {name: float(np.median(values)) for name, values in rounds.items()}
    figures = (
        f"{seconds['fused'] * 1e3:.3g}",
        f"{seconds['fused'] * 1e9 / problem.rows / problem.classes:.3g}",
        f"{np.median(rounds['fused'] / rounds[BASELINE]):.2f}",
        f"{np.median(rounds['alone'] / rounds['fused']):.2f}",
    )
    print(markdown.row(label, *figures), flush=True)
    return seconds


def heading(title: str) -> None:
    header = title, "ms", "ns an element", "× eager torch", "speed-up over one thread"
    print(f"\n{markdown.table(header)}")


def flop_rates() -> None:
    size = 1536
    square = torch.randn(size, size)
    steps: dict[str, Any] = {
        "fused": cases.steps("legendretron", MIDDLE)["fused"],
        "torch.mm": lambda: square @ square,
    }
    seconds = measure.times(steps, "cpu", 5 * SECONDS)
    ours = FLOPS * MIDDLE.rows * MIDDLE.classes / seconds["fused"] / 1e9
    theirs = 2 * size**3 / seconds["torch.mm"] / 1e9
    print(f"\nGFLOP/s: fused {np.median(ours):.0f}, torch.mm {np.median(theirs):.0f}, ", end="")
    print(f"ratio {np.median(ours / theirs):.2f}")
    # Last and apart, since NumPy's BLAS threads go on spinning after a call.
    array = square.numpy()
    other = measure.times({"numpy": lambda: array @ array}, "cpu", 5 * SECONDS)["numpy"]
    print(f"GFLOP/s: NumPy's matrix product {2 * size**3 / np.median(other) / 1e9:.0f}")


def plot(path: str, results: list[dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, label in [(BASELINE, "F.cross_entropy"), ("fused", "LegendreTronLoss")]:
        axes.loglog(CLASSES, [1e3 * r[name] for r in results], "o-", markersize=3, label=label)
    axes.set(xlabel="classes", ylabel="ms", title=f"Forward plus backward, {SWEEP_ROWS} rows")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="IMAGE", help="draw time against the number of classes")
    args = parser.parse_args()
    print(measure.level_the_field(), measure.machine("cpu"))
    heading(f"C, at {SWEEP_ROWS} rows")
    by_classes = [row(f"{c:,}", Problem(SWEEP_ROWS, c)) for c in CLASSES]
    heading("N, at 1,000 classes")
    for n in ROWS:
        row(f"{n:,}", Problem(n, 1000))
    heading("At 4,096 × 1,000")
    row("peaked (standard deviation 30)", MIDDLE._replace(scale=30))
    row("half the logits masked", MIDDLE._replace(masked=0.5))
    for blocks in (1, 2, 4, 8):
        row(f"R = {8 * blocks}", MIDDLE, blocks=blocks)
    flop_rates()
    if args.plot:
        plot(args.plot, by_classes)


if __name__ == "__main__":
    main()
