"""The head's three matrix products."""

import torch
from torch import Tensor

# Below this many weights, preparing a oneDNN kernel for a new shape costs more than it saves.
# Above, its byte offsets would pass 32 bits, which has not been tried.
_ONEDNN_WEIGHTS = range(2**20, 2**29)
_FEWEST_CLASSES = 1024  # in a block of the weight's gradient


def suits_onednn(weight: Tensor) -> bool:
    """Whether to multiply by `weight` through the oneDNN op that Inductor uses for linear layers.

    `torch.mm` sends float32 to MKL, which on an AMD Zen 5 takes about 1.7 times as long on a
    chunk. Half precision goes to oneDNN anyway.
    """
    return (
        weight.is_cpu
        and weight.dtype is torch.float32
        and weight.is_contiguous()
        and weight.numel() in _ONEDNN_WEIGHTS
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch._C._get_mkldnn_enabled()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight, bias, "none", [], "")


def logits(features: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
    """features · weightᵀ + bias. Where the product can, it reuses `buffer`'s warm pages."""
    if suits_onednn(weight):
        return _onednn_linear(features, weight, bias)
    out = buffer[: len(features)]
    if bias is None:
        return torch.mm(features, weight.T, out=out)
    return torch.addmm(bias, features, weight.T, out=out)


def features_gradient(d_logits: Tensor, weight: Tensor) -> Tensor:
    return _onednn_linear(d_logits, weight.T, None) if suits_onednn(weight) else d_logits @ weight


def add_weight_gradient(total: Tensor, d_logits: Tensor, features: Tensor, first: bool) -> None:
    """Add to `total`, or overwrite it if `first`, with nothing rounded to half precision."""
    beta = 0 if first else 1
    if d_logits.dtype is total.dtype:
        total.addmm_(d_logits.T, features, beta=beta)
        return
    # Either way needs a float32 temporary, which blocks of classes keep no larger than the chunk.
    step = max(d_logits.numel() // max(features.shape), _FEWEST_CLASSES)
    for block, part in zip(total.split(step), d_logits.split(step, 1), strict=True):
        if part.is_cuda:
            update = torch.mm(part.T, features, out_dtype=total.dtype)
            (block.copy_ if first else block.add_)(update)
        else:
            block.addmm_(part.to(total.dtype).T, features.to(total.dtype), beta=beta)
