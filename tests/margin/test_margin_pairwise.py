import math

import pytest
import torch
from support import assert_close, evaluate

from legendretron_fast.margin import PairwiseAUCLoss, pairwise_auc_loss

SCORES = torch.tensor([0.9, 0.2, 0.4, -0.5, 0.1], dtype=torch.float64)
LABELS = torch.tensor([1, 1, 0, 0, 0])


@pytest.fixture(params=["squared_hinge", "cubed_hinge", "square"])
def surrogate(request):
    return request.param


def double_sum(scores, labels, margin, surrogate):
    scores = scores.detach().double().requires_grad_()
    shortfall = margin - (scores[labels == 1, None] - scores[labels == 0])
    shortfall = shortfall if surrogate == "square" else shortfall.relu()
    loss = (shortfall ** (3 if surrogate == "cubed_hinge" else 2)).mean()
    return {"loss": loss, "input": torch.autograd.grad(loss, scores)[0]}


def test_check_values():
    assert PairwiseAUCLoss(surrogate="square")(SCORES, LABELS).item() == pytest.approx(0.465)
    cubed = PairwiseAUCLoss(0.3, surrogate="cubed_hinge")(SCORES, LABELS)
    assert cubed.item() == pytest.approx(133 / 6000, abs=1e-15)
    result = evaluate(PairwiseAUCLoss(), SCORES, LABELS)
    assert result["loss"].item() == pytest.approx(263 / 600, abs=1e-15)
    assert (30 * result["input"]).tolist() == pytest.approx([-7, -24, 17, 3, 11], abs=1e-13)


@pytest.mark.parametrize("margin", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("kind", ["normal", "ties", "constant", "near 1,000"])
def test_equals_the_double_sum(surrogate, margin, kind):
    labels = (torch.rand(500) < 0.2).long()
    noise = torch.randn(500, dtype=torch.float64) + labels
    scores = {
        "normal": noise,
        "ties": noise.round(),
        "constant": torch.ones_like(noise),
        "near 1,000": (1000 + 0.3 * noise).float(),
    }[kind]
    ours = evaluate(PairwiseAUCLoss(margin, surrogate=surrogate), scores, labels)
    assert ours["loss"].dtype == scores.dtype
    tolerance = 1e-12 if scores.dtype is torch.float64 else torch.finfo(torch.float32).eps
    assert_close(ours, double_sum(scores, labels, margin, surrogate), tolerance)


def test_gradcheck(surrogate):
    scores, labels = torch.randn(12, dtype=torch.float64, requires_grad=True), torch.arange(12) % 2
    criterion = PairwiseAUCLoss(0.7, surrogate=surrogate)
    assert torch.autograd.gradcheck(lambda s: criterion(s, labels), scores)
    assert torch.autograd.gradgradcheck(lambda s: criterion(s, labels), scores)


def test_far_more_pairs_than_memory_holds(surrogate):
    scores, labels = SCORES.repeat(60_000), LABELS.repeat(60_000)
    ours = evaluate(PairwiseAUCLoss(surrogate=surrogate), scores, labels)
    truth = double_sum(SCORES, LABELS, 1.0, surrogate)
    assert_close(ours, {**truth, "input": truth["input"].repeat(60_000) / 60_000}, 1e-9)


def test_separated_classes_cost_exactly_nothing():
    result = evaluate(PairwiseAUCLoss(), SCORES + 1e6 * LABELS, LABELS)
    assert result["loss"] == 0 and not result["input"].any()


@pytest.mark.parametrize("n", [0, 1, 5])
@pytest.mark.parametrize("label", [0, 1])
def test_a_batch_without_pairs_gives_zero(surrogate, n, label):
    result = evaluate(PairwiseAUCLoss(surrogate=surrogate), SCORES[:n], torch.full((n,), label))
    assert result["loss"] == 0 and not result["input"].any()


@pytest.mark.parametrize("index", [0, 3])
def test_a_nan_score_is_not_hidden(surrogate, index):
    scores = SCORES.index_fill(0, torch.tensor(index), math.nan)
    assert pairwise_auc_loss(scores, LABELS, surrogate=surrogate).isnan()


def test_label_dtypes_columns_and_autocast():
    expected = pairwise_auc_loss(SCORES, LABELS)
    for labels in LABELS.bool(), LABELS.float()[:, None], LABELS.byte():
        assert pairwise_auc_loss(SCORES[:, None], labels) == expected
    assert pairwise_auc_loss(SCORES.bfloat16(), LABELS).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert pairwise_auc_loss(SCORES.bfloat16(), LABELS).dtype is torch.float32


def test_compiles_as_one_graph_where_a_bad_label_gives_nan(surrogate):
    criterion = PairwiseAUCLoss(surrogate=surrogate)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_close(evaluate(compiled, SCORES, LABELS), evaluate(criterion, SCORES, LABELS), 1e-14)
    assert evaluate(compiled, SCORES, 2 * LABELS - 1)["loss"].isnan()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="labels must be 0 or 1, got -1"):
        pairwise_auc_loss(SCORES, 2 * LABELS - 1)
    with pytest.raises(ValueError, match="each of the 5 scores"):
        pairwise_auc_loss(SCORES, LABELS[:4])
    with pytest.raises(ValueError, match=r"scores must have shape .* got \(5, 2\)"):
        pairwise_auc_loss(torch.zeros(5, 2), LABELS)
    with pytest.raises(TypeError, match="scores must be float32"):
        pairwise_auc_loss(LABELS, SCORES)
    with pytest.raises(ValueError, match="margin"):
        PairwiseAUCLoss(-1.0)
    with pytest.raises(ValueError, match="surrogate"):
        PairwiseAUCLoss(surrogate="logistic")
