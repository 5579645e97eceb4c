"""LIBSVM text: its rows, what is wrong with a line, and where its indices start."""

import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from . import limits

# Word processors and web pages put these in place of a minus sign, or leave them unseen.
_TYPOGRAPHY = {0x2212: "-", 0x2013: "-", 0xFEFF: None, 0x200B: None}
_ALONE = re.compile(r"([^,;|]*:[^,;|]*|[-+\d.eE]+)$")  # a line of one value, or of one label


def _tokens(line: str) -> list[str]:
    return (line if line.isascii() else line.translate(_TYPOGRAPHY)).partition("#")[0].split()


def likeness(head: str) -> float:
    """The share of a file's first lines that have the shape of LIBSVM's. Comments do not count."""
    alike = [
        all(":" in token for token in tokens[1:]) if tokens[1:] else bool(_ALONE.match(tokens[0]))
        for tokens in map(_tokens, head.split("\n"))
        if tokens
    ]
    return sum(alike) / len(alike) if alike else 1.0


class Lines:
    """Feeds tidy lines to scikit-learn's parser, and knows which line each row came from."""

    def __init__(self, text: Iterable[str], path: str) -> None:
        self.text, self.path = text, path
        self.numbers = array("q")
        self.labelled = bytearray()
        self.tokens: list[str] = []

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self.text, 1):
            self.tokens = _tokens(line)
            if self.tokens:
                self.numbers.append(number)
                self.labelled.append(":" not in self.tokens[0])
                yield " ".join(self.tokens if self.labelled[-1] else ["0", *self.tokens]).encode()
                self.tokens = []  # so that an error of the text's is not taken for this line's

    def read(self) -> bytes:
        """scikit-learn knows an open file by this method, though it only iterates."""
        return b"\n".join(self)

    def error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.numbers[row]}: {cause}")

    def error_at(self, X: sparse.csr_array, entry: int, cause: str) -> ValueError:
        return self.error(int(np.searchsorted(X.indptr, entry, side="right")) - 1, cause)

    def parse(self, need_features: bool) -> tuple[sparse.csr_array, np.ndarray | None]:
        """The rows, with the file's own indices as columns, and the labels.

        A label alone is a row of zeros. With `need_features`, not every row may be one.
        """
        try:
            X, y = load_svmlight_file(self, zero_based=True)
        except (ValueError, OverflowError) as error:
            if not self.tokens:
                raise
            raise self.error(-1, _diagnose(self.tokens) or str(error)) from None
        X = sparse.csr_array(X)
        if not (X.nnz if need_features else X.shape[0]):
            raise ValueError(f"{self.path} has no rows like 'label index:value index:value ...'")
        for entry in np.flatnonzero(X.indices > limits.INDEX)[:1]:
            cause = f"the feature index {X.indices[entry]} is above the limit of {limits.INDEX:,}"
            raise self.error_at(X, entry, cause)
        for entry in np.flatnonzero(~np.isfinite(X.data))[:1]:
            cause = f"feature {X.indices[entry]} is {X.data[entry]}, and must be finite"
            raise self.error_at(X, entry, cause)
        if not any(self.labelled):
            return X, None
        if not all(self.labelled):
            raise self.error(self.labelled.index(False), "it has no label, but other lines do")
        for row in np.flatnonzero((y != np.round(y)) | (np.abs(y) >= 2**53))[:1]:
            raise self.error(row, f"the label {y[row]} must be a whole number below 2**53")
        return X, y.astype(np.int64)


def _is_number(text: str) -> bool:
    try:
        float(text.encode())
    except ValueError:
        return False
    return True


def _diagnose(tokens: list[str]) -> str | None:
    """What is wrong with a line that the parser refused."""
    if ":" not in tokens[0]:
        label, *tokens = tokens
        if not _is_number(label):
            return f"the label {label[:40]!r} is not a number; a row is 'label index:value ...'"
    previous = -1
    for token in tokens[bool(tokens) and tokens[0].startswith("qid:") :]:
        index, colon, value = token.partition(":")
        if not (colon and index.isdecimal() and len(index) < 40 and int(index) <= limits.INDEX):
            return f"{token[:40]!r} is not index:value with an index from 0 to {limits.INDEX:,}"
        if not _is_number(value):
            return f"the value in {token[:40]!r} is not a number such as -1.5 or 2e-3"
        if int(index) <= previous:
            return f"index {index} follows index {previous}, but indices must rise along a line"
        previous = int(index)
    return None


def first_index(
    X: sparse.csr_array,
    lines: Lines,
    given: int | None,
    flag: str,
    features: int | None,
    trained_from: int | None,
) -> int:
    """Where the file's indices start. A file that seems shifted against the model's is refused."""
    zeros = np.flatnonzero(X.indices == 0)
    has_zero = len(zeros) > 0
    if given is not None:
        if given == 1 and has_zero:
            raise lines.error_at(X, zeros[0], f"it has index 0, but {flag} is 1")
        return given
    if trained_from is None:
        return 0 if has_zero else 1
    if trained_from == 1 and has_zero:
        raise lines.error_at(
            X,
            zeros[0],
            "it has index 0, but the training file counted features from 1. If this file counts "
            f"from 0, give {flag} 0; if both do, train with --first-index 0",
        )
    if trained_from == 0 and not has_zero:
        # Counted from 1, this is the model's last feature, whatever other features follow it.
        for entry in np.flatnonzero(X.indices == features)[:1]:
            raise lines.error_at(
                X,
                entry,
                f"this file has index {features} and no index 0, but the training file counted its "
                f"{features} features from 0. Say where this one starts with {flag} 0 or 1",
            )
    return trained_from
