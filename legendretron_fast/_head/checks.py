"""Argument checks of the linear head, in its own terms. They read shapes only."""

import torch
from torch import Tensor

from .._core.checks import _INTEGERS, FLOATS, check_count, check_loss
from .._options import MAX_ROWS, Options, holds_fixed_class
from .chunks import Head, Plan

_LABELS = ("features", "weight", "bias", "target", *["a tensor of the loss"] * 4)


def autocasting(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _check_tensor(name: str, tensor: object, features: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor. If the classes are sharded, first call "
            "legendretron_fast.distributed.shard_classes(loss, mesh). Under FSDP2, call the head "
            "inside the forward of the fully_shard module that holds its weight and its loss"
        )
    if tensor.dtype not in FLOATS and not (name == "target" and tensor.dtype in _INTEGERS):
        also = "integer labels, " if name == "target" else ""
        raise TypeError(
            f"{name} must be {also}float32, bfloat16, float16 or float64; got {tensor.dtype}"
        )
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.device != features.device:
        raise ValueError(
            f"{name} is on {tensor.device} but features is on {features.device}; move them, and "
            "the loss module, to one device"
        )


def _product_dtype(head: Head) -> torch.dtype:
    """The dtype in which `F.linear` would multiply."""
    dtypes = [t.dtype for t in head[:3] if t is not None]
    if autocasting(head.features) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(head.features.device.type)
    if any(dtype != dtypes[0] for dtype in dtypes):
        got = ", ".join(f"{name} {dtype}" for name, dtype in zip(_LABELS, dtypes, strict=False))
        raise TypeError(f"outside autocast, features, weight and bias need one dtype; got {got}")
    return dtypes[0]


def _target_rows(target: Tensor, features: Tensor, classes: int) -> Tensor:
    batch = features.shape[:-1]
    if target.shape != ((*batch, classes) if target.is_floating_point() else batch):
        raise ValueError(
            f"target has shape {tuple(target.shape)} and dtype {target.dtype}; for features of "
            f"shape {tuple(features.shape)} it must be integer labels of shape {tuple(batch)}, or "
            f"floating-point probabilities of shape {(*batch, classes)}"
        )
    if target.is_floating_point():
        return target.unsqueeze(0).flatten(0, -2)
    return target.reshape(-1).long()


def checked(
    head: Head, options: Options, chunk_rows: int | None, num_classes: int | None, k: int | None
) -> tuple[Head, Plan]:
    """`head` with its leading dimensions flattened, and its plan. `k` is None for a loss."""
    features, weight, bias, target = head[:4]
    for name, tensor in zip(_LABELS, head, strict=True):
        if tensor is not None or name in ("features", "weight") or (name, k) == ("target", None):
            _check_tensor(name, tensor, features)
    if weight.dim() != 2 or features.dim() == 0 or features.shape[-1] != weight.shape[1]:
        raise ValueError(
            "features must have shape (..., D) and weight (C, D); got "
            f"{tuple(features.shape)} and {tuple(weight.shape)}"
        )
    logits, fixed = weight.shape[0], holds_fixed_class(options)
    if bias is not None and bias.shape != (logits,):
        raise ValueError(f"bias must have shape ({logits},), got {tuple(bias.shape)}")
    if num_classes is not None and logits + fixed != num_classes:
        hint = " ('softmax+' fixes the last logit)" if fixed else ""
        raise ValueError(
            f"weight has {logits} rows, but a loss with num_classes={num_classes} takes "
            f"{num_classes - fixed}{hint}"
        )
    if chunk_rows is not None and not 0 < chunk_rows <= MAX_ROWS:
        check_count("chunk_rows", chunk_rows, 1, MAX_ROWS)
    plan = Plan(options, _product_dtype(head), chunk_rows)

    rows = features.unsqueeze(0).flatten(0, -2)
    if target is not None:
        target = _target_rows(target, features, logits + fixed)
    # The row loss checks the rest, on logits that take no memory.
    stand_in = rows.new_empty((), dtype=plan.dtype).expand(rows.shape[0], logits)
    labels = rows.new_empty((), dtype=torch.int64).expand(rows.shape[0])
    check_loss(stand_in, labels if target is None else target, *head[4:], options)
    return head._replace(features=rows, target=target), plan
