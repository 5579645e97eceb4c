"""Checks and dtypes that the losses on one score an example share."""

from math import inf
from numbers import Real

import torch
from torch import Tensor

from .._core.checks import check_float
from .._core.torch_state import readable
from .._options import Options
from ..functional._rows import with_result_dtype


def check_number(name: str, value: float, *, zero: bool) -> None:
    """`value` is finite and positive, or 0 if `zero` allows it."""
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 < value < inf or (zero and value == 0)):
        bound = "at least" if zero else "above"
        raise ValueError(f"{name} must be finite and {bound} 0, got {value}")


def check_tensor(name: str, tensor: Tensor, other: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on {tensor.device} but the scores are on {other.device}; move them to one "
            "device"
        )


def check_integer(name: str, tensor: Tensor, other: Tensor) -> None:
    check_tensor(name, tensor, other)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")


def poison(name: str, values: Tensor, valid: Tensor, accepted: str) -> Tensor:
    """Refuse values that are not `valid`, or return a factor that is NaN if there are any, else 1.

    Reading a value would stall a GPU or break a trace, so there the factor spoils the result.
    """
    all_valid = valid.all()
    if readable(values) and not all_valid:
        raise ValueError(f"{name} must be {accepted}, got {values[~valid][0].item()}")
    return torch.where(all_valid, 1.0, torch.nan)


def binary_batch(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Flat scores, which of them are positive, and the factor from `poison`."""
    check_float("scores", scores, scores)
    check_tensor("labels", labels, scores)
    for name, tensor in ("scores", scores), ("labels", labels):
        if tensor.dim() == 0 or tensor.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} must have shape (N,) or (N, 1), got {tuple(tensor.shape)}")
    if scores.shape[0] != labels.shape[0]:
        raise ValueError(
            f"labels must have one entry for each of the {scores.shape[0]} scores, got shape "
            f"{tuple(labels.shape)}"
        )
    labels = labels.flatten()
    positive = labels == 1
    return scores.flatten(), positive, poison("labels", labels, positive | (labels == 0), "0 or 1")


def result_dtype(scores: Tensor, *others: Tensor) -> torch.dtype:
    """The dtype of the scores, or float32 under autocast."""
    return with_result_dtype(Options(), scores, *others).out_dtype or scores.dtype
