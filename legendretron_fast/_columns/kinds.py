"""How each column of a DataFrame is taken."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._files import numbers
from .._files.table import fold, listed

USED = "number", "category", "text"
LEFT_OUT = "id", "date", "empty"
_ID_NAME = re.compile(r"(.* )?(id|idx|index|uuid|guid)|row( number)?|level 0")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=I[dD]$)")
_CODE = re.compile(r"[!-~]*\d[!-~]*")  # one word with a digit, such as INV-0042
_ENOUGH = 20  # rows; fewer may be distinct, or rise one by one, by chance
_DISTINCT = 0.9  # the least share of an id's rows; real tables repeat a few
_MOST_PHRASES, _PHRASE_WORDS = 100, 3  # more values of that many words are text


def words(column: pd.Series) -> pa.Array:
    """The cells as text, with null where one is missing."""
    codes, distinct = pd.factorize(column)
    texts = (str(value).strip() for value in distinct)
    known = pa.array([None if t in numbers.MISSING else t for t in texts], pa.large_string())
    return known.take(pa.array(codes, mask=codes < 0))


def floats(column: pd.Series) -> np.ndarray:
    """The cells as numbers, with NaN where one is missing."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    values = numbers.parse(cells := words(column))
    if (row := numbers.first(pc.and_(cells.is_valid(), values.is_null()))) is not None:
        raise ValueError(
            f"column {column.name!r} holds numbers, but {cells[row].as_py()[:40]!r} at position "
            f"{row} is none. Make it NaN, or fit with columns={{{column.name!r}: 'category'}}"
        )
    return values.to_numpy(zero_copy_only=False)


def _of_numbers(values: np.ndarray, named_id: bool) -> str:
    if not len(values := values[~np.isnan(values)]):
        return "empty"
    if not np.isfinite(values).all() or (values % 1).any():
        return "number"
    distinct = np.unique(values)
    counts = _ENOUGH <= len(values) == len(distinct) == distinct[-1] - distinct[0] + 1
    return "id" if counts or (named_id and len(distinct) >= _DISTINCT * len(values)) else "number"


def _guess(column: pd.Series) -> str:
    named_id = bool(_ID_NAME.fullmatch(fold(_CAMEL_HUMP.sub(" ", str(column.name)))))
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if pd.api.types.is_numeric_dtype(column):
        return _of_numbers(floats(column), named_id)
    if any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in column.dropna()[:1]):
        raise ValueError(f"column {column.name!r} holds containers: give each entry its own column")
    if numbers.are_numbers(cells := words(column).drop_null()):
        return _of_numbers(floats(column), named_id)
    distinct = cells.unique()
    if pc.all(pc.match_substring_regex(distinct, numbers.DATE)).as_py():
        return "date"
    sample, share = distinct[:1000].to_pylist(), len(distinct) / len(cells)
    codes = len(cells) >= _ENOUGH and np.mean([bool(_CODE.fullmatch(s)) for s in sample]) > 0.5
    if share >= _DISTINCT and (named_id or codes):
        return "id"
    phrases = np.mean([len(value.split()) for value in sample]) >= _PHRASE_WORDS
    if share > 0.5:
        return "text" if phrases or len(cells) >= _ENOUGH else "category"
    return "text" if phrases and len(distinct) > _MOST_PHRASES else "category"


def of(frame: pd.DataFrame, given: Mapping[Any, str] | None = None) -> dict[Any, str]:
    """Each column's kind: as it is `given`, or else by its contents."""
    given = given or {}
    if frame.columns.has_duplicates:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    for name, kind in given.items():
        if name not in frame.columns:
            raise ValueError(f"columns names {name!r}, but the table has {listed(frame.columns)}")
        if kind not in USED + LEFT_OUT:
            raise ValueError(f"a column's kind is one of {USED + LEFT_OUT}; {name!r} has {kind!r}")
    return {name: given.get(name) or _guess(column) for name, column in frame.items()}
