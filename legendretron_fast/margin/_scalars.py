"""Losses whose parameters are single numbers.

These have the shape (1,), since FSDP2 refuses (). Release 0.1.0 stored them as ().
"""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import optimisers
from ..modules.learner import Learner

# The entries of torch's optimisers that have the shape () whatever the parameter's is.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


class ScalarLearner(Learner):
    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        stored = [state_dict.get(prefix + name) for name, _ in self.named_parameters()]
        if any(isinstance(value, Tensor) and not value.dim() for value in stored):
            optimisers.listen(self, _reshape_state)  # the optimiser's state is as old
        super()._before_load(state_dict, prefix)


def _reshape_state(loss: nn.Module, optimiser: Optimizer) -> None:
    for parameter in loss.parameters():
        state = optimiser.state.get(parameter, {})
        tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and k not in _COUNTERS}
        if not any(value.dim() for value in tensors.values()):
            state.update({key: value.reshape(parameter.shape) for key, value in tensors.items()})
