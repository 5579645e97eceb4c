"""`audit`: list a data set's rows, the likeliest wrong labels first."""

import argparse
import sys
from typing import Any

import numpy as np

from .._files import limits
from . import _csv, _datasets, _file_flags, _noise, _outputs, _probabilities
from ._scoring import describe


def add_parser(commands: Any) -> None:
    summary = "find the wrong labels of a data file"
    details = (
        "Standard output is CSV, worst row first: the row's number in the file, the given label, "
        "the suggested label, and the probability that the given one is right. Standard error has "
        "the estimated noise rate and the commonest confusions."
    )
    parser = commands.add_parser("audit", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("file", help=_file_flags.FORMATS)
    add("--probabilities", metavar="FILE", help="a model's, held out, in place of the features")
    add("--copy", action="append", default=[], metavar="COLUMNS", help="into the output: id,text")
    add("--plot", metavar="IMAGE", help="draw the noise rate and the confusions")
    add("--seed", type=int, default=0, help="of the fitting (default: 0)")
    _file_flags.add_to(parser)


def _summary(found: Any, data: Any, pairs: list[_noise.Pair], source: str) -> str:
    numbering = "from 1" if data.rows[0] == 1 else "as the file has them"
    report = {
        "rows": f"{len(data.y):,} ({source}, {len(set(data.y)):,} classes), numbered {numbering}",
        "suggested changes": f"{sum(confusion.rows for confusion in found.confusions):,}",
    }
    chance = "the model is near chance. Try a stronger one, with --probabilities"
    return describe(report | _noise.report(found.noise_rate, pairs, chance))


def _print_rows(found: Any, data: Any) -> None:
    given, suggested = data.y.tolist(), found.suggested.tolist()
    labels = {label: _csv.cell(str(label)) for label in {*given, *suggested}}
    print("row,given_label,suggested_label,quality", *map(_csv.cell, data.copied), sep=",")
    for at in np.argsort(found.quality, kind="stable"):
        verdict = (
            data.rows[at],
            labels[given[at]],
            labels[suggested[at]],
            f"{found.quality[at]:.6g}",
        )
        copies = (texts[at] and _csv.cell(texts[at]) for texts in data.copied.values())
        print(",".join([*map(str, verdict), *copies]))


def run(args: argparse.Namespace) -> int:
    from ..estimators import audit

    _outputs.check_seed(args.seed)
    _outputs.check_outputs([args.file, args.probabilities], {"--plot": args.plot})
    if args.probabilities and args.embed:
        raise ValueError("give --probabilities or --embed, not both")
    data = _datasets.read_labelled(args, "audit", features=not args.probabilities)
    with limits.naming_memory_errors(f"audit {args.file}"):
        if args.probabilities:
            p = _probabilities.read(args.probabilities, data.y, _file_flags.request(args))
            try:
                found, source = audit(data.y, probabilities=p), "given probabilities"
            except ValueError as error:
                raise ValueError(f"{args.probabilities}, for {args.file}: {error}") from error
        else:
            limits.check_model(args.file, data.X.shape[1], len(np.unique(data.y)))
            fitting = {
                "embed": args.embed,
                "random_state": args.seed,
                "verbose": sys.stderr.isatty(),
            }
            found = audit(data.y, features=data.X, columns=data.layout.kinds, **fitting)
            source = f"{data.X.shape[1]:,} features"
    pairs = _noise.commonest(found.confusions)
    # The rows come last, since `| head` ends the command among them.
    print(_summary(found, data, pairs, source), file=sys.stderr)
    if args.plot:
        from ._plot import draw_audit

        draw_audit(args.plot, found, data.y, pairs)
    _print_rows(found, data)
    return 0
