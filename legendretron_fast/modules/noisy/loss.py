"""The module and its reports."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_count
from ..._options import Operands, Options, accumulator
from ...functional._rows import row_loss
from ...functional.noisy import online_noisy_label_loss
from ...reference import noise_table
from ...reference.noise_table import SLOTS
from .state import HoldsTable

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Confusion(NamedTuple):
    """An entry of `NoisyLabelLoss.confusions`."""

    true_class: int
    given_label: int
    rate: float


class NoiseTable(NamedTuple):
    """The result of `NoisyLabelLoss.table`, in `functional.noisy_label_loss`'s terms."""

    sources: Tensor
    rates: Tensor
    floor: Tensor
    plain: Tensor


class NoisyLabelLoss(HoldsTable):
    """Cross-entropy for labels that may be wrong, which learns which classes are confused.

    The logits' softmax is the probability of the true class. A table turns that into the
    probability of the given label, and is learned from running counts, in the backward pass of each
    call in training mode. It needs no optimiser, and nothing is left to deploy.

    Args:
        num_classes: the number of classes, C.
        sync, process_group: whether the ranks of that group, or else of the whole job, learn one
            table from all their batches. As with `nn.SyncBatchNorm`, each must then make the same
            number of backward passes. None is true if a group is given.
        weight, ignore_index, reduction, label_smoothing, z_loss, softcap, class_dim, backend: as in
            `CrossEntropyLoss`.
        device: of the table and of `weight`.
        dtype: of `weight`. The table is in integers, which no cast changes.

    Shape:
        input, target, output: as in `CrossEntropyLoss`.

    Raises:
        ValueError: `num_classes` is not from 2 to 2²⁴, `input` has another number of classes, or
            `target` requires a gradient. The other errors are those of `CrossEntropyLoss`.

    Example:
        >>> truth = torch.arange(300) % 3
        >>> logits = (8.0 * torch.eye(3)[truth]).requires_grad_()  # a model that is right
        >>> labels = truth.clone()
        >>> labels[:90:3] = 1  # 30 of class 0's 100 rows get the label 1
        >>> criterion = lf.NoisyLabelLoss(3)
        >>> for _ in range(20):
        ...     criterion(logits, labels).backward()
        >>> round(criterion.noise_rate(), 1)
        0.1
        >>> (worst,) = criterion.confusions(1)
        >>> worst.true_class, worst.given_label, round(worst.rate, 1)
        (0, 1, 0.3)
        >>> int((criterion.label_quality(logits, labels) < 0.5).sum())
        30
        >>> criterion.prob(logits).shape == criterion.log_prob(logits).shape == (300, 3)
        True
        >>> criterion.table().sources.shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        num_classes: int,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        class_dim: int = 1,
        sync: bool | None = None,
        process_group: "ProcessGroup | None" = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, z_loss, softcap, backend, class_dim
        )
        self._set_classes(num_classes, device, dtype)
        self._validate()
        self._start_table(device)
        self.sync = process_group is not None if sync is None else sync
        self.process_group = process_group

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return online_noisy_label_loss(
            input,
            target,
            self.running_table,
            training=self.training,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            class_dim=self.class_dim,
            backend=self.backend,
        )

    def _options(self) -> Options:
        return self._options_of("softmax")

    def _scores(self, input: Tensor) -> Tensor:
        return self._with_all_classes(input)

    def log_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Log-probabilities of the true class, in the shape of `input`.

        It takes and raises what `predict` does.
        """
        return self._log_softmax(self._scores(input), allowed)

    def prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Probabilities of the true class, in the shape of `input`.

        It takes and raises what `predict` does.
        """
        return self._rounded_once(lambda x: self.log_prob(x, allowed=allowed).exp(), input)

    @torch.no_grad()
    def label_quality(self, input: Tensor, target: Tensor) -> Tensor:
        """The model's probability that the true class is the label.

        It is low where the label is probably wrong, and 1 in an ignored row. It teaches nothing.

        Args:
            input, target: as in a call of the module, whose errors it raises.

        Returns:
            The probabilities, in the shape of `target`.
        """
        if isinstance(target, Tensor) and target.is_floating_point():
            raise TypeError(f"label_quality takes integer labels, got a target of {target.dtype}")
        dtype = accumulator(self._scores(input).dtype)
        options = self._options()._replace(
            reduction="none", label_smoothing=0.0, z_loss=0.0, out_dtype=dtype
        )
        return row_loss(Operands(input, target), options, self.class_dim).neg().exp()

    def noise_rate(self) -> float:
        """The estimated share of wrong labels in the recent batches.

        Returns:
            A number from 0 to 1. It is 0 before the first batch.
        """
        stray, total, own, _ = self._snapshot().totals[self.num_classes :].tolist()
        # A label that is drawn at random is right now and then.
        return 1 - (own + stray / self.num_classes) / total if total else 0.0

    def confusions(self, k: int | None = None) -> list[Confusion]:
        """The table's pairs of a class and a wrong label, largest rate first.

        Args:
            k: how many to give at most. None is all.

        Returns:
            Named tuples of `true_class`, `given_label` and `rate`, which is the estimated share of
            the class's rows that get that label.

        Raises:
            ValueError: `k` is negative.
            TypeError: `k` is no integer.
        """
        if k is not None:
            check_count("k", k, 0, 2**63 - 1)
        counts = self._snapshot()
        stray, total, _, _ = counts.totals[self.num_classes :].tolist()
        uniform = stray / max(total, 1)
        labels = torch.arange(self.num_classes, device=self.counts.device)
        slots = noise_table.shares(counts, labels, torch.float32)
        sources, shares = (part[:, 1:].flatten() for part in slots)
        (held,) = (sources >= 0).nonzero(as_tuple=True)
        rates, order = shares[held].sort(descending=True, stable=True)
        rates, held = (1 - uniform) * rates[:k] + uniform / self.num_classes, held[order[:k]]
        columns = sources[held], held // (SLOTS - 1), rates
        return list(map(Confusion, *[column.tolist() for column in columns]))

    def table(self, dtype: torch.dtype = torch.float32) -> NoiseTable:
        """A copy of the table, as in `noisy_label_loss(input, target, *criterion.table())`.

        Args:
            dtype: float64 gives the rates in float64, and any other in float32. It checks nothing.

        Returns:
            A named tuple of `sources` (C, 16), `rates` (C, 16), `floor` (C) and `plain` (C).
        """
        labels = torch.arange(self.num_classes, device=self.counts.device)
        sources, rates = noise_table.look_up(self._snapshot(), labels, accumulator(dtype))
        return NoiseTable(sources, rates[:, :SLOTS], rates[:, SLOTS], rates[:, SLOTS + 1])

    def extra_repr(self) -> str:
        return self._describe("num_classes")
