"""`check`: gradcheck, and comparison with the reference, on this machine's devices."""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .._ops import extension
from .._train import named_losses

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Relative error in norm against float64. For the half types it is one rounding of the result.
_TOLERANCES = dict(zip(_DTYPES, (1e-10, 1e-4, 2**-8, 2**-10), strict=True))
_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in named_losses.NAMES},
    "legendretron, softmax+": ("legendretron", {"squash": "softmax+", "learn_scale": True}),
    "legendretron, mean": ("legendretron", {"learn_scale": True}),
    "legendretron, smoothed": ("legendretron", {"label_smoothing": 0.1, "softcap": 9.0}),
    "canonical, fenchel_young": ("canonical", {"objective": "fenchel_young"}),
    "gev": ("gev", {"xi": 0.25}),
}


def add_parser(commands: Any) -> None:
    summary = "gradcheck the kernels and compare them with the reference"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=run)


def _problem(case: str, rows: int, classes: int, device: str) -> tuple[nn.Module, Tensor, Tensor]:
    name, options = _CASES[case]
    torch.manual_seed(0)
    reduction = "mean" if case.endswith("mean") else "none"  # a CPU has a kernel for means
    criterion = named_losses.build(name, classes, options, reduction=reduction).to(device)
    with torch.no_grad():  # far from the near-identity start, where a mistake could hide
        for key, parameter in criterion.named_parameters():
            parameter.add_(
                torch.randn_like(parameter) * (classes**-0.5 if key == "rows" else 1) / 3
            )
    x = 3 * torch.randn(rows, classes - ("squash" in options), device=device)
    y = torch.randint(classes, (rows,), device=device)
    return criterion, x, (torch.rand_like(x) < 0.3).float() if name == "gev" else y


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y.to(x) if y.is_floating_point() else y


def _results(criterion: nn.Module, x: Tensor, y: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The loss and its gradients, under a random upstream gradient that `dtype` can hold."""
    loss = criterion(x.requires_grad_(), _like(y, x))
    torch.manual_seed(1)
    upstream = torch.randn(loss.shape).to(dtype).to(loss)
    return [loss.detach(), *torch.autograd.grad(loss, [x, *criterion.parameters()], upstream)]


def _compare(case: str, device: str, dtype: torch.dtype) -> tuple[bool, str]:
    criterion, x, y = _problem(case, 67, 1003, device)
    twin: Any = copy.deepcopy(criterion).double()
    twin.backend = "reference"
    criterion.to(torch.promote_types(dtype, torch.float32))
    ours = _results(criterion, x.to(dtype), y, dtype)
    truth = _results(twin, x.detach().to(dtype).double(), y, dtype)
    errors = [(a - b).norm() / b.norm() for a, b in zip(ours, truth, strict=True)]
    worst = float(torch.stack(errors).max())
    return worst <= _TOLERANCES[dtype], f"{worst:.0e}"


def _gradcheck(case: str, device: str) -> tuple[bool, str]:
    criterion, x, y = _problem(case, 3, 6, device)
    # Under this objective the link takes the likelihood's gradient, not the loss's.
    learned = {} if "fenchel_young" in case else dict(criterion.double().named_parameters())

    def call(x: Tensor, *values: Tensor) -> Tensor:
        return functional_call(criterion, dict(zip(learned, values, strict=True)), (x, _like(y, x)))

    leaves = x.double().requires_grad_(), *learned.values()
    return torch.autograd.gradcheck(call, leaves, raise_exception=False), "ok"


def _targets() -> Iterator[tuple[str, str]]:
    """The name and the device of each set of kernels, which is in use until the next is asked."""
    if extension.AVAILABLE or not torch.cuda.is_available():
        before = extension.native.instruction_set()
        try:
            for name in extension.native.instruction_sets():
                extension.native.use_instruction_set(name)
                yield f"cpu {name}", "cpu"
        finally:
            extension.native.use_instruction_set(before)
    for index in range(torch.cuda.device_count()):
        yield f"triton cuda:{index}", f"cuda:{index}"


def _cell(test: Callable[..., tuple[bool, str]], *arguments: Any) -> tuple[str, str | None]:
    """A table cell, and what went wrong if anything did."""
    try:
        passed, text = test(*arguments)
    except Exception as error:  # a kernel that does not compile is a finding too
        return "FAIL", f"{type(error).__name__}: {error}"
    return (
        (text, None) if passed else ("FAIL", "wrong gradient" if text == "ok" else f"error {text}")
    )


def run(args: argparse.Namespace) -> int:
    columns = ["gradcheck", *(str(dtype).removeprefix("torch.") for dtype in _DTYPES)]
    print("Worst relative error of the loss and its gradients, against the float64 reference.\n")
    print(f"{'kernels':<15}{'loss':<26}" + "".join(f"{name:>10}" for name in columns))
    failures, count = [], 0
    for target, device in _targets():
        for case in _CASES:
            cells = [_cell(_gradcheck, case, device)]
            cells += [_cell(_compare, case, device, dtype) for dtype in _DTYPES]
            print(f"{target:<15}{case:<26}" + "".join(f"{c:>10}" for c, _ in cells), flush=True)
            count += len(cells)
            for column, (_, fault) in zip(columns, cells, strict=True):
                if fault:
                    failures.append(f"{target}, {case}, {column}: {fault}")
    print("", *failures, f"{count - len(failures)} of {count} checks passed.", sep="\n")
    if not torch.cuda.is_available():
        print("There is no GPU here, so the Triton kernels were not checked.")
    return 1 if failures else 0
