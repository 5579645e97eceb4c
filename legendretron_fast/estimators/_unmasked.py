"""A linear model masks no class: a very low logit of its is the score of a distant row."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._options import MASKED, TRAITS
from ..modules.base import MulticlassLoss
from ..reference.net import block_map, blocks_of


def without_masks(loss: Any, logits: Tensor) -> Any:
    """`loss`, or if it would take one of `logits` for a mask, a copy that predicts without any."""
    if not isinstance(loss, MulticlassLoss) or logits.min() > MASKED:
        return loss
    options, (rows, scalars, _) = loss._options(), loss._learned()

    def capped(x: Tensor) -> Tensor:
        return x if options.softcap is None else options.softcap * torch.tanh(x / options.softcap)

    plain: Any = copy.copy(loss)
    plain.softcap = None
    if rows is None or scalars is None:
        if hasattr(loss, "prob"):  # `predict` and the scores leave the softcap out anyway
            squash = copy.copy(plain).prob
            plain.prob = lambda x: squash(capped(x))
        return plain

    def net(x: Tensor) -> Tensor:
        x, centered = capped(x), not TRAITS[options.loss].fixed_class
        for block in blocks_of(rows, scalars, options.width, centered):
            x = block_map(x, *block, options.learn_scale)
        return x

    plain._link_input, plain._fused = net, lambda *_: None
    return plain
