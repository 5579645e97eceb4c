"""Starting values for the monotone net."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ._core.net_layout import SCALE_FLOOR, unpack
from .reference.net import block_map, blocks_of, monotone_net, sp

_IDENTITY_SCALE = 0.1  # of nn.Linear's
_CONSTANT = 1e-5  # a unit with less spread than this over the batch keeps scale 1


def _like_linear(rows: Tensor, scalars: Tensor, width: int) -> None:
    """Uniform in ±1 / √fan_in, as `nn.Linear` has it. The actnorms start neutral."""
    depth, by_logits, by_width = (rows.shape[1] - 1) // width, rows.shape[2] ** -0.5, width**-0.5
    rows.uniform_(-by_logits, by_logits)
    scalars.zero_()
    for block in scalars:
        raw = unpack(block, width, depth)
        raw.bias.uniform_(-by_logits, by_logits)
        for part in (raw.out_weight, raw.link_bias, raw.link_weight):
            part.uniform_(-by_width, by_width)


@torch.no_grad()
def unit_scale(scalars: Tensor) -> None:
    """Set a = 1."""
    scalars[:, 0] = math.log(math.e - 1)


@torch.no_grad()
def init_paper(rows: Tensor, scalars: Tensor, width: int) -> None:
    """The authors' start, up to `normalise`."""
    _like_linear(rows, scalars, width)
    scalars[:, :2].normal_()


@torch.no_grad()
def init_identity(rows: Tensor, scalars: Tensor, width: int, centered: bool) -> None:
    """A net that is close to z = x, and far enough from it to learn."""
    _like_linear(rows, scalars, width)
    rows.mul_(_IDENTITY_SCALE)
    rows[:, -1] = 0
    unit_scale(scalars)
    scalars[:, 1] = 1
    # ℓ cancels each block's output at 0, which leaves z − x of second order in the small rows.
    origin = rows.new_zeros(1, rows.shape[2])
    for j in range(len(rows)):
        block = rows[j : j + 1], scalars[j : j + 1]
        gain = sp(scalars[j, 1]) * (1 + SCALE_FLOOR)
        rows[j, -1] = -monotone_net(origin, *block, width=width, centered=centered)[0] / gain


def is_due(loss: torch.nn.Module) -> bool:
    """Whether `loss` is to take the paper's start from this batch."""
    return getattr(loss, "_pending", False) and loss.training and torch.is_grad_enabled()


def check_can_start(loss: torch.nn.Module) -> None:
    if getattr(loss, "_is_fsdp_managed_module", False):
        raise RuntimeError(
            "init='paper' cannot start under FSDP2, which would discard the result; take the loss "
            "of one training batch before calling fully_shard, or use init='identity'"
        )
    if getattr(loss, "_is_replica", False) or torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "init='paper' cannot start inside nn.DataParallel or a torch.func transform; take the "
            "loss of one training batch outside it first, or use init='identity'"
        )


def _total(part: Tensor) -> Tensor:
    """The sum over all processes."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(part)
    return part


def _count(counted: Tensor) -> Tensor:
    return _total(counted.sum(0))


def any_counted(counted: Tensor) -> bool:
    """Whether some process has a row to start from. Where values cannot be read, it is assumed."""
    return torch.compiler.is_compiling() or counted.is_meta or bool(_count(counted))


def _moments(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """−mean and −log(std) over the counted rows of every process."""
    rows = _count(counted).clamp_min(1)
    mean = _total(values.masked_fill(~counted, 0.0).sum(0)) / rows
    std = (_total((values - mean).masked_fill(~counted, 0.0).square().sum(0)) / rows).sqrt()
    return -mean, torch.where(std > _CONSTANT, -(std + 1e-6).log(), 0.0)


@torch.no_grad()
def normalise(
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
