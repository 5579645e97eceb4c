"""Print every loss's CPU time as a multiple of torch's, under both states of the allocator.

python bench/cpu/report.py [--processes 3]

Each figure is the median over fresh processes of `legendretron-fast bench`, with their range.
Whether glibc gives torch's large temporaries back to the system differs from process to process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict

from legendretron_fast._benchmark import markdown
from legendretron_fast._benchmark.cases import SHAPES
from legendretron_fast._train.named_losses import NAMES

# The second never returns freed memory, so no step pays for page faults. It is torch's best case.
ALLOCATORS = {
    "default": {},
    "retaining": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)},
}


def bench(allocator: str, losses: list[str], seconds: float) -> list[dict]:
    command = [sys.executable, "-m", "legendretron_fast", "bench", "--device", "cpu", "--json"]
    command += ["--against", "--seconds", str(seconds), "--loss", *losses]
    output = subprocess.check_output(command, env={**os.environ, **ALLOCATORS[allocator]})
    return json.loads(output)["results"]


def cell(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each case for")
    parser.add_argument("--loss", nargs="+", choices=NAMES, default=list(NAMES), metavar="NAME")
    args = parser.parse_args()
    for allocator in ALLOCATORS:
        ratios, torch_ms = defaultdict(list), defaultdict(list)
        for process in range(args.processes):
            first = process * len(args.loss) // args.processes  # it meets an empty heap
            for record in bench(allocator, args.loss[first:] + args.loss[:first], args.seconds):
                shape = record["rows"], record["classes"]
                if record["case"] == "fused":
                    ratios[record["loss"], shape].append(record["ratio"])
                elif record["loss"] != "gev":  # whose peer is the binary loss
                    torch_ms[shape].append(record["median_ms"])
        header, rows = [f"{allocator} allocator", *(f"{n:,} × {c:,}" for n, c in SHAPES)], []
        if torch_ms:
            rows.append(["torch, ms", *(cell(torch_ms[shape], ".3g") for shape in SHAPES)])
        for loss in args.loss:
            rows.append([f"`{loss}`", *(cell(ratios[loss, shape], ".2f") for shape in SHAPES)])
        print(markdown.table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
