"""The share of LegendreTron's objective that is the same loss on the raw logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_accurate, assert_close, batch, error, evaluate, make, twin

import legendretron_fast as lf

NETS = ["legendretron", "softmax+", "net_canonical"]


def with_share(criterion, share):
    other = copy.deepcopy(criterion)
    other.plain_share = share
    return other


@pytest.mark.parametrize("form", ["labels", "smoothed", "soft"])
@pytest.mark.chosen(90, form="labels")
def test_it_blends_the_papers_loss_with_torchs_cross_entropy(backend, form):
    weight, smoothing = torch.rand(13) + 0.5, 0.1 * (form == "smoothed")
    options = {"weight": weight, "label_smoothing": smoothing, "plain_share": 0.3}
    criterion = make("legendretron", 13, backend, torch.float64, **options)
    x, y = batch(criterion, 7, 13, backend, torch.float64)
    y[2] = -100
    y = torch.randn_like(x).softmax(1) if form == "soft" else y
    paper = evaluate(with_share(criterion, 0.0), x, y)
    plain = evaluate(torch.nn.CrossEntropyLoss(criterion.weight, label_smoothing=smoothing), x, y)
    expected = {name: 0.7 * value + 0.3 * plain.get(name, 0) for name, value in paper.items()}
    assert_close(evaluate(criterion, x, y), expected, 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loss", NETS)
@pytest.mark.chosen(90, loss="legendretron", dtype=torch.bfloat16)
def test_without_a_share(fused, loss, dtype):
    criterion = make(loss, 136, fused, plain_share=0)
    assert_accurate(criterion, *batch(criterion, 19, 136, fused, dtype))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("loss", NETS)
def test_the_net_keeps_its_part_beside_a_share_that_float32_rounds_to_1(fused, loss, reduction):
    criterion = make(loss, 13, fused, plain_share=1 - 1e-9, reduction=reduction)
    x, y = batch(criterion, 7, 13, fused)
    found, truth = evaluate(criterion, x, y), evaluate(twin(criterion), x.double(), y)
    for name in truth:
        assert error(found[name], truth[name]) < 1e-4, name


def wide_batch(criterion, classes, backend):
    """Row 0 is ordinary. Each of the others has a wrong class pushed down, ever further."""
    x, y = batch(criterion, 6, classes, backend, scale=1.5)
    x[torch.arange(1, 6), -2] = x.new_tensor([-40, -1000, -8999, -1e4, -torch.inf])
    return x, y


@pytest.mark.parametrize("classes", [11, 9001])
@pytest.mark.chosen(80, classes=11)
@pytest.mark.chosen(90, classes=9001)
@torch.no_grad()
def test_a_row_with_a_very_low_logit_goes_round_the_net(backend, classes):
    criterion = make("legendretron", classes, backend)
    x, _ = wide_batch(criterion, classes, backend)
    scores = torch.cat([criterion.net(x[:1]), x[1:]])
    assert error(scores[0].softmax(0), x[0].softmax(0)) > 0.01
    assert error(criterion.prob(x), scores.softmax(1)) < 1e-5
    assert error(criterion.log_prob(x), scores.log_softmax(1)) < 1e-5
    assert torch.equal(criterion.predict(x), scores.argmax(1))
    through = with_share(criterion, 0.0)
    assert error(through.prob(x), through.net(x).softmax(1)) < 1e-5


def test_a_prediction_with_a_gradient_goes_round_it_too(backend):
    criterion = make("legendretron", 11, backend)
    x, y = wide_batch(criterion, 11, backend)
    x, y = x[1:].requires_grad_(), y[1:].clamp_max(8)
    found, expected = F.nll_loss(criterion.log_prob(x), y), F.cross_entropy(x, y)
    assert error(*[torch.autograd.grad(value, x)[0] for value in (found, expected)]) < 1e-5


def test_the_head_takes_the_same_way(backend):
    criterion = make("legendretron", 11, backend)
    features, weight = torch.randn(5, 4).to(backend.device), torch.randn(11, 4).to(backend.device)
    features[:, 0], weight[:, 0] = torch.tensor([0, 0, 1, 1, 1]), 0
    weight[3, 0] = -100
    logits = features @ weight.T
    found = lf.LinearLoss(criterion).topk(features, weight, 3)
    assert torch.equal(found.indices, criterion.log_prob(logits).topk(3).indices)
    assert torch.equal(found.indices[2:], logits[2:].topk(3).indices)


def test_what_predicts_through_the_link_has_no_share():
    assert lf.LegendreTronLoss(5).plain_share == 0.5
    assert lf.LegendreTronLoss(5, init="paper").plain_share == 0
    assert lf.LegendreTronLoss(5, init="paper", plain_share=0.2).plain_share == 0.2


@pytest.mark.parametrize(
    ("trained", "given", "expected"), [(0, None, 0), (0.5, None, 0.5), (0, 0.2, 0.2), (0.4, 0, 0)]
)
def test_a_loaded_state_decides_unless_a_share_is_given(trained, given, expected):
    criterion = lf.LegendreTronLoss(5, plain_share=given)
    criterion.load_state_dict(lf.LegendreTronLoss(5, plain_share=trained).state_dict())
    assert criterion.plain_share == expected


@pytest.mark.parametrize("share", [-0.1, 1, float("nan")])
def test_a_share_out_of_range_is_refused(share):
    with pytest.raises(ValueError, match="plain_share must be at least 0 and below 1"):
        lf.LegendreTronLoss(5, plain_share=share)
