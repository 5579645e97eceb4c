"""Time `PairwiseAUCLoss`, forward and backward, beside the double sum that forms every pair.

    python bench/margin/pairs.py

Scores are float32 and a tenth of them are positive. Each time is a median over turns in which
every method runs once.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from legendretron_fast.margin import PairwiseAUCLoss

MOST_SCORES_FOR_PAIRS = 20_000


def double_sum(scores: Tensor, labels: Tensor) -> Tensor:
    return (1 - scores[labels, None] + scores[~labels]).relu().square().mean()


def medians(n: int, turns: int) -> dict[str, float]:
    methods: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "squared hinge": PairwiseAUCLoss(),
        "square": PairwiseAUCLoss(surrogate="square"),
    }
    if n <= MOST_SCORES_FOR_PAIRS:
        methods["double sum"] = double_sum
    labels = torch.rand(n) < 0.1
    scores = (torch.randn(n) + labels).requires_grad_()
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(turns + 1):
        for name, loss in methods.items():
            start = time.perf_counter()
            torch.autograd.grad(loss(scores, labels), scores)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 2000, 20_000, 1_000_000])
    parser.add_argument("--turns", type=int, default=11)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for n in arguments.sizes:
        times = medians(n, arguments.turns)
        print(f"{n:>9,} scores:", ", ".join(f"{k} {1e3 * t:.3g} ms" for k, t in times.items()))


if __name__ == "__main__":
    main()
