"""`bench`: time and peak memory of forward plus backward, beside torch and the references."""

import argparse
import itertools
import json
import math
from typing import Any

import torch

from .._benchmark import cases, measure
from .._options import MAX_CLASSES
from .._train.named_losses import NAMES
from ._loss_flags import add_loss_option, loss_name

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_HEADER = f"{'ms':>33}{'x torch':>9}{'peak MiB':>10}{'x best':>9}"


def _shape(text: str) -> tuple[int, int]:
    rows, _, classes = text.lower().replace("×", "x").partition("x")
    if not (
        rows.isdecimal() and classes.isdecimal() and int(rows) and 2 <= int(classes) <= MAX_CLASSES
    ):
        raise argparse.ArgumentTypeError(
            f"must be ROWSxCLASSES with 2 to {MAX_CLASSES:,} classes, as in 4096x1000; got {text!r}"
        )
    return int(rows), int(classes)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text!r}")
    return float(text)


def add_parser(commands: Any) -> None:
    summary = "time forward plus backward against torch and the references"
    details = (
        '"x best" is the headline: the time over that of the faster of torch and torch-compiled. '
        '"x torch" is over that of eager torch.'
    )
    parser = commands.add_parser("bench", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--shape", type=_shape, metavar="NxC", help="default: 64x1000 4096x1000 1024x32768", **many)
    add("--dtype", choices=_DTYPES, help="default: float32", **many)
    add(
        "--loss",
        type=loss_name,
        choices=NAMES,
        metavar="NAME",
        help=f"{', '.join(NAMES)} (default: legendretron)",
        **many,
    )
    add_loss_option(add)
    add(
        "--against",
        nargs="*",
        choices=cases.PEERS,
        default=cases.PEERS,
        metavar="PEER",
        help=f"peers besides torch, of {', '.join(cases.PEERS)} (default: all that apply)",
    )
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add(
        "--allocator",
        choices=("retaining", "default"),
        default="retaining",
        help="retaining, the default, keeps freed memory, which is torch's best case on a CPU",
    )
    add("--scale", type=_positive, default=3.0, help="the logits' standard deviation (default: 3)")
    add("--seconds", type=_positive, default=1.0, help="to time each case for (default: 1)")
    add("--json", action="store_true", help="print records with quantiles, and no table")


def _line(record: dict[str, Any]) -> str:
    peak = "-" if record["peak_bytes"] is None else f"{record['peak_bytes'] / 2**20:,.1f}"
    times = f"{record['median_ms']:>11.3f}{record['ratio']:>9.2f}"
    return f"  {record['case']:<20}{times}{peak:>10}{record['ratio_to_best']:>9.2f}"


def run(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but torch sees no GPU")
    field = {}
    if device == "cpu":
        field["allocator"] = measure.level_the_field(args.allocator == "retaining")
    machine, results = measure.machine(device) | field, []
    if not args.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items()))
    choices = args.loss or NAMES[:1], args.dtype or _DTYPES[:1], args.shape or cases.SHAPES
    for loss, dtype, (rows, classes) in itertools.product(*choices):
        title = f"{loss}, {rows:,} x {classes:,}, {dtype}"
        if not args.json:
            print(f"\n{title}\n{_HEADER}", flush=True)
        if any(peer.endswith("compiled") for peer in args.against):
            torch.compiler.reset()  # or the limit on recompilations would end in eager mode
        problem = cases.Problem(rows, classes, getattr(torch, dtype), device, args.scale)
        try:
            steps = cases.steps(loss, problem, args.against, dict(args.loss_option))
            records = measure.compare(steps, device, args.seconds)
        except (RuntimeError, TypeError) as error:  # no memory, no compiler, or a bad option
            raise ValueError(f"cannot run {title}: {error}") from error
        setting = {"loss": loss, "rows": rows, "classes": classes, "dtype": dtype}
        results += [{**setting, "scale": args.scale, **record} for record in records]
        if not args.json:
            print("\n".join(map(_line, records)), flush=True)
    if args.json:
        print(json.dumps({"machine": machine, "results": results}, indent=2))
    return 0
