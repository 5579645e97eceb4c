"""What `check` tries: each case has a gradcheck, and a comparison in each dtype."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._train import named_losses
from ..autograd import FusedGEV, FusedLoss, FusedNet, FusedNoisyLabel, FusedSquash, Options
from ..modules.noisy import NoisyLabelLoss
from ..reference.noise_table import FINE, GATES

# Relative error in norm against float64. For the half types it is one rounding of the result.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "bfloat16": 2**-8, "float16": 2**-10}
# With 16-bit logits a GPU rounds a tile once before its product, which parameters' gradients feel.
GPU_PARAMETER_TOLERANCE = 2**-8
COLUMNS = ("gradcheck", *TOLERANCES)


class Case(NamedTuple):
    loss: str
    options: Mapping[str, Any] = {}
    reduction: str = "none"  # a CPU takes a mean or a sum in one pass, with kernels of its own
    method: str = "forward"
    soft: bool = False  # whether the target is probabilities
    shape: tuple[int, int] = (67, 1003)


CASES = {
    **{name: Case(name) for name in named_losses.NAMES},
    "gev": Case("gev", {"xi": 0.25}),
    "legendretron, softmax+": Case("legendretron", {"squash": "softmax+", "learn_scale": True}),
    "legendretron, mean": Case("legendretron", {"learn_scale": True}, "mean"),
    "legendretron, long rows": Case("legendretron", reduction="mean", shape=(19, 9008)),
    "legendretron, smoothed": Case("legendretron", {"label_smoothing": 0.1, "softcap": 9.0}),
    "legendretron, net": Case("legendretron", method="net"),
    "canonical, mean": Case("canonical", reduction="mean"),
    "canonical, fenchel_young": Case("canonical", {"objective": "fenchel_young"}),
    "canonical, log_prob": Case("canonical", method="log_prob"),
    "cross_entropy, mean": Case("cross_entropy", reduction="mean"),
    "cross_entropy, soft": Case("cross_entropy", reduction="mean", soft=True, shape=(19, 4000)),
    "entmax, prob": Case("entmax", method="prob"),
    "noisy_label, mean": Case("noisy_label", reduction="mean"),
}

# A GPU compiles for seconds before each cell, so by default it gets these: 40 kernels at most.
QUICK = {
    "legendretron, mean": ("gradcheck", "float32", "bfloat16"),
    "legendretron, long rows": ("bfloat16",),
    "canonical, mean": ("float16",),
    "cross_entropy, soft": ("float32",),
    "entmax": ("float32",),
    "crammer_singer": ("float32",),
    "gev": ("gradcheck",),
}


def _problem(
    case: Case, rows: int, classes: int, backend: str, device: str
) -> tuple[Any, Tensor, Tensor]:
    torch.manual_seed(0)
    criterion = named_losses.build(
        case.loss, classes, case.options, reduction=case.reduction, backend=backend
    )
    with torch.no_grad():  # far from the near-identity start, where a mistake could hide
        for key, parameter in criterion.named_parameters():
            parameter.add_(
                torch.randn_like(parameter) * (classes**-0.5 if key == "rows" else 1) / 3
            )
    x = 3 * torch.randn(rows, classes - ("squash" in case.options))
    y = torch.randint(classes, (rows,))
    if named_losses.is_binary(case.loss):
        y = (torch.rand_like(x) < 0.3).float()
    elif case.soft:
        y = torch.randn_like(x).softmax(1)
    elif isinstance(criterion, NoisyLabelLoss):  # an empty table could hide a mistake too
        criterion.backend = "reference"
        with torch.enable_grad():
            for shift in range(4):
                criterion((3 * x).requires_grad_(), y.roll(shift)).sum().backward()
        state = criterion.state_dict()  # with open gates, as after a sure model's many misses
        state["totals"][:GATES] = torch.tensor([4, 0.62, 0.5, 0.3]) * FINE
        criterion = NoisyLabelLoss(classes, reduction=case.reduction)
        criterion.load_state_dict(state)
        criterion.backend = backend
    return criterion.to(device), x.to(device), y.to(device)


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y.to(x) if y.is_floating_point() else y


def _results(case: Case, criterion: Any, x: Tensor, y: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The result and its gradients, under a random upstream gradient that `dtype` can hold."""
    x = x.detach().requires_grad_()
    if case.method == "forward":
        result = criterion(x, _like(y, x))
    else:
        result = getattr(criterion, case.method)(x)
    torch.manual_seed(1)
    upstream = torch.randn(result.shape).to(dtype).to(result)
    grads = torch.autograd.grad(result, [x, *criterion.parameters()], upstream)
    learned = [criterion.state_dict()["counts"]] if isinstance(criterion, NoisyLabelLoss) else []
    return [result.detach(), *grads, *map(Tensor.double, learned)]


