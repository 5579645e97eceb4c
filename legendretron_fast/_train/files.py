"""Read a data file: LIBSVM text, plain or compressed, or an .npz with `X` and `y`."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_DAMAGED = (EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, OSError)
_MAX_INDEX = 2**31 - 2
# Word processors and web pages put these in place of a minus sign, or leave them unseen.
_TYPOGRAPHY = {0x2212: "-", 0x2013: "-", 0xFEFF: None, 0x200B: None}

# A dense batch is faster than a sparse one down to about this density.
_DENSE_FROM, _ALWAYS_DENSE_ENTRIES = 0.05, 2**20


class Data(NamedTuple):
    """Rows and their labels.

    Attributes:
        y: None if the file has no labels.
        first_index: the LIBSVM index of column 0; None for an .npz.
        dropped: values left out because their features lie beyond the model's.
    """

    X: Any
    y: np.ndarray | None
    first_index: int | None = None
    dropped: int = 0


def read(
    path: str | os.PathLike[str],
    *,
    first_index: int | None = None,
    flag: str = "--first-index",
    features: int | None = None,
    trained_from: int | None = None,
) -> Data:
    """Read a file of either kind, which its first bytes tell apart.

    Args:
        first_index, flag: what the user says that the file's indices start at, and how to say it.
        features, trained_from: the width and first index of a model's training file, to fit these
            rows to that model.
    """
    with open(path, "rb") as file:
        try:
            if file.peek(4).startswith(b"PK\x03\x04"):
                return _read_npz(file, str(path), features)
            lines = _Lines(_as_text(file), str(path))
            X, y = lines.parse()
        except _DAMAGED as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
    first = _first_index(X, lines, first_index, flag, features, trained_from)
    X = X[:, first:]
    width = X.shape[1] if features is None else features
    values = X.count_nonzero()
    X.resize(X.shape[0], width)
    dropped = values - X.count_nonzero()
    if X.shape[0] * width <= max(_ALWAYS_DENSE_ENTRIES, X.nnz / _DENSE_FROM):
        X = X.toarray()
    return Data(X, y, first, dropped)


def _read_npz(file: io.BufferedReader, path: str, features: int | None) -> Data:
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if "X" not in archive:
            raise ValueError(
                f"{path} must hold arrays X and y, but holds {archive.files}. "
                "If it is zipped LIBSVM text, unzip it first"
            )
        try:
            X, y = archive["X"], archive.get("y")
        except ValueError as error:
            raise ValueError(f"{path} must hold plain numbers or strings: {error}") from error
    if X.ndim != 2 or not X.size or X.dtype.kind not in "biuf":
        raise ValueError(f"{path}: X must be numbers, rows × features; got {X.dtype} {X.shape}")
    if y is not None and y.shape not in (X.shape[:1], (len(X), 1)):
        raise ValueError(f"{path}: y must have shape ({len(X)},), as X has; got {y.shape}")
    if features is not None and X.shape[1] != features:
        raise ValueError(f"{path} has {X.shape[1]} features, but the model has {features}")
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        raise ValueError(f"{path}: X[{row}, {column}] is {X[row, column]}, and must be finite")
    return Data(X, None if y is None else y.ravel())


def _as_text(file: Any) -> io.TextIOWrapper:
    for magic, module in _DECOMPRESSORS.items():
        if file.peek(len(magic)).startswith(magic):
            file = module.open(file)
            break
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8", errors="replace")


class _Lines:
    """Feeds tidy lines to scikit-learn's parser, and knows which line each row came from."""

    def __init__(self, text: io.TextIOWrapper, path: str) -> None:
        self.text, self.path = text, path
        self.numbers: list[int] = []
        self.labelled: list[bool] = []
        self.tokens: list[str] = []

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self.text, 1):
            line = line if line.isascii() else line.translate(_TYPOGRAPHY)
            self.tokens = line.partition("#")[0].split()
            if self.tokens:
                self.numbers.append(number)
                self.labelled.append(":" not in self.tokens[0])
                yield " ".join(self.tokens if self.labelled[-1] else ["0", *self.tokens]).encode()

    def read(self) -> bytes:
        """scikit-learn knows an open file by this method, though it only iterates."""
        return b"\n".join(self)

    def error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.numbers[row]}: {cause}")

    def error_at(self, X: sparse.csr_array, entry: int, cause: str) -> ValueError:
        return self.error(int(np.searchsorted(X.indptr, entry, side="right")) - 1, cause)

    def parse(self) -> tuple[sparse.csr_array, np.ndarray | None]:
        """The rows, with the file's own indices as columns, and the labels."""
        try:
            X, y = load_svmlight_file(self, zero_based=True)
        except (ValueError, OverflowError) as error:
            raise self.error(-1, _diagnose(self.tokens) or str(error)) from None
        X = sparse.csr_array(X)
        if not X.nnz:
            raise ValueError(f"{self.path} has no rows like 'label index:value index:value ...'")
        for entry in np.flatnonzero(~np.isfinite(X.data))[:1]:
            cause = f"feature {X.indices[entry]} is {X.data[entry]}, and must be finite"
            raise self.error_at(X, entry, cause)
        if not any(self.labelled):
            return X, None
        if not all(self.labelled):
            raise self.error(self.labelled.index(False), "it has no label, but other lines do")
        for row in np.flatnonzero((y != np.round(y)) | (np.abs(y) >= 2**53))[:1]:
            raise self.error(row, f"the label {y[row]} must be a whole number below 2**53")
        return X, y.astype(np.int64)


def _is_number(text: str) -> bool:
    try:
        float(text.encode())
    except ValueError:
        return False
    return True


def _diagnose(tokens: list[str]) -> str | None:
    """What is wrong with a line that the parser refused."""
    if ":" not in tokens[0]:
        label, *tokens = tokens
        if not _is_number(label):
            return f"the label {label[:40]!r} is not a number; a row is 'label index:value ...'"
    previous = -1
    for token in tokens[bool(tokens) and tokens[0].startswith("qid:") :]:
        index, colon, value = token.partition(":")
        if not (colon and index.isdecimal() and int(index[:11]) <= _MAX_INDEX):
            return f"{token[:40]!r} is not index:value with an index from 0 to {_MAX_INDEX:,}"
        if not _is_number(value):
            return f"the value in {token[:40]!r} is not a number such as -1.5 or 2e-3"
        if int(index) <= previous:
            return f"index {index} follows index {previous}, but indices must rise along a line"
        previous = int(index)
    return None


def _first_index(
    X: sparse.csr_array,
    lines: _Lines,
    given: int | None,
    flag: str,
    features: int | None,
    trained_from: int | None,
) -> int:
    """Where the file's indices start. A file that seems shifted against the model's is refused."""
    lowest, highest = int(X.indices.argmin()), int(X.indices.argmax())
    has_zero = X.indices[lowest] == 0
    if given is not None:
        if given == 1 and has_zero:
            raise lines.error_at(X, lowest, f"it has index 0, but {flag} is 1")
        return given
    if trained_from is None:
        return 0 if has_zero else 1
    if trained_from == 1 and has_zero:
        raise lines.error_at(
            X,
            lowest,
            "it has index 0, but the training file counted features from 1. If this file counts "
            f"from 0, give {flag} 0; if both do, train with --first-index 0",
        )
    if trained_from == 0 and not has_zero and X.indices[highest] == features:
        raise lines.error_at(
            X,
            highest,
            f"this file has index {features} and no index 0, but the training file counted its "
            f"{features} features from 0. Say where this one starts with {flag} 0 or 1",
        )
    return trained_from
