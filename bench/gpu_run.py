"""On a machine with a GPU: write the benchmark table and run the GPU tests, within ten minutes.

    python bench/gpu_run.py

It needs torch, triton, numpy and pytest, but no install of this project and no network. Liger is
timed too where it is installed.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
SHAPES = ["8192x131072", "8192x50257", "4096x1000", "64x131072"]
_BENCHMARK_SHARE = 0.35  # of the time; the tests get the rest
_PASSES = 4  # over the logits in a LegendreTron step


def copy_bandwidth(device: str) -> float:
    """Bytes read and written a second by a copy that is far larger than the caches."""
    from torch.utils.benchmark import Timer

    source = torch.zeros(2**28 if device == "cuda" else 2**24, device=device)
    names = {"source": source, "copy": torch.empty_like(source)}
    return 2 * source.nbytes / Timer("copy.copy_(source)", globals=names).timeit(20).median


def benchmark(args: argparse.Namespace, seconds: float) -> tuple[list[str], bool]:
    """The table's lines, and whether every shape was timed."""
    end, bandwidth = time.monotonic() + seconds, copy_bandwidth(args.device)
    torch.cuda.empty_cache()
    lines = [
        "| Shape | Fused, ms | × `F.cross_entropy` | × Liger | Share of copy bandwidth |",
        "| --- | --- | --- | --- | --- |",
    ]
    machine, complete = {}, True
    for shape in args.shape:
        command = [sys.executable, "-m", "legendretron_fast", "bench", "--json", "--shape", shape]
        command += ["--device", args.device, "--dtype", args.dtype, "--against", "liger"]
        try:
            limit = max(0.0, end - time.monotonic())
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit, check=True)
        except subprocess.SubprocessError as error:
            reason = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
            lines.append(f"| {shape} | {reason} | | | |")
            complete = False
            continue
        (args.out / f"bench-{shape}.json").write_bytes(done.stdout)
        report = json.loads(done.stdout)
        machine, cases = report["machine"], {r["case"]: r for r in report["results"]}
        fused, liger = cases["fused"], cases.get("liger")
        moved = _PASSES * fused["rows"] * fused["classes"] * getattr(torch, args.dtype).itemsize
        share = moved / (fused["median_ms"] / 1e3) / bandwidth
        to_liger = f"{fused['median_ms'] / liger['median_ms']:.2f}" if liger else "not installed"
        cells = (
            shape,
            f"{fused['median_ms']:.3f}",
            f"{fused['ratio']:.2f}",
            to_liger,
            f"{share:.0%}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    facts = ", ".join(f"{key} {value}" for key, value in machine.items())
    title = f"`LegendreTronLoss`, forward plus backward, {args.dtype}; {facts}"
    return [f"{title}; copy bandwidth {bandwidth / 1e9:,.0f} GB/s.", "", *lines], complete


class _Share:
    """A pytest plugin that keeps one worker's share of the GPU tests, and logs their outcomes."""

    def __init__(self, index: int, workers: int, log: Path) -> None:
        self.index, self.workers, self.log = index, workers, log

    def _note(self, name: str, outcome: str) -> None:
        with self.log.open("a") as file:
            print(json.dumps([name, outcome]), file=file)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            missing = "ModuleNotFoundError" in report.longreprtext
            self._note(report.nodeid, "lacking a package" if missing else "failed")

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        # test_triton_compile.py needs no GPU, and would take minutes.
        wanted = [
            item
            for item in items
            if ("triton" in item.name or item.get_closest_marker("gpu") or "regimes" in item.nodeid)
            and item.path.name != "test_triton_compile.py"
        ]
        items[:] = wanted[self.index :: self.workers]
        for item in items:
            self._note(item.nodeid, "not finished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report.nodeid, report.outcome)
        if report.failed:
            print(report.longreprtext, flush=True)  # now, in case time runs out


def _work(share: _Share, tests: list[str]) -> None:
    import pytest

    with share.log.with_suffix(".log").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        options = ["-q", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        status = pytest.main([*options, *tests], plugins=[share])
    sys.exit(0 if status in (0, 1, 5) else status)  # the log tells of failed tests


def run_tests(args: argparse.Namespace, seconds: float) -> tuple[list[str], bool]:
    """A summary, and whether all tests ran and passed. Compiling dominates, so use every core."""
    end, context = time.monotonic() + seconds, multiprocessing.get_context("spawn")
    os.environ["OMP_NUM_THREADS"] = "1"
    shares = [_Share(i, args.workers, args.out / f"tests-{i}.jsonl") for i in range(args.workers)]
    workers = [context.Process(target=_work, args=(share, args.tests)) for share in shares]
    for share, worker in zip(shares, workers, strict=True):
        share.log.write_text("")
        worker.start()
    outcomes: dict[str, str] = {}
    for share, worker in zip(shares, workers, strict=True):
        worker.join(max(0.0, end - time.monotonic()))
        worker.kill()
        worker.join()
        outcomes.update(map(json.loads, share.log.read_text().splitlines()))
    counts = Counter(outcomes.values())
    lines = [
        f"Tests: {', '.join(f'{n} {outcome}' for outcome, n in counts.items()) or 'none'}.",
        "",
    ]
    named = ("failed", "lacking a package")
    lines += [f"- {outcome}: `{name}`" for name, outcome in outcomes.items() if outcome in named]
    stopped = [share.index for share, w in zip(shares, workers, strict=True) if w.exitcode]
    lines += [f"- worker {i} stopped early: see tests-{i}.log" for i in stopped]
    return lines, counts["passed"] > 0 and not (
        stopped or counts["failed"] or counts["not finished"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build" / "gpu", help="default: build/gpu")
    add("--seconds", type=float, default=540, help="for everything (default: 540)")
    add("--shape", nargs="+", default=SHAPES, metavar="NxC")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--tests", nargs="+", default=["tests"], help="paths from the checkout's root")
    add("--workers", type=int, default=min(16, os.cpu_count() or 1), help="test processes")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses this script")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            "gpu_run.py needs a GPU, and torch sees none. Without one, bench/gpu/report.py shows "
            "what the kernels compile to, and `pytest -k triton` interprets them."
        )

    start, args.out = time.monotonic(), args.out.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    table, timed = benchmark(args, _BENCHMARK_SHARE * args.seconds)
    results = args.out / "results.md"
    results.write_text("\n".join([*table, ""]), encoding="utf-8")
    print(*table, "", sep="\n", flush=True)
    summary, passed = run_tests(args, args.seconds - (time.monotonic() - start))
    results.write_text("\n".join([*table, "", *summary, ""]), encoding="utf-8")
    print(*summary, f"Written to {results}", sep="\n")
    return 0 if timed and passed else 1


if __name__ == "__main__":
    sys.exit(main())
