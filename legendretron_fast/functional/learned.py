"""The losses and maps that have parameters: the monotone net and the canonical link."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from .._core.checks import check_float, check_positive
from .._ops.backends import on_host
from .._ops.operations import NET, SQUASH
from .._options import Options
from ._rows import row_loss, row_map

_Arguments = ParamSpec("_Arguments")


def _asks_for_learn_scale(function: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """Warn when `learn_scale` is left out: the module's default is not the function's."""
    message = (
        f"{function.__name__} takes learn_scale=True by default, but LegendreTronLoss takes False "
        "unless init='paper', and then the same parameters give another result. Pass "
        "learn_scale=criterion.learn_scale."
    )

    @functools.wraps(function)
    def asking(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        if "learn_scale" not in kwargs and not torch.compiler.is_compiling():
            warnings.warn(message, stacklevel=2)
        return function(*args, **kwargs)

    return asking


def _stack_link(pairs: tuple[Tensor, Tensor], backend: str) -> Tensor:
    weights, rates = pairs
    check_float("the link's weights", weights, weights)
    check_float("the link's rates", rates, rates)
    if weights.dim() != 1 or weights.shape != rates.shape or weights.device != rates.device:
        raise ValueError(
            "the link's weights and rates must be vectors of one length on one device, got "
            f"{tuple(weights.shape)} on {weights.device} and {tuple(rates.shape)} on {rates.device}"
        )
    link = torch.stack([weights, rates])
    if on_host(backend, link):
        check_positive(link)
    return link


@_asks_for_learn_scale
def monotone_net(
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    centered: bool = True,
    learn_scale: bool = True,
    dim: int = -1,
    backend: str = "auto",
) -> Tensor:
    """The monotone net alone, along `dim`.

    `rows`, `scalars`, `width` and `learn_scale` are a `LegendreTronLoss`'s. `centered` makes
    the net's units blind to a constant added to a row that has no mask; the paper's "softmax+" has
    it off. A mask is a logit of −9,000 or less: the net reads it as 0, and hands it on unchanged.

    Always pass `learn_scale`: its default is not the module's, and leaving it out warns.
    """
    options = Options(
        loss="softmax" if centered else "softmax+",
        backend=backend,
        width=width,
        learn_scale=learn_scale,
    )
    return row_map(NET, input, (rows, scalars), options, dim)


@_asks_for_learn_scale
def legendretron_loss(
    input: Tensor,
    target: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    learn_scale: bool = True,
    squash: str = "softmax",
    link: tuple[Tensor, Tensor] | None = None,
    objective: str = "likelihood",
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    class_dim: int = 1,
    backend: str = "auto",
) -> Tensor:
    """The loss of `LegendreTronLoss`, from its `rows`, `scalars`, `width` and `learn_scale`.

    `squash="canonical"` takes `link=(weights, rates)`, as in `canonical_link_loss`.

    Always pass `learn_scale`: its default is not the module's, and leaving it out warns.
    """
    options = Options(
        loss=squash,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        backend=backend,
        width=width,
        objective=objective,
        learn_scale=learn_scale,
    )
    pairs = None if link is None else _stack_link(link, backend)
    return row_loss(input, target, weight, rows, scalars, pairs, options, class_dim)


def canonical_link_loss(
    input: Tensor,
    target: Tensor,
    weights: Tensor,
    rates: Tensor,
    *,
    objective: str = "likelihood",
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    class_dim: int = 1,
    backend: str = "auto",
) -> Tensor:
    """The loss of the link φ(t) = Σ_k weights_k · exp(rates_k · t), for any positive pairs.

    Under `objective="fenchel_young"` the pairs still take the likelihood's gradient: minimising
    a Fenchel-Young loss over its own entropy would collapse the entropy. `weight` is the class
    weights, as in `cross_entropy`.
    """
    options = Options(
        loss="canonical",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        backend=backend,
        objective=objective,
    )
    return row_loss(
        input,
        target,
        weight,
        None,
        None,
        _stack_link((weights, rates), backend),
        options,
        class_dim,
    )


def canonical_log_prob(
    input: Tensor, weights: Tensor, rates: Tensor, *, dim: int = -1, backend: str = "auto"
) -> Tensor:
    """The canonical link's log-probabilities along `dim`."""
    options = Options(loss="canonical", backend=backend)
    return row_map(SQUASH, input, (_stack_link((weights, rates), backend),), options, dim)
