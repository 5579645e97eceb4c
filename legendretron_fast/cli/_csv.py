"""Users' text as a cell of the CSV that the commands write."""

import csv
import io
import re

# Apostrophes are skipped too, so that removing one from such a cell always gives the text back.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def cell(text: str) -> str:
    """Quoted where CSV needs it, and after an apostrophe where a spreadsheet would run it."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    line = io.StringIO()
    csv.writer(line).writerow([text])
    return line.getvalue().removesuffix("\r\n")


def uncell(text: str) -> str:
    """The text of which `cell` made this, once a reader has taken off its quotes."""
    return text.removeprefix("'") if _FORMULA.match(text) else text
