"""`predict`: apply a saved model to a data file."""

import argparse
import sys
from typing import Any

from .._files import limits
from . import _csv, _datasets, _file_flags
from ._scoring import Scoring, describe


def add_parser(commands: Any) -> None:
    summary = "print a saved model's label for each row of a file"
    details = "If the file has labels, the model's scores on them go to standard error."
    parser = commands.add_parser("predict", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    parser.add_argument("model", help="from train --save")
    parser.add_argument("file", help=_file_flags.FORMATS)
    parser.add_argument(
        "--probabilities", action="store_true", help="print CSV with a column for each class"
    )
    _file_flags.add_to(parser, for_model=True)


def _print_labels(scoring: Scoring) -> None:
    labels = [str(label) for label in scoring.model.classes_]
    for label in labels:
        if "\n" in label or "\r" in label:
            raise ValueError(
                f"the label {label[:40]!r} does not fit on one line: give --probabilities for CSV"
            )
    print(*(labels[index] for index in scoring.predictions()), sep="\n")


def _print_probabilities(scoring: Scoring) -> None:
    labels = [_csv.cell(str(label)) for label in scoring.model.classes_]
    print("label", *labels, sep=",")
    for best, chunk in scoring.chunks(probabilities=True):
        for index, p in zip(best, chunk, strict=True):
            print(",".join([labels[index], *map("{:.6g}".format, p.tolist())]))


def run(args: argparse.Namespace) -> int:
    from ..estimators import LegendreTronClassifier

    model = LegendreTronClassifier.load(args.model)
    if args.probabilities and not hasattr(model, "predict_proba"):
        raise ValueError(f"--probabilities: the model's loss, {model.loss}, gives none")
    data = _datasets.read_for_model(args, model)
    with limits.naming_memory_errors(f"apply {args.model} to {args.file}"):
        scoring = Scoring(model, data, args.file)
        (_print_probabilities if args.probabilities else _print_labels)(scoring)
    if report := scoring.report():
        print(end="", flush=True)
        print(describe(report), file=sys.stderr)
    return 0
