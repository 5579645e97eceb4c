"""`audit`: list a data set's rows, the likeliest wrong labels first."""

import argparse
import sys
from typing import Any

import numpy as np

from .._train import limits
from . import _csv, _datasets, _noise


def add_parser(commands: Any) -> None:
    summary = "find the wrong labels of a data file"
    details = (
        "Standard output is CSV, worst row first: the row's number in the file, the given label, "
        "the suggested label, and the probability that the given one is right. Standard error has "
        "the estimated noise rate and the commonest confusions."
    )
    parser = commands.add_parser("audit", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    parser.add_argument("file", help=_datasets.FORMATS)
    parser.add_argument("--plot", metavar="IMAGE", help="draw the noise rate and the confusions")
    parser.add_argument("--seed", type=int, default=0, help="of the fitting (default: 0)")
    _datasets.add_file_flags(parser.add_argument_group("data").add_argument)


def _numbering(data: Any) -> str:
    if data.first_index is not None:
        return "as the file's lines"
    # A CSV file's row 1 is its header, or above it.
    return "from 1" if data.rows[0] == 1 else "as a spreadsheet shows them"


def _summary(found: Any, data: Any, pairs: list[_noise.Pair]) -> str:
    rows, changed = len(found.given), np.count_nonzero(found.suggested != found.given)
    shape = f"{data.X.shape[1]:,} features, {len(found.classes):,} classes"
    report = {
        "rows": f"{rows:,} ({shape}), numbered {_numbering(data)}",
        "suggested changes": f"{changed:,}",
    }
    return _datasets.describe(report | _noise.report(found.noise_rate, pairs))


def _print_rows(found: Any, rows: np.ndarray) -> None:
    labels = [_csv.cell(str(label)) for label in found.classes]
    print("row,given_label,suggested_label,quality")
    for at in np.argsort(found.quality, kind="stable"):
        given, suggested = labels[found.given[at]], labels[found.suggested[at]]
        print(f"{rows[at]},{given},{suggested},{found.quality[at]:.6g}")


def run(args: argparse.Namespace) -> int:
    from ..estimators._audit import audit

    _datasets.check_seed(args.seed)
    _datasets.check_outputs([args.file], {"--plot": args.plot})
    data = _datasets.read_labelled(args, "audit")
    with limits.naming_memory_errors(f"audit {args.file}"):
        limits.check_model(args.file, data.X.shape[1], len(np.unique(data.y)))
        found = audit(data.X, data.y, seed=args.seed, verbose=sys.stderr.isatty())
    pairs = _noise.commonest(found.confusions, found.classes, found.suggested)
    # The rows come last, since `| head` ends the command among them.
    print(_summary(found, data, pairs), file=sys.stderr)
    if args.plot:
        from ._plot import draw_audit

        draw_audit(args.plot, found, pairs)
    _print_rows(found, data.rows)
    return 0
