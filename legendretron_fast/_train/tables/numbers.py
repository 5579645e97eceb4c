"""A column as features: its decimal mark, its lists, and the cell that is not a number."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..text import NAME_THE_ENCODING, UNDECODED
from .table import Table

_MARKS = {"point": ".", "comma": ","}
_OTHER = {"point": "comma", "comma": "point"}
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACED = r"^[+-]?\d{1,3}([\pZ'’]\d{3})+([.,]\d+)?$"
# A spreadsheet writes these in its user's language.
_TRUE = "true|wahr|vrai|verdadero|verdadeiro|vero|waar|sant|prawda|истина"
_FALSE = "false|falsch|faux|falso|onwaar|falskt|fałsz|ложь"
_LIST = re.compile(r"\[[-+\d.,eE\s]+\]")
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_DROP = "If the column is not a feature, leave it out with --drop {!r}"


class Decimal(NamedTuple):
    """The decimal mark, and the cell that shows it. If the user named it, there is no such cell."""

    mark: str
    shown_by: str | None = None


def _grouped(mark: str) -> str:
    """Matches a number whose thousands are set off by this mark."""
    return rf"^[+\-−]?[1-9]\d{{0,2}}([{_MARKS[mark]}]\d{{3}})+([{_MARKS[_OTHER[mark]]}]\d*)?$"


def _first(mask: pa.Array) -> int | None:
    return row if (row := pc.index(mask, True).as_py()) >= 0 else None


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())


def _may_group(cells: pa.Array, mark: str, separator: str | None) -> bool:
    """Whether 1.234 or 1,234 may be a whole number, in a file that shows no decimal mark."""
    if mark == "comma" or separator == ";":  # semicolons come from where 1.234 is 1234
        return True
    return separator != "," and _first(pc.match_substring_regex(cells, r"^-?\d+$")) is not None


def find_decimal(table: Table, positions: Iterable[int]) -> Decimal:
    """The first mark that cannot be a thousands separator decides for the whole file."""
    doubt = None
    for position in positions if table.separator else ():
        cells, name = table.column(position), table.names[position]
        shown = []
        for mark, sign in _MARKS.items():
            signed = pc.match_substring(cells, sign)
            if _first(signed) is None:
                continue
            marked = pc.match_substring_regex(cells, rf"^[+\-−]?[\d\pZ'’]*[{sign}]\d+([eE].*)?$")
            sure = pc.and_not(marked, pc.match_substring_regex(cells, _grouped(mark)))
            both = pc.and_(signed, pc.match_substring_regex(cells, _grouped(_OTHER[mark])))
            if (row := _first(pc.or_(sure, both))) is not None:
                shown.append((row, mark))
            elif (row := _first(marked)) is not None and _may_group(cells, mark, table.separator):
                cause = (
                    f"{cells[row].as_py()!r} is ambiguous: its {mark} may be a decimal mark or a "
                    "thousands separator. Name the decimal mark with --decimal comma or "
                    "--decimal point"
                )
                doubt = doubt or table.error(row, name, cause)
        if shown:
            row, mark = min(shown)
            return Decimal(mark, f"{table.place(row, name)} has {cells[row].as_py()[:40]!r}")
    if doubt:
        raise doubt
    return Decimal("point", "")


def _replace_where(cells: pa.Array, pattern: str, old: str, new: str) -> pa.Array:
    chosen = pc.match_substring_regex(cells, pattern)
    return pc.if_else(chosen, pc.replace_substring_regex(cells, old, new), cells)


def _from_text(cells: pa.Array, decimal: Decimal) -> pa.Array:
    """Null where a cell is not a number."""

    def with_points(cells: pa.Array) -> pa.Array:
        if decimal.mark == "point":
            return cells
        return pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")

    with suppress(pa.ArrowInvalid):
        return with_points(cells).cast(pa.float64())
    cells = pc.utf8_trim_whitespace(cells)
    cells = _replace_where(cells, _SPACED.replace("+-", r"+\-−"), r"[\pZ'’]", "")
    other = _OTHER[decimal.mark]
    grouped = cells.filter(pc.match_substring_regex(cells, _grouped(other)))
    # 1,234 alone may be a slip for 1.234, but not in a column that has 1,234.5 or 1,234,567.
    if (
        decimal.shown_by is None
        or _first(pc.match_substring_regex(grouped, "[.,].*[.,]")) is not None
    ):
        cells = _replace_where(cells, _grouped(other), f"[{_MARKS[other]}]", "")
    cells = pc.utf8_normalize(with_points(cells), "NFKC")
    for old, new in ("^[−–]", "-"), (f"(?i)^({_TRUE})$", "1"), (f"(?i)^({_FALSE})$", "0"):
        cells = pc.replace_substring_regex(cells, old, new)
    return pc.if_else(pc.match_substring_regex(cells, _PLAIN), cells, None).cast(pa.float64())


def _cause(cell: pa.Scalar, name: str, decimal: Decimal, cure: str) -> str:
    value = cell.as_py()
    if value is None or value == "":
        return f"the value is missing. Fill it in, or remove the row. {cure}"
    if not isinstance(value, str):
        return f"the value is {value}, and must be finite"
    if value == name:
        return "it repeats the header, as where files were joined. Remove the row"
    if UNDECODED in value and not re.search(r"[^\W\d]", value):
        return f"{value[:40]!r} {NAME_THE_ENCODING}"
    other = _OTHER[decimal.mark]
    if decimal.shown_by is not None and pc.match_substring_regex(cell, _grouped(other)).as_py():
        return (
            f"{value!r} is ambiguous: its {other} may be a thousands separator. If it is, give "
            f"--decimal {decimal.mark}"
        )
    if _from_text(pa.array([value]), Decimal(other, ""))[0].is_valid and _MARKS[other] in value:
        since = decimal.shown_by or f"the decimal mark is a {decimal.mark}"
        return f"{value[:40]!r} has a decimal {other}, but {since}"
    return f"{value[:40]!r} is not a finite number. {cure}"


def _as_lists(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """pandas writes a list to CSV as [0.1, 0.2], and an array as [0.1 0.2]."""
    closed = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]")).fill_null(False)
    if (row := _first(pc.invert(closed))) is not None:
        raise table.error(row, name, "it is not a list such as [0.1, 0.2], as the first row's is")
    spaced = pc.replace_substring(pc.utf8_trim(cells, "[] \n"), ",", " ")
    return pc.ascii_split_whitespace(spaced)


def features(table: Table, position: int, decimal: Decimal, droppable: bool) -> np.ndarray:
    """A vector, or for a column of lists a matrix."""
    values, name = table.column(position), table.names[position]
    cure = _DROP.format(name[:80]) if droppable else "The model needs this column"
    if isinstance(values.type, pa.DictionaryType):
        values = values.dictionary_decode()
    if _is_text(values) and _LIST.fullmatch(values[0].as_py() or ""):
        values, decimal = _as_lists(table, name, values), Decimal("point", "")
    width = None
    if isinstance(values.type, LISTS):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        width = int(lengths.max())
        for row in np.flatnonzero(lengths < max(width, 1))[:1]:
            cause = f"its list has {lengths[row]} values, and the longest has {width}. {cure}"
            raise table.error(row, name, cause)
        values = values.flatten()
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    if _is_text(values):
        numbers = _from_text(values, decimal)
    elif any(is_kind(values.type) for is_kind in (*kinds, pa.types.is_null)):
        numbers = values.cast(pa.float64(), safe=False)
    else:
        raise table.error(0, name, f"it holds {str(values.type)[:80]}, not numbers. {cure}")
    result = numbers.to_numpy(zero_copy_only=False)
    for entry in np.flatnonzero(~np.isfinite(result))[:1]:
        row, place = (
            (entry, name) if width is None else (entry // width, f"{name}[{entry % width}]")
        )
        raise table.error(row, place, _cause(values[entry], name, decimal, cure))
    return result if width is None else result.reshape(-1, width)
