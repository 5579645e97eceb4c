"""LIBSVM text: its rows, what is wrong with a line, and where its indices start."""

import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from . import limits, text
from .data import Data, Layout, Request

# Word processors and web pages put these in place of a minus sign, or leave them unseen.
_TYPOGRAPHY = {0x2212: "-", 0x2013: "-", 0xFEFF: None, 0x200B: None}
# A dense batch is faster than a sparse one down to about this density.
_DENSE_FROM, _ALWAYS_DENSE_ENTRIES = 0.05, 2**20
_PATTERN_WIDTH, _PATTERN_ROWS = 512, 20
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

    def __init__(self, lines: Iterable[str], path: str) -> None:
        self.text, self.path = lines, path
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


def _is_number(token: str) -> bool:
    try:
        float(token.encode())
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


def _usage(X: sparse.csr_array) -> list[float]:
    """The share of the rows that have each of the first indices."""
    counts = np.bincount(X.indices[X.indices < _PATTERN_WIDTH], minlength=_PATTERN_WIDTH)
    return (counts / X.shape[0]).round(2).tolist()


def _first_index(X: sparse.csr_array, lines: Lines, request: Request, model: Layout | None) -> int:
    """Where the file's indices start. A file that seems shifted against the model's is refused."""
    zeros, flag = np.flatnonzero(X.indices == 0), f"{request.prefix}first-index"
    if request.first_index is not None:
        if request.first_index == 1 and len(zeros):
            raise lines.error_at(X, zeros[0], f"it has index 0, but {flag} is 1")
        return request.first_index
    if model is None or model.first_index is None:
        return 0 if len(zeros) else 1
    if model.first_index == 1 and len(zeros):
        cause = (
            "it has index 0, but the training file counted features from 1. If this file counts "
            f"from 0, give {flag} 0; if both do, train with --first-index 0"
        )
        raise lines.error_at(X, zeros[0], cause)
    # Counted from 1, this is the model's last feature, whatever other features follow it.
    for entry in np.flatnonzero(X.indices == model.width)[: model.first_index == len(zeros) == 0]:
        cause = (
            f"this file has index {model.width} and no index 0, but the training file counted its "
            f"{model.width} features from 0. Say where this one starts with {flag} 0 or 1"
        )
        raise lines.error_at(X, entry, cause)
    # Feature 0 may be 0 in every row, as an image's corner is. Then only the pattern shows a shift.
    if model.usage and X.shape[0] >= _PATTERN_ROWS:
        theirs, ours = (np.pad(usage, (1, 1)) for usage in (model.usage, _usage(X)))
        lower, same, higher = (np.square(np.roll(ours, k) - theirs)[:-2].sum() for k in (1, 0, -1))
        if min(lower, higher) < same / 4:
            cure = f"{flag} 0" if lower < higher else f"{flag} 1, and train with --first-index 0"
            raise ValueError(
                f"{lines.path} uses the training file's indices shifted by one. To match them, "
                f"give {cure}. If it is not shifted, give only {flag} {model.first_index}"
            )
    return model.first_index


def read(blocks: Iterable[str], path: str, request: Request, model: Layout | None) -> Data:
    lines = Lines(text.lines(blocks), path)
    X, y = lines.parse(need_features=model is None)
    first = _first_index(X, lines, request, model)
    in_doubt = request.first_index is None and first == 0 and bool(X.indices.all())
    X, notes, usage = X[:, first:], [], _usage(X)
    width, values = X.shape[1] if model is None else model.width, X.count_nonzero()
    X.resize(X.shape[0], width)
    if dropped := values - X.count_nonzero():
        flag = f"{request.prefix}first-index"
        doubt = f". It has no index 0, yet is read from 0: if it counts from 1, give {flag} 1"
        notes.append(
            f"{path} has {dropped:,} values in features beyond the {width:,} of the training file; "
            f"they are ignored{doubt if in_doubt else ''}"
        )
    if X.shape[0] * width <= max(_ALWAYS_DENSE_ENTRIES, X.nnz / _DENSE_FROM):
        X = X.toarray()
    return Data(X, y, np.asarray(lines.numbers), Layout(width, first, usage=usage), notes)
