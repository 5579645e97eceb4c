"""Which way a call goes: to the reference, to a custom op, or else through its Function."""

from torch import Tensor

from .._core.torch_state import EXPORTED, TRANSFORMED
from .._options import Options
from .backends import wants_reference


def wants_plain_torch(how: str, input: Tensor, options: Options) -> bool:
    """Whether a call in the mode `how` runs on the reference."""
    # An exported program then runs where this package is not installed.
    portable = how is EXPORTED and options.backend == "auto"
    return how is TRANSFORMED or portable or wants_reference(options.backend, input)


def as_op(input: Tensor, options: Options) -> bool:
    """Whether a tracer can be shown this call as a custom op."""
    return (
        options.shard is None
        and isinstance(input, Tensor)
        and not wants_reference(options.backend, input)
    )
