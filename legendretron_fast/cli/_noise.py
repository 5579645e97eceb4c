"""How `audit` and `train` report the noise that a model found in the labels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_SHOWN = 10


class Pair(NamedTuple):
    """`rows` rows of the class `true`, which is `rate` of them, have the label `given`."""

    true: str
    given: str
    rows: int
    rate: float


def _one_line(label: object) -> str:
    text = str(label)
    return text if text.isprintable() else repr(text)


def commonest(
    confusions: Iterable[tuple[int, int, float]], classes: np.ndarray, suggested: np.ndarray
) -> list[Pair]:
    """Ranked by rows, since a tiny class has a high rate by chance. Classes are indices."""
    sizes = np.bincount(suggested, minlength=len(classes))
    counted = [(rate * sizes[true], true, given, rate) for true, given, rate in confusions]
    return [
        Pair(_one_line(classes[true]), _one_line(classes[given]), round(rows), rate)
        for rows, true, given, rate in sorted(counted, key=lambda pair: -pair[0])[:_SHOWN]
        if round(rows)
    ]


def report(noise_rate: float, pairs: list[Pair]) -> dict[str, str]:
    lines = [f"{p.rows:>9,} {p.rate:>8.1%}  {p.true} -> {p.given}" for p in pairs]
    table = ["rows, share of the class, true class -> given label", *lines]
    return {
        "noise rate": f"{noise_rate:.1%}, estimated",
        "confusions": "\n".join(table) if pairs else "none",
    }
