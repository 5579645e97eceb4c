"""What a checkpointed forward pass saw, for when the backward pass runs it again.

By then the table has moved on. Nothing tells a second run which first run it repeats, so it is
recognised by its labels and a few columns of its input, on the device and without a sync.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

_PASSES = 16  # that may wait for their backward pass at one time
_COLUMNS = 8
_LARGEST = 1e4  # of a probe's entries, so that distances are finite


class _Pass(NamedTuple):
    labels: Tensor
    probe: Tensor
    sources: Tensor
    rates: Tensor
    unlearned: Tensor  # it had no gradients enabled, as under reentrant checkpointing
    repeated: Tensor


def _probe(input: Tensor) -> Tensor:
    return input.detach()[:, :_COLUMNS].float().nan_to_num().clamp(-_LARGEST, _LARGEST)


def _kind(probe: Tensor, rates: Tensor) -> tuple[object, ...]:
    return probe.shape, probe.device, rates.dtype


class Replays:
    def __init__(self) -> None:
        self.passes: deque[_Pass] = deque(maxlen=_PASSES)  # newest first
        self.waiting = self.recalled = 0  # training passes in a row, and recomputations since

    def remember(
        self,
        input: Tensor,
        labels: Tensor,
        sources: Tensor,
        rates: Tensor,
        grad: bool,
        training: bool,
    ) -> None:
        self.waiting, self.recalled = (0 if self.recalled else self.waiting) + training, 0
        flags = [
            labels.new_full((), flag, dtype=torch.bool) for flag in (training and not grad, False)
        ]
        # Copies, since a compiled graph reuses the memory of what it is done with.
        copies = labels.clone(), _probe(input), sources.clone(), rates.clone()
        self.passes.appendleft(_Pass(*copies, *flags))

    def recall(
        self, input: Tensor, labels: Tensor, sources: Tensor, rates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The first run's `sources` and `rates`, or else those given, and the labels to learn from.

        Those are all −1 if the table has had this batch.
        """
        self.recalled += 1
        if min(self.waiting, self.recalled) > _PASSES:
            raise RuntimeError(
                f"more than {_PASSES} checkpointed calls of one NoisyLabelLoss wait for their "
                "backward pass, and it keeps the tables of no more. Take the loss outside the "
                "checkpoint, or use LinearLoss, which needs none"
            )
        probe = _probe(input)
        alike = [p for p in self.passes if _kind(p.probe, p.rates) == _kind(probe, rates)]
        if not alike:
            return sources, rates, torch.full_like(labels, -1)
        seen = _Pass(*map(torch.stack, zip(*alike, strict=True)))
        distance = (seen.probe - probe).abs().sum((1, 2))
        distance = distance.where((seen.labels == labels).all(1), torch.inf)
        nearest = (distance == distance.min()) & distance.isfinite()
        # Of equal batches, the newest that still waits: backward passes go from last to first.
        pick = (nearest * (2 - seen.repeated.long())).argmax().view(1)
        found = nearest[pick]
        due = found & seen.unlearned[pick] & ~seen.repeated[pick]
        chosen = found & (torch.arange(len(alike), device=pick.device) == pick)
        for each, hit in zip(alike, chosen, strict=True):
            each.repeated.logical_or_(hit)
        return (
            seen.sources[pick][0].where(found, sources),
            seen.rates[pick][0].where(found, rates),
            labels.where(due, -1),
        )
