"""Text as numbers: whether a column holds them, its decimal mark, and the cell that is none."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .table import Table
from .text import NAME_THE_ENCODING, UNDECODED

MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"]
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?,?)[- ]\d{{2,4}})([ T]\d.*)?$"
)
_MARKS = {"point": ".", "comma": ","}
_OTHER = {"point": "comma", "comma": "point"}
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACED = r"^[+\-−]?\d{1,3}([\pZ'’]\d{3})+([.,]\d+)?$"
# A spreadsheet writes these in its user's language.
_TRUE = "true|wahr|vrai|verdadero|verdadeiro|vero|waar|sant|prawda|истина"
_FALSE = "false|falsch|faux|falso|onwaar|falskt|fałsz|ложь"
# Also with a currency, a percent sign, a unit or an accountant's minus, for an error to name.
_LIKE_A_NUMBER = (
    r"(?i)^([(+\-−–\p{Sc} ]*[.,]?\p{Nd}[\p{Nd}.,'’\pZ]*(e[+-]?\d+)?([)%\-\p{Sc}]|\pZ\pL{1,3})?"
    rf"|[+-]?inf(inity)?|{_TRUE}|{_FALSE})$"
)
_FEW = 20  # distinct numbers, which among words may be categories, as in 2, 4 and "more"


class Decimal(NamedTuple):
    """The decimal mark, and the cell that shows it. If the user named it, there is no such cell."""

    mark: str
    shown_by: str | None = None


POINT = Decimal("point", "")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+\-−]?[.,]?\d[\d.,]*([eE][+-]?\d+)?", cell))


def first(mask: pa.Array) -> int | None:
    return row if (row := pc.index(mask, True).as_py()) >= 0 else None


def are_numbers(cells: pa.Array) -> bool:
    """Whether the text is meant as numbers, though a cell may be wrong. Missing ones are null."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()) is not None
    values, counts = pc.value_counts(cells.drop_null()).flatten()
    like, date = (pc.match_substring_regex(values, form) for form in (_LIKE_A_NUMBER, DATE))
    like, counts = pc.and_not(like, date).to_numpy(zero_copy_only=False), counts.to_numpy()
    odd, total = counts[~like].sum(), counts.sum()
    # A word or two, in many rows among many numbers, are a way to write "missing".
    return 2 * odd <= total and (odd <= max(1, total / 20) or like.sum() > _FEW > 5 * (~like).sum())


def _grouped(mark: str) -> str:
    """Matches a number whose thousands are set off by this mark."""
    return rf"^[+\-−]?[1-9]\d{{0,2}}([{_MARKS[mark]}]\d{{3}})+([{_MARKS[_OTHER[mark]]}]\d*)?$"


def _may_group(cells: pa.Array, mark: str, separator: str | None) -> bool:
    """Whether 1.234 or 1,234 may be a whole number, in a file that shows no decimal mark."""
    if mark == "comma" or separator == ";":  # semicolons come from where 1.234 is 1234
        return True
    return separator != "," and first(pc.match_substring_regex(cells, r"^-?\d+$")) is not None


def find_decimal(table: Table, columns: Mapping[int, pa.Array]) -> Decimal:
    """The first mark that cannot be a thousands separator decides for the whole file."""
    doubt = None
    for position, cells in columns.items() if table.separator else ():
        shown = []
        for mark, sign in _MARKS.items():
            if first(signed := pc.match_substring(cells, sign)) is None:
                continue
            marked = pc.match_substring_regex(cells, rf"^[+\-−]?[\d\pZ'’]*[{sign}]\d+([eE].*)?$")
            sure = pc.and_not(marked, pc.match_substring_regex(cells, _grouped(mark)))
            both = pc.and_(signed, pc.match_substring_regex(cells, _grouped(_OTHER[mark])))
            if (row := first(pc.or_(sure, both))) is not None:
                shown.append((row, mark))
            elif (row := first(marked)) is not None and _may_group(cells, mark, table.separator):
                cause = (
                    f"{cells[row].as_py()!r} is ambiguous: its {mark} may be a decimal mark or a "
                    "thousands separator. Name the decimal mark with --decimal comma or "
                    "--decimal point"
                )
                doubt = doubt or table.error(row, position, cause)
        if shown:
            row, mark = min(shown)
            return Decimal(mark, f"{table.place(row, position)} has {cells[row].as_py()[:40]!r}")
    if doubt:
        raise doubt
    return POINT


def _replace_where(cells: pa.Array, pattern: str, old: str, new: str) -> pa.Array:
    chosen = pc.match_substring_regex(cells, pattern)
    return pc.if_else(chosen, pc.replace_substring_regex(cells, old, new), cells)


def parse(cells: pa.Array, decimal: Decimal = POINT) -> pa.Array:
    """Null where a cell is not a number."""

    def with_points(cells: pa.Array) -> pa.Array:
        if decimal.mark == "point":
            return cells
        return pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")

    with suppress(pa.ArrowInvalid):
        return with_points(cells).cast(pa.float64())
    cells, other = _replace_where(cells, _SPACED, r"[\pZ'’]", ""), _OTHER[decimal.mark]
    grouped = cells.filter(pc.match_substring_regex(cells, _grouped(other)))
    # 1,234 alone may be a slip for 1.234, but not in a column that has 1,234.5 or 1,234,567.
    twice = first(pc.match_substring_regex(grouped, "[.,].*[.,]")) is not None
    if twice or decimal.shown_by is None:
        cells = _replace_where(cells, _grouped(other), f"[{_MARKS[other]}]", "")
    cells = pc.utf8_normalize(with_points(cells), "NFKC")
    for old, new in ("^[−–]", "-"), (f"(?i)^({_TRUE})$", "1"), (f"(?i)^({_FALSE})$", "0"):
        cells = pc.replace_substring_regex(cells, old, new)
    return pc.if_else(pc.match_substring_regex(cells, _PLAIN), cells, None).cast(pa.float64())


def cause(value: str, decimal: Decimal, cure: str) -> str:
    """Why `parse` made no finite number of `value`."""
    cell, other = pa.array([value]), _OTHER[decimal.mark]
    if UNDECODED in value and not re.search(r"[^\W\d]", value):
        return f"{value[:40]!r} {NAME_THE_ENCODING}"
    if decimal.shown_by is not None and pc.match_substring_regex(cell, _grouped(other))[0].as_py():
        return (
            f"{value!r} is ambiguous: its {other} may be a thousands separator. If it is, give "
            f"--decimal {decimal.mark}"
        )
    if parse(cell, Decimal(other, ""))[0].is_valid and _MARKS[other] in value:
        since = decimal.shown_by or f"the decimal mark is a {decimal.mark}"
        return f"{value[:40]!r} has a decimal {other}, but {since}"
    return f"{value[:40]!r} is not a finite number. {cure}"
