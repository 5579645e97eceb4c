"""A table as a DataFrame: all its other columns for training, or those that a model names."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import doubts, labels, limits, numbers
from .data import Data, Layout, Request
from .parquet import LISTS
from .table import Table, list_name, listed
from .text import NAME_THE_ENCODING, UNDECODED

_LIST = re.compile(r"\[[-+\d.,eE\s]+\]")
_TEXT = pa.large_string()


def _label(table: Table, request: Request) -> int | None:
    position = None if request.label is None else table.find(request.label, or_number=True)
    if position is None and not request.unlabelled:
        if request.label is None:
            raise table.lacks("column for the labels", ". Give --label, with a name or a number")
        cure = ". If it has no header, give --label the column's number"
        raise table.lacks(f"column {request.label!r} for the labels", cure)
    return position


def _remaining(
    table: Table, request: Request, label: int | None, asked: set[int]
) -> dict[int, str]:
    dropped, chosen = set(table.chosen(request.drop, "to drop")), {}
    if label in dropped:
        raise ValueError(f"--label and --drop both name the column {request.label!r}")
    for position, name in enumerate(table.names):
        if position == label or position in dropped:
            continue
        if name and (position in asked or position not in table.indexes):
            table.find(name)  # the model could not tell two of one name apart
            chosen[position] = name
        elif (row := numbers.first(pc.not_equal(table.read(position).cast(_TEXT), ""))) is None:
            continue
        elif position in table.indexes:
            shown = repr(name) if name else position + 1
            table.notes.append(
                f"column {shown} of {table.path} is the rows' index, and is left out"
            )
        else:
            raise ValueError(
                f"{table.path}, row {table.rows[row]}: column {position + 1} has a value but no "
                "name. Name it, or leave it out with --drop ''"
            )
    if not chosen:
        raise table.lacks("column left for the features")
    return chosen


def _named(
    table: Table, features: Mapping[str, str], label: int | None, flag: str
) -> dict[int, str]:
    """The position of each column that a model needs, and the model's name for it."""
    needed = dict.fromkeys(f if table.named(f) else list_name(f) for f in features)
    owners: dict[int, str] = {}
    for name in needed:
        at = table.find(name)
        # If the model has x and X, a file with one of them must not supply both.
        if at is not None and at != label and (at not in owners or name == table.names[at]):
            owners[at] = name
    found = set(owners.values())
    if absent := [name for name in needed if name not in found]:
        cure = "" if owners else f". If it has no header, give {flag} 0"
        raise table.lacks(f"column {listed(absent)}, which the model needs", cure)
    return owners


def _cells(table: Table, position: int, request: Request, kind: str | None) -> pa.Array:
    """Numbers, lists or text, with null where a cell is missing."""
    values = table.read(position)
    if isinstance(values.type, pa.DictionaryType):
        values = values.dictionary_decode()
    if pa.types.is_temporal(values.type):
        values = values.cast(_TEXT)
    if values.type not in (pa.string(), _TEXT):
        return values
    values = pc.utf8_trim_whitespace(values.cast(_TEXT))
    marks = pa.array([*numbers.MISSING, *request.missing], _TEXT)
    values = pc.if_else(pc.is_in(values, marks), None, values)
    start = numbers.first(values.is_valid())
    if kind in ("category", "text") or start is None or not _LIST.fullmatch(values[start].as_py()):
        return values
    # pandas writes a list to CSV as [0.1, 0.2], and an array as [0.1 0.2].
    closed = pc.and_(pc.starts_with(values, "["), pc.ends_with(values, "]"))
    if (row := numbers.first(pc.invert(closed))) is not None:
        raise table.error(row, position, "it is not a list such as [0.1, 0.2], as the first is")
    return pc.ascii_split_whitespace(pc.replace_substring(pc.utf8_trim(values, "[] \n"), ",", " "))


