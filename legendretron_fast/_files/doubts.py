"""Rows that may be no data: each is refused, with its place and the flags that settle it."""

import csv
import re
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from .data import Request
from .numbers import is_number
from .table import Table

_TOTAL = re.compile(r"((grand |sub-?)?totals?|(?P<common>sum|average|mean)):?", re.IGNORECASE)
_FOOTER = 5  # rows
_MANY = 10  # rows, above which a lone "average" is a total and not a category


def _doubt(path: str, row: int, cause: str, request: Request) -> ValueError:
    skip = f"{request.prefix}skip-rows {row}"
    return ValueError(
        f"{path}, row {row}: {cause}. Leave it out with {skip}, or all from there on with {skip}-. "
        "If it is data, give --all-rows"
    )


def check_quotes(lines: list[str], separator: str, width: int, place: str) -> None:
    """A stray quote takes in the rows up to the next one, and makes one row of many lines."""
    # In prose, a space follows a comma.
    mark = re.compile(re.escape(separator) + "(?! )" * (separator in ",;"))
    whole = sum(len(mark.findall(line)) >= width - 1 > 0 for line in lines)
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        whole = len(lines)
    if 2 * whole > len(lines):
        raise ValueError(
            f"{place}: its quote is not closed, and takes in the {len(lines) - 1:,} lines below. "
            "If quotes are plain text in this file, give --quotes no; if they are one cell's "
            "lines, --quotes yes"
        )


def check_width(
    filled: int, cells: int, fewest: int, width: int, row: int, path: str, request: Request
) -> None:
    if filled > width:
        raise ValueError(
            f"{path}, row {row}: it has a value in column {filled}, but the table has {width}. "
            "Name that column, put quotes around a cell that holds the separator, or leave the row "
            f"out with {request.prefix}skip-rows {row}. From R's write.table, save with "
            "row.names = FALSE"
        )
    if cells < fewest and not request.all_rows:
        raise _doubt(path, row, f"it has only {cells} of the table's {width} cells", request)


def words(names: list[str]) -> set[str]:
    return {name for name in names if name and not is_number(name)}


def check_not_header(
    cells: list[str], names: set[str], row: int, path: str, request: Request
) -> None:
    if 2 * len(names.intersection(cells)) > len(names):
        raise _doubt(path, row, "it repeats the header, as where files were joined", request)


def check_rows(table: Table, blank: np.ndarray, request: Request) -> None:
    """Look for totals at the end, and for a note or another table below an empty row."""
    filled = np.flatnonzero(~blank)
    set_off = filled[1:][np.diff(table.rows[filled]) > 1]
    asked = [any(n - 1 in span for span in request.skip_rows) for n in table.rows[set_off].tolist()]
    if 2 * len(set_off) > len(filled) or len(table.names) == 1:  # gaps are the rule here
        set_off = set_off[:0]
    odd, last = set(set_off[~np.array(asked, bool)[: len(set_off)]].tolist()), filled[2:][-_FOOTER:]
    for position in range(len(table.names)):
        column = table.read(position)
        for at, cell in zip(last, column.take(last).to_pylist(), strict=True):
            total = _TOTAL.fullmatch(cell)
            lone = total and pc.sum(pc.equal(column, cell)).as_py() == 1
            if total and lone and (len(filled) > _MANY or not total["common"]):
                raise _doubt(table.path, table.rows[at], f"{cell!r} marks a row of totals", request)
        if odd:  # a row of the table has a number, or a value that another row has too
            codes = column.dictionary_encode().indices.to_numpy()
            counts, cells = np.bincount(codes), {at: column[at].as_py() for at in odd}
            odd = {
                at for at, c in cells.items() if not (c and (is_number(c) or counts[codes[at]] > 1))
            }
    for at in sorted(odd)[:1]:
        cause = "it follows an empty row, and looks like a note or the start of another table"
        raise _doubt(table.path, table.rows[at], cause, request)


def check_sums(table: Table, columns: Iterable[np.ndarray], request: Request) -> None:
    """In any language, a row of totals holds the sums of the columns of numbers."""
    sums = []
    for values in columns:
        if values.dtype == float and np.isfinite(values[-1]):
            total, terms = np.nansum(values[:-1]), np.count_nonzero(np.nan_to_num(values[:-1]))
            if terms > _FOOTER and total:
                sums.append(bool(np.isclose(values[-1], total, rtol=1e-3, atol=0)))
    if 2 * sum(sums) > len(sums) and not request.all_rows:
        raise _doubt(table.path, table.rows[-1], "it holds the sums of the rows above", request)
