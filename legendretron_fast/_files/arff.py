"""Weka's ARFF, dense or sparse. A row's number is its line."""

import re
from collections.abc import Iterable

from . import text
from .delimited import Cells
from .table import Table

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_CELL = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*)\s*,")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def _value(cell: str) -> str:
    if not re.fullmatch(_QUOTED, cell := cell.strip()):
        return "" if cell == "?" else cell
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), cell[1:-1])


def _sparse(line: str, zeros: list[str], place: str) -> list[str]:
    values = zeros.copy()
    for entry in filter(None, _CELL.findall(line[1:-1] + ",")):
        index, *value = entry.split(maxsplit=1)
        if not (value and index.isdecimal() and int(index) < len(values)):
            raise ValueError(f"{place}: {entry[:40]!r} is not an attribute's index and a value")
        values[int(index)] = _value(value[0])
    return values


def read(blocks: Iterable[str], count: int, path: str) -> Table:
    numbered = ((n, line.strip()) for n, line in enumerate(text.lines(blocks), 1))
    lines = ((n, line) for n, line in numbered if line and not line.startswith("%"))
    names: list[str] = []
    zeros, nominal, number = [], [], 0
    for number, line in lines:
        if line.lower().startswith("@data"):
            break
        if (found := _ATTRIBUTE.fullmatch(line)) and not found[2].lower().startswith("relational"):
            if is_nominal := found[2].startswith("{"):
                nominal.append(len(names))
            names.append(_value(found[1]))
            # A sparse row leaves out each 0, and each nominal attribute's first value.
            zeros.append(
                _value(_CELL.findall(found[2].strip("{}") + ",")[0]) if is_nominal else "0"
            )
        elif not line.lower().startswith("@relation"):
            raise ValueError(
                f"{path}, line {number}: {line[:40]!r} is not ARFF's @data, or an @attribute that "
                "is numeric, nominal, a string or a date"
            )
    cells = Cells(path, len(names), count - number)
    for number, line in lines:
        if line[0] + line[-1] == "{}":
            values = _sparse(line, zeros, f"{path}, line {number}")
        else:
            values = list(
                map(_value, _CELL.findall((line if "," in line else line.replace("\t", ",")) + ","))
            )
        if len(values) != len(names):
            raise ValueError(
                f"{path}, line {number}: it has {len(values)} values for ARFF's {len(names)} "
                "attributes. A row's weight is not read"
            )
        cells.add(number, values)
    table = cells.table(names)
    table.nominal, table.separator = nominal, ","
    return table
