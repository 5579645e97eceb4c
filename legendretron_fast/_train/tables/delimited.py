"""CSV: where its header is, what separates its cells, and the number of each row.

Rows are numbered as a spreadsheet shows them. See docs/training.md.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .. import limits
from ..text import NAME_THE_ENCODING, UNDECODED
from .table import Table, fold, list_name

_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[\t;, ]*\n', re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")  # a blank name, read and saved again
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.,eE ]+")
_HEADER_WITHIN, _FOOTER_WITHIN = 100, 20
_BYTES_PER_CHARACTER, _BYTES_PER_CELL = 3, 12  # the text and its cells; an offset and a float64
_PARSER_BLOCK = 4 * limits.LINE_LENGTH + 4  # Arrow needs a row to fit in one


class Header(NamedTuple):
    """`matches` counts the wanted names among `names`. Rows of the table start at `end`."""

    matches: int
    names: list[str]
    separator: str
    row: int
    end: int


def _cells(record: list[str]) -> list[str]:
    """Without spaces around them, and without the blank ones at the end."""
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _records(text: str, separator: str, start: int = 0) -> Iterator[tuple[list[str], int]]:
    """Each row's cells, and where it ends. A cell too long for `csv` is no name, and ends them."""
    lines = io.StringIO(text)
    lines.seek(start)
    with suppress(csv.Error):
        for record in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            yield record, lines.tell()


def find_header(head: str, wanted: Iterable[str]) -> Header | None:
    """The first of the widest rows among those with the most `wanted` names."""
    folded = {fold(form) for name in wanted for form in (name, list_name(name))}
    hint = _EXCEL_HINT.match(head)
    candidates = []
    for separator in hint[1] if hint and hint[1].isascii() else _SEPARATORS:
        records = _records(head, separator, hint.end() if hint else 0)
        for row, (record, end) in enumerate(islice(records, _HEADER_WITHIN), 1):
            if names := _cells(record):
                matches = len(folded.intersection(map(fold, names)))
                candidates.append(Header(matches, names, separator, row, end))
    if not any(header.matches for header in candidates):
        # Decimal commas would make a row of numbers look widest.
        candidates = [header for header in candidates if _has_names(header.names)] or candidates
    return max(candidates, key=lambda header: (header.matches, len(header.names)), default=None)


def _has_names(cells: list[str]) -> bool:
    """Mostly words, or the 0, 1, 2 ... by which pandas names an array's columns."""
    cells = [cell for cell in cells if cell]
    numbers = [cell for cell in cells if not re.search(r"[^\W\d_eE]|^[eE]", cell)]
    return 2 * len(numbers) < len(cells) or numbers == list(map(str, range(len(numbers))))


