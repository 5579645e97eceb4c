"""Finite masks, as most code writes them, and the extremes near them."""

import pytest
import torch
from support import DTYPES, LOSSES, assert_close, batch, error, evaluate, make, scramble, twin

import legendretron_fast as lf

pytestmark = pytest.mark.slow

NETS = ["legendretron", "softmax+", "net_canonical"]
HINGES = [lf.WestonWatkinsLoss, lf.CrammerSingerLoss, lf.LeeLinWahbaLoss]


def fills(dtype):
    return -1e4, torch.finfo(dtype).min


def masked_batch(criterion, backend, dtype, n=11, classes=21):
    """Logits, labels, and a mask that spares the labels and every third row."""
    x, y = batch(criterion, n, classes, backend, dtype)
    mask = torch.rand(x.shape, device=x.device) < 0.3
    mask &= torch.arange(x.shape[1], device=x.device) != y[:, None]
    mask[::3] = False
    return x, y, mask


@pytest.mark.parametrize("softcap", [None, 6.0])
@pytest.mark.parametrize("loss", [*LOSSES, *HINGES])
def test_finite_masks_act_as_minus_infinity(loss, softcap, backend):
    if loss in HINGES:
        criterion = loss(softcap=softcap, backend=backend.name)
    else:
        criterion = make(loss, 21, backend, softcap=softcap)
    x, y, mask = masked_batch(criterion, backend, torch.float32)
    truth = x.masked_fill(mask, -torch.inf)
    expected = evaluate(criterion, truth, y)
    for fill in (-9000.0, *fills(x.dtype)):
        assert_close(evaluate(criterion, x.masked_fill(mask, fill), y), expected, 2e-6)
    if hasattr(criterion, "prob"):
        assert error(criterion.prob(x.masked_fill(mask, -1e4)), criterion.prob(truth)) < 2e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_net_hands_a_mask_on_unchanged_in_every_dtype(dtype, backend):
    criterion = make("softmax+", 22, backend, dtype, softcap=6.0)
    x, _, mask = masked_batch(criterion, backend, dtype, classes=22)
    upstream = torch.randn(x.shape).to(x)

    def run(fill):
        leaves = x.masked_fill(mask, fill).requires_grad_(), criterion.rows, criterion.scalars
        z = criterion.net(leaves[0])
        return z, *torch.autograd.grad(z, leaves, upstream)

    z_inf, dx_inf, *parameters_inf = run(-torch.inf)
    assert not dx_inf[mask].any()
    for fill in fills(dtype):
        z, dx, *parameters = run(fill)
        assert torch.equal(z, z_inf.masked_fill(mask, fill))
        assert torch.equal(dx, upstream.where(mask, dx_inf))
        assert all(map(torch.equal, parameters, parameters_inf))


def test_the_threshold(backend):
    criterion = make("legendretron", 4, backend, softcap=6.0)
    z = criterion.net(torch.tensor([[1.0, 0, -8999, -9000]], device=backend.device))
    assert z[0, 2] > -100 and z[0, 3] == -9000


# A mean takes the C++ one-pass kernels; smoothing puts mass on every mask.
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 6.0}, {"reduction": "none"}, {"label_smoothing": 0.1, "softcap": 6.0}],
    ids=str,
)
@pytest.mark.parametrize("loss", [*NETS, "cross_entropy", "canonical_fy", "entmax"])
def test_masks_that_hold_probability_or_the_label(loss, options, fused):
    classes = 21 if fused.interpreted else 600
    criterion = make(loss, classes, fused, torch.float64, **options)
    x, y, mask = masked_batch(criterion, fused, torch.float64, 19, classes)
    y[1] = y[2] = 4
    mask[1, 4] = mask[2] = mask[17] = True
    x = x - 1e4 * mask
    upstream = torch.randn(19) if criterion.reduction == "none" else None
    ours = evaluate(criterion, x, y, upstream)
    assert_close(ours, evaluate(twin(criterion), x, y, upstream), 1e-10)
    assert ours["input"][1, 4] and ours["input"][2].any()


