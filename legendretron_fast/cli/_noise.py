"""How `audit` and `train` report the noise that a model found in the labels."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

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


def commonest(confusions: Iterable[tuple[Any, Any, float, int]]) -> list[Pair]:
    """Ranked by rows, since a tiny class has a high rate by chance."""
    ranked = sorted(confusions, key=lambda confusion: -confusion[3])[:_SHOWN]
    return [Pair(_one_line(a), _one_line(b), rows, rate) for a, b, rate, rows in ranked if rows]


def of_model(confusions: Iterable[Any], predicted: list[Any], given: list[Any]) -> list[Pair]:
    """A table's rates as rows, at most those predicted as one class and labelled the other."""
    sizes, pairs, counted = Counter(predicted), Counter(zip(predicted, given, strict=True)), []
    for true, label, rate in confusions:
        rows = min(round(rate * sizes[true]), pairs[true, label])
        counted.append((true, label, rows / max(sizes[true], 1), rows))
    return commonest(counted)


def report(noise_rate: float, pairs: list[Pair], unknown_since: str) -> dict[str, str]:
    if math.isnan(noise_rate):
        return {"noise rate": f"not estimated, as {unknown_since}"}
    lines = [f"{p.rows:>9,} {p.rate:>8.1%}  {p.true} -> {p.given}" for p in pairs]
    table = ["rows, share of the class, true class -> given label", *lines]
    return {
        "noise rate": f"{noise_rate:.1%}, estimated",
        "confusions": "\n".join(table) if pairs else "none",
    }
