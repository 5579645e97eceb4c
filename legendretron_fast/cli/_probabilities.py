"""The file of `audit --probabilities`."""

from typing import Any

import numpy as np

from .._files.data import Request
from . import _csv, _datasets


def read(path: str, labels: np.ndarray, request: Request) -> Any:
    """An array, or a DataFrame whose columns are named for the classes."""
    with open(path, "rb") as file:
        is_array = file.peek(6).startswith(np.lib.format.MAGIC_PREFIX)
    if is_array:
        try:  # mapped, so that a header cannot ask for more than the file holds
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged, or holds no plain numbers: {error}") from error

    def table(header: int) -> Any:
        flags = {"decimal": request.decimal, "encoding": request.encoding, "header": header}
        return _datasets.read(path, Request(**flags, unlabelled=True, all_rows=True)).X

    from .._files.numbers import is_number

    if not hasattr(p := table(1), "columns"):
        return p
    # Classes may be named by numbers, so it is the count of rows that shows a header.
    if len(p) + 1 == len(labels) and all(map(is_number, p.columns)) and "." in "".join(p.columns):
        return table(0).to_numpy()
    p = p.rename(columns=_csv.uncell)
    if p.columns[0] == "label" and "label" not in labels.tolist():  # as `predict` writes it
        p = p.iloc[:, 1:]
    return p.to_numpy() if list(p.columns) == list(map(str, range(p.shape[1]))) else p
