"""The text of a file, plain or compressed, within the limits. It knows no format."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from . import limits

_BLOCK = 2**16  # far below the limit on a line, so only a line that spans blocks can pass that
_HEAD_LINES, _HEAD_LENGTH = 200, 2**22
# A code page cannot be told from a few labels among numbers, so the user must name it. Bytes that
# do not decode become this character, and do no harm in a comment or a dropped column.
UNDECODED = "\ufffd"
NAME_THE_ENCODING = (
    'has bytes that are not UTF-8. Save the file as "CSV UTF-8", or name its encoding: on Western '
    "Windows, Excel's plain CSV is --encoding cp1252"
)


class _Streams(io.RawIOBase):
    """Joined bzip2 or xz streams, as the parallel compressors write them.

    `bz2.open` and `lzma.open` take a damaged later stream for the end of the file.
    """

    def __init__(self, file: io.BufferedReader, decompressor: Callable[[], Any]) -> None:
        self.file, self.decompressor, self.stream = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self.stream.eof:
                packed = self.stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # streams may be padded
                    if not (packed := self.file.read(_BLOCK)):
                        return 0
                self.stream = self.decompressor()
            elif self.stream.needs_input and not (packed := self.file.read(_BLOCK)):
                raise EOFError("it ends in the middle of a compressed stream")
            data = self.stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(file: io.BufferedReader) -> Any:
    start = file.peek(5)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    for magic, decompressor in (b"BZh", bz2.BZ2Decompressor), (b"\xfd7zXZ", lzma.LZMADecompressor):
        if start.startswith(magic):
            return io.BufferedReader(_Streams(file, decompressor), _BLOCK)
    return file


def _blocks(file: io.BufferedReader, path: str, encoding: str | None) -> Iterator[str]:
    try:
        data = _decompressed(file)
        text = io.TextIOWrapper(data, encoding or json.detect_encoding(data.peek(4)), "replace")
        try:
            while block := text.read(_BLOCK):
                yield block
        finally:
            if not text.closed:
                text.detach()  # or it would close the file
    except UnicodeError as error:
        raise ValueError(f"{path} is not in the encoding {encoding}: {error}") from error
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error


def _within_limits(blocks: Iterator[str], path: str, stored: int | None) -> Iterator[str]:
    """`stored` is the size of the file, if it is known."""
    most, cure = limits.BYTES, ""
    if stored is not None:
        expanded = max(limits.EXPANSION * stored, limits.EXPANSION_FROM)
        if expanded < most:
            most = expanded
            cure = f" for a compressed file of {stored:,} bytes. If it is sound, decompress it"
    size = ended = open_line = 0
    for block in blocks:
        first, last = block.find("\n"), block.rfind("\n")
        if open_line + (len(block) if first < 0 else first) > limits.LINE_LENGTH:
            raise ValueError(
                f"{path}, line {ended + 1}: it is longer than the limit of "
                f"{limits.LINE_LENGTH:,} characters"
            )
        open_line = open_line + len(block) if last < 0 else len(block) - last - 1
        size, ended = size + len(block), ended + block.count("\n")
        if size > most:
            raise ValueError(f"{path} has more text than the limit of {most:,} characters{cure}")
        if ended + bool(open_line) > limits.LINES:
            raise ValueError(f"{path} has more lines than the limit of {limits.LINES:,}")
        yield block


def blocks(
    file: io.BufferedReader, path: str, encoding: str | None = None
) -> tuple[Iterator[str], int]:
    """The text in pieces, with every kind of line ending as a newline, and its count of lines.

    Parsing is slow and takes memory, so a first pass looks for damage and checks the limits. A
    pipe can be read only once, and is checked as it goes, so its count is 0.
    """
    status, stored, count = os.fstat(file.fileno()), None, 0
    if stat.S_ISREG(status.st_mode):
        stored, start = status.st_size, file.tell()
        limits.check(path, stored, limits.BYTES, "bytes")
        for block in _within_limits(_blocks(file, path, encoding), path, stored):
            count += block.count("\n")
        file.seek(start)
    return _within_limits(_blocks(file, path, encoding), path, stored), count


def peek(blocks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first whole lines, which show the format, and then all of the text."""
    head = ""
    for block in blocks:
        head += block
        if len(head) > _HEAD_LENGTH or head.count("\n") > _HEAD_LINES:
            return head[: head.rfind("\n") + 1], chain([head], blocks)
    return head, iter([head])


def lines(blocks: Iterable[str]) -> Iterator[str]:
    """Each line, without its ending."""
    pieces: list[str] = []
    for block in blocks:
        *ended, rest = block.split("\n")
        if ended:
            ended[0], pieces = "".join([*pieces, ended[0]]), []
            yield from ended
        pieces.append(rest)
    if last := "".join(pieces):
        yield last


def spelling(word: str, exact_up_to: int = 1) -> str:
    """What `Cat` and `cat.` share, or `1` and `+1.0`. `A` and `a` are often two codes."""
    word = " ".join(unicodedata.normalize("NFKC", word).split())
    word = re.sub(r"^\+?(-?\d+)([.,]0{1,2})?$", r"\1", word).rstrip(".") or word
    return word.casefold() if len(word) > exact_up_to else word
