"""The head's most probable classes."""

import torch
from torch import Tensor

from ..._options import Operands, Options
from ...reference import ranking
from ..operations import OPERATIONS, Operation
from ..plan import NO_NEEDS, Needs, Outcome, Plan
from .chunks import Chunks, Planner

_FEWEST_ROWS = 8  # in a slice


class HeadTopKPlan(Plan):
    def __init__(
        self,
        operation: Operation,
        operands: Operands,
        options: Options,
        needs: Needs,
        planned: Planner,
    ) -> None:
        super().__init__(operation, operands, options, NO_NEEDS)
        self.planned, self.chunks = planned, Chunks(operands, options)
        self.shape, self.dtype = operation.result(operands, options)
        # Ranking makes up to three more arrays like its input, so it takes a chunk in slices. The
        # CPU's are smaller, since malloc keeps several freed blocks of this size.
        self.step = max(self.chunks.rows // (16 if self.chunks.on_host else 4), _FEWEST_ROWS)

    def _map(self, name: str, operands: Operands, options: Options) -> Tensor:
        return self.planned(OPERATIONS[name], operands, options, NO_NEEDS).forward(operands)[0]

    def forward(self, operands: Operands, upstream: Tensor | float | None = None) -> Outcome:
        features, allowed, chunks = operands.input, operands.allowed, self.chunks
        values = features.new_empty(self.shape, dtype=self.dtype)
        classes = features.new_empty(self.shape, dtype=torch.int64)
        with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            own = chunks.of_the_loss(operands)
            for which, _, logits in chunks.each(features, None, chunks.products(operands)):
                for start in range(0, len(logits), self.step):
                    part = slice(start, start + self.step)
                    if allowed is not None:
                        own["allowed"] = allowed[which][part]
                    found = ranking.topk(Operands(logits[part], **own), self.options, self._map)
                    values[which][part], classes[which][part] = found
                del logits
        return values, classes, None
