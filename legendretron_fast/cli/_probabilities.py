"""The file of `audit --probabilities`."""

from typing import Any

import numpy as np

from .._files.data import Request
from . import _csv


def _is_whole(row: Any) -> bool:
    return row.dtype == float and not (row % 1).any()


def read(path: str, labels: np.ndarray, request: Request) -> Any:
    """An array, or a DataFrame whose columns are named for the classes."""
    from .._files import files

    with open(path, "rb") as file:
        is_array = file.peek(6).startswith(np.lib.format.MAGIC_PREFIX)
    if is_array:
        try:  # mapped, so that a header cannot ask for more than the file holds
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged, or holds no plain numbers: {error}") from error

    plain = Request(decimal=request.decimal, encoding=request.encoding, unlabelled=True, all_rows=True)
    data = files.read(path, plain)
    # Classes may be named by numbers, and then only the count of rows shows the header.
    if data.layout.columns and not data.layout.headed and len(data.rows) > len(labels) and _is_whole(data.X.iloc[0]):
        data = files.read(path, plain._replace(header=1))
    if data.layout.columns is None or not data.layout.headed:
        return data.X.toarray() if hasattr(data.X, "toarray") else np.asarray(data.X)
    p = data.X.rename(columns=_csv.uncell)
    if p.columns[0] == "label" and "label" not in labels.tolist():  # as `predict` writes it
        p = p.iloc[:, 1:]
    return p.to_numpy() if list(p.columns) == list(map(str, range(p.shape[1]))) else p
