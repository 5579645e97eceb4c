"""The head's loss and its gradients, in one sweep over the chunks.

An unfused head takes three matrix products. Recomputing the logits in the backward pass would make
four, so where the upstream gradient is one number the gradients come early, with the loss.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.checks import check_labels
from ..._options import Operands, Options, class_count
from ...reference.noisy import FIELDS
from ..backends import wants_reference
from ..operations import Operation, row_loss_of
from ..plan import NO_NEEDS, Needs, Outcome, Plan, scale_on_host
from .chunks import Chunks, Planner

_LINEAR = frozenset(["input", "head_weight", "head_bias"])
_SUMMED = "rows", "scalars", "link"  # over the chunks


def comes_early(operands: Operands, options: Options) -> bool:
    """float16 waits: a loss scale must multiply the logits' gradient before that is rounded.

    So does the reference, whose own use of autograd must not run inside a checkpointed forward.
    """
    features = operands.input
    return not (
        options.reduction == "none"
        or (options.logits_dtype or features.dtype) is torch.float16
        or wants_reference(options.backend, features)
    )


def scaled(
    grads: Operands, operands: Operands, options: Options, grad: Tensor, in_place: bool = False
) -> Operands:
    """Early gradients times `grad`, in their operands' dtypes, without reading it on the host.

    It may be infinite, as when a summed loss is divided by a token count of 0. So what no counted
    row has added to is multiplied by 0 instead, and stays zero.
    """
    target, found = operands.target, {}
    if target.is_floating_point():
        counted = target.new_ones(target.shape[0], dtype=torch.bool)
    else:
        counted = target.long() != options.ignore_index
    shared = torch.where(counted.any(), grad, 0.0)
    for name, total, operand in zip(grads._fields, grads, operands, strict=True):
        if total is None:
            continue
        factor = shared
        if name in ("input", "scalars"):  # of which the net may hold some fixed
            factor = torch.where(counted[:, None] if name == "input" else total != 0, grad, 0.0)
        if in_place:  # or rounded in the same pass
            out = total if total.dtype is operand.dtype else operand.new_empty(total.shape)
            found[name] = torch.mul(total, factor, out=out)
        else:
            found[name] = total * factor
    return Operands(**found)


class HeadLossPlan(Plan):
    def __init__(
        self,
        operation: Operation,
        operands: Operands,
        options: Options,
        needs: Needs,
        planned: Planner,
    ) -> None:
        super().__init__(operation, operands, options, needs)
        self.planned, self.chunks = planned, Chunks(operands, options)
        self.early = bool(needs) and comes_early(operands, options)
        self.dtype = operation.result(operands, options)[1]
        self.row_loss = row_loss_of(operands)
        self.row_needs = needs - _LINEAR | ({"input"} if needs & _LINEAR else NO_NEEDS)
        self.row_options = options._replace(
            reduction="none" if options.reduction == "none" else "sum",
            out_dtype=self.chunks.wide,
            logits_dtype=None,
            chunk_rows=None,
            overwrite=True,
        )

    def forward(self, operands: Operands, upstream: Tensor | float | None = None) -> Outcome:
        return self._sweep(operands, upstream if self.early else None)

    def backward(
        self, grad: Tensor, saved: Tensor | None, operands: Operands, early: Operands | None = None
    ) -> Operands:
        if early is not None:
            # A rank that swept again by itself would wait for the others for ever.
            if not self.chunks.on_host or self.options.shard is not None:
                return scaled(early, operands, self.options, grad, in_place=True)
            if scale_on_host(early, grad):
                return early
        return self._sweep(operands, grad.to(self.chunks.wide))[2] or Operands()

    def _divisor(self, operands: Operands, ignored: Tensor | None) -> Tensor:
        """Of a mean."""
        target, weight, wide = operands.target, operands.weight, self.chunks.wide
        if ignored is None:
            return target.new_full((), len(target), dtype=wide)
        if weight is None:
            return (~ignored).sum().to(wide)
        # A label out of range raises later or, on a GPU, makes the loss NaN.
        return weight.to(wide)[target.clamp(0, len(weight) - 1)].masked_fill(ignored, 0.0).sum()

    def _sweep(self, operands: Operands, upstream: Any) -> Outcome:
        """With an `upstream` gradient it finds the gradients, in the accumulator's dtype."""
        options, features, target = self.options, operands.input, operands.target
        ignored = divisor = None
        if not target.is_floating_point():
            operands = operands._replace(target=target.long())
            ignored = operands.target == options.ignore_index
        if options.reduction == "mean":
            # The mean of no rows is NaN with zero gradients, as in torch.
            divisor = self._divisor(operands, ignored)
            upstream = None if upstream is None else upstream / divisor.where(divisor != 0, 1.0)
        elif isinstance(upstream, float):
            upstream = features.new_full((), upstream, dtype=self.chunks.wide)
        try:
            with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
                loss, evidence, grads = self._each_chunk(operands, ignored, upstream)
        except IndexError:  # which counts rows from its chunk's start
            classes = class_count(len(operands.head_weight), options)
            check_labels(operands.target, classes, options.ignore_index)
            raise
        if options.shard is not None and grads is not None and grads.input is not None:
            options.shard.all_reduce(grads.input)
        return (loss if divisor is None else loss / divisor).to(self.dtype), evidence, grads

    def _each_chunk(self, operands: Operands, ignored: Tensor | None, upstream: Any) -> Outcome:
        features, sources, wide = operands.input, operands.sources, self.chunks.wide
        by_row, wanted = self.options.reduction == "none", {}
        loss = features.new_zeros(len(features) if by_row else (), dtype=wide)
        width = 0 if sources is None else FIELDS + sources.shape[-1]
        evidence = loss.new_zeros(len(features), width)
        for name in NO_NEEDS if upstream is None else self.needs:
            # The first chunk overwrites the largest.
            make = loss.new_empty if name == "head_weight" else loss.new_zeros
            wanted[name] = make(getattr(operands, name).shape)
        grads, needs = Operands(**wanted), self.row_needs if wanted else NO_NEEDS
        products, own, first = (
            self.chunks.products(operands),
            self.chunks.of_the_loss(operands),
            True,
        )

        for which, part, logits in self.chunks.each(features, ignored, products):
            if sources is not None:
                own.update(sources=sources[which], rates=operands.rates[which])
            chunk = Operands(logits, operands.target[which], **own)
            plan = self.planned(self.row_loss, chunk, self.row_options, needs)
            grad = upstream[which] if by_row and wanted else upstream
            losses, saved, found = plan.forward(chunk, grad)
            if by_row:
                loss[which] = losses
            else:
                loss += losses
            if saved is not None and width:
                evidence[which] = saved[: len(part) * width].view(-1, width)
            if wanted:
                found = found or plan.backward(grad, saved, chunk)
                if grads.input is not None:
                    grads.input[which] = products.features_gradient(len(part)).to(wide)
                if grads.head_weight is not None:
                    products.add_weight_gradient(grads.head_weight, logits, part, first)
                if grads.head_bias is not None:
                    grads.head_bias.add_(logits.sum(0, dtype=wide))
                if grads.target is not None:
                    grads.target[which] = found.target.to(wide)
                for name in needs.intersection(_SUMMED):
                    wanted[name].add_(getattr(found, name))
            first = False
            del logits, chunk, found  # oneDNN allocates the next chunk anew
        if first and grads.head_weight is not None:
            grads.head_weight.zero_()
        return loss, evidence.view(-1), grads if wanted else None
