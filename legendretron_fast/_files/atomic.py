"""Replace a file all at once or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .._interrupts import unwinding


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `replacing` could not write, before any work is done for it."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    # By its mode too, since the system lets root write anything.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {target.parent} is read-only")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends without an error."""
    check_destination(path)
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(8)}.partial")
    with unwinding():
        try:
            with open(scratch, "xb") as file:
                if target.exists():  # first, so that a private model is never open to others
                    shutil.copymode(target, scratch)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, target)
        except OSError as error:  # a full disk names no file, and others name the scratch one
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        finally:
            scratch.unlink(missing_ok=True)
