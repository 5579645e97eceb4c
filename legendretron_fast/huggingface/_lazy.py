"""Logits that are not built unless something needs their values.

The head's input is tagged, so that its `F.linear` gives `LazyLogits`. What the model then does to
them is folded into a `Formula` that the fused head can take. At the first operation that cannot be
folded, all is replayed on real logits, and from there on the model runs as it always did.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.head_checks import autocasting
from .._core.torch_state import PLAIN
from ._tagged import Tagged, name_of, substitute, untagged

_METADATA = {"shape", "size", "dim", "ndim", "len", "numel", "dtype", "is_floating_point"}
_METADATA |= {"device", "is_cuda", "is_cpu", "is_meta", "layout", "requires_grad", "grad_fn"}
_CASTS = {"float", "to", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Products in `dtype`, and under half precision losses and log-probabilities in float32."""
    half = dtype.itemsize == 2
    return torch.autocast(device.type, dtype if half else None, enabled=half)


class Formula(NamedTuple):
    """z = scale · (features · weightᵀ + bias), or cap · tanh(z) if there is a cap."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def head(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features, weight and bias of the logits that a softcap of `cap` makes into these."""
        features, bias, scale = self.features, self.bias, self.scale * (self.cap or 1.0)
        if not math.isclose(scale, 1.0, rel_tol=1e-12):
            features, bias = features * scale, None if bias is None else bias * scale
        return features, self.weight, bias


class _Tape:
    """The operations on one head's logits, and once they are replayed, their results."""

    def __init__(self, formula: Formula) -> None:
        features = formula.features
        autocast = autocasting(features) and features.dtype is not torch.float64
        self.device = features.device
        self.dtype = torch.get_autocast_dtype(self.device.type) if autocast else features.dtype
        self.grad_enabled = torch.is_grad_enabled()
        self.operands = formula[:3]
        self.steps: list[tuple[Any, Any, Any]] = []
        self.values: list[Tensor] = []

    def replay(self) -> None:
        with torch.set_grad_enabled(self.grad_enabled):
            with computing_in(self.dtype, self.device):
                self.values.append(F.linear(*self.operands))
            for func, *arguments in self.steps:
                args, kwargs = substitute(arguments, _Step, lambda step: self.values[step.index])
                self.values.append(func(*args, **kwargs))


class _Step(NamedTuple):
    """Stands for a result on the tape. The tensor itself would make a cycle of references."""

    index: int  # type: ignore[assignment]


class LazyLogits(Tagged):
    tape: _Tape
    step: int
    formula: Formula

    @staticmethod
    def of(formula: Formula, tape: _Tape, like: Tensor) -> "LazyLogits":
        """With the dtype and the device of `like`."""
        shape = *formula.features.shape[:-1], formula.weight.shape[0]
        # Code that gets round `__torch_function__` must not find plausible numbers.
        logits = like.new_full((), torch.nan).expand(shape).as_subclass(LazyLogits)
        logits.tape, logits.step, logits.formula = tape, len(tape.steps), formula
        return logits

    def untagged(self) -> Tensor:
        if not self.tape.values:
            self.tape.replay()
        return self.tape.values[self.step]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and len(types) > 1:
            return NotImplemented  # the labels take it
        name, kwargs, found = name_of(func), kwargs or {}, list[LazyLogits]()
        substitute((args, kwargs), cls, found.append)
        logits = found[0]
        tape = logits.tape
        if name in _METADATA and not tape.values:
            return func(logits.as_subclass(Tensor), *args[1:], **kwargs)
        foldable = len(found) == 1 and args and args[0] is logits
        if foldable and not tape.values and torch.is_grad_enabled() == tape.grad_enabled:
            rest = untagged(args[1:])
            if folded := _fold(logits, func, name, rest, kwargs):
                tape.steps.append((func, (_Step(logits.step), *rest), kwargs))
                return cls.of(folded[0], tape, folded[1])
        return func(*untagged(args), **untagged(kwargs))


def _fold(
    logits: LazyLogits, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Formula, Tensor] | None:
    """The formula of `func(logits, *args)` if it has one, and a tensor of its dtype and device."""
    formula, blank = logits.formula, logits.as_subclass(Tensor)
    features, classes, dtype = formula.features, blank.shape[-1], blank.dtype
    if name in _CASTS:
        cast = func(blank.new_empty(0), *args, **kwargs)
        return (formula, cast) if torch.promote_types(dtype, cast.dtype) == cast.dtype else None
    if name in _RESHAPES:
        view = func(blank, *args, **kwargs)
        if view.shape[-1:] != (classes,) or view.dtype != dtype:
            return None
        rows = features.reshape(*view.shape[:-1], features.shape[-1])
        return formula._replace(features=rows), blank
    if name == "tanh" and formula.cap is None and not kwargs:
        return formula._replace(cap=1.0), blank
    if kwargs or len(args) != 1:
        return None
    (other,) = args
    if name == "getitem" and _picks_rows(other, blank.dim()) and blank.device == features.device:
        return formula._replace(features=features[other]), blank
    if name in ("mul", "rmul", "div", "truediv") and isinstance(other, int | float) and other > 0:
        factor = other if "mul" in name else 1 / other
        if formula.cap is None:
            return formula._replace(scale=formula.scale * factor), blank
        return formula._replace(cap=formula.cap * factor), blank
    if name == "add" and formula.cap is None and _is_bias(other, blank):
        bias = other.reshape(classes).to(formula.weight) / formula.scale
        bias = bias if formula.bias is None else formula.bias + bias
        like = blank.new_empty(0, dtype=torch.promote_types(dtype, other.dtype))
        return formula._replace(bias=bias), like
    return None


def _is_bias(other: object, logits: Tensor) -> bool:
    if not (isinstance(other, Tensor) and type(other) in PLAIN and 0 < other.dim() <= logits.dim()):
        return False
    return other.shape[-1] == other.numel() == logits.shape[-1] and other.device == logits.device


def _picks_rows(index: Any, dims: int) -> bool:
    """Whether indexing with `index` leaves the last of `dims` dimensions whole and last."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(i is ... or isinstance(i, int | slice | Tensor) for i in items):
        return False
    masks = (torch.bool, torch.uint8)
    used = sum(i.dim() if isinstance(i, Tensor) and i.dtype in masks else 1 for i in items)
    if used < dims and not any(i is ... for i in items):
        return True
    return isinstance(items[-1], slice) and items[-1] == slice(None)


class Features(Tagged):
    """A head's input."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = untagged(args), untagged(kwargs or {})
        if func is F.linear and len(args) > 1 and _is_whole_matrix(args[1]):
            formula = Formula(args[0], args[1], args[2] if args[2:] else kwargs.get("bias"))
            tape = _Tape(formula)
            return LazyLogits.of(formula, tape, args[0].new_empty(0, dtype=tape.dtype))
        result = func(*args, **kwargs)
        return result.as_subclass(cls) if name_of(func) in _CASTS else result


def _is_whole_matrix(weight: Tensor) -> bool:
    """Not a quantised or distributed one, nor one that DeepSpeed takes apart after the call."""
    return type(weight) in PLAIN and weight.dim() == 2 and not hasattr(weight, "ds_id")
