"""Logits → softcap → net → allowed classes → an answer: the twins of the fused predictions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.allowed import ranked
from .._options import TRAITS, Options
from . import pipeline

Given = Tensor | None


def _scores(input: Tensor, rows: Given, scalars: Given, options: Options) -> Tensor:
    z = pipeline.net(input, rows, scalars, options)
    z = z if rows is None else pipeline.round_the_net(input, z, options)
    return F.pad(z, (0, TRAITS[options.loss].fixed_class))


def log_prob(
    input: Tensor, rows: Given, scalars: Given, link: Given, allowed: Given, options: Options
) -> Tensor:
    z = _scores(input, rows, scalars, options)
    if allowed is not None:
        z = z.where(allowed, -torch.inf)
    if link is None:
        return z.log_softmax(-1)
    return pipeline.squash(z, link, options._replace(softcap=None))


def prob(
    input: Tensor, rows: Given, scalars: Given, link: Given, allowed: Given, options: Options
) -> Tensor:
    return log_prob(input, rows, scalars, link, allowed, options).exp()


def predict(
    input: Tensor, rows: Given, scalars: Given, link: Given, allowed: Given, options: Options
) -> Tensor:
    """Every squash keeps the order of z, so the link plays no part."""
    z = _scores(input, rows, scalars, options)
    if allowed is None:
        return z.argmax(-1)
    return ranked(z, allowed).argmax(-1).where(allowed.any(-1), -1)
