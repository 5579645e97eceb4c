"""`predict`: apply a saved model to a data file."""

import argparse
import sys
from typing import Any

from .._train import limits
from . import _csv
from ._datasets import FORMATS, add_file_flags, describe, naming_rows, read_for_model, scores


def add_parser(commands: Any) -> None:
    summary = "print a saved model's label for each row of a file"
    details = "If the file has labels, the model's scores on them go to standard error."
    parser = commands.add_parser("predict", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    parser.add_argument("model", help="from train --save")
    parser.add_argument("file", help=FORMATS)
    parser.add_argument(
        "--probabilities", action="store_true", help="print CSV with a column for each class"
    )
    add_file_flags(parser.add_argument_group("data").add_argument, for_model=True)


def _print_labels(model: Any, X: Any) -> None:
    labels = [str(label) for label in model.classes_]
    for label in labels:
        if "\n" in label or "\r" in label:
            raise ValueError(
                f"the label {label[:40]!r} does not fit on one line: give --probabilities for CSV"
            )
    print(*(labels[index] for index in model._best(X)), sep="\n")


def _print_probabilities(model: Any, X: Any) -> None:
    labels = [_csv.cell(str(label)) for label in model.classes_]
    print("label", *labels, sep=",")
    for chunk in model._probabilities(X):
        for p in chunk:
            print(",".join([labels[p.argmax()], *map("{:.6g}".format, p.tolist())]))


def run(args: argparse.Namespace) -> int:
    from ..estimators import LegendreTronClassifier, _saved

    model, layout = _saved.read(args.model, LegendreTronClassifier)
    vars(model).pop("feature_names_in_", None)  # the reader finds the columns by name
    if args.probabilities and not hasattr(model, "predict_proba"):
        raise ValueError(f"--probabilities: the model's loss, {model.loss}, gives none")
    data = read_for_model(args, model.n_features_in_, layout)
    with limits.naming_memory_errors(f"apply {args.model} to {args.file}"):
        with naming_rows(args.file, data):
            (_print_probabilities if args.probabilities else _print_labels)(model, data.X)
        if data.y is not None and len((known := data.labelled(model.classes_)).rows):
            some = f"{len(known.rows):,} of {len(data.rows):,}"
            report = {"labelled rows": some} if len(known.rows) < len(data.rows) else {}
            print(end="", flush=True)
            print(describe(report | scores(model, known)), file=sys.stderr)
    return 0
