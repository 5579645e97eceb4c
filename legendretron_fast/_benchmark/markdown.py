"""Markdown tables, whole or a row at a time, for the scripts in bench/."""

from collections.abc import Iterable, Sequence


def row(*cells: str) -> str:
    """Each cell stays in its place, whatever line breaks and bars it holds."""
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join(row(*cells) for cells in [header, ["---"] * len(header), *rows])
