"""The `legendretron-fast` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._interrupts import INTERRUPTED
from .._ops.extension import MissingKernelsError
from . import audit, bench, check, demo, predict, train

_CLOSED_PIPE = 141  # what a shell reports of a program that SIGPIPE ended


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="legendretron-fast", description="Learned proper losses on fused kernels."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, train, predict, audit, check, bench):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        status = args.run(args)
        print(end="", flush=True)  # a failure to write must show here, and not as Python exits
        return status
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError, MemoryError, MissingKernelsError) as error:
        unsaid = "not enough memory" if isinstance(error, MemoryError) else type(error).__name__
        print(f"{parser.prog}: error: {str(error) or unsaid}", file=sys.stderr)
        return 2


def _drop_unwritable_output() -> None:
    """Python would try it again as it exits, complain, and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return _CLOSED_PIPE
    finally:
        _drop_unwritable_output()
