"""Choose a table's columns: all that are left for training, or those that a model names."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from .. import limits
from ..data import Data
from . import labels, numbers
from .table import Finder, Request, Table, fold, list_name, listed

_ID = re.compile(r"(.* )?(id|idx|index)|row( number)?|level 0")
_COUNTER_FROM = 20  # rows; fewer may rise one by one by chance


def _label(finder: Finder, request: Request) -> int | None:
    position = None if request.label is None else finder.find(request.label)
    if position is None and not request.unlabelled:
        if request.label is None:
            raise ValueError(
                f"{finder.table.path} is a table: name its label column with --label. Its columns "
                f"are {listed([name for name in finder.table.names if name])}"
            )
        raise finder.missing(f"column {request.label!r} for the labels")
    return position


def _dropped(finder: Finder, drop: Sequence[str]) -> set[int]:
    positions: set[int] = set()
    for given in drop:
        for name in [given] if fold(given) in finder.positions else given.split(","):
            alike = finder.positions.get(fold(name))
            if not alike:
                raise finder.missing(f"column {name!r} to drop")
            positions.update([at for at in alike if finder.table.names[at] == name] or alike)
    return positions


def _first_value(table: Table, position: int) -> int:
    """The first row that is not blank, or -1."""
    return pc.index(pc.not_equal(table.column(position).cast("string"), ""), True).as_py()


def _remaining(finder: Finder, taken: set[int], notes: list[str]) -> list[int]:
    table, positions = finder.table, []
    for position, name in enumerate(table.names):
        if position in taken:
            continue
        if position in table.indexes:
            shown = repr(name) if name else position + 1
            if _first_value(table, position) >= 0:
                notes.append(f"column {shown} of {table.path} is the rows' index, and is left out")
        elif name:
            finder.find(name)  # the model could not tell two of one name apart
            positions.append(position)
        elif (row := _first_value(table, position)) >= 0:
            raise ValueError(
                f"{table.path}, row {table.rows[row]}: column {position + 1} has a value but no "
                "name. Name it, or leave it out with --drop ''"
            )
    if not positions:
        raise finder.missing("column left for the features")
    return positions


def _named(finder: Finder, features: Sequence[str], label: int | None) -> dict[int, str]:
    """The position of each column that a model needs, and the model's name for it."""
    needed = dict.fromkeys(f if finder.find(f) is not None else list_name(f) for f in features)
    owners: dict[int, str] = {}
    for name in needed:
        at = finder.find(name)
        # If the model has x and X, a file with one of them must not supply both.
        if at is not None and at != label and (at not in owners or name == finder.table.names[at]):
            owners[at] = name
    found = set(owners.values())
    if missing := [name for name in needed if name not in found]:
        raise finder.missing(f"column {listed(missing)}, which the model needs")
    return owners


def _looks_like_an_id(name: str, values: np.ndarray) -> bool:
    if values.ndim > 1:
        return False
    counts = len(values) >= _COUNTER_FROM and bool((np.diff(values) == 1).all())
    return counts or bool(_ID.fullmatch(fold(name)) and len(np.unique(values)) == len(values))


def select(table: Table, request: Request) -> Data:
    finder, path = Finder(table), table.path
    notes = list(table.notes)
    label = _label(finder, request)
    if request.features is None:
        taken = _dropped(finder, request.drop)
        if label in taken:
            raise ValueError(f"--label and --drop both name the column {request.label!r}")
        taken |= set() if label is None else {label}
        chosen = {at: table.names[at] for at in _remaining(finder, taken, notes)}
    else:
        chosen = _named(finder, request.features, label)
    if not len(table.rows):
        raise ValueError(f"{path} has a header but no rows")

    training = request.features is None
    decimal = (
        numbers.Decimal(request.decimal) if request.decimal else numbers.find_decimal(table, chosen)
    )
    parts, names = [], []
    for position, name in chosen.items():
        part = numbers.features(table, position, decimal, droppable=training)
        parts.append(part.reshape(len(part), -1))
        names += [name] if part.ndim == 1 else [f"{name}[{i}]" for i in range(part.shape[1])]
        if training and _looks_like_an_id(name, part):
            notes.append(
                f"column {name!r} of {path} looks like an id, but is used as a feature. To leave "
                f"it out, give --drop {name!r}"
            )
    limits.check(path, len(names), limits.INDEX, "features")
    X = np.ascontiguousarray(np.concatenate([part.T for part in parts]).T)
    if request.features is not None and names != list(request.features):
        X, names = X[:, _order(names, request.features, path)], list(request.features)
    elif len(set(names)) < len(names):
        raise ValueError(f"{path} has a column named as an entry of one of its lists. Rename it")

    if label is None:
        return Data(X, None, table.rows, names=names, notes=notes)
    y = labels.read(table, label, request.unlabelled)
    if training and (pair := labels.lookalikes(y)):
        notes.append(f"{path} has the labels {pair[0]!a} and {pair[1]!a}, which are two classes")
    return Data(X, y, table.rows, label=table.names[label], names=names, notes=notes)


def _order(names: list[str], features: Sequence[str], path: str) -> list[int]:
    """Where each of the model's features is among `names`, which must be the same ones."""
    for odd in sorted(set(names) ^ set(features))[:1]:
        column = list_name(odd)
        found, needed = (sum(list_name(n) == column for n in side) for side in (names, features))
        raise ValueError(
            f"{path}: column {column!r} has {found} values in a row, but the model has {needed}"
        )
    position = {name: at for at, name in enumerate(names)}
    return [position[name] for name in features]
