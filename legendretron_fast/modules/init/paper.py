"""`init="paper"`: the net's actnorms are set from the first training batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.devices import collective_devices
from ..._core.net_layout import SCALE_FLOOR, unpack
from ..._core.torch_state import is_fsdp_managed, is_replica, transforming
from ..._options import TRAITS, Options, accumulator
from ...reference import pipeline
from ...reference.masks import clear_masks
from ...reference.net import block_map, blocks_of, sp
from .draw import write_back

# The values of a loss's `_pending`, which its state dict stores. Release 0.1.0 stored `ALWAYS`.
DONE, ALWAYS, IF_UNTOUCHED = 0, 1, -1

_CONSTANT = 1e-5  # a unit with less spread than this over the batch keeps scale 1


def _untouched(scalars: Tensor, loss: Any) -> Tensor:
    """Whether the actnorms are still all 0, as they were drawn.

    A copy that has since been given averaged weights is pending by its flag, but not by this.
    """
    blocks = [unpack(block, loss.width, loss.depth) for block in scalars]
    parts = [p.flatten() for b in blocks for p in (b.shift, b.log_scale, b.out_log_scale)]
    return (torch.cat(parts) == 0).all()


def is_due(loss: Any) -> bool:
    """Whether `loss` is to take the paper's start from this batch."""
    if not (getattr(loss, "_pending", DONE) and loss.training and torch.is_grad_enabled()):
        return False
    unknown = torch.compiler.is_compiling() or transforming() or loss.scalars.is_meta
    if loss._pending == ALWAYS or unknown or _untouched(loss.scalars.detach(), loss):
        return True
    loss._pending = DONE
    return False


def check_can_start(loss: torch.nn.Module) -> None:
    if is_fsdp_managed(loss):
        raise RuntimeError(
            "init='paper' cannot start under FSDP2, which would discard the result; take the loss "
            "of one training batch before calling fully_shard, or use init='identity'"
        )
    if is_replica(loss) or transforming():
        raise RuntimeError(
            "init='paper' cannot start inside nn.DataParallel or a torch.func transform; take the "
            "loss of one training batch outside it first, or use init='identity'"
        )


def _total(part: Tensor) -> Tensor:
    """The sum over all processes."""
    if not (dist.is_available() and dist.is_initialized()):
        return part
    carried = part
    if part.is_cpu and not torch.compiler.is_compiling() and "cpu" not in collective_devices():
        carried = part.to(collective_devices()[0])
    dist.all_reduce(carried)
    return carried.to(part.device)


def _count(counted: Tensor) -> Tensor:
    return _total(counted.sum(0))


def _any_counted(counted: Tensor) -> bool:
    """Whether some process has a row to start from. Where values cannot be read, it is assumed."""
    return torch.compiler.is_compiling() or counted.is_meta or bool(_count(counted))


def _moments(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """−mean and −log(std) over the counted rows of every process."""
    rows = _count(counted).clamp_min(1)
    mean = _total(values.masked_fill(~counted, 0.0).sum(0)) / rows
    std = (_total((values - mean).masked_fill(~counted, 0.0).square().sum(0)) / rows).sqrt()
    return -mean, torch.where(std > _CONSTANT, -(std + 1e-6).log(), 0.0)


def _normalise(
    x: Tensor, counted: Tensor, rows: Tensor, scalars: Tensor, width: int, centered: bool
) -> Tensor:
    """`scalars`, with each actnorm set to standardise its input over the counted rows of `x`.

    `x` is what the net reads, with its masks cleared.
    """
    h = width // 2
    rows, scalars = rows.to(x.dtype), scalars.to(x.dtype, copy=True)
    counted = (counted & x.isfinite().all(-1))[:, None]
    for units, linear, raw in blocks_of(rows, scalars, width, centered):
        hidden = sp(x @ units[0].T + raw.bias[0])
        for below in range(len(units) - 1):
            t = x @ units[below + 1].T + raw.bias[below + 1]
            linked = (
                t[:, :h] + (hidden @ sp(raw.link_weight[below]).T + raw.link_bias[below]) / width
            )
            shift, log_scale = _moments(linked, counted)
            raw.shift[below], raw.log_scale[below] = shift, log_scale
            linked = (linked + shift) * (log_scale.exp() + SCALE_FLOOR)
            hidden = sp(torch.cat([linked, t[:, h:]], -1))
        potential = hidden @ sp(raw.out_weight) / width + x @ linear
        raw.out_log_scale.copy_(_moments(potential[:, None], counted)[1][0])
        x = block_map(x, units, linear, raw, True)
    return scalars


def standardise(
    loss: Any, scalars: Tensor, x: Tensor, counted: Tensor, rows: Tensor, centered: bool
) -> None:
    """Write the start for a net with `rows` that reads `x` into `scalars`, the loss's own."""
    if not _any_counted(counted):
        return
    before = scalars.to(x.device)
    start = _normalise(x, counted, rows, before, loss.width, centered).to(scalars.dtype)
    if loss._pending == IF_UNTOUCHED:  # a compiled graph could not ask this in `is_due`
        start = start.where(_untouched(before, loss), before)
    scalars.copy_(start.to(scalars.device))
    write_back(loss, "scalars", scalars)
    loss._pending = DONE


def initialise(loss: Any, logits: Tensor, target: Tensor, options: Options) -> None:
    """Start `loss` from a batch of logits (N, K)."""
    counted = (logits < torch.inf).all(-1)
    if not target.is_floating_point():
        counted &= target.long() != options.ignore_index
    device = "cpu" if logits.is_meta else logits.device.type
    with torch.no_grad(), torch.autocast(device, enabled=False):
        x = clear_masks(pipeline.net(logits.to(accumulator(logits.dtype)), None, None, options))
        standardise(loss, loss.scalars, x, counted, loss.rows, not TRAITS[options.loss].fixed_class)
