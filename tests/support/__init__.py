"""Helpers that the test files share."""

import copy
import importlib.util
from typing import NamedTuple

import torch

import legendretron_fast as lf
from legendretron_fast._ops import extension

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


class Backend(NamedTuple):
    name: str
    device: str
    arch: int | None = None  # of the emulated GPU, whose memory is the CPU's

    @property
    def is_gpu(self):
        """Whether it behaves as a GPU: the host reads no value, so a bad label gives NaN."""
        return self.device != "cpu" or self.arch is not None

    @property
    def slow(self):
        """Whether Python runs its kernels, interpreted or emulated."""
        return self.name == "triton" and self.device == "cpu"

    @property
    def interpreted(self):
        return self.slow and not self.is_gpu


def available(name):
    """Why this backend cannot run here, or None."""
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if name == "cpu" and not extension.AVAILABLE and torch.cuda.is_available():
        return "a bare checkout on a GPU machine has no C++ kernels"
    return None


def _legendretron(**fixed):
    return lambda classes, **options: lf.LegendreTronLoss(classes, **fixed, **options)


def _canonical(objective):
    return lambda classes, **options: lf.CanonicalLinkLoss(classes, objective=objective, **options)


LOSSES = {
    "cross_entropy": lambda classes, **options: lf.CrossEntropyLoss(**options),
    "legendretron": _legendretron(),
    "softmax+": _legendretron(squash="softmax+", learn_scale=True),
    "net_canonical": _legendretron(squash="canonical", learn_scale=True),
    "canonical": _canonical("likelihood"),
    "canonical_fy": _canonical("fenchel_young"),
    "entmax": lambda classes, **options: lf.EntmaxLoss(1.5, **options),
    "entmax1.25": lambda classes, **options: lf.EntmaxLoss(1.25, **options),
    "sparsemax": lambda classes, **options: lf.SparsemaxLoss(**options),
}
HINGES = {
    "weston_watkins": lambda classes, **options: lf.WestonWatkinsLoss(**options),
    "crammer_singer": lambda classes, **options: lf.CrammerSingerLoss(**options),
    "lee_lin_wahba": lambda classes, **options: lf.LeeLinWahbaLoss(**options),
}
ROW_LOSSES = LOSSES | HINGES


def scramble(criterion):
    """Move the parameters far from their near-identity start, where mistakes would hide."""
    with torch.no_grad():
        for name, parameter in criterion.named_parameters():
            noise = torch.randn(parameter.shape, dtype=torch.float64)
            scale = 0.5 * parameter.shape[-1] ** -0.5 if name == "rows" else 0.4
            parameter += (scale * noise).to(parameter)
    return criterion


def make(loss, classes, backend, dtype=torch.float32, **options):
    """A scrambled loss module on the backend's device."""
    criterion = ROW_LOSSES[loss](classes, backend=backend.name, **options)
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    return scramble(criterion.to(backend.device, wide))


def batch(criterion, n, classes, backend, dtype=torch.float32, scale=3.0):
    """Peaked logits, and labels of which about half are the top class."""
    logits = classes - (getattr(criterion, "squash", None) == "softmax+")
    x = scale * torch.randn(n, logits, dtype=torch.float64)
    y = torch.where(torch.rand(n) < 0.5, x.argmax(1), torch.randint(classes, (n,)))
    return x.to(backend.device, dtype), y.to(backend.device)


def twin(criterion, dtype=torch.float64):
    """The same loss on the reference backend."""
    other = copy.deepcopy(criterion).to(dtype)
    other.backend = "reference"
    return other


def evaluate(criterion, x, y, upstream=None):
    """The loss and all its gradients, by name."""
    leaves = {"input": x.detach().requires_grad_(), **dict(criterion.named_parameters())}
    if y.is_floating_point():
        leaves["target"] = y = y.detach().requires_grad_()
    loss = criterion(leaves["input"], y)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    grads = torch.autograd.grad(loss, list(leaves.values()), upstream)
    return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}


def error(value, truth):
    """Relative error in norm. It is infinite if the two differ in what is not finite."""
    assert value.shape == truth.shape
    value, truth = value.detach().double().cpu(), truth.detach().double().cpu()
    finite = truth.isfinite()
    special = torch.allclose(value[~finite], truth[~finite], equal_nan=True)
    if not (special and value[finite].isfinite().all()):
        return float("inf")
    return float((value - truth)[finite].norm() / truth[finite].norm().clamp_min(1e-30))


def assert_close(values, truths, tolerance):
    assert values.keys() == truths.keys()
    errors = {name: error(values[name], truths[name]) for name in truths}
    assert all(e <= tolerance for e in errors.values()), errors


# Plain PyTorch can be lucky on a small result, so its error counts as at least this many roundings.
_ROUNDINGS = {torch.float32: 16, torch.bfloat16: 0.5, torch.float16: 0.5}

# Under 16-bit logits, a GPU rounds the tiles from which it sums the net's gradients: docs/gpu.md.
HALF_PARAMETERS = 2**-8


def assert_accurate(criterion, x, y):
    """Against float64 truth, allow three times plain PyTorch's error in the same dtypes."""
    upstream = None
    if criterion.reduction == "none":
        upstream = torch.randn(twin(criterion)(x, y).shape).to(x)
    wide = y.double() if y.is_floating_point() else y
    truth = evaluate(twin(criterion), x.double(), wide, upstream)
    ours = evaluate(criterion, x, y, upstream)
    if x.dtype is torch.float64:
        return assert_close(ours, truth, 1e-11)
    plain = evaluate(twin(criterion, torch.float32), x, y, upstream)
    for name, value in ours.items():
        assert value.dtype == plain[name].dtype, name
        floor = _ROUNDINGS[value.dtype] * torch.finfo(value.dtype).eps
        allowed = 3 * max(error(plain[name], truth[name]), floor)
        if name in ("rows", "scalars") and criterion.backend == "triton" and x.element_size() == 2:
            allowed = max(allowed, HALF_PARAMETERS)
        assert error(value, truth[name]) <= allowed < 1, (name, error(value, truth[name]), allowed)
