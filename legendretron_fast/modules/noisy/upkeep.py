"""Reading the table before a batch's loss, and teaching it afterwards.

Both depend on what goes on at run time: a recomputation, or other processes. So a tracer sees them
as two custom ops, which find their module by its token.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.torch_state import EAGER, TRACED, in_backward, in_function, mode, offloading
from ..._ops.planning import planned_table
from ...reference import noise_table
from ...reference.noise_table import CLAIM, SLOTS, Table
from .replay import Replays

_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_replays: "weakref.WeakKeyDictionary[Any, Replays]" = weakref.WeakKeyDictionary()
_tokens = itertools.count()
_traced = {"learns": False}  # written and never read: see `look_up`


class Batch(NamedTuple):
    """The table's lines for some rows, which later changes leave alone."""

    sources: Tensor
    rates: Tensor
    labels: Tensor | None  # to learn from


def token_of(loss: Any, token: Tensor | None) -> Tensor:
    """`token` if it is this module's, and not that of one that it was copied from.

    It is a tensor, since torch.compile would compile anew for each value of an integer.
    """
    if not isinstance(token, Tensor) or _owners.get(int(token)) is not loss:
        number = next(_tokens)
        _owners[number], token = loss, torch.tensor(number, device="cpu")
    return token


def _look_up(
    loss: Any, table: Table, input: Tensor, labels: Tensor, dtype: torch.dtype, grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    sources, rates = planned_table(table, labels, dtype, loss.backend).look_up(table, labels)
    if in_backward():
        return _replays.get(loss, Replays()).recall(input, labels, sources, rates)
    if offloading() if grad else in_function():
        replays = _replays.setdefault(loss, Replays())
        replays.remember(input, labels, sources, rates, grad, loss.training)
    return sources, rates, labels


def _shared(loss: Any) -> bool:
    if not (loss.sync and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(loss.process_group) > 1


def _learn(loss: Any, table: Table, labels: Tensor, *rest: Tensor) -> None:
    plan = planned_table(table, labels, rest[-1].dtype, loss.backend)
    if not _shared(loss):
        plan.settle(table, plan.tally(table, labels, *rest))
        return
    # The ranks' batches may differ in size, so they exchange what those add to the counts.
    added = torch.zeros_like(table.counts)
    rows = plan.tally(table._replace(counts=added), labels, *rest)
    claims = added[:, CLAIM].clone()
    added[:, CLAIM] = rows
    dist.all_reduce(added, group=loss.process_group)
    dist.all_reduce(claims, dist.ReduceOp.MAX, group=loss.process_group)
    rows.copy_(added[0, CLAIM])
    added[:, CLAIM] = claims
    table.counts.add_(added)
    plan.settle(table, rows)


@torch.library.custom_op("legendretron_fast::noise_look_up", mutates_args=())
def _look_up_op(
    rivals: Tensor,
    counts: Tensor,
    totals: Tensor,
    input: Tensor,
    labels: Tensor,
    dtype: torch.dtype,
    grad: bool,
    token: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    loss = _owners[int(token)]
    if grad and loss.training and in_backward() and loss not in _replays:
        raise RuntimeError(
            "the compiler recomputes NoisyLabelLoss in the backward pass, when its table has "
            "changed. Take the loss outside the checkpointed part, or compile only the model"
        )
    table = Table(rivals, counts, totals)
    sources, rates, due = _look_up(loss, table, input, labels.contiguous(), dtype, grad)
    return sources, rates, due.clone()


@_look_up_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    labels, dtype = arguments[4:6]
    rows = labels.shape[0]
    rates = labels.new_empty(rows, SLOTS + 2, dtype=dtype)
    return labels.new_empty(rows, SLOTS), rates, labels.new_empty(rows)


@torch.library.custom_op("legendretron_fast::noise_learn", mutates_args=Table._fields)
def _learn_op(
    rivals: Tensor,
    counts: Tensor,
    totals: Tensor,
    labels: Tensor,
    sources: Tensor,
    rates: Tensor,
    evidence: Tensor,
    token: Tensor,
) -> None:
    _learn(_owners[int(token)], Table(rivals, counts, totals), labels, sources, rates, evidence)


def look_up(loss: Any, table: Table, input: Tensor, target: Tensor, dtype: torch.dtype) -> Batch:
    """`input` is (N, any), and only serves to recognise the batch."""
    how, labels = mode((input,)), target.long().contiguous()
    grad = torch.is_grad_enabled()
    learns = loss.training and grad
    if how is EAGER and not input.is_meta:
        sources, rates, labels = _look_up(loss, table, input, labels, dtype, grad)
    elif how is TRACED:
        if learns:
            # A graph's own checkpoint would recompute from the changed table. Dynamo allows no
            # side effect in one, so this makes it leave the checkpoint to eager torch.
            _traced["learns"] = True
        arguments = input.detach(), labels, dtype, grad, loss._token
        sources, rates, labels = torch.ops.legendretron_fast.noise_look_up(*table, *arguments)
    else:  # torch.func allows no side effect, and an exported program has no module to teach
        return Batch(*noise_table.look_up(table, labels, dtype), None)
    return Batch(sources, rates, labels if learns else None)


def learn(loss: Any, table: Table, batch: Batch, evidence: Tensor) -> None:
    if batch.labels is None:
        return
    arguments = batch.labels, batch.sources, batch.rates, evidence
    if mode((evidence,)) is EAGER:
        _learn(loss, table, *arguments)
    else:
        torch.ops.legendretron_fast.noise_learn(*table, *arguments, loss._token)
