"""The submodule in which a patched model keeps its loss."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._core.torch_state import NeverHalved
from ..modules.base import MulticlassLoss
from . import _stored


class Holder(NeverHalved):
    """Keeps the loss in float32, and a description of it in the state dict."""

    enabled = True  # if not, the model runs as the stock one
    warned = False  # of a head that is not fused

    def __init__(self, loss: MulticlassLoss) -> None:
        nn.Module.__init__(self)
        halves = any(t.is_floating_point() and t.element_size() <= 2 for t in _tensors(loss))
        self.loss = loss.float() if halves else loss

    def forward(self, use: Callable[..., Tensor], *arguments: Any, **_: Any) -> Tensor:
        """`use(loss, *arguments)`. FSDP2 gathers a module's parameters only around its forward."""
        return use(self.loss, *arguments)

    def get_extra_state(self) -> Tensor:
        return _stored.describe(self.loss)

    def set_extra_state(self, state: Tensor) -> None:
        _stored.check_describes(state, self.loss)

    @property
    def _extra_state(self) -> Tensor:
        """Under FSDP2, accelerate looks up every key of a state dict as an attribute."""
        return self.get_extra_state()


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
