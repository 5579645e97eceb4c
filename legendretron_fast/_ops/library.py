"""The operations as `torch.library` custom ops, which tracers can see.

Eager calls do not come this way: the dispatcher would cost as much as a small batch's kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.torch_state import for_kernels
from .._options import Options, accumulator
from . import reference
from .backends import choose
from .operations import OPERATIONS, Operation, result_shape
from .plan import Gradients, Operands
from .planning import planned

# Every field of Options but `shard`, which no schema can hold.
OPTIONS_SCHEMA = (
    "str loss, str reduction, int ignore_index, float label_smoothing, float z_loss, "
    "float? softcap, str backend, int width, str objective, bool pinned, float alpha, float xi, "
    "bool learn_scale, ScalarType? out_dtype"
)
_FIELDS = [argument.split()[1] for argument in OPTIONS_SCHEMA.split(", ")]


def flat_options(options: Options) -> list[Any]:
    """The arguments that `OPTIONS_SCHEMA` describes."""
    return [getattr(options, name) for name in _FIELDS]


def read_options(arguments: Sequence[Any]) -> Options:
    """The reverse of `flat_options`."""
    return Options(**dict(zip(_FIELDS, arguments, strict=True)))


def _register(operation: Operation) -> None:
    name, count = f"legendretron_fast::{operation.name}", operation.signature.count("Tensor")

    def split(arguments: Sequence[Any]) -> tuple[Operands, Options, Any]:
        return tuple(arguments[:count]), read_options(arguments[count:-1]), arguments[-1]

    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        operands, options, differentiable = split(arguments)
        return planned(operation, operands, options, ()).forward(operands, differentiable)

    def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        operands, options, _ = split(arguments)
        input = operands[0]
        operation.check(*operands, options)
        shape = result_shape(operation.name, input, options)
        size = 0
        if not input.is_meta:
            size = choose(options.backend, input).saved_size(operation.name, operands, options)
        result = input.new_empty(shape, dtype=options.out_dtype or input.dtype)
        return result, input.new_empty(size, dtype=accumulator(input.dtype))

    def backward(grad: Tensor, saved: Tensor, *arguments: Any) -> list[Tensor]:
        operands, options, needs = split(arguments)
        with torch.no_grad():
            plan, plain = planned(operation, operands, options, ()), for_kernels(grad)
            assert plain is not None
            grads = plan.backward(plain, saved, operands, tuple(needs))
        return [g.to(t.dtype) for g, t in zip(grads, operands, strict=True) if g is not None]

    def fake_backward(grad: Tensor, saved: Tensor, *arguments: Any) -> list[Tensor]:
        operands, _, needs = split(arguments)
        return [t.new_empty(t.shape) for t, need in zip(operands, needs, strict=True) if need]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        operands, ctx.options, differentiable = split(inputs)
        if not differentiable:
            raise RuntimeError(f"{name} was traced without gradients; trace it with them enabled")
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1], *operands)

    def autograd(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved, *operands = ctx.saved_tensors
        needs = ctx.needs_input_grad[:count]
        grads = run_backward(operation, grad, saved, tuple(operands), ctx.options, needs)
        return *grads, *[None] * len(_FIELDS), None

    arguments = f"{operation.signature}, {OPTIONS_SCHEMA}"
    schema = f"({arguments}, bool differentiable) -> (Tensor, Tensor)"
    op = torch.library.custom_op(name, forward, mutates_args=(), schema=schema)
    op.register_fake(fake_forward)
    op.register_autograd(autograd, setup_context=setup_context)
    schema = f"(Tensor grad, Tensor saved, {arguments}, bool[] needs) -> Tensor[]"
    op = torch.library.custom_op(name + "_backward", backward, mutates_args=(), schema=schema)
    op.register_fake(fake_backward)


def run_forward(
    operation: Operation, operands: Operands, options: Options, differentiable: bool
) -> tuple[Tensor, Tensor]:
    """`Plan.forward`, through the dispatcher."""
    operation.check(*operands, options)
    op = getattr(torch.ops.legendretron_fast, operation.name)
    return op(*operands, *flat_options(options), differentiable)


def run_backward(
    operation: Operation,
    grad: Tensor,
    saved: Tensor,
    operands: Operands,
    options: Options,
    needs: Sequence[bool],
) -> Gradients:
    """`Plan.backward`, through the dispatcher."""
    if torch.is_grad_enabled():
        return reference.differentiate(operation.name, grad, operands, options, needs)
    needs = list(needs[: len(operands)])
    op = getattr(torch.ops.legendretron_fast, operation.name + "_backward")
    grads = list(op(grad, saved, *operands, *flat_options(options), needs))
    return tuple([grads.pop(0) if need else None for need in needs])


for _operation in OPERATIONS:
    _register(_operation)