def _compare(case: Case, column: str, backend: str, device: str) -> tuple[str, str | None]:
    dtype = getattr(torch, column)
    criterion, x, y = _problem(case, *case.shape, backend, device)
    twin = copy.deepcopy(criterion).double()
    twin.backend = "reference"
    criterion.to(torch.promote_types(dtype, torch.float32))
    x = x.to(dtype)
    ours = _results(case, criterion, x, y, dtype)
    truth = _results(case, twin, x.double(), _like(y, x), dtype)
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, truth, strict=True)]
    allowed = {"the result": TOLERANCES[column], "input's gradient": TOLERANCES[column]}
    rounded = backend == "triton" and dtype.itemsize == 2
    for name, _ in criterion.named_parameters():
        allowed[f"the gradient of {name}"] = (
            GPU_PARAMETER_TOLERANCE if rounded else TOLERANCES[column]
        )
    if isinstance(criterion, NoisyLabelLoss):
        allowed["the noise table"] = TOLERANCES["float32"]
    for (name, most), error in zip(allowed.items(), errors, strict=True):
        if not error <= most:
            return "FAIL", f"error {error:.1e} in {name}, where {most:.1e} is allowed"
    return f"{max(errors):.0e}", None


def _gradcheck(case: Case, backend: str, device: str, fast: bool) -> tuple[str, str | None]:
    criterion, x, y = _problem(case, 3, 6, backend, device)
    x = x.double().requires_grad_()
    function: Any
    arguments: list[Any]
    if named_losses.is_binary(case.loss):
        options = Options(reduction=case.reduction, backend=backend, xi=criterion.xi)
        function, arguments = FusedGEV, [x, _like(y, x), None, None]
    elif isinstance(criterion, NoisyLabelLoss):
        lines = criterion.running_table.look_up(y, torch.float64, "reference")[:2]
        options, function, arguments = criterion._options(), FusedNoisyLabel, [x, y, None, *lines]
    else:
        # Under this objective the link takes the likelihood's gradient, not the loss's.
        criterion.double().requires_grad_(case.options.get("objective") != "fenchel_young")
        options, (rows, scalars, link) = criterion._options(), criterion._learned()
        target = _like(y, x).requires_grad_(case.soft)
        function, arguments = {
            "forward": (FusedLoss, [x, target, None, rows, scalars, link]),
            "net": (FusedNet, [x, rows, scalars]),
        }.get(case.method, (FusedSquash, [x, link]))
    passed = torch.autograd.gradcheck(
        lambda *operands: function.apply(*operands, options),
        tuple(arguments),
        raise_exception=False,
        fast_mode=fast,
    )
    return ("ok", None) if passed else ("FAIL", f"wrong gradient from {function.__name__}")


def cell(name: str, column: str, backend: str, device: str, quick: bool) -> tuple[str, str | None]:
    """A table cell, and what went wrong if anything did."""
    try:
        if column == "gradcheck":
            return _gradcheck(CASES[name], backend, device, quick)
        return _compare(CASES[name], column, backend, device)
    except Exception as error:  # a kernel that does not compile is a finding too
        return "FAIL", f"{type(error).__name__}: {error}"