def _floats(
    table: Table, position: int, values: pa.Array, decimal: numbers.Decimal, request: Request
) -> np.ndarray:
    """A vector, or for a column of lists a matrix, with NaN where a value is missing."""
    name, shape = table.names[position][:80], [len(values)]
    if isinstance(values.type, LISTS):
        lengths = pc.list_value_length(values)
        shape.append(pc.max(lengths).as_py() or 0)
        if (row := numbers.first(pc.less(lengths, max(shape[1], 1)))) is not None:
            cause = f"its list has {lengths[row]} values, and the longest has {shape[1]}"
            raise table.error(row, position, cause)
        limits.check(table.path, shape[0] * shape[1], limits.ENTRIES, "cells")
    rows = np.flatnonzero(values.is_valid()) if shape[1:] else np.arange(len(values))
    values, decimal = (values.flatten(), numbers.POINT) if shape[1:] else (values, decimal)
    if pa.types.is_nested(values.type) or "binary" in str(values.type):
        cause = f"it holds {str(values.type)[:80]}. Leave it out with --drop {name!r}"
        raise table.error(0, position, cause)
    is_text = values.type in (pa.string(), _TEXT)
    parsed = numbers.parse(values, decimal) if is_text else values.cast(pa.float64(), safe=False)
    wrong = pc.and_(values.is_valid(), pc.is_inf(parsed).fill_null(True))
    flat = parsed.to_numpy(zero_copy_only=False)
    gaps = [float(mark) for mark in request.missing if re.fullmatch(r"-?(\d+\.?\d*|inf)", mark)]
    flat = np.where(marked := np.isin(flat, gaps), np.nan, flat)
    if (entry := numbers.first(pc.and_not(wrong, pa.array(marked)))) is not None:
        row, value = rows[entry * len(rows) // len(flat)], str(values[entry])
        cure = (
            f"Give --missing {value[:40]!r} if it marks a gap, or {request.prefix}skip-rows "
            f"{table.rows[row]} if the row is no data. In training, --categorical {name!r} or "
            f"--drop {name!r} settles the whole column"
        )
        raise table.error(row, position, numbers.cause(value, decimal, cure))
    result = np.full(shape, np.nan)
    result[rows] = flat.reshape(len(rows), *shape[1:])
    return result


def _check_decoded(table: Table, position: int, values: pa.Array, request: Request) -> None:
    if table.separator and request.encoding is None:
        row = numbers.first(pc.match_substring(values, UNDECODED))
        if row is not None:
            cause = f"{values[row].as_py()[:40]!r} {NAME_THE_ENCODING}"
            raise table.error(row, position, f"{cause}. To take it as it is, give --encoding utf-8")


def _strings(table: Table, position: int, values: pa.Array, request: Request) -> np.ndarray:
    _check_decoded(table, position, values := values.cast(_TEXT), request)
    coded = values.dictionary_encode()  # so that equal cells share one string
    distinct = np.array([*coded.dictionary.to_pylist(), None], dtype=object)
    return distinct[coded.indices.fill_null(len(distinct) - 1).to_numpy()]


def _copy(table: Table, position: int, request: Request) -> list[str]:
    _check_decoded(table, position, values := table.read(position), request)
    return ["" if cell is None else str(cell) for cell in values.to_pylist()]


def _features(
    table: Table, chosen: dict[int, str], kinds: Mapping[str, str], request: Request
) -> dict[str, np.ndarray]:
    cells = {at: _cells(table, at, request, kinds.get(name)) for at, name in chosen.items()}
    numeric = {}
    for at, values in cells.items():
        kind = kinds.get(chosen[at])
        if values.type == _TEXT and (kind == "number" if kind else numbers.are_numbers(values)):
            numeric[at] = values
    given = request.decimal
    decimal = numbers.Decimal(given) if given else numbers.find_decimal(table, numeric)
    features = []
    for at, name in chosen.items():
        values = cells.pop(at)
        as_words = kinds.get(name) in ("category", "text") and pa.types.is_primitive(values.type)
        if as_words or (values.type == _TEXT and numeric.pop(at, None) is None):
            features.append((name, _strings(table, at, values, request)))
        elif (part := _floats(table, at, values, decimal, request)).ndim == 1:
            features.append((name, part))
        else:
            features += [(f"{name}[{i}]", entries) for i, entries in enumerate(part.T)]
    limits.check(table.path, len(features), limits.INDEX, "features")
    if len(dict(features)) < len(features):
        raise ValueError(
            f"{table.path} has a column named as an entry of one of its lists. Rename it"
        )
    return dict(features)


def _for_model(table: Table, X: pd.DataFrame, model: Layout) -> pd.DataFrame:
    if model.kinds is None and X.shape[1] != model.width:
        raise ValueError(
            f"{table.path} has {X.shape[1]:,} features, but the model has {model.width:,}, and no "
            "names to find them by. Name the other columns with --label and --drop"
        )
    for odd in sorted(set(X) ^ set(model.kinds or X))[:1]:
        column, sides = list_name(odd), (X, model.kinds or ())
        found, needed = (sum(list_name(name) == column for name in side) for side in sides)
        raise ValueError(
            f"{table.path}: column {column!r} has {found} values in a row, but the model has "
            f"{needed}"
        )
    for row, at in np.argwhere(X.isna())[:1] if not model.gaps else ():
        raise ValueError(
            f"{table.path}, row {table.rows[row]}, column {X.columns[at]!r}: the value is missing, "
            "and this model has nothing to put in its place. Fill it in, or train on a table again"
        )
    return X[list(model.kinds)] if model.kinds else X.to_numpy()


def select(table: Table, request: Request, model: Layout | None) -> Data:
    asked = np.zeros(len(table.rows), dtype=bool)
    for span in request.skip_rows:
        asked |= (span.start <= table.rows) & (table.rows < span.stop)
    table.leave_out(asked, "as asked")
    label = _label(table, request)
    if not len(table.rows):
        raise ValueError(f"{table.path} has a header but no rows")
    y = None if label is None else labels.read(table, label, request, training=model is None)
    if not len(table.rows):
        raise ValueError(f"{table.path} has no row with a label")

    if model and model.kinds:
        chosen, kinds = _named(table, model.kinds, label, request.prefix + "header"), model.kinds
    elif model and not request.by_position:
        raise ValueError(
            f"the model names no features, so they cannot be found in {table.path}. To take its "
            "columns in their order, give --by-position, and name the others with --label "
            "and --drop"
        )
    else:
        given = dict.fromkeys(table.nominal, "category")
        for names, kind in request.kinds.items():
            given |= dict.fromkeys(table.chosen([names], f"to take as {kind}"), kind)
        chosen = _remaining(table, request, label, set(given)) if request.features else {}
        given = dict.fromkeys(chosen, "number") if model else given
        kinds = {table.names[at]: kind for at, kind in given.items() if at in chosen}
    features = _features(table, chosen, kinds, request)
    doubts.check_sums(table, features.values(), request)
    X = pd.DataFrame(features, index=pd.RangeIndex(len(table.rows)))
    copied = {
        table.names[at]: _copy(table, at, request) for at in table.chosen(request.copy, "to copy")
    }
    name = None if label is None else table.names[label]
    kinds = {key: kind for key, kind in kinds.items() if key in features}
    layout = Layout(
        X.shape[1], None, name, table.names, table.headed, kinds, gaps=True, missing=request.missing
    )
    return Data(
        _for_model(table, X, model) if model else X, y, table.rows, layout, table.notes, copied
    )
