"""Over generated tables and their variants, every row is used, or named, or the file is refused."""

import csv
import io
import random
import re

import pytest

from legendretron_fast._files import files
from legendretron_fast._files.data import Layout, Request

TEXTS = ["ok", "a, b", "x;y", 'say "hi"', "two\nlines", "# tag", "Total cost", "猫", "", "a|b"]
NAMES = ["serial", "size", "note", "label"]


def line(cells, separator, quoting=csv.QUOTE_MINIMAL):
    csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
    return out.getvalue().removesuffix("\r\n")


def generated(rng):
    """The lines of a sound file, each with its row's cells or None, and how to write one more."""
    separator, quoting = rng.choice(",;\t|"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    order = rng.sample(NAMES, 4)

    def write(row, quoting=quoting):
        cells = [str(row[name]) for name in order]
        return separator.join(cells) if quoting is None else line(cells, separator, quoting)

    lines = [(write(dict(zip(NAMES, NAMES, strict=True))), None)]
    for serial in range(1000, 1000 + rng.choice([6, 30, 130])):
        size, label = rng.choice([rng.randrange(9), 2.5, "", "NA"]), "ab"[serial % 2]
        row = {"serial": serial, "size": size, "note": rng.choice(TEXTS), "label": label}
        lines.append((write(row), row))
    for extra in rng.sample(["", " ", separator * 3, "# a comment"], rng.randrange(3)):
        lines.insert(rng.randrange(1, len(lines) + 1), (extra, None))
    return [("Survey", None)] * rng.randrange(2) + lines, write, separator


def damage(lines, write, separator, rng):
    first, second = sorted(rng.sample([at for at, (_, row) in enumerate(lines) if row], 2))
    (text, row), kind = lines[second], rng.randrange(6)
    if kind == 0:
        lines[second] = text + separator + "more", row
    elif kind == 1:
        lines[second] = write(row | {"note": "x"}, None).rpartition(separator)[0], row
    elif kind in (2, 3):  # a stray quote, which a later one may close
        for at, note in [(first, '"oh no'), (second, '24"')][: kind - 1]:
            lines[at] = write(lines[at][1] | {"note": note}, None), lines[at][1]
    elif kind == 4:
        lines.insert(second, (write(dict(zip(NAMES, NAMES, strict=True))), None))
    else:
        lines.append((write({"serial": "", "size": 99, "note": "", "label": "Total"}), None))


@pytest.mark.parametrize("for_model", [False, True], ids=["train", "predict"])
@pytest.mark.parametrize("damaged", [False, True], ids=["sound", "damaged"])
def test_every_row_is_used_or_named_or_the_file_is_refused(tmp_path, for_model, damaged):
    kinds = {"serial": "number", "size": "number", "note": "category"}
    model, path = Layout(3, kinds=kinds, gaps=True) if for_model else None, tmp_path / "rows"
    for seed in range(80):
        lines, write, separator = generated(rng := random.Random(seed))
        if damaged:
            damage(lines, write, separator, rng)
        ending, encoding = rng.choice(["\n", "\r\n"]), rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        path.write_bytes("".join(text + ending for text, _ in lines).encode(encoding))
        try:
            data = files.read(path, Request("label", unlabelled=for_model), model)
        except ValueError as error:
            assert damaged and re.search(r"rows, row \d+.*--", str(error)), seed
            continue
        used = dict(zip(data.rows.tolist(), data.X["serial"], strict=True))
        notes = " ".join(note.rpartition(": row")[2] for note in data.notes if "left out" in note)
        named = set(map(int, re.findall(r"\d+", notes)))
        for number, (text, row) in enumerate(lines, 1):
            if row:
                assert used.pop(number) == row["serial"], seed
            elif text == separator * 3 and for_model and number in used:
                del used[number]  # a row of missing values keeps its line
            else:
                assert number in named or not text.strip() or "serial" in text, seed
        assert not used, seed
