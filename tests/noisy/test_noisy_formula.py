"""Every term of the noisy-label loss, at random lines of a table, against its formula."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from support.noisy import evaluate, mixed, noisy_batch

from legendretron_fast.autograd import FusedNoisyLabel, Options

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
FORMS = pytest.mark.parametrize("form", ["labels", "smoothed", "mixed"])


def problem(form, n, classes, slots, backend, dtype=torch.float64):
    """With repeated classes and empty slots, and with every rate at 0 and at 1 somewhere."""
    x, y = noisy_batch(n, classes, 3, dtype)
    y = mixed(y, classes).to(dtype) if form == "mixed" else y
    lines = (n, 2) if form == "mixed" else (n,)
    sources = torch.randint(-1, classes, (*lines, slots))
    sources[..., -1] = x.argmax(1).view(n, *[1] * (len(lines) - 1))
    if form == "mixed":
        sources[..., 0] = y.topk(2).indices
    rates = (1.5 * torch.rand(*lines, slots + 5, dtype=torch.float64) - 0.25).clamp(0, 1)
    rates[..., 0] += 0.01
    rates[..., slots] /= classes
    sources[..., 0].clamp_(min=0)
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    tensors = x, y, (torch.rand(classes) + 0.5).to(wide), sources, rates.to(wide)
    return [t.to(backend.device) for t in tensors]


def by_the_formula(x, y, weight, sources, rates, smoothing):
    classes, slots, p = x.shape[1], sources.shape[-1], x.softmax(1)
    mass = y if y.is_floating_point() else F.one_hot(y, classes).to(x)
    mass = weight * ((1 - smoothing) * mass + smoothing / classes)
    by_class = -p.log()
    lines = [(y, sources, rates)]
    if y.is_floating_point():
        lines = [(sources[:, j, 0], sources[:, j], rates[:, j]) for j in range(2)]
    for label, source, rate in lines:
        floor, plain, trust, blend, bound = rate[:, slots:].unbind(1)
        chance = x.new_zeros(len(x), classes + 1).scatter_add(1, source % (classes + 1), rate)
        chance = chance[:, :classes] + floor[:, None]
        first, second = (-(chance * p**T).sum(1).log() / T for T in (1, 2))
        loss = torch.lerp(first, second, blend)
        loss = torch.where(bound > 0, -torch.expm1(-bound * loss) / (bound + (bound == 0)), loss)
        own = trust * loss + plain * F.cross_entropy(x, label, reduction="none")
        by_class = by_class.scatter(1, label[:, None], own[:, None])
    return (mass * by_class).sum(1)


def fused(form, backend, weight, sources, rates, **options):
    options = Options(label_smoothing=0.2 * (form == "smoothed"), backend=backend, **options)
    return lambda x, y: FusedNoisyLabel.apply(x, y, weight, sources, rates, options)[0]


@FORMS
@pytest.mark.parametrize(("classes", "slots"), [(7, 3), (40, 16), (4300, 16)])
@pytest.mark.sweep("form")
def test_the_formula(backend, form, classes, slots):
    x, y, *table = problem(form, 12, classes, slots, backend)
    upstream, smoothing = torch.randn(12), 0.2 * (form == "smoothed")
    truth = evaluate(lambda x, y: by_the_formula(x, y, *table, smoothing), x, y, upstream)
    found = evaluate(fused(form, backend.name, *table, reduction="none"), x, y, upstream)
    assert_close(found, truth, 1e-11)


@FORMS
@pytest.mark.parametrize("classes", [26, 9001])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.chosen(90, form="mixed", classes=26, reduction="mean")
@pytest.mark.chosen(80, form="smoothed", classes=9001, reduction="sum")
def test_float32_with_every_option(backend, form, classes, reduction):
    x, y, *table = problem(form, 6, classes, 16, backend, torch.float32)
    x[:, 3] = -1e4
    if form != "mixed":
        x[1], y[1] = torch.nan, -100
    options = {"reduction": reduction, "softcap": 9.0, "z_loss": 0.01}
    truth = evaluate(fused(form, "reference", *table, **options), x.double(), y, torch.tensor(0.5))
    found = evaluate(fused(form, backend.name, *table, **options), x, y, torch.tensor(0.5))
    assert_close(found, truth, 1e-5)


@FORMS
def test_gradcheck(backend, form):
    x, y, *table = problem(form, 3, 5, 3, backend)
    loss = fused(form, backend.name, *table, z_loss=0.01, softcap=6.0)
    assert torch.autograd.gradcheck(loss, (x.requires_grad_(), y), fast_mode=backend.slow)
    assert torch.autograd.gradgradcheck(loss, (x, y), fast_mode=True)


def test_a_one_hot_target_is_its_label_even_where_that_is_masked(backend):
    x, y, weight, sources, rates = problem("labels", 9, 7, 3, backend)
    sources[:, 0], rates[:, 3], rates[:, 4] = y, 0.01, 0
    x[0, y[0]] = -torch.inf
    hard = evaluate(fused("labels", backend.name, weight, sources, rates, reduction="none"), x, y)
    pairs = [torch.stack([t, t.roll(1, 0)], 1) for t in (sources, rates)]
    loss = fused("mixed", backend.name, weight, *pairs, reduction="none")
    assert hard["loss"].isfinite().all()
    assert_close(evaluate(loss, x, F.one_hot(y, 7).to(x)), hard, 1e-12)
