"""What the readers of tables give, and how a column is found by its name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")
_SHOWN = 8


def fold(name: str) -> str:
    """A name without what varies when people type it. `numpy.savetxt` starts a header with #."""
    return _GAPS.sub(" ", unicodedata.normalize("NFKC", name).casefold()).lstrip("# ").strip()


def list_name(feature: str) -> str:
    """The column of lists from which a feature such as `embedding[7]` came."""
    return re.sub(r"\[\d+\]$", "", feature)


def listed(items: Iterable[object]) -> str:
    """The first few and the last, which is often the label."""
    shown = [repr(item[:40]) if isinstance(item, str) else str(item) for item in items]
    if len(shown) > _SHOWN:
        shown[_SHOWN - 2 : -1] = [f"{len(shown) - _SHOWN + 1:,} more"]
    return ", ".join(shown)


@dataclass
class Table:
    """A file's cells.

    Attributes:
        rows: the number of each row, as the user sees it.
        read: gives the values at a position of `names`.
        indexes: the positions at which pandas or R wrote the rows' index.
        nominal: those that the file declares to be categories.
        notes: what the user should be told of how the file was read.
    """

    path: str
    names: list[str]
    rows: np.ndarray
    read: Callable[[int], pa.Array]
    indexes: Sequence[int] = ()
    nominal: Sequence[int] = ()
    separator: str | None = None
    headed: bool = True
    notes: list[str] = field(default_factory=list)

    def leave_out(self, which: np.ndarray, why: str) -> None:
        """The one way in which a row goes unused, so that each is named."""
        if which.any():
            self.notes.append(f"{self.path}: left out, {why}: row {listed(self.rows[which])}")
            read, kept = self.read, pa.array(~which)
            self.rows, self.read = self.rows[~which], lambda at: read(at).filter(kept)

    def place(self, row: int, position: int) -> str:
        return f"row {self.rows[row]}, column {self.names[position][:80]!r}"

    def error(self, row: int, position: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, {self.place(row, position)}: {cause}")

    def lacks(self, what: str, cure: str = "") -> ValueError:
        columns = listed(filter(None, self.names))
        return ValueError(f"{self.path} has no {what}. Its columns are {columns}{cure}")

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[fold(name)].append(position)
        return dict(positions)

    def named(self, name: str, or_number: bool = False) -> list[int]:
        """The columns with the name as it is written, or as it is folded, or else at that place."""
        alike = self._positions.get(fold(name), [])
        if or_number and not alike and name.isdecimal() and 0 < int(name) <= len(self.names):
            return [int(name) - 1]
        return [position for position in alike if self.names[position] == name] or alike

    def find(self, name: str, or_number: bool = False) -> int | None:
        if len(found := self.named(name, or_number)) > 1:
            raise ValueError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. "
                "Rename one"
            )
        return found[0] if found else None

    def chosen(self, lists: Iterable[str], purpose: str) -> list[int]:
        """The columns of a flag such as `--drop id,text`."""
        positions = []
        for given in lists:
            for name in [given] if self.named(given) else given.split(","):
                if not (found := self.named(name, or_number=True)):
                    raise self.lacks(f"column {name!r} {purpose}")
                positions += found
        return positions
