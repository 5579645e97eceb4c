"""Parquet: its size is checked by its footer, and only the wanted columns are read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .. import limits
from .table import Table


@contextmanager
def _damage(path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or cut short: {cause}") from error


def _check_size(footer: pq.FileMetaData, path: str) -> None:
    limits.check(path, footer.num_columns, limits.COLUMNS, "columns")
    limits.check(path, footer.num_rows, limits.LINES, "rows")
    with _damage(path):
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        cells = sum(
            group.column(i).num_values for group in groups for i in range(group.num_columns)
        )
    limits.check(path, cells, limits.ENTRIES, "cells")
    size = sum(group.total_byte_size for group in groups)
    limits.check(path, size, limits.BYTES, "bytes once decompressed")
    limits.check_memory(path, 16 * cells)  # as columns, and then as one matrix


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

    def column_at(position: int) -> pa.Array:
        with _damage(path):
            values = source.read([names[position]], use_threads=False)[names[position]]
            if len(values) != footer.num_rows:
                raise ValueError(f"{names[position]!r} has {len(values)} of {footer.num_rows} rows")
            return values.combine_chunks()

    positions = [position for position, name in enumerate(names) if name in index]
    return Table(path, names, 1 + np.arange(footer.num_rows), column_at, positions)
