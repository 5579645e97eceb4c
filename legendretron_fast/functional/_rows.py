"""What every functional form shares: shapes and the result's dtype."""

import torch
from torch import Tensor

from .._core.allowed import expanded
from .._core.checks import FLOATS
from .._core.shapes import as_rows, class_dim
from .._ops import predictions
from .._ops.operations import LOSS, PREDICT, Operation
from .._options import Options, class_count
from ..autograd import _apply


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Autocast runs losses and softmaxes in float32."""
    dtype = tensor.dtype
    if dtype is torch.float32 or dtype is torch.float64 or tensor.is_meta:
        return dtype
    # Reading a device's type costs as much as the rest of this file.
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return torch.float32 if torch.is_autocast_enabled(device) else dtype


def with_result_dtype(options: Options, input: Tensor, *others: Tensor | None) -> Options:
    """`options`, asking for the dtype that torch gives to a loss of these tensors."""
    if options.out_dtype is not None:
        return options
    dtype = _autocast_dtype(input)
    for other in others:
        if isinstance(other, Tensor) and other.dtype in FLOATS:
            dtype = torch.promote_types(dtype, _autocast_dtype(other))
    return options if dtype is input.dtype else options._replace(out_dtype=dtype)


def row_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
    dim: int = 1,
) -> Tensor:
    """`FusedLoss`, over all of `nn.CrossEntropyLoss`'s shapes, with the classes along `dim`."""
    shape = None
    if not (isinstance(input, Tensor) and input.dim() == 2 and type(dim) is int and dim in (1, -1)):
        input, target, shape = as_rows(input, target, dim)
    if isinstance(target, Tensor) and target.is_floating_point():
        options = with_result_dtype(options, input, target, weight)
    elif input.dtype is not torch.float32:
        options = with_result_dtype(options, input)
    loss = _apply(LOSS, (input, target, weight, rows, scalars, link), options)
    return loss if shape is None or options.reduction != "none" else loss.view(shape)


def row_map(
    operation: Operation,
    input: Tensor,
    parameters: tuple[Tensor | None, ...],
    options: Options,
    dim: int | None = None,
) -> Tensor:
    """`FusedNet` or `FusedSquash` along `dim`, which is by default where a loss has its classes."""
    default = class_dim(input)
    dim = default if dim is None else dim
    last = input.dim() - 1  # the older ONNX exporter writes a negative axis as it stands
    dim += input.dim() if dim < 0 else 0
    moved = input.movedim(dim, last)
    rows = moved.unsqueeze(0).flatten(0, -2)
    result = _apply(operation, (rows, *parameters), with_result_dtype(options, input))
    return result.view(moved.shape).movedim(last, dim)


def row_prediction(
    operation: Operation,
    input: Tensor,
    learned: tuple[Tensor | None, ...],
    allowed: Tensor | None,
    options: Options,
    dim: int,
) -> Tensor:
    """A fused prediction along `dim`, from the net's rows and scalars and the link."""
    rows, others = input, None
    if not (input.dim() == 2 and dim == 1):
        rows, _, others = as_rows(input, None, dim)
    options = with_result_dtype(options, input)
    if allowed is not None:
        operation.check(rows, *learned, None, options)  # a fault of the logits' comes first
        shape = list(input.shape)
        shape[dim] = class_count(shape[dim], options)
        allowed = as_rows(expanded(allowed, input, shape, dim), None, dim)[0]
    result = predictions.run(operation, (rows, *learned, allowed), options)
    if others is None:
        return result
    if operation is PREDICT:
        return result.view(others)
    result = result.view(*others, result.shape[1]).movedim(-1, dim)
    return result.contiguous() if learned[-1] is None else result  # as torch's softmax has it
