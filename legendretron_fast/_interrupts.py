"""Ctrl-C ends the command at once and without a traceback, even while torch is being imported.

Python runs the package's `__init__` before any code of the command's, so the handler has to go in
from there. A program that only imports the package keeps its own handler.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130  # what a shell reports of a program that SIGINT ended


def _exit(*_: object) -> None:
    # Inside an import, a KeyboardInterrupt can be swallowed or turned into an ImportError.
    os._exit(INTERRUPTED)


def _is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # so it stays until the module is found; its name precedes the arguments
        named = sys.orig_argv[-len(sys.argv) :][:1]
        return named in ([__package__], [f"-m{__package__}"])
    return os.path.basename(program) in ("legendretron-fast", "legendretron-fast.exe")


@contextmanager
def unwinding() -> Iterator[None]:
    """Within this, Ctrl-C raises KeyboardInterrupt, so that the block can clean up."""
    ours = signal.getsignal(signal.SIGINT) is _exit
    if ours:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, _exit)


# A shell's background job ignores the signal, and must go on doing so.
if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit)
