"""The base of every loss that has parameters for an optimiser."""

from .._core.torch_state import NeverHalved
from .._core.versioned import Versioned
from .watch import watch


class Learner(Versioned, NeverHalved):
    """Keeps its precision when the model is cast, and raises if it is set up not to learn."""

    def _renewed(self) -> None:
        super()._renewed()
        watch(self)
