"""`predict`: apply a saved model to a data file."""

import argparse
import csv
import sys
from typing import Any

from ._datasets import add_first_index, describe, read_for_model, scores


def add_parser(commands: Any) -> None:
    summary = "print a saved model's label for each row of a file"
    details = "If the file has labels, the model's scores on them go to standard error."
    parser = commands.add_parser("predict", help=summary, description=summary, epilog=details)
    parser.set_defaults(run=run)
    parser.add_argument("model", help="from train --save")
    parser.add_argument("file", help="LIBSVM text (plain, gz, bz2 or xz), or .npz with X")
    parser.add_argument(
        "--probabilities", action="store_true", help="print CSV with a column for each class"
    )
    add_first_index(parser.add_argument, "(default: as in the training file)")


def run(args: argparse.Namespace) -> int:
    from ..estimators import LegendreTronClassifier, _saved

    model, trained_from = _saved.read(args.model, LegendreTronClassifier)
    vars(model).pop("feature_names_in_", None)  # these files name no columns to check them against
    if args.probabilities and not hasattr(model, "predict_proba"):
        raise ValueError(f"--probabilities: the model's loss, {model.loss}, gives none")
    given = args.first_index, "--first-index"
    data = read_for_model(args.file, *given, model.n_features_in_, trained_from)
    if args.probabilities:
        table = csv.writer(sys.stdout, lineterminator="\n")
        table.writerow(["label", *model.classes_])
        for rows in model._chunks(data.X):
            for p in model.predict_proba(data.X[rows]):
                table.writerow([model.classes_[p.argmax()], *map("{:.6g}".format, p.tolist())])
    else:
        print(*model.predict(data.X), sep="\n")
    if data.y is not None:
        sys.stdout.flush()
        print(describe(scores(model, data)), file=sys.stderr)
    return 0
