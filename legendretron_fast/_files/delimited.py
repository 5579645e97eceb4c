"""CSV. Python's `csv` gives every record, so each is counted: it is used, named or refused.

Rows are numbered as a spreadsheet shows them.
"""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import doubts, limits, text
from .data import Layout, Request
from .header import Header, reader, row_of, trimmed
from .table import Table, fold, list_name, listed

_PANDAS_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # a blank name, or one read and saved again
_BATCH = 2**16  # cells
_BYTES_PER_CHARACTER, _BYTES_PER_CELL = 2, 24  # the text twice; two offsets and a float64


class Cells:
    """Rows of text of one width, gathered in Arrow's memory and within the limits."""

    def __init__(self, path: str, width: int, lines: int) -> None:
        limits.check(path, width, limits.COLUMNS, "columns")
        self.path, self.width, self.rows, self.bytes = path, width, array("q"), 0
        self.pending: list[str] = []
        self.batches: list[pa.Array] = []
        self._check(lines)

    def _check(self, rows: int) -> None:
        limits.check(self.path, rows * self.width, limits.ENTRIES, "cells")
        needed = _BYTES_PER_CHARACTER * self.bytes + _BYTES_PER_CELL * rows * self.width
        limits.check_memory(self.path, needed)

    def add(self, row: int, cells: list[str]) -> None:
        self.rows.append(row)
        self.pending += cells
        if len(self.pending) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        self.batches.append(pc.utf8_trim_whitespace(pa.array(self.pending, pa.large_string())))
        self.pending, self.bytes = [], self.bytes + self.batches[-1].buffers()[2].size
        self._check(len(self.rows))

    def table(self, names: list[str]) -> Table:
        self._flush()
        cells, self.batches = pa.concat_arrays(self.batches), []
        starts = self.width * np.arange(len(self.rows))
        return Table(self.path, names, np.array(self.rows), lambda at: cells.take(starts + at))


def _records(
    lines: Iterable[str], separator: str, path: str, request: Request
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's number, its cells, and the lines that they came from."""
    raw: list[str] = []

    def tapped() -> Iterator[str]:
        for line in lines:
            raw.append(line + "\n")
            yield raw[-1]

    csv.field_size_limit(limits.LINE_LENGTH)
    row = 0
    try:
        for row, record in enumerate(reader(tapped(), separator, request.quotes), 1):
            yield row, record, raw
            raw.clear()
    except csv.Error as error:
        raise ValueError(f"{path}, row {row + 1}: {error}. Is a quote not closed?") from error


def _names(
    header: Header, row: int, path: str, request: Request, model: Layout | None
) -> list[str]:
    if row and row != header.row:
        raise ValueError(f"{path} has no header in row {row}, or that is not among its first 100")
    for name in header.cells if row else ():
        if text.UNDECODED in name:
            raise ValueError(f"{path}, row {row}: {name[:40]!r} {text.NAME_THE_ENCODING}")
    if row:
        return header.cells
    width = max((len(r) for r in header.top[header.row - 1 :][:1]), default=0)
    if not (model and model.kinds):
        return [f"column {at + 1}" for at in range(width)]
    known = list(model.columns or dict.fromkeys(map(list_name, model.kinds)))
    for names in known, [name for name in known if name != model.label]:
        if len(names) == width:
            return names
    raise ValueError(
        f"{path} has no header and {width:,} columns, but the training file had {len(known):,}. "
        f"Give it those, with or without the label, or name them and give {request.prefix}header 1"
    )


def read(
    blocks: Iterable[str],
    count: int,
    header: Header,
    path: str,
    request: Request,
    model: Layout | None,
) -> Table:
    """`blocks` is the whole text, which has `count` lines if that is known."""
    start = row_of(header, path, request, model)
    names = _names(header, start, path, request, model)
    cells, width, lines = Cells(path, len(names), count), len(names), text.lines(blocks)
    if header.hinted:
        next(lines)
    # Rows to predict often end before a last column of labels.
    fewest = width - (request.unlabelled and fold(names[-1]) == fold(request.label or ""))
    words = set() if request.all_rows or not start else doubts.words(names)
    passed: dict[str, list[int]] = {"above the header": [], "as a comment": [], "as asked": []}
    empty, spanning = array("q"), []
    for row, record, raw in _records(lines, header.separator, path, request):
        if len(raw) > 1 and request.quotes is None:
            doubts.check_quotes(raw, header.separator, width, f"{path}, row {row}")
            spanning.append(row)
        filled = bool("".join(record).strip())
        if row <= start or any(row in span for span in request.skip_rows):
            if filled and row != start:
                passed["above the header" if row < start else "as asked"].append(row)
        elif not filled:
            if len(record) > 1 or width == 1:  # or else it is a blank line, and no row
                empty.append(row)
                cells.add(row, [""] * width)
        elif len(record) < width and record[0].startswith("#"):
            passed["as a comment"].append(row)
        else:
            if len(record) != width:
                doubts.check_width(
                    len(trimmed(record)), len(record), fewest, width, row, path, request
                )
                record = (record + [""] * width)[:width]
            if record[-1].strip() in words:
                doubts.check_not_header(trimmed(record), words, row, path, request)
            cells.add(row, record)

    table = cells.table(names)
    table.separator, table.headed = header.separator, bool(start)
    table.indexes = range(len(list(takewhile(_PANDAS_INDEX.fullmatch, names))))
    table.notes += [f"{path}: left out, {why}: row {listed(r)}" for why, r in passed.items() if r]
    if not start:
        order = "in the training file's order" if model and model.kinds else "by their numbers"
        table.notes.append(f"{path} has no header, so its columns are known {order}")
    elif header.matches <= 0 and request.header is None:
        table.notes.append(f"{path}: row {start} is taken for the header")
    if spanning:
        table.notes.append(f"{path}: quoted text spans several lines in row {listed(spanning)}")
    blank = np.isin(table.rows, empty)
    if not request.all_rows:
        doubts.check_rows(table, blank, request)
    if request.unlabelled:  # an empty row keeps its line, unless it is a sheet's unused end
        blank = np.logical_and.accumulate(blank[::-1])[::-1] & (not request.all_rows)
    table.leave_out(blank, "as empty")
    return table
