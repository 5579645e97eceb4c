"""The `legendretron-fast` command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._backends.extension import MissingKernelsError
from . import bench, check, demo, predict, train

_EXTRAS = ("sklearn", "scipy", "tqdm", "matplotlib")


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
        message = str(error) or type(error).__name__
        if isinstance(error, ImportError) and (error.name or "").split(".")[0] in _EXTRAS:
            message += '; install the train extra, with pip install ".[train]" in a checkout'
        print(f"{parser.prog}: error: {message}", file=sys.stderr)
        return 2
