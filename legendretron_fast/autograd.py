"""The fused operations, each as a `torch.autograd.Function`.

They take logits of shape (N, K) and an `Options`. `legendretron_fast.functional` adds the other
shapes, autocast and the `torch.func` transforms.
"""

from typing import Any

import torch
from torch import Tensor

from ._core.torch_state import EAGER, TRACED, for_kernels, mode
from ._ops import early, library, reference
from ._ops.backends import wants_reference
from ._ops.operations import GEV, LOSS, NET, NOISY, SQUASH, Operation
from ._ops.plan import Gradients, Operands
from ._ops.planning import planned
from ._ops.ways import as_op, wants_plain_torch
from ._options import Options

__all__ = ["FusedGEV", "FusedLoss", "FusedNet", "FusedNoisyLabel", "FusedSquash", "Options"]


def _forward(
    ctx: Any, operation: Operation, operands: Operands, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The result, and `saved` unless the gradients came with the loss."""
    ctx.options, eager = options, mode(operands) is EAGER
    if not eager and as_op(operands[0], options):
        ctx.plan = None
        result, saved = library.run_forward(operation, operands, options, True)
    else:
        # Under no_grad, `needs_input_grad` still follows the tensors, but there is no graph.
        traced = not eager and torch.compiler.is_compiling()
        needs = ctx.needs_input_grad if traced or ctx.next_functions else ()
        plan = ctx.plan = planned(operation, operands, options, needs)
        if plan.early and needs and needs[0] and early.allowed():
            (result, ctx.prepared), saved = plan.forward_early(operands), None
        else:
            result, saved = plan.forward(operands, bool(needs))
    ctx.save_for_backward(saved, *operands)
    return result, saved


def _backward(ctx: Any, operation: Operation, grad: Tensor) -> Gradients:
    tensors, plan, options = ctx.saved_tensors, ctx.plan, ctx.options
    saved, operands, needs = tensors[0], tensors[1:], ctx.needs_input_grad
    # Compiled autograd traces the backward pass of an eager forward pass.
    if plan is None or (mode(operands) is TRACED and as_op(operands[0], options)):
        if saved is None:
            saved = library.run_forward(operation, operands, options, True)[1]
        grads = library.run_backward(operation, grad, saved, operands, options, needs)
    elif (plain := for_kernels(grad)) is None:
        grads = reference.differentiate(operation.name, grad, operands, options, needs)
    elif saved is None:
        prepared = early.take(ctx, plan.forward_early, operands)
        grads = plan.backward_early(plain, prepared, operands, needs)
    else:
        grads = plan.backward(plain, saved, operands, needs)
    return *grads, None


class FusedLoss(torch.autograd.Function):
    """`apply(input, target, weight, rows, scalars, link, options)`: every multiclass loss.

    Gradients reach `input`, a probability `target`, `rows`, `scalars` and `link`.

    Shape:
        input: logits (N, K). There are C = K classes, or K + 1 under "softmax+".
        target: integer labels (N), or probabilities (N, C).
        weight: class weights (C), or None.
        rows, scalars: as in `functional.monotone_net`, or None for no net.
        link: the canonical link's weights and rates (2, terms), or else None. Under `pinned` it is
            a module's `link` (2, terms − 1).
        options: an `Options`, whose `loss` names the squash.
        output: a scalar (), or (N) under `reduction="none"`.

    Raises:
        ValueError: `input` is no matrix, or the net or the link does not fit it or `options`. The
            other errors are those of `CrossEntropyLoss`.

    Example:
        >>> logits, labels = torch.zeros(3, 2), torch.tensor([0, 1, 1])
        >>> options = lf.autograd.Options(loss="softmax", reduction="none")
        >>> lf.autograd.FusedLoss.apply(logits, labels, None, None, None, None, options)
        tensor([0.6931, 0.6931, 0.6931])
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        rows: Tensor | None,
        scalars: Tensor | None,
        link: Tensor | None,
        options: Options,
    ) -> Tensor:
        return _forward(ctx, LOSS, (input, target, weight, rows, scalars, link), options)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        return _backward(ctx, LOSS, grad)


class FusedNet(torch.autograd.Function):
    """`apply(input, rows, scalars, options)`: the monotone net alone.

    Shape:
        input: logits (N, K).
        rows, scalars: as in `functional.monotone_net`.
        options: an `Options`, with the net's `width` and `learn_scale`.
        output: (N, K).

    Raises:
        ValueError: `input` is no matrix, or the net does not fit it or `options`.
        TypeError: a tensor is not of a floating-point dtype.

    Example:
        >>> net, options = lf.LegendreTronLoss(5), lf.autograd.Options(learn_scale=False)
        >>> lf.autograd.FusedNet.apply(torch.randn(8, 5), net.rows, net.scalars, options).shape
        torch.Size([8, 5])
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, scalars: Tensor, options: Options) -> Tensor:
        return _forward(ctx, NET, (input, rows, scalars), options)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        return _backward(ctx, NET, grad)


class FusedSquash(torch.autograd.Function):
    """`apply(input, link, options)`: entmax's probabilities, or the canonical link's logs.

    Shape:
        input: logits (N, C).
        link: as in `FusedLoss`.
        options: an `Options`, whose `loss` is "entmax" or "canonical".
        output: (N, C).

    Raises:
        ValueError: `input` is no matrix, `loss` is another, or `link` does not go with it.
        TypeError: a tensor is not of a floating-point dtype.

    Example:
        >>> options = lf.autograd.Options(loss="entmax", alpha=2.0)
        >>> lf.autograd.FusedSquash.apply(torch.tensor([[1.0, 0.5, -2.0]]), None, options)
        tensor([[0.7500, 0.2500, 0.0000]])
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, link: Tensor | None, options: Options) -> Tensor:
        return _forward(ctx, SQUASH, (input, link), options)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        return _backward(ctx, SQUASH, grad)


