"""One forward pass of a patched model, in which our loss takes the place of `F.cross_entropy`.

The model's own code shifts the labels, chooses the reduction, divides by `num_items_in_batch` and
adds its other terms. We only tag the labels, and answer when they reach the cross-entropy.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modules.base import MulticlassLoss
from ..modules.linear import LinearLoss
from ._holder import Holder
from ._lazy import Features, LazyLogits, computing_in
from ._tagged import Tagged, untagged

_NOT_LINEAR = "it does more than a plain linear layer with a bias, a scale and a softcap"
_current: "ContextVar[Call | None]" = ContextVar("call", default=None)


class Call:
    def __init__(self, holder: Holder, model_name: str, fusing: bool) -> None:
        self.holder, self.model_name, self.fusing = holder, model_name, fusing
        self.answered = False
        self.lazy: LazyLogits | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        if self.lazy is not None and self.lazy.tape.values:
            self._warn(_NOT_LINEAR)

    def _warn(self, reason: str) -> None:
        if self.fusing and not self.holder.warned:
            self.holder.warned = True
            warnings.warn(
                f"{self.model_name}'s head cannot be fused with the loss, since {reason}. The "
                "result is the same, but all the logits are built.",
                stacklevel=1,
            )

    def cross_entropy(self, input: Tensor, target: Tensor, **asked: Any) -> Tensor:
        self.answered = True
        loss, target = self.holder.loss, untagged(target)
        if asked["weight"] is not None:
            raise ValueError(
                f"{self.model_name} weights its classes; give that weight to the loss instead"
            )
        if asked["ignore_index"] != loss.ignore_index:
            target = target.masked_fill(target == asked["ignore_index"], loss.ignore_index)
        settings = {"reduction": asked["reduction"], "class_dim": 1}
        if asked["label_smoothing"] and not loss.label_smoothing:
            settings["label_smoothing"] = asked["label_smoothing"]

        if not isinstance(input, LazyLogits):
            self._warn(_NOT_LINEAR)
        elif input.formula.cap is not None and loss.softcap is not None:
            self._warn("both it and the loss have a softcap")
        elif input.dim() != 2:
            self._warn("it gives the loss logits of more than two dimensions")
        else:
            self.lazy = input
            if not input.tape.values:
                settings["softcap"] = input.formula.cap or loss.softcap
                head, device = input.formula.head(), input.tape.device
                with computing_in(input.tape.dtype, device):
                    return self.holder(_fused, settings, *head, target.to(device)).to(input.device)
        logits = _beside(self.holder, untagged(input))
        with computing_in(logits.dtype, logits.device):
            value = self.holder(_unfused, settings, logits, target.to(logits.device))
        return value.to(input.device)


def log_prob(holder: Holder, logits: Tensor) -> Tensor:
    """Over the last dimension. A hinge has no probabilities, and leaves its scores."""
    if not hasattr(holder.loss, "log_prob"):
        return logits
    rows = _beside(holder, logits.unsqueeze(0).flatten(0, -2))
    with computing_in(rows.dtype, rows.device):
        return holder(_log_prob, rows).reshape(logits.shape).to(logits.device)


def _beside(holder: Holder, logits: Tensor) -> Tensor:
    """A model that is spread over devices may have moved its logits away from the head."""
    own = [*holder.parameters(), *holder.buffers(), logits][0]
    # FSDP2 may keep the parameters on the host until the holder is called.
    return logits if own.is_cpu else logits.to(own.device)


@contextlib.contextmanager
def _set(loss: Any, settings: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(loss, name) for name in settings}
    vars(loss).update(settings)
    try:
        yield
    finally:
        vars(loss).update(before)


def _fused(loss: MulticlassLoss, settings: dict[str, Any], *tensors: Any) -> Tensor:
    features, weight, bias, target = tensors
    with _set(loss, settings):
        return LinearLoss(loss)(features, weight, target, bias)


def _unfused(loss: MulticlassLoss, settings: dict[str, Any], *tensors: Tensor) -> Tensor:
    with _set(loss, settings):
        return loss(*tensors)


def _log_prob(loss: Any, rows: Tensor) -> Tensor:
    dim = loss.class_dim
    dims = max(2, dim + 1, -dim)
    return loss.log_prob(rows[(None,) * (dims - 2)].movedim(-1, dim)).movedim(dim, -1)


class Labels(Tagged):
    """The labels, and the integer tensors that the model makes of them."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _current.get()
        if func is F.cross_entropy and call is not None:
            return call.cross_entropy(*args, **kwargs)
        result = func(*untagged(args), **untagged(kwargs or {}))
        keeps = type(result) is Tensor and result.dtype in (torch.int64, torch.int32)
        return result.as_subclass(cls) if keeps and call is not None else result


@torch.compiler.disable
def tag_features(args: tuple[Any, ...]) -> tuple[Any, ...]:
    call = _current.get()
    if call is None or not call.fusing or not args or type(args[0]) is not Tensor:
        return args
    return args[0].as_subclass(Features), *args[1:]
