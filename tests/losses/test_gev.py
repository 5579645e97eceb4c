import mpmath
import pytest
import torch
from support import DTYPES, assert_accurate, assert_close, error, evaluate, twin

import legendretron_fast as lf

# ξ, s, F, L0, L1
CHECK_VALUES = [
    (-0.5, 1.5, 0.939413062813, 1.28267807655, 0.0102242256395),
    (-0.5, 3, 1, 2.77245385091, 0),
    (0, 0, 0.367879441171, 0.219383934396, 0.796599599297),
    (0, 10, 0.999954601101, 9.42282973451, 4.53994144793e-5),
    (0.25, -1, 0.0424047952695, 0.00758178720046, 1.90924859706),
    (0.5, 1, 0.641180388430, 0.697787992121, 1.24269569393),
    (0.5, -3, 0, 0, 4.54490770181),
]


def both_labels(xi, scores, backend, dtype=torch.float64):
    s = torch.as_tensor(scores, dtype=dtype, device=backend.device).expand(2, -1)
    y = torch.tensor([[0], [1]]).to(s).expand_as(s)
    s = s.clone().requires_grad_()
    loss = lf.GEVLoss(xi, reduction="none", backend=backend.name)(s, y)
    return loss.detach(), torch.autograd.grad(loss.sum(), s)[0]


@pytest.mark.parametrize(("xi", "s", "prob", "l0", "l1"), CHECK_VALUES)
def test_check_values(xi, s, prob, l0, l1, backend):
    loss, grad = both_labels(xi, [s], backend)
    assert loss.flatten().tolist() == pytest.approx([l0, l1], rel=1e-10)
    assert grad.flatten().tolist() == pytest.approx([prob, prob - 1], abs=1e-11)
    assert lf.GEVLoss(xi).prob(loss.new_tensor(s)).item() == pytest.approx(prob, abs=1e-11)


def exact(xi, s):
    """L0 and L1 from the incomplete gamma function."""
    with mpmath.workdps(40):
        xi, s = mpmath.mpf(xi), mpmath.mpf(s)
        c, u = (mpmath.gamma(1 - xi) - 1) / xi if xi else mpmath.euler, 1 + xi * s
        if u <= 0:
            l0 = 0 if xi > 0 else s - c
        else:
            l0 = mpmath.gammainc(-xi, u ** (-1 / xi) if xi else mpmath.exp(-s))
        return [float(l0), float(l0 + c - s)]


@pytest.mark.parametrize("xi", [-4, -3.5, -1.25, -1e-6, 0, 0.5, 0.875])
def test_accuracy_over_the_range_of_xi(xi, backend):
    scores = [sign * 2.0**power for sign in (-1, 1) for power in range(-3, 5)]
    truth = torch.tensor([exact(xi, s) for s in scores], dtype=torch.float64).T
    for dtype, tolerance in [(torch.float64, 1e-13), (torch.float32, 4e-6)]:
        loss, _ = both_labels(xi, scores, backend, dtype)
        assert ((loss.cpu() - truth).abs() <= tolerance * truth.clamp_min(1)).all()


@pytest.mark.parametrize("xi", [-2, -0.5, 0, 0.5])
def test_finite_non_negative_and_convex_for_every_score(xi, backend):
    tail = torch.logspace(-3, 38, 200)
    edge = -1 / (xi or 1) + torch.tensor([-1e-6, 0, 1e-6])
    scores = torch.cat([-tail, tail, edge]).sort().values
    loss, grad = both_labels(xi, scores, backend, torch.float32)
    assert loss.isfinite().all()
    assert loss.min() >= -1e-6
    assert grad.diff().min() >= -1e-6
    prob = lf.functional.gev_prob(scores.to(grad), xi)
    torch.testing.assert_close(grad, torch.stack([prob, prob - 1]))


def problem(backend, dtype, shape=(5, 37)):
    x = 2 * torch.randn(shape, device=backend.device)
    return x.to(dtype), (0.05 + 0.9 * torch.rand_like(x)).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.sweep("dtype")
@pytest.mark.chosen(80, reduction="mean", dtype=torch.bfloat16)
def test_against_the_reference(reduction, dtype, fused, poisoned_outputs):
    x, y = problem(fused, dtype, (130, 37))
    criterion = lf.GEVLoss(
        0.25, pos_weight=torch.rand(37) + 1, reduction=reduction, backend=fused.name
    )
    assert_accurate(criterion.to(fused.device), x, y)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 1, 4), (2, 3, 4)], ids=str)
