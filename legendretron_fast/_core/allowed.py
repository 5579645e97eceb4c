"""The `allowed` argument of the prediction methods, which rules classes out after the net."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .shapes import class_dim
from .torch_state import readable


def expanded(allowed: Tensor, scores: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """`allowed`, checked, in the `shape` that the scores have over all classes, along `dim`."""
    if not isinstance(allowed, Tensor) or allowed.dtype is not torch.bool:
        got = allowed.dtype if isinstance(allowed, Tensor) else type(allowed).__name__
        raise TypeError(f"allowed must be a boolean tensor, true at each class to keep; got {got}")
    if allowed.device != scores.device:
        raise ValueError(f"allowed is on {allowed.device}, but the logits are on {scores.device}")
    pairs = zip(reversed(allowed.shape), reversed(shape), strict=False)
    if allowed.dim() > len(shape) or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(
            f"allowed must broadcast to the probabilities' shape {tuple(shape)}, with the classes "
            f"in dimension {dim}; got {tuple(allowed.shape)}"
        )
    whole = allowed.expand(*shape)
    if readable(allowed) and whole.numel():
        open_rows = allowed[(None,) * (len(shape) - allowed.dim())].any(dim)
        if not open_rows.all():
            row = (~open_rows).nonzero()[0].tolist()
            raise ValueError(f"allowed must keep a class in every row, but keeps none in row {row}")
    return whole


def rule_out(scores: Tensor, allowed: Tensor | None, named: int = 1) -> Tensor:
    """`scores`, with −inf at the classes that are not allowed."""
    if allowed is None:
        return scores
    dim = class_dim(scores, named)
    return scores.where(expanded(allowed, scores, scores.shape, dim), -torch.inf)


def ranked(scores: Tensor, allowed: Tensor) -> Tensor:
    """Scores in which every allowed class beats all others, even one whose logit is −inf."""
    return scores.clamp_min(torch.finfo(scores.dtype).min).where(allowed, -torch.inf)


def best_class(scores: Tensor, allowed: Tensor | None, named: int = 1) -> Tensor:
    """The allowed class with the highest score, or −1 where there is none."""
    dim = class_dim(scores, named)
    if allowed is None:
        return scores.argmax(dim)
    allowed = expanded(allowed, scores, scores.shape, dim)
    return ranked(scores, allowed).argmax(dim).where(allowed.any(dim), -1)
