"""The three operations that have no backward pass, and their way to a backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.torch_state import EAGER, TRACED, mode
from .._options import Options
from . import reference
from .library import OPTIONS_SCHEMA, flat_options, read_options
from .operations import PREDICTIONS, Operation, prediction_like
from .plan import Operands
from .planning import planned
from .ways import as_op


def can_fuse(operands: Sequence[Any]) -> bool:
    """Whether nothing can ask this call for a derivative.

    An exported program might. Those also outlive a release, so they hold none of these ops.
    """
    how = mode(operands)
    if how is not EAGER and how is not TRACED:
        return False
    wanted = [getattr(t, "requires_grad", False) for t in operands]
    return not (torch.is_grad_enabled() and any(wanted))


def run(operation: Operation, operands: Operands, options: Options) -> Tensor:
    """One of `PREDICTIONS`, on operands that `can_fuse`."""
    if mode(operands) is EAGER:
        return planned(operation, operands, options, ()).predict(operands)
    operation.check(*operands, options)
    if not as_op(operands[0], options):
        return reference.predict(operation.name, operands, options)
    return getattr(torch.ops.legendretron_fast, operation.name)(*operands, *flat_options(options))


def _register(operation: Operation) -> None:
    count = operation.signature.count("Tensor")

    def real(*arguments: Any) -> Tensor:
        operands = arguments[:count]
        return planned(operation, operands, read_options(arguments[count:]), ()).predict(operands)

    def fake(input: Tensor, *arguments: Any) -> Tensor:
        shape, dtype = prediction_like(operation.name, input, read_options(arguments[count - 1 :]))
        return input.new_empty(shape, dtype=dtype)

    name = f"legendretron_fast::{operation.name}"
    schema = f"({operation.signature}, {OPTIONS_SCHEMA}) -> Tensor"
    torch.library.custom_op(name, real, mutates_args=(), schema=schema).register_fake(fake)


for _operation in PREDICTIONS:
    _register(_operation)