def test_weights_broadcast_as_torchs(shape, fused):
    x, y = problem(fused, torch.float64, (4, 3, 2))
    x, y = x.permute(2, 1, 0), y.permute(2, 1, 0)
    weight, pos_weight = torch.rand(2, *shape).to(x) + 0.5
    criterion = lf.GEVLoss(-0.5, weight=weight, pos_weight=pos_weight, backend=fused.name)
    assert_accurate(criterion, x, y)
    hard, each = y.round(), lf.GEVLoss(-0.5, reduction="none", backend=fused.name)
    expected = (weight * (1 + (pos_weight - 1) * hard) * each(x, hard)).mean()
    torch.testing.assert_close(criterion(x, hard), expected)


@pytest.mark.parametrize("xi", [-0.5, 0, 0.5])
def test_soft_labels(xi, backend):
    criterion = lf.GEVLoss(xi, reduction="none", backend=backend.name)
    x, y = problem(backend, torch.float64, (6,))
    assert criterion(x / 9, criterion.prob(x / 9)).abs().max() < 1e-14
    leaves = x.requires_grad_(), y.requires_grad_()
    assert torch.autograd.gradcheck(criterion, leaves, fast_mode=backend.slow)
    assert torch.autograd.gradgradcheck(criterion, leaves, fast_mode=True)


def test_extreme_labels_and_scores(backend):
    y = torch.tensor([0.999999, 1e-30], device=backend.device)
    criterion = lf.GEVLoss(
        0.0, pos_weight=y.new_tensor(100), reduction="none", backend=backend.name
    )
    torch.testing.assert_close(
        criterion(y * 0, y), twin(criterion)(0 * y.double(), y.double()).float()
    )
    assert not criterion(y.new_tensor([torch.inf, -torch.inf]), y.round()).any()


def test_entropy_check_value(backend):
    # At s = 0, L(s, y) − L(s, 0) = Ω(y).
    y = torch.tensor([0, 0.3], dtype=torch.float64, device=backend.device)
    loss = lf.functional.gev_loss(0 * y, y, 0.5, reduction="none", backend=backend.name)
    assert loss.diff().item() == pytest.approx(-0.172056258769, abs=1e-11)


def test_nan_and_empty_input(backend):
    criterion = lf.GEVLoss(0.5, reduction="none", backend=backend.name)
    x = torch.tensor([0, torch.nan, 1], device=backend.device)
    assert criterion(x, torch.ones_like(x)).isnan().tolist() == [False, True, False]
    for reduction in ("mean", "sum", "none"):
        criterion.reduction = reduction
        expected = torch.nn.BCEWithLogitsLoss(reduction=reduction)(x[:0], x[:0])
        torch.testing.assert_close(criterion(x[:0], x[:0]), expected, equal_nan=True)


def test_compile_and_autocast(fused):
    criterion = lf.GEVLoss(0.25, backend=fused.name)
    x, y = problem(fused, torch.bfloat16)
    truth = evaluate(twin(criterion), x.double(), y.double())
    criterion.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast(fused.device, torch.bfloat16):
        results = evaluate(criterion, x, y)
    assert results["loss"].dtype == torch.float32
    assert error(results["loss"], truth["loss"]) < 1e-6
    assert_close(results, truth, 2**-8)


def test_baselines():
    s = torch.tensor([-9, -3, -1, 0.5, 4], dtype=torch.float64, requires_grad=True)
    y, options = torch.ones_like(s), {"xi": 0.5, "reduction": "none"}
    clipped, whole = (
        lf.reference.gev_canonical_loss(s, y, **options),
        lf.reference.gev_loss(s, y, **options),
    )
    assert torch.equal(clipped[2:], whole[2:])
    assert clipped[0] == clipped[1] < whole[1] < whole[0]
    for label in (y, 0 * y):
        likelihood = lf.reference.gev_likelihood_loss(s, label, **options)
        assert likelihood.isfinite().all()
        log_loss = torch.nn.BCELoss(reduction="none")(lf.functional.gev_prob(s, 0.5), label)
        torch.testing.assert_close(likelihood[2:], log_loss[2:])
    assert lf.GEVLoss(0.5).predict(s).tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lf.GEVLoss(1.0), "xi must be below 1.*infinite"),
        (lambda x: lf.GEVLoss(float("nan")), "xi must be below 1"),
        (lambda x: lf.functional.gev_loss(x, x, -9), "xi must be at least -4"),
        (lambda x: lf.GEVLoss(0)(x, x[0]), r"target must have the shape of input, \(2, 3\)"),
        (lambda x: lf.GEVLoss(0)(x, x.long()), "target must be float32.*int64"),
        (lambda x: lf.GEVLoss(0, pos_weight=x[:, 0])(x, x), "pos_weight must broadcast"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(2, 3))
