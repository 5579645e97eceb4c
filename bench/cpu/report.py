"""Print every loss's CPU time, as a multiple of the faster of torch's eager and compiled loss.

python bench/cpu/report.py [--processes 3] [--allocator default]

Each figure is the median over fresh processes, with their range. With ATEN_CPU_CAPABILITY=avx2,
both sides use AVX2; give that run its own TORCHINDUCTOR_CACHE_DIR.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from legendretron_fast._benchmark import cases, markdown, measure
from legendretron_fast._train.named_losses import NAMES, is_binary

# The noisy-label loss has a benchmark of its own, with a full table.
LOSSES = [name for name in NAMES if name != "noisy_label"]
IN_BFLOAT16 = "legendretron", "canonical", "cross_entropy"
_PAPER = "legendretron, plain_share=0"


def cells(losses: list[str], problem: cases.Problem, seconds: float) -> dict[str, float]:
    """Losses that share torch's peer take turns with it."""
    torch.compiler.reset()
    steps = cases.steps(losses[0], problem, [cases.COMPILED])
    del steps["fused"]
    steps |= {loss: cases.steps(loss, problem)["fused"] for loss in losses}
    if "legendretron" in losses:
        steps[_PAPER] = cases.steps("legendretron", problem, options={"plain_share": 0})["fused"]
    rounds = measure.times(steps, "cpu", seconds)
    best = measure.best_of_torch(rounds)
    dtype = ", bfloat16" if problem.dtype is torch.bfloat16 else ""
    names = [name for name in (_PAPER, *losses) if name in rounds]
    found = {f"`{loss}`{dtype}": float(np.median(rounds[loss] / best)) for loss in names}
    if is_binary(losses[0]):
        return found
    peers = {f"Eager{dtype}, ms": cases.BASELINE, f"Compiled{dtype}, ms": cases.COMPILED}
    return {name: 1e3 * float(np.median(rounds[peer])) for name, peer in peers.items()} | found


def one_process(args: argparse.Namespace) -> tuple[str, list[dict[str, float]]]:
    """The machine, and a column for each shape."""
    allocator = measure.level_the_field(args.allocator == "retaining")
    groups = [
        ([loss for loss in args.loss if not is_binary(loss)], torch.float32),
        ([loss for loss in args.loss if is_binary(loss)], torch.float32),
        ([loss for loss in args.loss if loss in IN_BFLOAT16], torch.bfloat16),
    ]
    columns: list[dict[str, float]] = [{} for _ in cases.SHAPES]
    for shape, column in zip(cases.SHAPES, columns, strict=True):
        for losses, dtype in filter(lambda group: group[0], groups):
            column |= cells(losses, cases.Problem(*shape, dtype), args.seconds)
    return f"{measure.machine('cpu')}, {allocator} allocator", columns


def cell(name: str, values: list[float]) -> str:
    form = ".3g" if name.endswith(", ms") else ".2f"
    spread = f" ({min(values):{form}}–{max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="to time each case for")
    parser.add_argument("--allocator", choices=("retaining", "default"), default="retaining")
    parser.add_argument("--loss", nargs="+", choices=LOSSES, default=LOSSES, metavar="NAME")
    args = parser.parse_args()
    runs = []
    for _ in range(args.processes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            machine, columns = process.submit(one_process, args).result()
        runs.append(columns)
    by_shape = list(zip(*runs, strict=True))
    rows = [
        [name, *(cell(name, [column[name] for column in shape]) for shape in by_shape)]
        for name in runs[0][0]
    ]
    header = ["Rows × classes", *(f"{n:,} × {c:,}" for n, c in cases.SHAPES)]
    print(machine, markdown.table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
