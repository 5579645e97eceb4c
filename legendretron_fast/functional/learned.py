"""The losses and maps that have parameters: the monotone net and the canonical link."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_float, check_positive
from .._ops.backends import on_host
from .._ops.operations import NET, SQUASH
from .._options import PLAIN_SHARE, Operands, Options
from ._rows import row_loss, row_map


def _stack_link(pairs: tuple[Any, Any], backend: str, raw_link: Tensor | None = None) -> Tensor:
    if raw_link is not None:
        raise ValueError("give the link's weights and rates, or raw_link, but not both")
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


def monotone_net(
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    centered: bool = True,
    learn_scale: bool = False,
    dim: int = -1,
    backend: str = "auto",
) -> Tensor:
    """The monotone net of a `LegendreTronLoss` alone, along `dim`.

    A mask is a logit of −9,000 or less: the net reads it as 0, and hands it on unchanged.

    Args:
        input: logits of any shape, with K of them along `dim`.
        rows: the module's, (blocks, width · depth + 1, K).
        scalars: the module's, (blocks, S).
        width: the module's.
        centered: makes the net's units blind to a constant added to a row that has no mask. The
            paper's "softmax+" has it off.
        learn_scale: the module's.
        dim: the dimension of the classes.
        backend: as in `CrossEntropyLoss`.

    Returns:
        z, in the shape of `input`.

    Raises:
        ValueError: `input`, `rows`, `scalars` and `width` do not fit each other.
        TypeError: a tensor is not of a floating-point dtype.

    Example:
        >>> net, logits = lf.LegendreTronLoss(5), torch.randn(8, 5)
        >>> z = lf.functional.monotone_net(logits, net.rows, net.scalars)
        >>> torch.allclose(z, net.net(logits))
        True
    """
    options = Options(
        loss="softmax" if centered else "softmax+",
        backend=backend,
        width=width,
        learn_scale=learn_scale,
    )
    return row_map(NET, Operands(input, rows=rows, scalars=scalars), options, dim)


def legendretron_loss(
    input: Tensor,
    target: Tensor,
    rows: Tensor,
    scalars: Tensor,
    *,
    width: int = 2,
    learn_scale: bool = False,
    plain_share: float = PLAIN_SHARE,
    squash: str = "softmax",
    link: tuple[Tensor, Tensor] | None = None,
    raw_link: Tensor | None = None,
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
    """The loss of `LegendreTronLoss`, from its parameters.

    Args:
        input, target: as in `LegendreTronLoss`.
        rows, scalars, width, learn_scale: as in `monotone_net`.
        plain_share, squash, objective: as in `LegendreTronLoss`.
        link: for `squash="canonical"` alone, its `weights` (terms) and `rates` (terms).
        raw_link: in place of `link`, the module's parameter `link`, of shape (2, K).
        weight, ignore_index, reduction, label_smoothing, z_loss, softcap, class_dim, backend: as in
            `CrossEntropyLoss`.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Raises:
        ValueError: `input`, `rows`, `scalars` and `width` do not fit each other, or `link` does not
            go with `squash`. The other errors are those of `CrossEntropyLoss`.

    Example:
        >>> net, logits, labels = lf.LegendreTronLoss(5), torch.randn(8, 5), torch.randint(5, (8,))
        >>> loss = lf.functional.legendretron_loss(logits, labels, net.rows, net.scalars)
        >>> torch.allclose(loss, net(logits, labels))
        True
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
        pinned=link is None,
        plain_share=plain_share,
        learn_scale=learn_scale,
    )
    if link is not None:
        raw_link = _stack_link(link, backend, raw_link)
    return row_loss(Operands(input, target, weight, rows, scalars, raw_link), options, class_dim)


def canonical_link_loss(
    input: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    rates: Tensor | None = None,
    *,
    raw_link: Tensor | None = None,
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

    Args:
        input, target: as in `cross_entropy`.
        weights, rates: each (terms), for 1 to 8 terms.
        raw_link: in place of those two, the parameter `link` of a `CanonicalLinkLoss`, (2, K).
        objective: as in `CanonicalLinkLoss`. Under "fenchel_young" the pairs still take the
            likelihood's gradient: minimising a Fenchel-Young loss over its own entropy would
            collapse the entropy.
        z_loss: as in `CanonicalLinkLoss`.
        weight, ignore_index, reduction, label_smoothing, softcap, class_dim, backend: as in
            `CrossEntropyLoss`.

    Returns:
        A scalar (), or the labels' shape under `reduction="none"`.

    Raises:
        ValueError: `weights` and `rates` are not as above or, on a CPU, not positive. The other
            errors are those of `CrossEntropyLoss`.

    Example:
        >>> weights, rates = torch.tensor([0.01, 1.0]), torch.tensor([0.1, 1.0])
        >>> lf.functional.canonical_link_loss(torch.zeros(1, 2), torch.tensor([0]), weights, rates)
        tensor(0.6931)
    """
    pinned = weights is None and rates is None and raw_link is not None
    options = Options(
        loss="canonical",
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        backend=backend,
        objective=objective,
        pinned=pinned,
    )
    link = raw_link if pinned else _stack_link((weights, rates), backend, raw_link)
    return row_loss(Operands(input, target, weight, link=link), options, class_dim)


def canonical_log_prob(
    input: Tensor, weights: Tensor, rates: Tensor, *, dim: int = -1, backend: str = "auto"
) -> Tensor:
    """The canonical link's log-probabilities along `dim`.

    Args:
        input: logits of any shape.
        weights, rates: as in `canonical_link_loss`.
        dim: the dimension of the classes.
        backend: as in `CrossEntropyLoss`.

    Returns:
        The log-probabilities, in the shape of `input`.

    Raises:
        ValueError: `weights` and `rates` are not of one shape or, on a CPU, not positive.
        TypeError: a tensor is not of a floating-point dtype.

    Example:
        >>> logits, one = torch.tensor([0.0, 1.0]), torch.ones(1)
        >>> lf.functional.canonical_log_prob(logits, one, one).exp()  # one term is softmax
        tensor([0.2689, 0.7311])
    """
    options = Options(loss="canonical", backend=backend)
    return row_map(
        SQUASH, Operands(input, link=_stack_link((weights, rates), backend)), options, dim
    )
