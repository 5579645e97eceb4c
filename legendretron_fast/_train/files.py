"""Read a data file of any kind: CSV, Parquet, LIBSVM text, or an .npz with `X` and `y`.

Only a table imports pyarrow, so the other kinds can be read without it.
"""

import io
import os
from collections.abc import Iterator

import numpy as np

from . import libsvm, limits, npz, text
from .data import Data, Layout
from .tables.table import Request, Table

# A dense batch is faster than a sparse one down to about this density.
_DENSE_FROM, _ALWAYS_DENSE_ENTRIES = 0.05, 2**20
_SPREADSHEETS = "xl/workbook.xml", "xl/workbook.bin", "content.xml", "Index/Document.iwa"
_BINARY_WITHIN = 64  # characters. A NUL further on is more likely damage, for a reader to place.
_NO_LAYOUT, _NO_REQUEST = Layout(), Request()


def read(
    path: str | os.PathLike[str],
    *,
    request: Request = _NO_REQUEST,
    encoding: str | None = None,
    first_index: int | None = None,
    flag: str = "--first-index",
    features: int | None = None,
    trained: Layout = _NO_LAYOUT,
) -> Data:
    """Read a file, whose contents tell its kind.

    Args:
        request: the columns to take, if it is a table.
        encoding: of text that is not Unicode.
        first_index, flag: what the user says that LIBSVM's indices start at, and how to say it.
        features, trained: the width and layout of a model's training file, to fit these rows to
            that model.
    """
    name = str(path)
    request = request._replace(features=trained.names)
    with open(path, "rb") as file, limits.naming_memory_errors(f"read {name}"):
        start = file.peek(8)
        if _is_parquet(start):
            from .tables import parquet

            return _from_table(parquet.read(file, name), request, features)
        if start.startswith(npz.MAGIC):
            kind, data = "an .npz archive", _read_npz(file, name, features)
        else:
            head, blocks = text.peek(text.blocks(file, name, encoding))
            if table := _read_csv(head, blocks, name, request.names()):
                return _from_table(table, request, features)
            kind = "LIBSVM text"
            data = _read_libsvm(blocks, name, first_index, flag, features, trained)
    if features is None and (request.label is not None or request.drop or request.decimal):
        raise ValueError(f"{name} is {kind}, and --label, --drop and --decimal are for tables")
    if trained.label is not None:
        note = f"{name} names no columns, so its features are taken in the training table's order"
        return data._replace(notes=[*data.notes, note])
    return data


def _is_parquet(start: bytes) -> bool:
    """A CSV file's first column may be named PAR1 too, but a page's header is not printable."""
    return start.startswith(b"PAR1") and start[4:5] < b" " and start[4:5] not in b"\t\r\n"


def _read_csv(head: str, blocks: Iterator[str], path: str, wanted: list[str]) -> Table | None:
    """None if the text is better taken for LIBSVM's, whose reader then says what is wrong."""
    if wanted and not head:
        raise ValueError(f"{path} is empty")
    if (likeness := libsvm.likeness(head)) == 1:
        return None
    if "\0" in head[:_BINARY_WITHIN]:
        raise ValueError(
            f"{path} is not text, Parquet or .npz. Save a spreadsheet as CSV, and unpack any "
            "archive but gzip, bzip2 and xz"
        )
    from .tables import delimited

    header = delimited.find_header(head, wanted)
    if header and (header.matches or (likeness < 0.5 and len(header.names) > 1)):
        return delimited.read(head, blocks, header, path)
    if wanted and likeness < 0.5:
        raise ValueError(
            f"{path} has no header that names {wanted[0]!r} among columns separated by commas, "
            "semicolons, tabs or |"
        )
    return None


def _from_table(table: Table, request: Request, features: int | None) -> Data:
    from .tables import columns

    data = columns.select(table, request)
    if features is None or request.features is not None:
        return data
    if data.X.shape[1] != features:
        raise ValueError(
            f"{table.path} has {data.X.shape[1]:,} features, but the model has {features:,}, and "
            "no names to find them by. Name the other columns with --label and --drop"
        )
    note = f"the model names no features, so the columns of {table.path} are taken in their order"
    return data._replace(notes=[*data.notes, note])


def _read_libsvm(
    blocks: Iterator[str],
    path: str,
    given: int | None,
    flag: str,
    features: int | None,
    trained: Layout,
) -> Data:
    lines = libsvm.Lines(text.lines(blocks), path)
    X, y = lines.parse(need_features=features is None)
    first = libsvm.first_index(X, lines, given, flag, features, trained.first_index)
    in_doubt = given is None and bool(X.indices.all())  # only an index 0 shows where a file starts
    notes = []
    X = X[:, first:]
    width = X.shape[1] if features is None else features
    values = X.count_nonzero()
    X.resize(X.shape[0], width)
    if dropped := values - X.count_nonzero():
        doubt = f". It has no index 0, yet is read from 0: if it counts from 1, give {flag} 1"
        notes.append(
            f"{path} has {dropped:,} values in features beyond the {width:,} of the training file; "
            f"they are ignored{doubt if in_doubt and first == 0 else ''}"
        )
    if X.shape[0] * width <= max(_ALWAYS_DENSE_ENTRIES, X.nnz / _DENSE_FROM):
        X = X.toarray()
    return Data(X, y, np.asarray(lines.numbers), first, notes=notes)


def _read_npz(file: io.BufferedReader, path: str, features: int | None) -> Data:
    try:
        arrays, names = npz.read(file, path, ("X", "y"))
    except npz.ObjectsError as error:
        raise ValueError(f"{path} must hold plain numbers or strings: {error}") from error
    except npz.UnreadableError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if any(name in names for name in _SPREADSHEETS):
        raise ValueError(
            f"{path} is a spreadsheet's workbook. Save the sheet as CSV, and give that"
        )
    if "X" not in arrays:
        raise ValueError(
            f"{path} must hold arrays X and y, but holds {names[:20]}. "
            "If it is a zipped table or LIBSVM text, unzip it first"
        )
    X, y = arrays["X"], arrays.get("y")
    if X.ndim != 2 or not X.size or X.dtype.kind not in "biuf":
        raise ValueError(f"{path}: X must be numbers, rows × features; got {X.dtype} {X.shape}")
    if y is not None and y.shape not in (X.shape[:1], (len(X), 1)):
        raise ValueError(f"{path}: y must have shape ({len(X)},), as X has; got {y.shape}")
    if features is not None and X.shape[1] != features:
        raise ValueError(f"{path} has {X.shape[1]} features, but the model has {features}")
    if not np.isfinite(X).all():
        row, column = np.unravel_index(np.isfinite(X).argmin(), X.shape)
        raise ValueError(f"{path}: X[{row}, {column}] is {X[row, column]}, and must be finite")
    if y is not None and y.dtype.kind in "cV":
        raise ValueError(f"{path}: y must be whole numbers or strings; got {y.dtype}")
    return Data(X, None if y is None else y.ravel(), 1 + np.arange(len(X)))
