"""Parquet, of which only the wanted columns are read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import limits
from .table import Table

LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_BATCH_ROWS = 8192


@contextmanager
def _damage(path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or cut short: {cause}") from error


def _check_cells(cells: int, path: str) -> None:
    limits.check(path, cells, limits.ENTRIES, "cells")
    limits.check_memory(path, 16 * cells)  # as columns, and then as one matrix


def _check_size(footer: pq.FileMetaData, path: str) -> None:
    """A column's own metadata would count its lists' entries, but if damaged it aborts Python."""
    limits.check(path, footer.num_columns, limits.COLUMNS, "columns")
    limits.check(path, footer.num_rows, limits.LINES, "rows")
    _check_cells(footer.num_rows * footer.num_columns, path)
    with _damage(path):
        size = sum(footer.row_group(i).total_byte_size for i in range(footer.num_row_groups))
    limits.check(path, size, limits.BYTES, "bytes once decompressed")


def _pieces(source: pq.ParquetFile, name: str, path: str) -> Iterator[pa.Array]:
    with _damage(path):
        for batch in source.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
            values = batch[name]
            if isinstance(values.type, pa.UuidType):
                values = pa.array([uuid and str(uuid) for uuid in values.to_pylist()], pa.string())
            # A tensor of a fixed shape is stored as a list of its entries.
            yield values.storage if isinstance(values, pa.ExtensionArray) else values


def read(file: io.BufferedReader, path: str) -> Table:
    if not file.seekable():
        raise ValueError(f"{path} is a pipe, and Parquet can only be read from a file")
    with _damage(path):
        footer = pq.read_metadata(file)
        schema = footer.schema.to_arrow_schema()
        # Text stays a dictionary, or a long label would be copied into each of its rows.
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        source = pq.ParquetFile(
            file,
            metadata=footer,
            read_dictionary=texts,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        index = (schema.pandas_metadata or {}).get("index_columns", ())
    _check_size(footer, path)
    names = schema.names

    entries: dict[int, int] = {}

    def column_at(position: int) -> pa.Array:
        pieces, name, entries[position] = [], names[position], 0
        for piece in _pieces(source, name, path):
            pieces.append(piece)
            if isinstance(piece.type, LISTS):
                entries[position] += len(piece.values)
                _check_cells(sum(entries.values()), path)
        with _damage(path):
            values = pa.chunked_array(pieces, None if pieces else pa.null())
            if len(values) != footer.num_rows:
                raise ValueError(f"{name!r} has {len(values)} of {footer.num_rows} rows")
            values.validate(full=True)  # text that is not UTF-8
            return values.combine_chunks()

    positions = [position for position, name in enumerate(names) if name in index]
    return Table(path, names, 1 + np.arange(footer.num_rows), column_at, positions)
