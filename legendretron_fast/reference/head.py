"""The linear head's logits, all at once."""

import torch.nn.functional as F

from .._options import Operands, Options


def with_logits(operands: Operands, options: Options) -> Operands:
    """The operands of the row operation that follows the head."""
    dtype, target = options.logits_dtype or operands.input.dtype, operands.target
    features, weight = operands.input.to(dtype), operands.head_weight.to(dtype)
    bias = None if operands.head_bias is None else operands.head_bias.to(dtype)
    if target is not None and not target.is_floating_point():
        features = features.masked_fill((target.long() == options.ignore_index)[:, None], 0.0)
    logits = F.linear(features, weight, bias)
    return operands._replace(input=logits, head_weight=None, head_bias=None)
