"""What separates the cells of a CSV file, and which row names its columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .data import Layout, Request
from .numbers import MISSING, is_number
from .table import fold, list_name

_SEPARATORS = "\t;|, "  # of equally good ones the first, as commas may be decimal marks
_EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[\t;, ]*\n', re.IGNORECASE)
_WITHIN = 100  # rows


class Header(NamedTuple):
    """`top` has the first rows, of which `cells` is the likeliest header, in row `row` from 1."""

    matches: int  # how many of the wanted names it has
    fit: float  # the share of the rows from it on that are as wide, or 0 for a single column
    row: int
    cells: list[str]
    top: list[list[str]]
    separator: str
    hinted: bool  # the file's first line names the separator, and is no row


def reader(lines: Iterable[str], separator: str, quotes: str | None) -> Any:
    quoting: Any = csv.QUOTE_NONE if quotes == "no" else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)


def trimmed(record: list[str]) -> list[str]:
    """Without spaces around the cells, and without the blank ones at the end."""
    cells = [cell.strip().strip("\ufeff") for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _candidate(
    head: str, separator: str, hinted: bool, wanted: set[str], request: Request
) -> Header:
    top: list[list[str]] = []
    with suppress(csv.Error):  # the whole reading names the row
        lines = (line + "\n" for line in head.split("\n")[hinted:])
        top.extend(islice(reader(lines, separator, request.quotes), _WITHIN))
    rows = [(row, cells) for row, cells in enumerate(map(trimmed, top), 1) if cells]
    rows = [(row, cells) for row, cells in rows if row >= (request.header or 0)] or [(0, [])]
    if not request.header:
        usual = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        named = [pair for pair in rows if wanted.intersection(map(fold, pair[1]))]
        rows = named or [pair for pair in rows if len(pair[1]) >= usual][:1]
    matches = [(len(wanted.intersection(map(fold, cells))), len(cells)) for _, cells in rows]
    row, cells = rows[0 if request.header else matches.index(max(matches))]
    widths = [len(record) for record in top[max(row - 1, 0) :] if record]
    fit = widths.count(widths[0]) / len(widths) if len(cells) > 1 else 0
    if separator == " " and fit < 1:  # any prose has spaces
        return Header(-1, 0, row, cells, top, separator, hinted)
    found = len(wanted.intersection(map(fold, cells)))
    return Header(found, fit, row, cells, top, separator, hinted)


def find(head: str, request: Request, model: Layout | None) -> Header:
    """The first of the widest rows with the most wanted names, or else the first of usual width.

    A label's number is not looked for, as any row of data might hold it.
    """
    names = [*(model.kinds or ())] if model and model.headed else []
    names += [request.label] if request.label and not request.label.isdecimal() else []
    wanted = {fold(form) for name in names for form in (name, list_name(name))}
    hint = _EXCEL_HINT.match(head)
    separators = hint[1] if hint else _SEPARATORS
    candidates = (_candidate(head, each, bool(hint), wanted, request) for each in separators)
    return max(candidates, key=lambda header: header[:2])


def _is_header(header: Header, label: str | None) -> bool | None:
    """By the look of the row, for one that has none of the wanted names. None is doubt."""
    if label is not None and not label.isdecimal():
        return True  # so that the error lists the names
    first, below = header.cells, [trimmed(record) for record in header.top[header.row :]]
    columns = [[row[at] for row in below if at < len(row)] for at in range(len(first))]
    over_numbers = [
        cell
        for cell, column in zip(first, columns, strict=True)
        if 2 * sum(map(is_number, column)) > sum(value not in MISSING for value in column)
    ]
    at = int(label or 0) - 1
    is_class = 0 <= at < len(first) and first[at] in columns[at]
    words = sum(not is_number(cell) and cell not in MISSING for cell in over_numbers)
    if 2 * words > len(over_numbers):
        return None if is_class else True
    if words:  # a few names among years, or a row of data with a slip
        return False if is_class else None
    numbers = list(filter(is_number, first))
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return len(numbers) > 3 or None  # pandas names an array's columns so
    # Years may name columns of numbers, but then the label's cell is a name too.
    if 0 <= at < len(first):
        return False if is_class or is_number(first[at]) else None
    return False if label or len(over_numbers) == len(first) else None


def row_of(header: Header, path: str, request: Request, model: Layout | None) -> int:
    """The header's row, or 0 if there is none."""
    if request.header is not None:
        return request.header
    if model and not model.headed:
        return 0
    flag = f"{request.prefix}header"
    if header.matches <= 0 and not (model and model.kinds):
        if (headed := _is_header(header, request.label)) is False:
            return 0
        if headed is None and (model or request.label):
            raise ValueError(
                f"{path}, row {header.row}: it may be a header or a row of data. Give "
                f"{flag} {header.row}, or {flag} 0 if the file has none"
            )
    for row, cells in enumerate(map(trimmed, header.top[: max(header.row - 1, 0)]), 1):
        as_wide = (
            len(cells) >= len(header.cells) and not cells[0].startswith("#") if cells else False
        )
        if as_wide and (all(cells) or any(map(is_number, cells))):
            raise ValueError(
                f"{path}, row {row}: it looks like a row of the table, but the header seems to be "
                f"row {header.row}. Give {flag} with the header's row, or 0 if there is none"
            )
    return header.row
