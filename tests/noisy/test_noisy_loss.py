"""The noisy-label loss at a fixed table: values, gradients, odd inputs and refusals."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, assert_accurate, assert_close, emulation, evaluate, noisy, twin
from support.noisy import mixed, noisy_batch, taught

import legendretron_fast as lf
from legendretron_fast.autograd import FusedNoisyLabel, Options
from legendretron_fast.functional import noisy_label_loss

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def batch(n, classes, backend, dtype=torch.float32):
    return noisy_batch(n, classes, 99, dtype, backend.device)


def random_table(classes, slots, device):
    """With repeated classes, empty slots, rates of 0, and labels that do not name themselves."""
    sources = torch.randint(-1, classes, (classes, slots))
    rates = torch.rand(classes, slots, dtype=torch.float64) * (torch.rand(classes, slots) < 0.8)
    floor, plain = torch.rand(2, classes, dtype=torch.float64) / 10
    return [t.to(device) for t in (sources, rates, floor, plain * (torch.arange(classes) % 2))]


@pytest.mark.parametrize("slots", [1, 5, 64])
def test_it_is_forward_correction(backend, slots):
    sources, rates, floor, plain = table = random_table(7, slots, backend.device)
    matrix = rates.new_zeros(7, 8).scatter_add(1, sources % 8, rates)[:, :7] + floor[:, None]
    x, y = batch(30, 7, backend, torch.float64)
    x.requires_grad_()
    truth = -(x.softmax(1) * matrix[y]).sum(1).log() + plain[y] * F.cross_entropy(
        x, y, reduction="none"
    )
    ours = noisy_label_loss(x, y, *table, reduction="none", backend=backend.name)
    upstream = torch.randn_like(truth)
    found, expected = [(r, *torch.autograd.grad(r, x, upstream)) for r in (ours, truth)]
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-12)


def test_the_identity_table_is_cross_entropy_even_far_from_the_top(backend):
    x, y = batch(9, 7, backend)
    sources = torch.arange(7, device=backend.device)[:, None]
    x = (200 * x).requires_grad_()
    losses = [
        noisy_label_loss(x, y, sources, torch.ones_like(sources).float(), backend=backend.name),
        F.cross_entropy(x, y),
    ]
    assert losses[1] > 100
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, x)) for loss in losses])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck_of_the_function(backend, reduction):
    x, y = batch(3, 5, backend, torch.float64)
    sources, *rest = (t[y] for t in random_table(5, 3, backend.device))
    rates, weight = torch.column_stack(rest), torch.rand(5).to(x)
    options = Options(reduction=reduction, z_loss=0.01, softcap=6.0, backend=backend.name)

    def loss(x):
        return FusedNoisyLabel.apply(x, y, weight, sources, rates, options)[0]

    assert torch.autograd.gradcheck(loss, x.requires_grad_(), fast_mode=backend.slow)
    assert torch.autograd.gradgradcheck(loss, x, fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "classes"), [(37, 2), (21, 26), (5, 1000), (3, 9001)])
@pytest.mark.chosen(90, dtype=torch.bfloat16, classes=1000)
@pytest.mark.sweep("classes")
def test_accuracy(fused, n, classes, dtype):
    assert_accurate(taught(classes, fused), *batch(n, classes, fused, dtype))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [26, 4200])
@pytest.mark.chosen(80, reduction="none", classes=4200)
def test_every_option_with_masks_and_ignored_rows(fused, classes, reduction):
    options = {"z_loss": 0.01, "softcap": 9.0, "ignore_index": 3, "weight": torch.rand(classes)}
    criterion = taught(classes, fused, reduction=reduction, **options)
    x, y = batch(9, classes, fused)
    y[:3] = torch.tensor([3, 2, 2])
    x[:, 1], x[:, 7::2], x[0, :20] = -1e4, -torch.inf, torch.nan
    assert criterion.table().plain[2] > 0 or classes > 26
    assert_accurate(criterion, x, y.where(y < 7, 4))
    assert not evaluate(criterion, x, y)["input"][0].any()


def test_a_modules_table_is_plain_forward_correction_in_the_functional_form(backend):
    criterion, (x, y) = taught(9, backend), batch(30, 9, backend)
    sources, rates, floor, plain = table = criterion.table()
    matrix = rates.new_zeros(9, 10).scatter_add(1, sources % 10, rates)[:, :9] + floor[:, None]
    own = F.cross_entropy(x, y, reduction="none")
    truth = (plain[y] * own - (x.softmax(1) * matrix[y]).sum(1).log()).mean()
    torch.testing.assert_close(noisy_label_loss(x, y, *table, backend=backend.name), truth)


@pytest.mark.parametrize("form", ["labels", "smoothed", "mixed"])
def test_it_starts_as_cross_entropy(backend, form):
    options = {
        "label_smoothing": 0.1 * (form == "smoothed"),
        "weight": torch.rand(9).to(backend.device),
    }
    criterion = lf.NoisyLabelLoss(9, backend=backend.name, device=backend.device, **options)
    for seed in range(2):
        x, y = noisy_batch(30, 9, seed, device=backend.device)
        y = mixed(y, 9) if form == "mixed" else y
        found, expected = (
            noisy.evaluate(f, x, y) for f in (criterion, torch.nn.CrossEntropyLoss(**options))
        )
        assert_close(found, expected, 1e-6)


def test_the_tests_table_uses_every_term():
    rates = taught(26).running_table.look_up(torch.arange(26), torch.float64, "auto")[1]
    assert (rates[:, 16:] > 0).any(0).all() and (rates[:, 19] < 0.9).all()


def test_a_table_is_a_distribution_over_the_labels():
    sources, rates, floor, _ = taught(9).table(torch.float64)
    assert (sources[:, 1:] >= 0).sum() > 9
    chances = rates.new_zeros(9).index_add(0, sources.clamp_min(0).flatten(), rates.flatten())
    torch.testing.assert_close(chances + floor.sum(), torch.ones_like(chances))


def test_other_shapes_and_strides(backend):
    criterion, (x, y) = taught(9, backend, reduction="none"), batch(12, 9, backend)
    flat = evaluate(criterion, x, y)
    cube = evaluate(criterion, x.view(3, 4, 9).transpose(1, 2), y.view(3, 4).int())
    assert_close({"loss": cube["loss"].flatten(), "input": cube["input"].mT.flatten(0, 1)}, flat, 0)
    last = taught(9, backend, reduction="none", class_dim=-1)
    assert torch.equal(last(x.view(3, 4, 9), y.view(3, 4)), cube["loss"])
    torch.testing.assert_close(last.prob(x.view(3, 4, 9)).view(12, 9), x.softmax(1))
    assert criterion(x[1], y[1]).shape == () and criterion(x[1], y[1]) == flat["loss"][1]
    wide, labels = torch.cat([x, x], 1), torch.stack([y, y], 1)
    for logits in wide[:, 9:], x.T.contiguous().T:
        assert_close(evaluate(criterion, logits, labels[:, 0], torch.ones(()).expand(12)), flat, 0)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
            assert_close(evaluate(criterion, logits, y), flat, 0)


@pytest.mark.parametrize("n", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_count(backend, n, reduction):
    x, y = batch(n, 9, backend)
    y[:], x[:] = -100, torch.nan
    found = evaluate(
        taught(9, backend, reduction=reduction).train(),
        x,
        y,
        torch.full((n,) if reduction == "none" else (), torch.inf),
    )
    expected = F.cross_entropy(x, y, reduction=reduction)
    torch.testing.assert_close(
        found, {"loss": expected, "input": torch.zeros_like(x)}, equal_nan=True
    )


def test_a_second_backward_and_an_unchanged_input(backend):
    criterion, (x, y) = taught(9, backend).train(), batch(12, 9, backend)
    expected, before = evaluate(twin(criterion), x.double(), y)["input"], x.clone()
    loss = 2 * criterion(x.requires_grad_(), y)
    for _ in range(2):
        (grad,) = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(grad, 2 * expected.float())
    assert torch.equal(x, before)


def test_extreme_logits(backend):
    criterion, y = taught(4, backend), torch.tensor([2], device=backend.device)
    zeros = torch.zeros(1, 4, device=backend.device)
    assert_close(evaluate(criterion, zeros + 1e8, y), evaluate(criterion, zeros, y), 1e-6)
    masked = [evaluate(criterion, zeros.index_fill(1, y - 1, v), y) for v in (-1e4, -torch.inf)]
    assert_close(*masked, 0)
    assert evaluate(criterion, zeros.index_fill(1, y - 1, torch.nan), y)["input"].isnan().all()


def test_a_wholly_masked_block(fused):
    x = torch.full((1, 10_000), -torch.inf, device=fused.device)
    x[0, 5000] = 0
    found = evaluate(lf.NoisyLabelLoss(10_000, backend=fused.name).to(x.device), x, x.argmax(1))
    assert found["loss"] == 0 and not found["input"].any()


def test_float16_is_scaled_before_it_is_rounded(backend):
    x, y = torch.zeros(64, 64, device=backend.device), torch.arange(64, device=backend.device)
    criterion, scale = taught(64, backend), torch.tensor(1024.0)
    x.fill_diagonal_(14)
    found, truth = (
        evaluate(criterion, x.to(t), y, scale)["input"] for t in (torch.half, torch.float)
    )
    assert found[10, 40] > 0
    torch.testing.assert_close(found.float(), truth, rtol=1e-2, atol=1e-7)


def test_autocast_gives_float32(backend):
    criterion, (x, y) = taught(9, backend), batch(12, 9, backend, torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        found = criterion.train()(x, y), criterion.prob(x), criterion.label_quality(x, y)
    assert {t.dtype for t in found} == {torch.float32}


@pytest.mark.parametrize("label", [9, -1])
@pytest.mark.chosen(90, label=9)
def test_a_label_out_of_range(backend, label):
    criterion, (x, y) = taught(9, backend, reduction="none"), batch(4, 9, backend)
    y[2] = label
    if backend.is_gpu:
        found = evaluate(criterion, x, y)
        for nan in found["loss"].isnan(), found["input"].isnan().all(1):
            assert nan.tolist() == [False, False, True, False]
    else:
        with pytest.raises(IndexError, match=f"target {label} is out of bounds in row 2"):
            criterion(x, y)


X, Y = noisy_batch(6, 4)
SOURCES, RATES = torch.arange(4)[:, None], torch.ones(4, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lf.NoisyLabelLoss(1), "num_classes must be from 2"),
        (lambda: lf.NoisyLabelLoss(2**24 + 1), "num_classes must be from 2"),
        (lambda: lf.NoisyLabelLoss(4, weight=torch.ones(3)), r"weight must have shape \(4,\)"),
        (lambda: lf.NoisyLabelLoss(5)(X, Y), "input has 4 classes.*num_classes is 5"),
        (lambda: noisy_label_loss(X, X.softmax(1), SOURCES, RATES), "takes integer labels"),
        (lambda: lf.NoisyLabelLoss(4)(X, X.softmax(1).requires_grad_()), "gives it none"),
        (lambda: lf.NoisyLabelLoss(4)(X, X[:, :3]), r"target has shape \(6, 3\)"),
        (lambda: lf.NoisyLabelLoss(4)(X, X[:, :1]), r"target has shape \(6, 1\)"),
        (lambda: lf.NoisyLabelLoss(4)(X, Y[:, None]), r"target has shape \(6, 1\)"),
        (lambda: lf.NoisyLabelLoss(4)(X, Y.bool()), "target must be integer labels or"),
        (lambda: lf.NoisyLabelLoss(4)(X, Y[:5]), r"target has shape \(5,\)"),
        (lambda: lf.NoisyLabelLoss(4)(X, Y.tolist()), "target must be a tensor"),
        (lambda: lf.NoisyLabelLoss(4)(X.long(), Y), "input must be float32"),
        (lambda: lf.NoisyLabelLoss(4, device="meta")(X, Y), "noise table on meta"),
        (lambda: lf.NoisyLabelLoss(4).confusions(-1), "k must be from 0"),
        (lambda: noisy_label_loss(X, Y, RATES, RATES), "sources must be an integer tensor"),
        (lambda: noisy_label_loss(X, Y, SOURCES[:3], RATES), "sources must have 4 rows"),
        (lambda: noisy_label_loss(X, Y, SOURCES.expand(4, 65), RATES), "from 1 to 64 columns"),
        (lambda: noisy_label_loss(X, Y, SOURCES + 1, RATES), "sources must be from -1 to 3, got 4"),
        (lambda: noisy_label_loss(X, Y, SOURCES, -RATES), "rates must be from 0 to 1, got -1"),
        (lambda: noisy_label_loss(X, Y, SOURCES, X), r"rates must have shape \(4, 1\)"),
        (lambda: noisy_label_loss(X, Y, SOURCES, RATES.clone().requires_grad_()), "gets none"),
        (lambda: noisy_label_loss(X, Y, SOURCES, RATES, math.nan), "floor must be from 0 to 1"),
        (lambda: noisy_label_loss(X, Y, SOURCES, RATES, 0, RATES), "plain must be one number"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_offsets_past_two_to_the_31(fused):
    criterion, (x, y) = taught(9, fused, reduction="none"), batch(3, 9, fused, torch.float16)
    if gpu := emulation.active():
        gpu.races = False  # their bookkeeping would take 32 GiB
    storage = torch.UntypedStorage(2 * (2**31 + 64), device=x.device)
    far = x.new_empty(0).set_(storage, 0, x.shape, (2**30 + 8, 1)).copy_(x)
    assert_close(evaluate(criterion, far, y), evaluate(criterion, x, y), 0)


def test_the_lowest_masks_leave_the_rates_their_shares(backend):
    lowest, like = torch.finfo().min, {"device": backend.device}
    x = torch.tensor([[lowest, lowest, 0.0]], requires_grad=True, **like)
    sources, rates = torch.tensor([[0, 1]] * 3, **like), torch.tensor([[0.6, 0.4]] * 3, **like)
    y = sources[0, :1]
    lf.functional.noisy_label_loss(x, y, sources, rates, backend=backend.name).backward()
    torch.testing.assert_close(x.grad, x.new_tensor([[-0.6, -0.4, 1.0]]))
