"""A column as labels, each of which prints as it was written."""

import re
import unicodedata

import numpy as np
import pyarrow as pa

from .. import limits
from ..text import NAME_THE_ENCODING, UNDECODED
from .table import Table

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # those that print as they were written


def _text(value: object) -> str:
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


def read(table: Table, position: int, unlabelled: bool) -> np.ndarray:
    """Each row's label. With `unlabelled` it may be blank."""
    values, name = table.column(position), table.names[position]
    if pa.types.is_nested(values.type) or "binary" in str(values.type):
        cause = f"it holds {str(values.type)[:80]}, but a label is one text or whole number"
        raise table.error(0, name, cause)
    coded = values.dictionary_encode()
    distinct = [*coded.dictionary.to_pylist(), None]
    codes = coded.indices.cast(pa.int64()).fill_null(len(distinct) - 1).to_numpy()
    texts = np.empty(len(distinct), dtype=object)
    for code, row in zip(*np.unique(codes, return_index=True), strict=True):
        try:
            texts[code] = _text(distinct[code])
        except ValueError as error:
            raise table.error(row, name, str(error)) from None
    y = texts[codes]
    if not unlabelled:
        for row in (blank := np.flatnonzero(y == ""))[:1]:
            others = f", as it is in {len(blank) - 1:,} more rows" if len(blank) > 1 else ""
            raise table.error(
                row, name, f"the label is blank{others}. Fill it in or remove the row"
            )
    # As integers they sort as in the other formats, and so give the same model.
    if all(_INTEGER.fullmatch(text) for text in texts if text is not None):
        return y.astype(np.int64)
    return y


def lookalikes(y: np.ndarray) -> tuple[str, str] | None:
    """Two labels that a person would take for one."""
    seen: dict[str, str] = {}
    for label in dict.fromkeys(y) if y.dtype == object else ():
        key = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        key = re.sub(r"^(-?\d+)\.0+$", r"\1.0", key + ".0" * bool(_INTEGER.fullmatch(key)))
        if seen.setdefault(key, label) != label and len(key) > 1:  # A and a are often two classes
            return seen[key], label
    return None
