"""How `train` and `bench` read a loss's name and options."""

import argparse
import ast
from collections.abc import Callable
from typing import Any

_WORDS = {"true": True, "false": False, "none": None}


def loss_name(text: str) -> str:
    return text.replace("-", "_")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, got {text!r}")
    try:
        return name.replace("-", "_"), ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name.replace("-", "_"), _WORDS.get(value.lower(), value)


def add_loss_option(add: Callable[..., object]) -> None:
    add(
        "--loss-option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the loss, such as blocks=4, alpha=1.25 or objective=fenchel_young",
    )
