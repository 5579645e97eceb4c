"""Read a data file: LIBSVM text, plain or compressed, or an .npz with `X` and `y`."""

import io
import os
from typing import Any, NamedTuple

import numpy as np

from . import libsvm, limits, npz, text

# A dense batch is faster than a sparse one down to about this density.
_DENSE_FROM, _ALWAYS_DENSE_ENTRIES = 0.05, 2**20


class Data(NamedTuple):
    """Rows and their labels.

    Attributes:
        y: None if the file has no labels.
        first_index: the LIBSVM index of column 0; None for an .npz.
        dropped: values left out because their features lie beyond the model's.
        in_doubt: the file is read from 0 as the training file was, but has no index 0 to show it.
    """

    X: Any
    y: np.ndarray | None
    first_index: int | None = None
    dropped: int = 0
    in_doubt: bool = False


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
    name = str(path)
    with open(path, "rb") as file, limits.naming_memory_errors(f"read {name}"):
        if file.peek(4).startswith(npz.MAGIC):
            return _read_npz(file, name, features)
        lines = libsvm.Lines(text.lines(file, name), name)
        X, y = lines.parse(need_features=features is None)
        first = libsvm.first_index(X, lines, first_index, flag, features, trained_from)
        in_doubt = first_index is None and first == 0 and bool(X.indices.all())
        X = X[:, first:]
        width = X.shape[1] if features is None else features
        values = X.count_nonzero()
        X.resize(X.shape[0], width)
        dropped = values - X.count_nonzero()
        if X.shape[0] * width <= max(_ALWAYS_DENSE_ENTRIES, X.nnz / _DENSE_FROM):
            X = X.toarray()
        return Data(X, y, first, dropped, in_doubt)


def _read_npz(file: io.BufferedReader, path: str, features: int | None) -> Data:
    try:
        arrays, names = npz.read(file, path, ("X", "y"))
    except npz.ObjectsError as error:
        raise ValueError(f"{path} must hold plain numbers or strings: {error}") from error
    except npz.UnreadableError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if "X" not in arrays:
        raise ValueError(
            f"{path} must hold arrays X and y, but holds {names[:20]}. "
            "If it is zipped LIBSVM text, unzip it first"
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
    return Data(X, None if y is None else y.ravel())
