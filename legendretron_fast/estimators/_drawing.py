"""Random starts that leave torch's global generator alone, which other threads may be using."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWS = Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, torch.rand, torch.randn


class DrawingFrom(TorchFunctionMode):
    """Within this, and in this thread only, modules draw their parameters from `generator`."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = {"generator": self.generator} if func in _DRAWS else {}
        return func(*args, **{**(kwargs or {}), **own})
