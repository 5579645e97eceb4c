"""A column as labels, each of which prints as it was written."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from . import limits
from .data import Request
from .numbers import MISSING
from .table import Table
from .text import NAME_THE_ENCODING, UNDECODED, spelling

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # those that print as they were written


def _text(value: Any) -> str:
    """What pandas would write to CSV, but that one missing label does not turn 7 into 7.0."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"the label {value} must be a whole number or text")
    text = str(int(value) if isinstance(value, float) else value).strip()
    text = unicodedata.normalize("NFC", text)  # macOS may store an accent as a second character
    if len(text) > limits.LABEL_LENGTH:
        raise ValueError(
            f"the label is longer than the limit of {limits.LABEL_LENGTH:,} characters"
        )
    if UNDECODED in text:
        raise ValueError(f"the label {text[:40]!r} {NAME_THE_ENCODING}")
    if "\0" in text:
        raise ValueError(f"the label {text[:40]!r} has a NUL character")
    return text


def _texts(table: Table, position: int, request: Request) -> np.ndarray:
    values = table.read(position)
    if pa.types.is_nested(values.type) or "binary" in str(values.type):
        cause = f"it holds {str(values.type)[:80]}, but a label is one text or whole number"
        raise table.error(0, position, cause)
    coded = values.dictionary_encode()
    distinct = [*coded.dictionary.to_pylist(), None]
    codes = coded.indices.cast(pa.int64()).fill_null(len(distinct) - 1).to_numpy()
    texts = np.empty(len(distinct), dtype=object)
    for code, row in zip(*np.unique(codes, return_index=True), strict=True):
        try:
            texts[code] = "" if (text := _text(distinct[code])) in request.missing else text
        except ValueError as error:
            raise table.error(row, position, str(error)) from None
    return texts[codes]


def _one_spelling(y: np.ndarray, table: Table, position: int, request: Request) -> np.ndarray:
    """The labels, each in its commonest spelling."""
    usual: dict[str, str] = {}
    merged = {}
    for label, _ in Counter(y).most_common():
        merged[label] = other = usual.setdefault(spelling(label), label)
        if other != label and request.spellings is None:
            cause = (
                f"the label {label[:40]!a} differs only in spelling from {other[:40]!a}. Give "
                "--spellings merge if they are one class, or --spellings keep"
            )
            raise table.error(int((y == label).argmax()), position, cause)
    return np.array([merged[label] for label in y], dtype=object)


def read(table: Table, position: int, request: Request, training: bool) -> np.ndarray:
    """Each row's label, or "" if the request allows none. Rows that it skips leave the table."""
    y = _texts(table, position, request)
    for mark in sorted(MISSING.intersection(y) - {""}) if training else ():
        if request.spellings != "keep":
            cause = (
                f"the label {mark!r} may be a missing one. If so, give --missing {mark!r} "
                "--skip-unlabelled; if it is a class, --spellings keep"
            )
            raise table.error(int((y == mark).argmax()), position, cause)
    if request.skip_unlabelled:
        table.leave_out(y == "", "without a label")
        y = y[y != ""]
    for row in (blank := np.flatnonzero(y == ""))[: not request.unlabelled]:
        others = f", as it is in {len(blank) - 1:,} more rows" if len(blank) > 1 else ""
        cause = f"the label is blank{others}. Fill it in, or give --skip-unlabelled"
        raise table.error(row, position, cause)
    if training and request.spellings != "keep":
        y = _one_spelling(y, table, position, request)
    # As integers they sort as in the other formats, and so give the same model.
    return y.astype(np.int64) if all(map(_INTEGER.fullmatch, set(y))) else y