class _OddRows:
    """Rows whose count of cells is not the usual one, which Arrow leaves to its caller."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.numbers: list[int] = []
        self.kept: dict[int, list[str]] = {}

    def __call__(self, row: Any) -> str:
        number = self.header.row + row.number
        self.numbers.append(number)
        cells = _cells(next(_records(row.text, self.header.separator), ([row.text], 0))[0])
        if cells and not (len(cells) == 1 and cells[0].startswith("#")):
            self.kept[number] = cells
        return "skip" if len(cells) <= len(self.header.names) else "error"


def _too_wide(path: str, header: Header, row: int, cells: int) -> ValueError:
    return ValueError(
        f"{path}, row {row}: it has a value in column {cells}, but the header in row {header.row} "
        f"names only {len(header.names)}. Name that column, or put quotes around a cell that "
        f"holds {header.separator!r}. From R's write.table, save with row.names = FALSE"
    )


def _body(blocks: Iterable[str], header: Header, width: int, path: str) -> pa.Buffer:
    """The text below the header in UTF-8, within the limits."""
    body, skip, lines = pa.BufferOutputStream(), header.end, 0
    for block in blocks:
        body.write(block[skip:].encode())
        skip, lines = max(skip - len(block), 0), lines + block.count("\n")
        if lines * width > limits.ENTRIES:
            raise ValueError(f"{path} has more cells than the limit of {limits.ENTRIES:,}")
        needed = _BYTES_PER_CHARACTER * body.tell() + _BYTES_PER_CELL * lines * width
        limits.check_memory(f"the start of {path}", needed)
    body.write(b"\n")
    return body.getvalue()


def _parse(body: pa.Buffer, header: Header, width: int, path: str) -> tuple[pa.Table, np.ndarray]:
    """Every cell as text, and the number of each row."""
    keys, odd = list(map(str, range(width))), _OddRows(header)
    schema = pa.schema((key, pa.large_string()) for key in keys)
    try:
        cells = pyarrow.csv.read_csv(
            body,
            # With threads, Arrow does not know the number of an odd row.
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=_PARSER_BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=odd,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )
    except pa.ArrowInvalid as error:
        for number, row in odd.kept.items():
            if len(row) > len(header.names):
                raise _too_wide(path, header, number, len(row)) from None
        raise ValueError(f"{path} has a quote that is never closed: {error}") from error
    rows = header.row + 1 + np.arange(len(cells) + len(odd.numbers))
    rows = rows[~np.isin(rows, odd.numbers)]
    if odd.kept:
        padded = (row + [""] * (width - len(row)) for row in odd.kept.values())
        more = pa.table(list(zip(*padded, strict=True)), schema=schema)
        cells, rows = pa.concat_tables([cells, more]), np.append(rows, list(odd.kept))
    return cells, rows


def _filled(column: pa.ChunkedArray) -> np.ndarray:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "").to_numpy()


def _trimmed(cells: pa.Array) -> pa.Array:
    """Arrow takes a quote for text if a space comes before it, as in `1, "a"`."""
    if pc.any(pc.starts_with(cells, " ")).as_py():
        cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
    return pc.utf8_trim_whitespace(cells)


def _check_quotes(table: Table, position: int, column: pa.Array) -> None:
    """A quote that is not closed would swallow the rows up to the next one."""
    for row in np.flatnonzero(pc.match_substring(column, "\n")):
        for line in column[row].as_py().split("\n")[1:]:
            cells = line.split(table.separator)
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
            if len(cells) >= len(table.names) > 1 and 2 * numbers >= len(cells):
                cause = "its quote is not closed, and takes in the rows below"
                raise table.error(int(row), table.names[position], cause)


def _footer(cells: pa.Table, order: np.ndarray, rows: np.ndarray) -> int:
    """How many of the last rows are totals or notes. `order` has the rows that are not empty."""
    last = order[2:][-_FOOTER_WITHIN:]
    footer = 0
    for count, at in enumerate(last[::-1], 1):
        record = [column[at].as_py().strip() for column in cells.itercolumns()]
        filled = [cell for cell in record if cell]
        column = cells.column(record.index(filled[0]))
        numbers = any(map(_NUMBER.fullmatch, filled))
        if numbers and not _TOTAL.fullmatch(filled[0]):
            break
        if pc.sum(pc.equal(pc.utf8_trim_whitespace(column), filled[0])).as_py() > 1:
            break  # a label, such as "total"
        if not numbers and len(filled) == len(record):
            break
        # One word may be a row that has lost its features, unless an empty row sets it off.
        set_off = rows[at] - rows[order[-count - 1]] > 1
        if numbers or set_off or (len(filled) == 1 and " " in filled[0]):
            footer = count
    return footer


def read(head: str, blocks: Iterable[str], header: Header, path: str) -> Table:
    """`blocks` is the whole text, which starts with `head`."""
    if not header.matches and not _has_names(header.names):
        raise ValueError(
            f"{path} has no header: a table needs a row that names its columns, within its first "
            f"{_HEADER_WITHIN} rows"
        )
    names = [name.strip("\ufeff") for name in header.names]
    for name in names:
        if UNDECODED in name:
            raise ValueError(f"{path}, row {header.row}: {name[:40]!r} {NAME_THE_ENCODING}")
    # Separators at the end of every row are best taken for columns, which Arrow reads fastest.
    first = next((r for r, _ in _records(head, header.separator, header.end) if any(r)), [])
    width = max(len(names), len(first))
    limits.check(path, width, limits.COLUMNS, "columns")
    body = _body(blocks, header, width, path)
    cells, rows = _parse(body, header, width, path)

    for position in range(len(names), width):
        for row in np.flatnonzero(_filled(cells.column(position)))[:1]:
            raise _too_wide(path, header, rows[row], position + 1)
    empty = np.arange(len(rows))
    for column in cells.itercolumns():
        if not len(empty):
            break
        empty = empty[~_filled(column.take(empty))]
    order = np.argsort(rows)
    order = order[~np.isin(order, empty)]
    notes = []
    if footer := _footer(cells, order, rows):
        notes.append(
            f"{path} is read up to row {rows[order[-footer - 1]]}: what follows looks like totals "
            "or notes, and is left out"
        )
        order = order[:-footer]

    def column_at(position: int) -> pa.Array:
        return _trimmed(cells.column(position).combine_chunks().take(order))

    leading = takewhile(lambda name: not name or _PANDAS_INDEX.fullmatch(name), names)
    index = range(len(list(leading)))
    table = Table(path, names, rows[order], column_at, index, header.separator, notes)
    if np.count_nonzero(np.frombuffer(body, np.uint8) == ord("\n")) > rows.size:
        for position in range(len(names)):
            _check_quotes(table, position, column_at(position))
    return table
