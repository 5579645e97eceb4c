"""The file of `audit --probabilities`."""

from typing import Any

import numpy as np

from .._files.data import Request
from . import _csv
from ._scoring import class_indices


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

    plain = Request(decimal=request.decimal, encoding=request.encoding, unlabelled=True)
    try:
        data = files.read(path, plain)
    except ValueError as error:
        if "--skip-rows" not in str(error):
            raise
        raise ValueError(f"{error}. No flag reaches the probabilities: correct that file") from None
    # Classes may be named by numbers, and then only the count of rows shows the header.
    if (
        data.layout.columns
        and not data.layout.headed
        and len(data.rows) > len(labels)
        and _is_whole(data.X.iloc[0])
    ):
        data = files.read(path, plain._replace(header=1))
    if data.layout.columns is None or not data.layout.headed:
        return data.X.toarray() if hasattr(data.X, "toarray") else np.asarray(data.X)
    p = data.X.select_dtypes(float)
    if "label" in p and "label" not in labels.tolist():  # as `predict` writes it
        p = p.drop(columns="label")
    if list(p.columns) == list(map(str, range(p.shape[1]))):
        return p.to_numpy()
    names = np.array([_csv.uncell(name) for name in p.columns], dtype=object)
    found = class_indices(names, classes := np.unique(labels))
    return p.set_axis(np.where(found < 0, names, classes.astype(object)[found.clip(0)]), axis=1)