@pytest.mark.parametrize("loss", [*NETS, lf.LeeLinWahbaLoss])
def test_the_gradient_at_finite_masks_is_the_true_one(loss):
    criterion = (
        scramble(LOSSES[loss](5, softcap=6.0, backend="reference").double())
        if loss in NETS
        else loss(softcap=6.0, backend="reference")
    )
    x = torch.randn(3, 5 - (loss == "softmax+"), dtype=torch.float64)
    x[0] -= 1e4
    x[1, 2] -= 1e4
    y = torch.tensor([1, 2, 0])
    assert torch.autograd.gradcheck(lambda x: criterion(x, y), x.requires_grad_(), eps=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("loss", ["legendretron", "net_canonical", "cross_entropy", "entmax"])
def test_a_row_of_nothing_but_masks_is_uniform(loss, dtype, backend):
    criterion = make(loss, 8, backend, softcap=6.0)
    y = torch.tensor([3], device=backend.device)
    for fill in fills(dtype):
        x = torch.full((1, 8), fill, dtype=dtype, device=y.device)
        results = evaluate(criterion, x, y)
        assert all(value.isfinite().all() for value in results.values())
        assert not any(results[name].any() for name in ("rows", "scalars") if name in results)
        assert criterion.prob(x)[0].tolist() == pytest.approx([1 / 8] * 8, rel=2e-3)


@pytest.mark.parametrize("share", [0.0, 0.4])
def test_a_shift_of_the_logits_matters_only_in_masked_rows_that_reach_the_net(share):
    criterion = scramble(lf.LegendreTronLoss(9, plain_share=share, dtype=torch.float64))
    x = torch.randn(2, 9, dtype=torch.float64)
    x[1, 0] = -torch.inf
    unmasked, masked = (criterion.prob(x + 5) - criterion.prob(x)).abs().amax(1)
    assert unmasked < 1e-12 and (masked < 1e-12 if share else masked > 1e-3)


def test_the_papers_oracle_treats_masks_alike():
    criterion = scramble(lf.LegendreTronLoss(6).double())
    x = torch.randn(3, 6, dtype=torch.float64).index_fill(1, torch.tensor([2]), -1e4)
    net = criterion.rows, criterion.scalars
    expected = lf.reference.monotone_net(x, *net)
    torch.testing.assert_close(lf.reference.potential_net(x, *net), expected)


@pytest.mark.parametrize("through_head", [False, True])
def test_the_paper_start_reads_a_mask_as_zero(through_head):
    features, weight, y = torch.randn(30, 4), torch.randn(9, 4), torch.randint(7, (30,))
    weight[7:] = 0
    starts = []
    for fill in 0.0, -1e4, torch.finfo().min, -torch.inf:
        torch.manual_seed(1)
        criterion = lf.LegendreTronLoss(9, init="paper", softcap=20.0)
        bias = torch.zeros(9).index_fill(0, torch.tensor([7, 8]), fill)
        if through_head:
            lf.LinearLoss(criterion)(features, weight, y, bias)
        else:
            criterion(features @ weight.T + bias, y)
        starts.append(criterion.scalars.detach())
    assert all(torch.equal(start, starts[0]) for start in starts)


@pytest.mark.parametrize("score", [1e30, -1e4, torch.finfo().min])
def test_lee_lin_wahba_on_equal_huge_scores(score, backend):
    x = torch.full((1, 5000), score, device=backend.device)
    y = torch.tensor([0], device=x.device)
    criterion = lf.LeeLinWahbaLoss(backend=backend.name)
    results = evaluate(criterion, x, y)
    assert results["loss"] == 4999
    assert_close(results, evaluate(criterion, torch.zeros_like(x), y), 0)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_lee_lin_wahbas_mean_and_masks(reduction, backend):
    rows = [[1, 2, -1e4, -torch.inf], [1, 2, -1e4, 0], [-1e4, -10_001, -torch.inf, -10_005]]
    x, y = torch.tensor(rows, device=backend.device), torch.tensor([0, 2, 0], device=backend.device)
    results = evaluate(lf.LeeLinWahbaLoss(reduction=reduction, backend=backend.name), x, y)
    assert results["loss"].sum().item() == pytest.approx(1.5 + 3 + 2)
    expected = [[-1 / 2, 1 / 2, 0, 0], [1 / 3, 1 / 3, 0, -2 / 3], [-1 / 3, 2 / 3, 0, -1 / 3]]
    torch.testing.assert_close(results["input"], x.new_tensor(expected))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("loss", ["canonical", "canonical_fy", "net_canonical"])
@pytest.mark.parametrize(
    ("log_weight", "rate"), [(-2, -79), (-2, -100), (-2, -1e4), (1, -100), (-200, -3)]
)
def test_a_links_term_does_not_underflow(loss, log_weight, rate, reduction, backend):
    criterion = make(loss, 100, backend, reduction=reduction)
    criterion.link.data[:, 0] = torch.tensor([log_weight, rate])
    x, y = batch(criterion, 8, 100, backend)
    results = evaluate(criterion, x, y)
    assert all(value.isfinite().all() for value in results.values())
    assert criterion.prob(x).sum(1).tolist() == pytest.approx([1] * 8, abs=1e-4)
    assert rate > -80 or not results["link"][1, 0]
    if log_weight < 0:  # a floor that holds all the probability leaves no gradient to compare
        assert_close(results, evaluate(twin(criterion), x.double(), y), 1e-4)
