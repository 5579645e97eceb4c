"""What every reader of a data file gives, and what a model remembers of its file."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Layout(NamedTuple):
    """How a training file held its rows, so that another file can be read to match it.

    Attributes:
        first_index: the LIBSVM index of column 0.
        label, names: a table's label column, and its name for each feature.
    """

    first_index: int | None = None
    label: str | None = None
    names: Sequence[str] | None = None


def _spellings(label: Any) -> list[str]:
    if isinstance(label, bytes):
        return [label.decode(errors="replace")]
    if isinstance(label, bool):
        return [str(label), str(label).upper(), str(label).lower(), str(int(label))]
    return [str(int(label)), f"{int(label)}.0"] if label % 1 == 0 else [str(label)]


class Data(NamedTuple):
    """Rows and their labels. `first_index`, `label` and `names` are as in `Layout`.

    Attributes:
        y: None if the file has no labels. A table's text is "" where it is blank.
        rows: the number by which the user knows each row.
        notes: what the user should be told of how the file was read.
    """

    X: Any
    y: np.ndarray | None
    rows: np.ndarray
    first_index: int | None = None
    label: str | None = None
    names: Sequence[str] | None = None
    notes: Sequence[str] = ()

    @property
    def layout(self) -> Layout:
        return Layout(self.first_index, self.label, self.names)

    def place(self, row: int) -> str:
        """A row as the user finds it."""
        if self.names is not None:
            return f"row {self.rows[row]}"
        return f"X[{self.rows[row] - 1}]" if self.first_index is None else f"line {self.rows[row]}"

    def labelled(self, classes: np.ndarray) -> "Data":
        """The rows that have a label, with `y` fit to compare with a model's `classes`.

        Where one has text and the other numbers, they are matched as they are written.
        """
        assert self.y is not None
        data = self.take(np.flatnonzero(self.y != "")) if self.y.dtype == object else self
        y: Any = data.y
        if (y.dtype.kind in "OU") == (classes.dtype.kind in "OU"):
            return data
        if y.dtype.kind not in "OU":
            texts, spelled = set(classes.tolist()), map(_spellings, y.tolist())
            y = [next((form for form in forms if form in texts), forms[0]) for forms in spelled]
            return data._replace(y=np.array(y))
        known = {text: label for label in classes.tolist() for text in _spellings(label)}
        unseen = b"" if classes.dtype.kind == "S" else math.inf
        return data._replace(y=np.array([known.get(text, unseen) for text in y], dtype=object))

    def take(self, rows: np.ndarray) -> "Data":
        y = None if self.y is None else self.y[rows]
        return self._replace(X=self.X[rows], y=y, rows=self.rows[rows])
