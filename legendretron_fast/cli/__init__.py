"""The `legendretron-fast` command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._ops.extension import MissingKernelsError
from . import bench, check, demo, predict, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="legendretron-fast", description="Learned proper losses on fused kernels."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, train, predict, check, bench):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, MemoryError, MissingKernelsError) as error:
        print(f"{parser.prog}: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 2
