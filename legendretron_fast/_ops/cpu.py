"""The C++ backend: allocates the outputs and calls the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import Options, accumulator
from .extension import native

_Gradients = tuple[Tensor | None, ...]


def _launch(kernel: Any, options: Options, *tensors: Tensor | None) -> None:
    shard, exchange = options.shard, None
    if shard is not None:

        def exchange(array: Any) -> None:
            shard.all_reduce(torch.from_numpy(array))

    kernel(options, torch.get_num_threads(), exchange, *tensors)


def _saved_size(input: Tensor, rows: Tensor | None, link: Tensor | None) -> int:
    blocks, units = (0, 0) if rows is None else (rows.shape[0], rows.shape[1] - 1)
    terms = 0 if link is None else link.shape[1] + 1
    fixed, per_row = native.saved_size(int(blocks), int(blocks * units), int(terms))
    return fixed + per_row * input.shape[0]


def _empty(input: Tensor, size: Any, dtype: torch.dtype) -> Tensor:
    return input.new_empty(size) if dtype is input.dtype else input.new_empty(size, dtype=dtype)


def _gradients(operands: Sequence[Tensor | None], needs: Sequence[bool]) -> _Gradients:
    return tuple(
        [
            torch.empty_like(t, memory_format=torch.contiguous_format)
            if need and t is not None
            else None
            for t, need in zip(operands, needs, strict=False)
        ]
    )


def _by_row(grad: Tensor) -> Tensor:
    return grad if grad.stride(1) == 1 else grad.contiguous()


def loss_saved_size(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
) -> int:
    return _saved_size(input, rows, link)


def loss_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
    differentiable: bool,
) -> tuple[Tensor, Tensor]:
    shape = (input.shape[0],) if options.reduction == "none" else ()
    loss = _empty(input, shape, options.out_dtype or input.dtype)
    saved = _empty(input, _saved_size(input, rows, link), accumulator(input.dtype))
    kernel = native.loss_forward if differentiable else native.loss_value
    _launch(kernel, options, input, target, weight, rows, scalars, link, saved, loss)
    return loss, saved


def loss_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor | None,
    scalars: Tensor | None,
    link: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    operands = input, target, weight, rows, scalars, link
    grads = _gradients(operands, needs)
    _launch(native.loss_backward, options, *operands, saved, grad, *grads[:2], *grads[3:])
    return grads


def net_saved_size(input: Tensor, rows: Tensor, scalars: Tensor, options: Options) -> int:
    return _saved_size(input, rows, None)


def net_forward(
    input: Tensor, rows: Tensor, scalars: Tensor, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    z = _empty(input, input.shape, options.out_dtype or input.dtype)
    saved = _empty(input, _saved_size(input, rows, None), accumulator(input.dtype))
    _launch(native.net_forward, options, input, rows, scalars, saved, z)
    return z, saved


def net_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    rows: Tensor,
    scalars: Tensor,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    grads = _gradients((input, rows, scalars), needs)
    _launch(native.net_backward, options, input, rows, scalars, saved, _by_row(grad), *grads)
    return grads


def squash_saved_size(input: Tensor, link: Tensor | None, options: Options) -> int:
    return _saved_size(input, None, link)


def squash_forward(
    input: Tensor, link: Tensor | None, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    result = _empty(input, input.shape, options.out_dtype or input.dtype)
    saved = _empty(input, _saved_size(input, None, link), accumulator(input.dtype))
    _launch(native.squash_forward, options, input, link, saved, result)
    return result, saved


def squash_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    link: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    grads = _gradients((input, link), needs)
    _launch(native.squash_backward, options, input, link, saved, _by_row(grad), *grads)
    return grads


def gev_saved_size(*_: object) -> int:
    return 0


def gev_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: Options,
    differentiable: bool,
) -> tuple[Tensor, Tensor]:
    shape = input.shape if options.reduction == "none" else ()
    loss = _empty(input, shape, options.out_dtype or input.dtype)
    _launch(native.gev_forward, options, input, target, weight, pos_weight, loss)
    return loss, _empty(input, 0, accumulator(input.dtype))


def gev_backward(
    grad: Tensor,
    saved: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> _Gradients:
    operands = input, target, weight, pos_weight
    grads = _gradients(operands, needs)
    _launch(native.gev_backward, options, *operands, grad.contiguous(), *grads[:2])
    return grads
