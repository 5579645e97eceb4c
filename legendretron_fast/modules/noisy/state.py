"""How a module holds, moves and stores a noise table.

The table is no buffer in torch's sense. DDP would overwrite it with the first rank's before every
step, and a moving average of the buffers would average its class numbers.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.torch_state import UnlistedBuffers
from ..._core.versioned import Versioned
from ..._ops.running_table import RunningTable
from ...reference.noise_gates import enough_credit
from ...reference.noise_table import (
    FINE,
    FULL,
    GATES,
    SEEN,
    SLOTS,
    STRAY,
    UNIT,
    NoiseCounts,
    from_lines,
)
from ..base import MulticlassLoss

# The last holds the gates' numbers, and zeros. It has the name and the size that format 1 gave to
# the classes' totals, since some loaders take no other.
_STORED = "rivals", "counts", "totals"


def _shared(name: str) -> Any:
    """An attribute of the module that its `running_table` holds."""
    return property(
        lambda self: getattr(self.running_table, name),
        lambda self, value: setattr(self.running_table, name, value),
    )


class HoldsTable(UnlistedBuffers, MulticlassLoss, Versioned):
    running_table: RunningTable
    sync, process_group = _shared("sync"), _shared("process_group")
    _state_version = 2
    _unlisted = _STORED
    _assigned: Mapping[str, Tensor] = {}

    @property
    def rivals(self) -> Tensor:
        return self.running_table.counts.rivals

    @property
    def counts(self) -> Tensor:
        return self.running_table.counts.counts

    @property
    def totals(self) -> Tensor:
        return F.pad(self.running_table.counts.totals[-GATES:], (0, self.num_classes + 2 - GATES))

    def _start_table(self, device: torch.device | str | None) -> None:
        rivals = torch.zeros(self.num_classes, SLOTS - 1, dtype=torch.int32, device=device)
        counts = rivals.new_zeros(self.num_classes, SLOTS + 2, dtype=torch.int64)
        self.running_table = RunningTable(from_lines(rivals, counts))
        self._declare_unlisted()

    def reset_parameters(self) -> None:
        """Forget all that the table has learned."""
        with self.running_table.lock:
            self.running_table.counts = from_lines(
                *map(torch.zeros_like, (self.rivals, self.counts))
            )

    def _snapshot(self) -> NoiseCounts:
        """A copy of what is stored, which no update has half changed."""
        with self.running_table.lock:
            table = self.running_table.counts
            return table._replace(**{name: getattr(table, name).clone() for name in _STORED})

    def _identity(self) -> dict[str, int]:
        return {"num_classes": self.num_classes, "slots": SLOTS}

    def _copy_unlisted(self) -> list[Tensor]:
        with self.running_table.lock:
            return [self.rivals.clone(), self.counts.clone(), self.totals]

    def _convert_unlisted(self, convert: Any) -> None:
        with self.running_table.lock:
            self.running_table.counts = NoiseCounts(*map(convert, self.running_table.counts))

    def _set_unlisted(self, given: Mapping[str, Tensor], assign: bool) -> None:
        if assign:  # perhaps one at a time, and then in the place of meta tensors
            given = self._assigned = {**self._assigned, **given}
        stored = [given.get(name, getattr(self, name)) for name in _STORED]
        if self._unfilled or any(tensor.is_meta for tensor in stored):
            return
        device = stored[1].device if assign else self.counts.device
        restored, self._assigned = _restored(*[tensor.to(device) for tensor in stored]), {}
        with self.running_table.lock:
            self.running_table.counts = restored

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._before_load(state_dict, prefix)
        rivals, counts = (state_dict.get(prefix + name) for name in _STORED[:2])
        if rivals is None or counts is None or counts.is_meta:
            return
        if (counts < 0).any() or counts.isnan().any():
            raise RuntimeError(
                "the noise table's counts are negative or NaN: the state dict is damaged"
            )
        # Format 1 promised to load whatever a cast had left, and has nothing in this column.
        lost = _overflowed(counts) or (_rounded(rivals) & (counts[:, 1:SLOTS] > 0)).any()
        if lost and counts[:, SEEN].any():
            keys = [prefix + name for name in _STORED]
            raise RuntimeError(
                f"the noise table was cast to {counts.dtype}, which cannot hold it. Cast only the "
                f"floating-point tensors of a state dict. Or, to go on with an empty table, which "
                f"changes no prediction, delete {keys} and load with strict=False"
            )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._note_if_raw(name, tensor)
        super().register_buffer(name, tensor, persistent)

    def _fill(self) -> None:
        if not self._unfilled.isdisjoint(_STORED):  # of which the checkpoint then had none
            self._assigned = {name: torch.zeros_like(t) for name, t in self._assigned.items()}
        self._unfilled = frozenset()
        self._set_unlisted({}, True)
        super()._fill()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        table = state.pop("running_table")
        return state | {"sync": table.sync, "process_group": table.process_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        sync, group, _ = [state.pop(name, None) for name in ("sync", "process_group", "_token")]
        table = RunningTable(_restored(*self._take_unlisted(state)))
        super().__setstate__(state | {"running_table": table})
        self.sync, self.process_group = sync, group


def _overflowed(counts: Tensor) -> bool:
    return bool(counts.float().sum() > 4 * FULL)


def _rounded(rivals: Tensor) -> Tensor:
    """Which class numbers are too large for their dtype to hold exactly."""
    if not rivals.is_floating_point():
        return torch.zeros_like(rivals, dtype=torch.bool)
    return rivals >= 2 / torch.finfo(rivals.dtype).eps


def _first_gates(counts: Tensor) -> Tensor:
    """For format 1, which had no gates: open, and with the rate that it reported."""
    own, stray, total = [int(part.sum()) for part in (counts[:, 0], counts[:, STRAY], counts)]
    rate = 1 - (own + stray / len(counts)) / total if total else 0.0
    gates = [2 * enough_credit(len(counts)) * UNIT, FINE // 2, FINE // 2, round(rate * FINE / 2)]
    return counts.new_tensor(gates) * (total > 0)


def _restored(rivals: Tensor, counts: Tensor, totals: Tensor) -> NoiseCounts:
    """A sound table from stored tensors, which may have been averaged or cast with the weights."""
    if counts.is_meta:
        return from_lines(rivals.int(), counts.long())
    counts = torch.zeros_like(counts) if _overflowed(counts) else counts
    counts = counts.long().clone(memory_format=torch.contiguous_format)
    sound = (rivals >= 0) & (rivals < len(counts)) & ~_rounded(rivals)
    if rivals.is_floating_point():  # a mean of two classes names no class
        sound &= (rivals - rivals.round()).abs() <= 1e-6 * rivals
        rivals = rivals.round()
    counts[:, STRAY] += counts[:, 1:SLOTS].where(~sound, 0).sum(1)
    counts[:, 1:SLOTS] *= sound
    gates = totals[:GATES].long().clamp_min(0)
    if not counts[:, SEEN].any():  # format 1 did not count the rows, of which there were so many
        gates, counts[:, SEEN] = _first_gates(counts), counts.sum(1)
    return from_lines(rivals.where(sound, 0).int().contiguous(), counts, gates)
