"""The starts that look at no data."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._core.net_layout import SCALE_FLOOR, unpack
from ...reference.net import monotone_net, sp

_IDENTITY_SCALE = 0.1  # of nn.Linear's
_SLOWEST_RATE, _FASTEST_FREE_RATE = 0.03, 0.3
_FLOOR_LOG_WEIGHT = -2.0  # the slowest term starts with weight exp(-2) / C, the fastest with 1 / C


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


@torch.no_grad()
def init_link(link: Tensor) -> None:
    along = torch.linspace(0, 1, link.shape[1], dtype=torch.float64, device="cpu")
    rates = _SLOWEST_RATE * torch.exp(along * math.log(_FASTEST_FREE_RATE / _SLOWEST_RATE))
    link.copy_(torch.stack([_FLOOR_LOG_WEIGHT * (1 - along), rates.logit()]).to(link.dtype))


@torch.no_grad()
def write_back(loss: nn.Module, name: str, value: Tensor) -> None:
    """Keep `value`, which was read from `loss` and then written to.

    Under a parametrization it is only a temporary. As torch does when it registers one, take the
    identity for a missing inverse.
    """
    if is_parametrized(loss, name):
        chain = loss.get_submodule(f"parametrizations.{name}")
        if all(hasattr(step, "right_inverse") for step in chain.children()):
            setattr(loss, name, value.detach().clone())
        else:
            chain.get_parameter("original").copy_(value)
