"""What the readers of tables give, and how a column is found by its name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")
_ENTRY = re.compile(r"\[\d+\]$")
_SHOWN = 8


class Request(NamedTuple):
    """The columns that are wanted of a table.

    Attributes:
        features: the names of a model's features. None takes every column that is left.
        decimal: "point" or "comma". None leaves it to the numbers to show.
        unlabelled: the label column may be absent, or have blanks.
    """

    label: str | None = None
    drop: Sequence[str] = ()
    features: Sequence[str] | None = None
    decimal: str | None = None
    unlabelled: bool = False

    def names(self) -> list[str]:
        return [*([] if self.label is None else [self.label]), *(self.features or ())]


class Table(NamedTuple):
    """A file's cells.

    Attributes:
        rows: the number of each row, as the user sees it.
        column: the values at a position of `names`.
        indexes: the positions at which pandas or R wrote the rows' index.
        notes: what the user should be told of how the file was read.
    """

    path: str
    names: list[str]
    rows: np.ndarray
    column: Callable[[int], "pa.Array"]
    indexes: Sequence[int] = ()
    separator: str | None = None
    notes: Sequence[str] = ()

    def place(self, row: int, name: str) -> str:
        return f"row {self.rows[row]}, column {name[:80]!r}"

    def error(self, row: int, name: str, cause: str) -> ValueError:
        return ValueError(f"{self.path}, {self.place(row, name)}: {cause}")


def fold(name: str) -> str:
    """A name without what varies when people type it. `numpy.savetxt` starts a header with #."""
    return _GAPS.sub(" ", unicodedata.normalize("NFKC", name).casefold()).lstrip("# ").strip()


def list_name(feature: str) -> str:
    """The column of lists from which a feature such as `embedding[7]` came."""
    return _ENTRY.sub("", feature)


def listed(names: Sequence[str]) -> str:
    """The first few and the last, which is often the label."""
    shown = [repr(name[:40]) for name in names]
    if len(shown) > _SHOWN:
        shown[_SHOWN - 2 : -1] = [f"{len(shown) - _SHOWN + 1:,} more"]
    return ", ".join(shown)


class Finder:
    """Looks for a name as it is written, and then as it is folded."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(table.names):
            self.positions[fold(name)].append(position)

    def find(self, name: str) -> int | None:
        alike = self.positions.get(fold(name), [])
        found = [position for position in alike if self.table.names[position] == name] or alike
        if len(found) > 1:
            raise ValueError(
                f"{self.table.path}: columns {found[0] + 1} and {found[1] + 1} are both named "
                f"{name!r}. Rename one"
            )
        return found[0] if found else None

    def missing(self, what: str) -> ValueError:
        columns = listed([name for name in self.table.names if name])
        return ValueError(f"{self.table.path} has no {what}. Its columns are {columns}")
