"""The published losses for noisy labels that the learned losses are compared with."""

import math

import torch
from torch import Tensor

import legendretron_fast as lf


class GeneralisedCrossEntropy(lf.CrossEntropyLoss):
    """(1 − p_y^q) / q, of Zhang & Sabuncu (2018)."""

    def __init__(self, q: float) -> None:
        super().__init__(reduction="none")
        self.q = q

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return torch.expm1(super().forward(input, target) * -self.q).mean() / -self.q


class MatrixCorrection(lf.CrossEntropyLoss):
    """`ForwardCorrection` for any noise: `matrix[j, y]` is the chance that class j gets label y."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.by_label = matrix.T.contiguous()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        chances = torch.linalg.vecdot(input.softmax(1), self.by_label[target])
        return -(chances + torch.finfo(input.dtype).tiny).log().mean()


class ForwardCorrection(lf.CrossEntropyLoss):
    """−log (Tᵀp)_y with the true noise matrix T, of Patrini et al. (2017). `prob` is the clean p.

    A label moves with probability `rate` > 0: to the next class if `paired`, else to any other.
    """

    def __init__(self, classes: int, rate: float, paired: bool) -> None:
        super().__init__(reduction="none")
        self.classes, self.rate, self.paired = classes, rate, paired

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        own = super().forward(input, target)
        if self.paired:
            previous = super().forward(input, (target - 1) % self.classes)
            mixed = torch.logaddexp(math.log1p(-self.rate) - own, math.log(self.rate) - previous)
            return -mixed.mean()
        floor = self.rate / (self.classes - 1)
        return -((1 - self.rate - floor) * torch.exp(-own) + floor).log().mean()