class FusedGEV(torch.autograd.Function):
    """`apply(input, target, weight, pos_weight, options)`: `GEVLoss`, whose errors it raises.

    Shape:
        input, target, weight, pos_weight, output: as in `GEVLoss`.
        options: an `Options`, with `xi`.

    Example:
        >>> scores, labels, options = torch.zeros(2), torch.ones(2), lf.autograd.Options(xi=0.0)
        >>> lf.autograd.FusedGEV.apply(scores, labels, None, None, options)
        tensor(0.7966)
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        pos_weight: Tensor | None,
        options: Options,
    ) -> Tensor:
        return _forward(ctx, GEV, (input, target, weight, pos_weight), options)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        return _backward(ctx, GEV, grad)


class FusedNoisyLabel(torch.autograd.Function):
    """`apply(input, target, weight, sources, rates, options)`: the noisy-label loss.

    Gradients reach `input` alone.

    Shape:
        input: logits (N, C).
        target: integer labels (N).
        weight: class weights (C), or None.
        sources: integers (N, K), the classes that each row's label may come from. Any other number
            is an empty slot.
        rates: (N, K + 2), each one's chance of getting that label, then the floor f, then the share
            λ of plain cross-entropy.
        options: an `Options`, whose `loss` is "softmax".
        output: the loss, () or (N), and a private summary of the rows, which `NoisyLabelLoss`
            learns from.

    Raises:
        ValueError: a shape does not fit, `rates` requires a gradient, or `options` has another loss
            or smoothing.
        TypeError: `target` or `sources` does not hold integers. The other errors are those of
            `CrossEntropyLoss`.

    Example:
        >>> logits, label = torch.tensor([[20.0, 0.0, 0.0]]), torch.tensor([1])
        >>> table = torch.tensor([[1, 0]]), torch.tensor([[0.6, 0.4, 0.0, 0.0]])
        >>> lf.autograd.FusedNoisyLabel.apply(logits, label, None, *table, lf.autograd.Options())[0]
        tensor(0.9163)
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        sources: Tensor,
        rates: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        loss, saved = _forward(ctx, NOISY, (input, target, weight, sources, rates), options)
        evidence = ctx.prepared[-1] if saved is None else saved
        ctx.mark_non_differentiable(evidence)
        ctx.set_materialize_grads(False)
        return loss, evidence

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:  # type: ignore[override]
        return (None,) * 6 if grad is None else _backward(ctx, NOISY, grad)


_FUNCTIONS: dict[str, Any] = {
    "loss": FusedLoss,
    "net": FusedNet,
    "squash": FusedSquash,
    "gev": FusedGEV,
}
# `Function.apply` without its Python part, which serves torch.func and shows in a small step.
_EAGER_APPLY: dict[str, Any] = {
    name: super(torch.autograd.Function, function).apply  # type: ignore[misc]
    for name, function in _FUNCTIONS.items()
}


def _apply(operation: Operation, operands: Operands, options: Options) -> Tensor:
    """Run `operation` on the reference, as a custom op, or through its Function."""
    input, how = operands[0], mode(operands)
    if how is EAGER and not wants_reference(options.backend, input):
        return _EAGER_APPLY[operation.name](*operands, options)
    if wants_plain_torch(how, input, options):
        operation.check(*operands, options)
        return reference.evaluate(operation.name, operands, options)
    if options.shard is not None:
        return _FUNCTIONS[operation.name].apply(*operands, options)
    differentiable = torch.is_grad_enabled() and any(
        [getattr(t, "requires_grad", False) for t in operands]  # noqa: C419 (for torch.compile)
    )
    return library.run_forward(operation, operands, options, differentiable)[0]


def _apply_noisy(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """`_apply` for the noisy-label loss, which also gives its evidence."""
    input, how = operands[0], mode(operands)
    if wants_plain_torch(how, input, options):
        NOISY.check(*operands, options)
        call = NOISY.name, operands, options
        return reference.evaluate(*call), reference.saved_by(*call)
    if how is EAGER:
        return FusedNoisyLabel.apply(*operands, options)
    differentiable = torch.is_grad_enabled() and input.requires_grad
    return library.run_forward(NOISY, operands, options, differentiable)
