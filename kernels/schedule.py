"""The launches of one pass, worked out once and then repeated at little cost to the host."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import runtime
from .config import ceil_div

# Left to itself, the compiler fuses a lane's own product into a sum across lanes. The lanes' copies
# of that sum then differ in the last bit, and disagree on a branch or a store.
OPTIONS = {"enable_fp_fusion": False}
_ALIGNMENT = 16  # Triton specialises on whether pointers and integers are multiples of this


class Launch(NamedTuple):
    kernel: Any
    programs: int  # grids are flat, since the other two axes stop at 65,535
    tensors: Callable[[Any], tuple[Any, ...]]  # picks the kernel's first arguments
    rest: tuple[Any, ...]
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, **OPTIONS}


def dispatch(launch: Launch, buffers: Any) -> Any:
    """Launch by Triton's own way, which finds or compiles the binary, and returns it."""
    arguments = *launch.tensors(buffers), *launch.rest
    return launch.kernel[(launch.programs,)](*arguments, **launch.options)


class Schedule:
    """Launches whose arguments are fixed but for the tensors, which keep their dtypes.

    So of all that Triton specialises on, only the device and the tensors' alignment can change
    between runs. Those two are the key to binaries that are launched without Triton's look-up.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index if device.type == "cuda" else None
        self.scratch = 0  # entries that the launches need
        self.steps: list[Launch | Callable[[Any], object]] = []
        self._ready: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}

    def reserve(self, entries: int) -> int:
        """Where a new buffer starts in the scratch tensor."""
        start = self.scratch
        self.scratch += ceil_div(entries, _ALIGNMENT) * _ALIGNMENT
        return start

    def add(
        self, kernel: Any, programs: int, tensors: str, *rest: Any, warps: int = 4, stages: int = 1
    ) -> None:
        """`tensors` names two or more attributes of the `buffers` that `run` will get."""
        if programs:
            pick = attrgetter(*tensors.split())
            self.steps.append(Launch(kernel, programs, pick, rest, warps, stages))

    def run(self, buffers: Any, given: Sequence[Tensor | None], variant: object = None) -> None:
        """`given` are those tensors that were not just allocated, and so may start anywhere.

        `variant` tells apart runs whose tensors do differ in dtype.
        """
        if runtime.INTERPRETED:
            with np.errstate(all="ignore"):  # lanes that a select discards may overflow
                self._dispatch(buffers)
            return
        driver = runtime.active_driver(self.device)
        current = driver.get_current_device()
        if self.index is not None and self.index != current:
            with torch.cuda.device(self.index):  # Triton launches on the current device
                return self.run(buffers, given, variant)
        key = current, variant, *[t.data_ptr() % _ALIGNMENT == 0 for t in given if t is not None]
        ready = self._ready.get(key)
        if ready is not None:
            stream = driver.get_current_stream(current)
            for binary, tensors, rest in ready:
                binary(*tensors(buffers), *rest, stream=stream)
            return
        ready = self._dispatch(buffers)
        # On AMD, Triton also specialises on the size of each tensor's storage.
        if len(ready) == len(self.steps) and not torch.version.hip:
            self._ready[key] = [(c[s.programs, 1, 1], s.tensors, s.rest) for c, s in ready]

    def _dispatch(self, buffers: Any) -> list[tuple[Any, ...]]:
        runtime.check_device(self.device)
        launched = []
        for step in self.steps:
            if isinstance(step, Launch):
                launched.append((dispatch(step, buffers), step))
            else:
                step(buffers)
        return launched
