"""Read a state dict of the LegendreTron authors' code into the packed layout."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._core.checks import check_net_size
from .._core.net_layout import scalar_count, unpack


def _entry(state: Mapping[str, Tensor], key: str, *shape: int) -> Tensor:
    if key not in state:
        raise ValueError(f"the state dict has no {key!r}; it must be one of the authors' link")
    value = torch.as_tensor(state[key]).detach()
    if shape and value.squeeze().shape != tuple(n for n in shape if n != 1):
        raise ValueError(f"{key!r} must have shape {shape}, got {tuple(value.shape)}")
    return value.reshape(shape) if shape else value


def pack(state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, int]:
    """`rows`, `scalars` and the width, in the state's dtype and on its device."""
    first = _entry(state, "cpflows.0.icnn.Wzs.0.weight")
    if first.dim() != 2:
        raise ValueError(f"'cpflows.0.icnn.Wzs.0.weight' must be a matrix, got {first.shape}")
    width, logits = first.shape
    blocks = len({key.split(".")[1] for key in state if key.startswith("cpflows.")})
    depth = len({key.split(".")[4] for key in state if key.startswith("cpflows.0.icnn.Wzs.")}) - 1
    check_net_size(blocks, width, depth)
    rows = first.new_empty(blocks, width * depth + 1, logits)
    scalars = first.new_empty(blocks, scalar_count(width, depth))
    for j in range(blocks):
        _pack_block(state, f"cpflows.{j}.", rows[j], scalars[j], width, depth)
    return rows, scalars, width


def _pack_block(
    state: Mapping[str, Tensor], prefix: str, rows: Tensor, scalars: Tensor, width: int, depth: int
) -> None:
    def read(key: str, *shape: int) -> Tensor:
        return _entry(state, f"{prefix}icnn.{key}", *shape)

    h, logits = width // 2, rows.shape[1]
    units, raw = rows[:-1].view(depth, width, logits), unpack(scalars, width, depth)
    raw.quadratic.copy_(_entry(state, prefix + "w0", 1)[0])
    raw.gain.copy_(_entry(state, prefix + "w1", 1)[0])
    raw.out_log_scale.copy_(read(f"actnorms.{depth - 1}.logs", 1)[0])
    raw.out_weight.copy_(read(f"Wzs.{depth}.weight", width))
    rows[-1] = read(f"Wxs.{depth - 1}.weight", logits)
    units[0], raw.bias[0] = read("Wzs.0.weight", width, logits), read("Wzs.0.bias", width)
    for below in range(depth - 1):
        halves = (f"Wxs.{below}", f"Wx2s.{below}")
        units[below + 1] = torch.cat([read(f"{half}.weight", h, logits) for half in halves])
        raw.bias[below + 1] = torch.cat([read(f"{half}.bias", h) for half in halves])
        raw.link_weight[below] = read(f"Wzs.{below + 1}.weight", h, width)
        raw.link_bias[below] = read(f"Wzs.{below + 1}.bias", h)
        raw.shift[below] = read(f"actnorms.{below}.b", h)
        raw.log_scale[below] = read(f"actnorms.{below}.logs", h)
