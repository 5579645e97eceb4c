"""What `train`, `predict` and `audit` share: reading a file, and scoring a model on its rows."""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._train.atomic import check_destination
from .._train.data import Data, Layout
from .._train.tables.table import Request

FORMATS = "CSV, Parquet, LIBSVM text or .npz; text may be compressed with gzip, bzip2 or xz"


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"must be such as cp1252 or cp932, got {name!r}") from None
    return name


def add_file_flags(add: Callable[..., object], for_model: bool = False) -> None:
    label = "(default: as in training)" if for_model else "(needed for CSV and Parquet)"
    first = "as in training" if for_model else "0 if that index occurs, else 1"
    add("--label", metavar="COLUMN", help=f"a table's column of labels {label}")
    add(
        "--drop",
        action="append",
        default=[],
        metavar="COLUMNS",
        help="a table's columns that are not features, such as id,text",
    )
    add("--decimal", choices=("point", "comma"), help="a CSV file's mark, where it is ambiguous")
    add("--encoding", type=_encoding, metavar="NAME", help="of text that is not Unicode: cp1252")
    add("--first-index", type=int, choices=(0, 1), help=f"of LIBSVM's features (default: {first})")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2**32 - 1, got {seed}")


def check_outputs(inputs: list[str | None], outputs: dict[str, str | None]) -> None:
    """Refuse now what would otherwise fail, or destroy a file, after the training."""
    taken = [Path(path).resolve() for path in inputs if path]
    for flag, path in outputs.items():
        if path is not None:
            check_destination(path)
            if Path(path).resolve() in taken:
                raise ValueError(f"{flag} would overwrite {path}, which this command also uses")
            taken.append(Path(path).resolve())
    if image := outputs.get("--plot"):
        from ._plot import image_format

        image_format(image)


def _read(args: argparse.Namespace, path: str, wanted: dict[str, Any], **options: Any) -> Data:
    from .._train import files

    request = Request(drop=args.drop, decimal=args.decimal, **wanted)
    try:
        data = files.read(path, request=request, encoding=args.encoding, **options)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'reading {path} needs {error.name}: run pip install ".[train]" in a checkout'
        ) from error
    for note in data.notes:
        print(f"note: {note}", file=sys.stderr)
    return data


def read_labelled(args: argparse.Namespace, purpose: str) -> Any:
    """The rows of `args.file`, each of which must have a label."""
    data = _read(args, args.file, {"label": args.label}, first_index=args.first_index)
    if (y := data.y) is None:
        raise ValueError(f"{args.file} has no labels to {purpose}")
    if y.dtype.kind == "f":
        for row in np.flatnonzero(~np.isfinite(y) | (y != np.round(y)))[:1]:
            raise ValueError(f"{args.file}: y[{row}] is {y[row]}, and must be a whole number")
    return data


def read_test(args: argparse.Namespace, training: Data) -> Data:
    test = _read(
        *(args, args.test, {"label": args.label}),
        first_index=args.test_first_index,
        flag="--test-first-index",
        features=training.X.shape[1],
        trained=training.layout,
    )
    if test.y is None:
        raise ValueError(f"{args.test} has no labels to test against")
    return test


def read_for_model(args: argparse.Namespace, features: int, trained: Layout) -> Data:
    wanted = {"label": trained.label if args.label is None else args.label, "unlabelled": True}
    model = {"features": features, "trained": trained}
    data = _read(args, args.file, wanted, first_index=args.first_index, **model)
    if args.label is not None and data.y is None:
        raise ValueError(f"{args.file} has no column {args.label!r} for the labels")
    return data


@contextmanager
def naming_rows(path: str, data: Data) -> Iterator[None]:
    """The estimator knows a row by its index, and the user by its number in the file."""
    from ..estimators._scores import ScoresError

    try:
        yield
    except ScoresError as error:
        if error.row is None:
            raise ValueError(f"{path}: {error}") from error
        cause = "its features are too large for the model, and its scores overflow"
        raise ValueError(f"{path}, {data.place(error.row)}: {cause}") from error


def scores(model: Any, data: Any, prefix: str = "") -> dict[str, str]:
    """Accuracy and, where the loss gives probabilities, log loss and calibration error."""
    from ..estimators._metrics import Outcomes

    if hasattr(model, "predict_proba"):
        outcomes = Outcomes.of_model(model, data.X, data.y)
        result = {
            prefix + "accuracy": f"{outcomes.correct.mean():.2%}",
            prefix + "log loss": f"{outcomes.log_loss():.4f}",
            "calibration error": f"{outcomes.calibration_error():.2%}",
        }
    else:
        result = {prefix + "accuracy": f"{(model.predict(data.X) == data.y).mean():.2%}"}
    known = set(model.classes_.tolist())
    if unseen := sum(label not in known for label in data.y.tolist()):
        result["unseen labels"] = f"{unseen:,} rows, counted as wrong"
    return result


def describe(report: dict[str, str]) -> str:
    return "\n".join(f"{name:<18} {value}" for name, value in report.items())
