"""The steps that `gpu_run.py` times, and a check of their values at the very same size.

A shape is (rows, classes) for a loss of logits, or (rows, features, classes) for the fused head.
"""

import copy
import importlib.util
from typing import Any

import card
import torch
import torch.nn.functional as F
from torch import Tensor

import legendretron_fast as lf
from legendretron_fast._benchmark import cases, measure
from legendretron_fast._train import named_losses
from legendretron_fast.cli import _check_cases
from legendretron_fast.modules.watch import unwatch

Shape = tuple[int, ...]

_REFERENCE_LOGITS = 2**23  # at a time, which bounds the float64 reference's memory
_HEAD_TOLERANCE = 2**-6  # in 16 bits: the logits, their gradient and the products are each rounded


def losses(shape: Shape) -> tuple[str, ...]:
    return ("legendretron", *(["canonical"] if len(shape) == 2 else []), "cross_entropy")


def _data(shape: Shape, dtype: str, device: str) -> tuple[list[Tensor], Tensor]:
    """Logits, or features and a weight, and labels."""
    torch.manual_seed(0)
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": device}
    inputs = [torch.randn(shape[:2], **like).mul_(3)]
    if len(shape) == 3:
        inputs.append(torch.randn(shape[2], shape[1], **like).mul_(shape[1] ** -0.5))
    return inputs, torch.randint(shape[-1], shape[:1], device=device)


def _module(loss: str, shape: Shape, device: str) -> Any:
    torch.manual_seed(1)
    criterion = named_losses.build(loss, shape[-1], {}, backend="triton").to(device)
    for parameter in criterion.parameters():
        unwatch(parameter)  # as after the first steps of training
    return criterion if len(shape) == 2 else lf.LinearLoss(criterion)


def check_cell(case: str, column: str, emulated: bool) -> tuple[str, str | None]:
    with card.in_use(emulated) as gpu:
        return _check_cases.cell(case, column, "triton", gpu.device, quick=True)


def _errors(module: Any, inputs: list[Tensor], y: Tensor, classes: int) -> dict[str, float]:
    """Of the mean loss and of the summed loss's gradients, which float16 can hold."""
    leaves = [*(t.requires_grad_() for t in inputs), *module.parameters()]
    loss = module(*inputs, y)
    d_input, *ours = torch.autograd.grad(loss, leaves, loss.new_tensor(len(y)))
    twin = copy.deepcopy(getattr(module, "loss", module)).double()
    twin.backend, twin.reduction = "reference", "sum"
    shared = [*inputs[1:], *twin.parameters()]
    sums = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in shared]
    total, wrong, right = torch.zeros(3, dtype=torch.float64, device=y.device)
    rows = max(1, _REFERENCE_LOGITS // classes)
    for x, labels, dx in zip(
        *(t.detach().split(rows) for t in (inputs[0], y, d_input)), strict=True
    ):
        x = (x if inputs[1:] else x.double()).requires_grad_()
        part = twin(F.linear(x, inputs[1]).double() if inputs[1:] else x, labels)
        truth, *grads = torch.autograd.grad(part, [x, *shared])
        total += part.detach()
        wrong += (dx.double() - truth).square().sum()
        right += truth.double().square().sum()
        for whole, grad in zip(sums, grads, strict=True):
            whole += grad
    errors = {"loss": (loss.detach() / (total / len(y)) - 1).abs(), "input": (wrong / right).sqrt()}
    names = ["weight"] * len(inputs[1:]) + [name for name, _ in twin.named_parameters()]
    for name, grad, whole in zip(names, ours, sums, strict=True):
        errors[name] = (grad - whole).norm() / whole.norm()
    return {name: float(error) for name, error in errors.items()}


def check_step(loss: str, shape: Shape, dtype: str, emulated: bool) -> tuple[str, str | None]:
    """The worst relative error, and what is wrong if anything is, by the rules of `check`."""
    with card.in_use(emulated) as gpu:
        module = _module(loss, shape, gpu.device)
        with torch.no_grad():  # at the near-identity start, a mistake could hide
            for name, parameter in module.named_parameters():
                spread = shape[-1] ** -0.5 if name.endswith("rows") else 1
                parameter += spread / 3 * torch.randn_like(parameter)
        errors = _errors(module, *_data(shape, dtype, gpu.device), shape[-1])
    for name, error in errors.items():
        most = _check_cases.TOLERANCES[dtype]
        if dtype != "float32" and len(shape) == 3:
            most = _HEAD_TOLERANCE
        elif dtype != "float32" and name not in ("loss", "input"):
            most = _check_cases.GPU_PARAMETER_TOLERANCE
        if not error <= most:
            return "FAIL", f"error {error:.1e} for {name}, where {most:.1e} is allowed"
    return f"{max(errors.values()):.0e}", None


def _liger(inputs: list[Tensor], y: Tensor) -> cases.Step:
    if len(inputs) == 1:
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction as Plain

        # It overwrites its input.
        return cases._step(lambda x, y: Plain.apply(x, y, None)[0], inputs[0].clone(), y)
    from liger_kernel.ops.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyFunction as Fused,
    )

    return cases._step(lambda x, y: Fused.apply(x, inputs[1], y)[0], inputs[0], y, inputs[1:])


def timings(
    names: list[str], shape: Shape, dtype: str, seconds: float, emulated: bool
) -> dict[str, Any]:
    """The records of `bench --json` for torch, these losses, and Liger if it is there."""
    with card.in_use(emulated, "null") as gpu:
        inputs, y = _data(shape, dtype, gpu.device)
        weights = [weight.requires_grad_() for weight in inputs[1:]]

        def plain(x: Tensor, y: Tensor) -> Tensor:
            return F.cross_entropy(F.linear(x, *weights) if weights else x, y)

        def ours(module: Any) -> cases.Step:
            learned = [*weights, *module.parameters()]
            return cases._step(lambda x, y: module(x, *weights, y), inputs[0], y, learned)

        steps, report = {cases.BASELINE: cases._step(plain, inputs[0], y, weights)}, {}
        for name in names:  # `bench` calls its default loss "fused"
            steps["fused" if name == "legendretron" else name] = ours(
                _module(name, shape, gpu.device)
            )
        if importlib.util.find_spec("liger_kernel"):
            try:
                (step := _liger(inputs, y))()
                steps["liger"] = step
            except Exception as error:  # which must not cost us our own times
                report["liger"] = f"{type(error).__name__}: {error}"
        setting = {"rows": shape[0], "classes": shape[-1], "dtype": dtype}
        records = measure.compare(steps, gpu.device, seconds)
        machine = {"hardware": gpu.card} if emulated else measure.machine(gpu.device)
        return {**report, "machine": machine, "results": [setting | r for r in records]}


def copy_bandwidth(emulated: bool) -> float:
    """Bytes read and written a second by a copy that is far larger than the caches."""
    device = "cpu" if emulated else "cuda"
    source = torch.zeros(2**20 if emulated else 2**28, device=device)
    target = torch.empty_like(source)
    rounds = measure.times({"copy": lambda: target.copy_(source)}, device, 0.2)["copy"]
    return 2 * source.nbytes / float(torch.tensor(rounds).median())
