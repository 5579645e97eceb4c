"""Read a data file of any kind: CSV, ARFF, Parquet, LIBSVM text, or an .npz with `X` and `y`.

Only a table imports pyarrow and pandas, so the other kinds can be read without them.
"""

import io
import os
import re
from typing import TYPE_CHECKING

from . import libsvm, limits, npz, text
from .data import Data, Layout, Request

if TYPE_CHECKING:
    from .table import Table

_ARFF = re.compile(r"(\s*%.*\n)*\s*@relation\b", re.IGNORECASE)
_BINARY_WITHIN = 64  # characters. A NUL further on is more likely damage, for a reader to place.
_FOR_TABLES = "label", "drop", "copy", "kinds", "missing", "decimal", "skip_rows"
_NO_REQUEST = Request()


def read(
    path: str | os.PathLike[str], request: Request = _NO_REQUEST, model: Layout | None = None
) -> Data:
    """Read a file, whose contents tell its kind. With `model`, its rows are fitted to that."""
    name = str(path)
    with open(path, "rb") as file, limits.naming_memory_errors(f"read {name}"):
        data = _by_kind(file, name, request, model)
        if not isinstance(data, Data):
            from . import columns

            return columns.select(data, request, model)
    kind = "an .npz archive" if data.layout.first_index is None else "LIBSVM text"
    for field in _FOR_TABLES if model is None else ["skip_rows"]:
        if getattr(request, field):
            flag = "a column's kind" if field == "kinds" else f"--{field.replace('_', '-')}"
            raise ValueError(f"{name} is {kind}, and {flag} is for tables")
    if not (model and model.kinds):
        return data
    if set(model.kinds.values()) != {"number"}:
        raise ValueError(f"{name} is {kind}, but the model needs a table with categories or text")
    import pandas as pd

    X = pd.DataFrame(
        data.X.toarray() if hasattr(data.X, "toarray") else data.X, None, [*model.kinds]
    )
    note = f"{name} names no columns, so its features are taken in the training table's order"
    return data._replace(X=X, notes=[*data.notes, note])


def _by_kind(
    file: io.BufferedReader, path: str, request: Request, model: Layout | None
) -> "Data | Table":
    start = file.peek(8)
    # A CSV file's first column may be named PAR1 too, but a page's header is not printable.
    if start.startswith(b"PAR1") and start[4:5] < b" " and start[4:5] not in b"\t\r\n":
        from . import parquet

        return parquet.read(file, path)
    if start.startswith(npz.MAGIC):
        return npz.read_data(file, path, model)
    blocks, lines = text.blocks(file, path, request.encoding)
    head, blocks = text.peek(blocks)
    if request.label and not head.strip():
        raise ValueError(f"{path} is empty")
    if _ARFF.match(head):
        from . import arff

        return arff.read(blocks, lines, path)
    # One column of numbers, which a table may be, has the shape of LIBSVM's labels alone.
    is_table = request.header is not None or bool(model and not model.headed and ":" not in head)
    if (likeness := libsvm.likeness(head)) < 1 or is_table:
        if "\0" in head[:_BINARY_WITHIN]:
            raise ValueError(
                f"{path} is not text, Parquet or .npz. Save a spreadsheet as CSV, and unpack any "
                "archive but gzip, bzip2 and xz"
            )
        from . import delimited, header

        found = header.find(head, request, model)
        if found.cells and (is_table or found.matches > 0 or likeness < 0.5):
            return delimited.read(blocks, lines, found, path, request, model)
    return libsvm.read(blocks, path, request, model)
