"""What is timed: one forward and backward pass of a loss, or of a peer, on shared data."""

import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from .._train import named_losses
from ..modules.fixed import EntmaxLoss
from ..modules.legendretron import LegendreTronLoss
from ..modules.watch import unwatch

Step = Callable[[], None]

SHAPES = [(64, 1000), (4096, 1000), (1024, 32768)]
BASELINE, COMPILED = "torch", "torch-compiled"
PEERS = (COMPILED, "paper", "reference", "reference-compiled", "entmax-package", "liger")
_PACKAGES = {"entmax-package": "entmax", "liger": "liger_kernel"}
_PARTIAL_SORT = 16


class Problem(NamedTuple):
    rows: int
    classes: int
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    scale: float = 3.0  # the logits' standard deviation
    masked: float = 0.0  # the share of logits that are −inf


def _data(problem: Problem, binary: bool) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(problem.device).manual_seed(0)
    like: dict[str, Any] = {"device": problem.device, "generator": generator}
    shape = problem.rows, problem.classes
    x = torch.randn(shape, dtype=problem.dtype, **like).mul_(problem.scale)
    if binary:
        return x, (torch.rand(shape, **like) < 0.05).to(x)
    y = torch.randint(problem.classes, shape[:1], **like)
    if problem.masked:
        x.masked_fill_(
            (torch.rand(shape, **like) < problem.masked).scatter_(1, y[:, None], 0), -torch.inf
        )
    return x, y


def _step(
    loss: Callable[..., Tensor], x: Tensor, y: Tensor, learned: Iterable[Tensor] = ()
) -> Step:
    x = x.detach().requires_grad_()
    leaves = [x, *learned]

    def step() -> None:
        loss(x, y).backward()
        for leaf in leaves:
            leaf.grad = None

    return step


def _paper_loss(criterion: Any, x: Tensor, y: Tensor) -> Tensor:
    net = criterion.rows, criterion.scalars
    z = reference.potential_net(
        x.to(net[0]), *net, width=criterion.width, learn_scale=criterion.learn_scale
    )
    return F.cross_entropy(z, y)


def _applies(peer: str, loss: str, fused: Any, problem: Problem) -> bool:
    if peer in _PACKAGES and importlib.util.find_spec(_PACKAGES[peer]) is None:
        return False
    is_net = isinstance(fused, LegendreTronLoss)
    only = {
        "paper": is_net and fused.link is None and not named_losses.fixed_classes(fused),
        "entmax-package": isinstance(fused, EntmaxLoss),
        "liger": not named_losses.is_binary(loss) and problem.device != "cpu",
    }
    return only.get(peer, True)


def steps(
    loss: str, problem: Problem, peers: Iterable[str] = (), options: dict[str, Any] | None = None
) -> dict[str, Step]:
    """torch's own loss, the fused `loss`, and those of `peers` that apply to it, by name."""
    x, y = _data(problem, binary=named_losses.is_binary(loss))
    plain: Any = (
        F.binary_cross_entropy_with_logits if named_losses.is_binary(loss) else F.cross_entropy
    )

    def module(backend: str) -> torch.nn.Module:
        criterion = named_losses.build(loss, problem.classes, options or {}, backend=backend)
        criterion.to(problem.device, torch.promote_types(problem.dtype, torch.float32))
        for parameter in criterion.parameters():
            unwatch(parameter)  # as after the first steps of training
        return criterion

    fused, twin = module("auto"), module("reference")
    with torch.no_grad():
        for ours, theirs in zip(fused.parameters(), twin.parameters(), strict=True):
            theirs.copy_(ours)
    own = x[:, :-1].contiguous() if named_losses.fixed_classes(fused) else x  # our loss's logits
    result = {BASELINE: _step(plain, x, y), "fused": _step(fused, own, y, fused.parameters())}
    for peer in filter(lambda peer: _applies(peer, loss, fused, problem), peers):
        if peer == COMPILED:
            result[peer] = _step(torch.compile(lambda x, y: plain(x, y), dynamic=False), x, y)
        elif peer == "entmax-package":
            result[peer] = _step(_entmax_package(fused.alpha), x, y)
        elif peer == "liger":
            liger = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss()
            result[peer] = _step(liger, x.clone(), y)  # it overwrites its input
        elif peer == "paper":
            result[peer] = _step(partial(_paper_loss, twin), x, y, twin.parameters())
        else:
            form = twin if peer == "reference" else torch.compile(twin, dynamic=False)
            result[peer] = _step(form, own, y, twin.parameters())
    return result


def _entmax_package(alpha: Any) -> Callable[..., Tensor]:
    """The package's exact losses, with the partial sort that it recommends for many classes."""
    package = importlib.import_module("entmax")
    if alpha not in (1.5, 2):
        return package.EntmaxBisectLoss(alpha)
    return (package.SparsemaxLoss if alpha == 2 else package.Entmax15Loss)(k=_PARTIAL_SORT)
