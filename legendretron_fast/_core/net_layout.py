"""How the monotone net's raw parameters are packed into two tensors.

With H = width, h = H / 2, D = depth and r = H * D units a block:

    rows     (blocks, r + 1, K)   each unit's weights on the logits, layer by layer, then ℓ's
    scalars  (blocks, S)          the fields of `Scalars`, in order, each flattened

Above layer 0, the first h units of a layer are "linked": they read the layer below.
This is a stored format, and csrc/ and kernels/ index it directly.
"""

from typing import NamedTuple

from torch import Tensor

SCALE_FLOOR = 1e-3  # added to each exp(log scale), as in the authors' actnorm


class Scalars(NamedTuple):
    """Views of one block's scalars. The comments give the authors' names."""

    quadratic: Tensor  # ()               w0
    gain: Tensor  # ()                    w1
    out_log_scale: Tensor  # ()           actnorms.<D-1>.logs
    out_weight: Tensor  # (H,)            Wzs.<D>.weight
    bias: Tensor  # (D, H)                Wzs.0.bias, then Wxs.<l-1>.bias beside Wx2s.<l-1>.bias
    link_bias: Tensor  # (D - 1, h)       Wzs.<l>.bias
    shift: Tensor  # (D - 1, h)           actnorms.<l-1>.b
    log_scale: Tensor  # (D - 1, h)       actnorms.<l-1>.logs
    link_weight: Tensor  # (D - 1, h, H)  Wzs.<l>.weight


def scalar_count(width: int, depth: int) -> int:
    return 3 + width + width * depth + (depth - 1) * (width // 2) * (3 + width)


def unpack(block: Tensor, width: int, depth: int) -> Scalars:
    """Name the parts of one row of `scalars`."""
    linked = (depth - 1, width // 2)
    shapes = [(), (), (), (width,), (depth, width), linked, linked, linked, (*linked, width)]
    views, start = [], 0
    for shape in shapes:
        size = 1
        for extent in shape:
            size *= extent
        views.append(block[start : start + size].view(shape))
        start += size
    return Scalars(*views)
