"""The module, its reports and its stored state."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_count, check_float, check_hard_labels, check_noisy_options
from ..._core.shapes import as_rows, target_error
from ..._core.versioned import Versioned
from ..._head.autograd import head_loss
from ..._head.chunks import Head, Plan
from ..._options import Options, accumulator
from ...autograd import _apply_noisy
from ...functional._rows import row_loss, with_result_dtype
from ...reference import noise_table
from ...reference.noise_table import CLAIM, SLOTS, STRAY, Table
from ..base import MulticlassLoss
from . import upkeep

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MOST_COUNT = 2**60  # in a whole table, so that no sum overflows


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


class NoisyLabelLoss(MulticlassLoss, Versioned):
    """Cross-entropy for labels that may be wrong, which learns which classes are confused.

    The logits' softmax is the probability of the true class. A table turns that into the
    probability of the given label, and is learned as batch norm learns its statistics: from each
    batch in training mode with gradients enabled. It needs no optimiser, and nothing is left to
    deploy.

    Args:
        num_classes: the number of classes, C.
        label_smoothing: must be 0.
        sync, process_group: whether the ranks of that group, or by default of the whole job, learn
            one table from all their batches. As with `nn.SyncBatchNorm`, each must then make the
            same number of training calls.
        weight, ignore_index, reduction, z_loss, softcap, class_dim, backend: as in
            `CrossEntropyLoss`.
        device: of the table and of `weight`.
        dtype: of `weight`. The table is in integers, which no cast changes.

    Shape:
        input, target, output: as in `CrossEntropyLoss`, with integer labels only.

    Raises:
        TypeError: `target` holds probabilities.
        ValueError: `num_classes` is not from 2 to 2²⁴, `label_smoothing` is not 0, or `input` has
            another number of classes. The other errors are those of `CrossEntropyLoss`.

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

    rivals: Tensor
    counts: Tensor
    totals: Tensor
    _token: Tensor | None = None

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
        sync: bool = True,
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
        check_noisy_options(self._options())
        self.sync, self.process_group = sync, process_group
        shapes = (
            (self.num_classes, SLOTS - 1),
            (self.num_classes, SLOTS + 2),
            (self.num_classes + 2,),
        )
        dtypes = torch.int32, torch.int64, torch.int64
        for name, shape, kind in zip(Table._fields, shapes, dtypes, strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=kind, device=device))
        self._renewed()

    def reset_parameters(self) -> None:
        """Forget all that the table has learned."""
        for buffer in self._table():
            buffer.zero_()

    def _options(self) -> Options:
        return self._options_of("softmax")

    def _table(self) -> Table:
        return Table(self.rivals, self.counts, self.totals)

    def _scores(self, input: Tensor) -> Tensor:
        return self._with_all_classes(input)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape, options = None, self._options()
        if self._scores(input).dim() != 2 or self.class_dim not in (1, -1):
            check_hard_labels(target)
            input, target, shape = as_rows(input, target, self.class_dim)
        if input.dtype is not torch.float32:
            check_float("input", input, input)
            options = with_result_dtype(options, input)
        table = self._table()
        batch = self._look_up(table, input, target, accumulator(input.dtype))
        operands = input, target, self.weight, batch.sources, batch.rates
        loss, evidence = _apply_noisy(operands, options)
        upkeep.learn(self, table, batch, evidence)
        return loss if shape is None or options.reduction != "none" else loss.view(shape)

    def _through_head(self, head: Head, plan: Plan) -> Tensor:
        check_noisy_options(plan.options)
        table = self._table()
        probe = head.features.detach()[:, :8] + head.weight.detach()[0, :8]
        batch = self._look_up(table, probe, head.target, accumulator(plan.dtype))
        loss, evidence = head_loss(head._replace(rows=batch.sources, scalars=batch.rates), plan)
        assert evidence is not None
        upkeep.learn(self, table, batch, evidence)
        return loss

    def _look_up(
        self, table: Table, input: Tensor, target: Tensor, dtype: torch.dtype
    ) -> upkeep.Batch:
        check_hard_labels(target)
        if target.shape != input.shape[:1]:
            raise target_error(input, target, input.shape[:1])
        if not input.device == target.device == table.counts.device:
            raise ValueError(
                f"input is on {input.device}, target on {target.device} and the noise table on "
                f"{table.counts.device}; move them, and the loss module, to one device"
            )
        return upkeep.look_up(self, table, input, target, dtype)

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
        check_hard_labels(target)
        dtype = accumulator(self._scores(input).dtype)
        options = self._options()._replace(reduction="none", z_loss=0.0, out_dtype=dtype)
        return row_loss(input, target, None, None, None, None, options, self.class_dim).neg().exp()

    def noise_rate(self) -> float:
        """The estimated share of wrong labels in the recent batches.

        Returns:
            A number from 0 to 1. It is 0 before the first batch.
        """
        own, stray, total = self._sums()
        # A label that is drawn at random is right now and then.
        return 1 - (own + stray / self.num_classes) / total if total else 0.0

    def _sums(self) -> list[int]:
        counts = self.counts
        return torch.stack([counts[:, 0].sum(), counts[:, STRAY].sum(), counts.sum()]).tolist()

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
        _, stray, total = self._sums()
        uniform = stray / max(total, 1)
        labels = torch.arange(self.num_classes, device=self.counts.device)
        slots = noise_table.shares(self._table(), labels, torch.float32)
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
        sources, rates = noise_table.look_up(self._table(), labels, accumulator(dtype))
        return NoiseTable(sources, rates[:, :SLOTS], rates[:, SLOTS], rates[:, SLOTS + 1])

    def extra_repr(self) -> str:
        return self._describe("num_classes")

    def _identity(self) -> dict[str, int]:
        return {"num_classes": self.num_classes, "slots": SLOTS}

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._before_load(state_dict, prefix)
        keys = [prefix + name for name in Table._fields]
        if all(key in state_dict for key in keys) and not state_dict[keys[1]].is_meta:
            state_dict.update(zip(keys, _restored(*map(state_dict.get, keys[:2])), strict=True))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._note_if_raw(name, tensor)
        super().register_buffer(name, tensor, persistent)

    def _renewed(self) -> None:
        super()._renewed()
        self._token = upkeep.token_of(self, self._token)


def _restored(rivals: Any, counts: Any) -> Table:
    """A sound table from stored tensors, which may have been averaged or cast with the weights."""
    if (counts < 0).any() or counts.isnan().any():
        raise RuntimeError(
            "the noise table's counts are negative or NaN: the state dict is damaged"
        )
    if counts.float().sum() > _MOST_COUNT:  # as after a cast to float16
        counts = torch.zeros_like(counts)
    counts, classes = counts.long().clone(memory_format=torch.contiguous_format), len(counts)
    sound = (rivals >= 0) & (rivals < classes)
    if rivals.is_floating_point():
        # A mean of two classes, or one that was rounded, names no class.
        exact = (rivals - rivals.round()).abs() <= 1e-6 * rivals
        sound &= exact & (rivals < 2 / torch.finfo(rivals.dtype).eps)
        rivals = rivals.round()
    rivals = rivals.where(sound, 0).int().contiguous()
    counts[:, STRAY] += counts[:, 1:SLOTS].where(~sound, 0).sum(1)
    counts[:, 1:SLOTS] *= sound
    counts[:, CLAIM] = 0
    return Table(rivals, counts, noise_table.totals_of(rivals, counts))
