"""The flags by which `train`, `predict` and `audit` are told how to read a file."""

import argparse
import io
import re
import sys
from typing import Any

from .._files.data import Request

FORMATS = "CSV, ARFF, Parquet, LIBSVM text or .npz; text may be compressed with gzip, bzip2 or xz"
_KINDS = {"numeric": "number", "categorical": "category", "text": "text"}
_OWN_FOR_TEST = "header", "skip_rows", "first_index"


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"must be such as cp1252 or cp932, got {name!r}") from None
    return name


def _row(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a row's number or 0, got {text!r}")
    return int(text)


def _rows(text: str) -> list[range]:
    spans = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d*))?\s*", part)
        last = found and (found[1] if found[2] is None else found[2] or sys.maxsize - 1)
        if not found or not (span := range(int(found[1]), int(last or 0) + 1)):
            raise argparse.ArgumentTypeError(f"must be such as 7,20-25,301-, got {text!r}")
        spans.append(span)
    return spans


def add_places(add: Any, prefix: str = "--") -> None:
    """The flags that differ from file to file."""
    add(prefix + "header", type=_row, metavar="ROW", help="the row of names, or 0 for none")
    rows = {"type": _rows, "action": "extend", "default": [], "metavar": "ROWS"}
    add(prefix + "skip-rows", **rows, help="rows to leave out, such as 7,20-25,301-")
    add(prefix + "first-index", type=int, choices=(0, 1), help="of LIBSVM's features")


def add_to(parser: argparse.ArgumentParser, for_model: bool = False) -> Any:
    about = "A column is given by its name, or its number from 1."
    add = parser.add_argument_group("data", about).add_argument
    many: dict[str, Any] = {"action": "append", "default": [], "metavar": "COLUMNS"}
    label = "(default: as in training)" if for_model else "(needed for a table)"
    add("--label", metavar="COLUMN", help=f"the column of labels {label}")
    add("--drop", **many, help="columns that are not features, such as name,notes")
    if for_model:
        add("--by-position", action="store_true", help="for a model that names no features")
    else:
        for flag, kind in _KINDS.items():
            add(f"--{flag}", **many, help=f"take these as the kind {kind!r}, whatever they hold")
        add("--embed", metavar="MODEL", help="a sentence encoder for the text, in place of TF-IDF")
        add("--spellings", choices=("merge", "keep"), help="of labels such as cat and Cat")
        add("--skip-unlabelled", action="store_true", help="leave out the rows without a label")
    add("--missing", action="append", default=[], metavar="TEXT", help="marks a missing cell")
    add_places(add)
    add("--all-rows", action="store_true", help="take rows that look like totals or notes as data")
    add("--quotes", choices=("yes", "no"), help="whether quotes enclose cells, where in doubt")
    add("--decimal", choices=("point", "comma"), help="a CSV file's mark, where it is ambiguous")
    add("--encoding", type=_encoding, metavar="NAME", help="of text that is not Unicode: cp1252")
    return add


def request(args: argparse.Namespace, for_test: bool = False) -> Request:
    given = vars(args)
    kinds = {names: kind for flag, kind in _KINDS.items() for names in given.get(flag, ())}
    flags = {name: given[name] for name in Request._fields if name in given}
    if not for_test:
        return Request(**flags, kinds=kinds)
    flags.update({name: given["test_" + name] for name in _OWN_FOR_TEST})
    return Request(**flags, prefix="--test-")
