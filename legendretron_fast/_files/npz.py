"""The arrays of an .npz archive, whole and within the limits, for data and for models."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

from . import limits
from .data import Data, Layout

MAGIC = b"PK\x03\x04"
_SPREADSHEETS = "xl/workbook.xml", "xl/workbook.bin", "content.xml", "Index/Document.iwa"
_DIRECTORY_ENTRY = b"PK\x01\x02"
_HEADER_BYTES = 2**14  # numpy refuses a longer header, but only after it has read all of it
# zipfile would expand the other methods without any bound.
_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED


class UnreadableError(ValueError):
    """The archive is not whole, or not one that numpy wrote."""


class ObjectsError(UnreadableError):
    """An array holds pickled objects."""


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    length: int

    @property
    def entries(self) -> int:
        """An empty axis does not excuse the others, which a later step may loop over."""
        return math.prod(max(size, 1) for size in self.shape)


@contextmanager
def _unreadable() -> Iterator[None]:
    """zipfile and numpy's header parser report damage in many ways."""
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
        *(ValueError, TypeError, IndexError, OverflowError, SyntaxError, tokenize.TokenError),
    ) as error:
        raise UnreadableError(str(error) or "it ends early") from error


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The directory has no checksum, and damage to it could hide an array."""
    members = {}
    for info in archive.infolist():
        if _DIRECTORY_ENTRY in info.comment + info.extra:
            raise ValueError(f"the entry of {info.filename} runs into the next one")
        if info.compress_type not in _METHODS:
            raise ValueError(
                f"{info.filename} has the zip compression method {info.compress_type}, and only "
                "those of numpy.savez and numpy.savez_compressed are read"
            )
        archive.open(info).close()  # this compares the name with its second copy
        members[info.filename.removesuffix(".npy")] = info
    return members


def _header(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Header:
    with archive.open(info) as member:
        start = io.BytesIO(member.read(_HEADER_BYTES))
    if np.lib.format.read_magic(start) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(start)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(start)
    return _Header(shape, dtype, start.tell())


def read(
    file: BinaryIO, path: str, wanted: Collection[str] | None = None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Those of the `wanted` arrays that are there, all by default, and the name of every member.

    Raises:
        UnreadableError: with the cause alone, for the caller to say what it took the file for.
        ValueError: past a limit.
    """
    if not file.seekable():
        raise ValueError(f"{path} is a pipe, and an .npz archive can only be read from a file")
    with _unreadable():
        archive = zipfile.ZipFile(file)
        members = _members(archive)
        names = [name for name in members if wanted is None or name in wanted]
        headers = {name: _header(archive, members[name]) for name in names}
    for name, header in headers.items():
        if header.dtype.hasobject:
            raise ObjectsError(
                f"{name} holds Python objects, which numpy does not load with allow_pickle=False. "
                f"Save it as numpy.asarray({name}).astype({'float' if name == 'X' else 'str'})"
            )
        limits.check(f"{path}: {name}", header.entries, limits.ENTRIES, "entries")
        # A member's checksum is compared only once its last byte has been read.
        claimed = math.prod(header.shape) * header.dtype.itemsize
        if claimed != (held := members[name].file_size - header.length):
            raise UnreadableError(
                f"{name} has {held:,} bytes, but {header.dtype} {header.shape} takes {claimed:,}"
            )
    total = sum(members[name].file_size for name in names)
    limits.check(path, total, limits.BYTES, "bytes once decompressed")
    # Narrower numbers become float64 when they are used.
    limits.check_memory(path, max(total, 8 * sum(h.entries for h in headers.values())))
    arrays = {}
    with _unreadable():
        for name in names:
            with archive.open(members[name]) as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays, list(members)


def read_data(file: BinaryIO, path: str, model: Layout | None) -> Data:
    try:
        arrays, names = read(file, path, ("X", "y"))
    except ObjectsError as error:
        raise ValueError(f"{path} must hold plain numbers or strings: {error}") from error
    except UnreadableError as error:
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
    if model is not None and X.shape[1] != model.width:
        raise ValueError(f"{path} has {X.shape[1]} features, but the model has {model.width}")
    if not np.isfinite(X).all():
        row, column = np.unravel_index(np.isfinite(X).argmin(), X.shape)
        raise ValueError(f"{path}: X[{row}, {column}] is {X[row, column]}, and must be finite")
    if y is not None and y.dtype.kind in "cV":
        raise ValueError(f"{path}: y must be whole numbers or strings; got {y.dtype}")
    return Data(X, None if y is None else y.ravel(), 1 + np.arange(len(X)), Layout(X.shape[1]))
