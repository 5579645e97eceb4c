"""What the experiments share: the command line, data, resumable results, and writing the docs."""

import argparse
import functools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from legendretron_fast._benchmark.markdown import table as table
from legendretron_fast._files import files
from legendretron_fast._files.atomic import replacing
from legendretron_fast._train.metrics import Outcomes

HERE = Path(__file__).resolve().parent
RECORDED, DOCS = HERE / "recorded", HERE.parents[1] / "docs"
TRIALS = HERE.parents[1] / "build" / "trials"
_SUFFIXES = re.compile(r"(\.(scale|libsvm|npz|xz|bz2|gz))*$")


def parser(description: str | None, sets: Sequence[str] = ()) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    add = result.add_argument
    add("data", type=Path, help="the folder of data files")
    add("--seeds", type=int, help="run this many; 0 only writes what has been run already")
    add("--again", action="store_true", help="replace what is on record for the chosen runs")
    add("--results", type=Path, default=RECORDED, help="where finished runs are kept")
    add("--docs", type=Path, help="where the output goes (default: docs/; for a trial, --results)")
    add("--epochs", type=int, help="shorten every run, for a trial; kept in build/trials")
    if sets:
        add("--sets", nargs="+", choices=sets, default=sets, metavar="SET", help=" ".join(sets))
    return result


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.epochs and args.results == RECORDED:
        args.results = TRIALS
    args.docs = args.docs or (args.results if args.epochs else DOCS)
    return args


def find(folder: Path, name: str) -> Path | None:
    """The file of a set, such as letter.scale.xz or usps.npz."""
    found = [p for p in sorted(folder.iterdir()) if _SUFFIXES.sub("", p.name) == name]
    return found[0] if found else None


def present(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that the folder has."""
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    missing = [name for name in names if find(folder, name) is None]
    if missing:
        print(f"not in {folder}, so left out: {', '.join(missing)}", file=sys.stderr)
    found = [name for name in names if name not in missing]
    return found or sys.exit("none of this experiment's files is there")


@functools.cache
def load(folder: Path, name: str) -> tuple[Any, np.ndarray]:
    """Features, and labels as class indices."""
    data = files.read(str(find(folder, name)))
    return data.X, np.unique(data.y, return_inverse=True)[1]


def split(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random 80% and the other 20%."""
    rest, most = np.split(rng.permutation(rows), [math.ceil(0.2 * rows)])
    return most, rest


def quality(p: np.ndarray, y: np.ndarray) -> dict[str, float]:
    outcomes = Outcomes.of(p, np.arange(p.shape[1]), y)
    return {
        "accuracy": 100 * float(outcomes.correct.mean()),
        "log_loss": outcomes.log_loss(),
        "calibration": 100 * outcomes.calibration_error(),
    }


class Results:
    """Finished runs, one JSON line each. A run that is there already is not repeated.

    A line with `seeds` in place of `seed` is a summary. It stands for all the runs of its cell, and
    holds only their means and, under `errors`, their standard errors.
    """

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        args.results.mkdir(parents=True, exist_ok=True)
        trial = f"-{args.epochs}-epochs" if args.epochs else ""
        self.path = args.results / f"{name}{trial}.jsonl"
        self.runs: list[dict[str, Any]] = []
        self.again = getattr(args, "again", False)
        self.renewed: list[dict[str, Any]] = []
        if self.path.exists():
            whole = self.path.read_bytes().rpartition(b"\n")  # an interruption can tear the last
            self.runs = [json.loads(line) for line in whole[0].splitlines()]
            if whole[2]:
                with replacing(self.path) as file:
                    file.write(whole[0] + whole[1])
        # L2 decay takes the weights of blank features through the slow subnormal numbers.
        torch.set_flush_denormal(True)

    def select(self, **key: Any) -> list[dict[str, Any]]:
        return [run for run in self.runs if key.items() <= run.items()]

    def ensure(self, compute: Callable[..., dict[str, Any]], **key: Any) -> None:
        """Run `compute(**key)` unless its result is on record."""
        cell = {name: value for name, value in key.items() if name != "seed"}
        stale = self.select(**cell) if self.again and cell not in self.renewed else []
        if not stale and self._has(cell, key["seed"]):
            return
        torch.manual_seed(key["seed"])
        start = time.process_time()
        run = {**key, **compute(**key), "cpu_seconds": round(time.process_time() - start, 2)}
        self.renewed.append(cell)
        if stale:
            self.runs = [kept for kept in self.runs if kept not in stale]
            with replacing(self.path) as file:
                file.write("".join(f"{json.dumps(kept)}\n" for kept in self.runs).encode())
        self.runs.append(run)
        with self.path.open("a") as file:
            print(json.dumps(run), file=file)
        print({k: v for k, v in run.items() if not isinstance(v, list)}, file=sys.stderr)

    def _has(self, cell: dict[str, Any], seed: int) -> bool:
        runs = self.select(**cell)
        if runs and runs[0].get("seeds") == seed:
            print(f"{cell} is a summary of {seed} seeds: more need --again", file=sys.stderr)
        return any("seeds" in run or run["seed"] == seed for run in runs)


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The standard error of a single value is NaN."""
    spread = np.std(values, ddof=1) if len(values) > 1 else math.nan
    return float(np.mean(values)), float(spread / math.sqrt(len(values)))


def estimate(runs: Sequence[dict[str, Any]], measure: str) -> tuple[float, float]:
    """The mean and standard error of a cell's runs, or of its summary."""
    if "errors" in runs[0]:
        return runs[0][measure], runs[0]["errors"][measure]
    return mean_and_error([run[measure] for run in runs])


def cell(runs: Sequence[dict[str, Any]], measure: str, digits: int = 1) -> str:
    if not runs:
        return "–"
    mean, error = estimate(runs, measure)
    mean = round(mean, digits) + 0.0  # never "-0.0"
    return f"{mean:.{digits}f}" + ("" if math.isnan(error) else f" ±{error:.{digits}f}")


def seed_count(cells: Iterable[Sequence[Any]]) -> str:
    """How many runs the filled cells of a row have."""
    counts = sorted({runs[0].get("seeds", len(runs)) for runs in cells if runs}) or [0]
    return str(counts[0]) if len(counts) == 1 else f"{counts[0]}–{counts[-1]}"


def publish(docs: Path, name: str, text: str, page: str = "experiments.md") -> None:
    """Put `text` between the page's markers for `name`, which are added if it has none."""
    docs.mkdir(parents=True, exist_ok=True)
    path = docs / page
    old = path.read_text(encoding="utf-8") if path.exists() else ""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, marked, rest = old.partition(start)
    after = rest.partition(end)[2] if marked else "\n"
    with replacing(path) as file:
        file.write(f"{before}{start}\n\n{text}\n\n{end}{after}".encode())
    print(text)


def save_figure(figure: Any, path: Path, dpi: int = 80) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=dpi)
