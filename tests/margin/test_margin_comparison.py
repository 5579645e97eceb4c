import math

import pytest
import torch

from legendretron_fast.margin import ComparisonLoss

# Format version 1, of a loss whose threshold is 1.2. Every later release must load it.
STATE_V1 = {"raw_threshold": torch.tensor(0.8416176), "_extra_state": torch.tensor([1])}


def test_check_values():
    criterion = ComparisonLoss(1.2, reduction="none", dtype=torch.float64)
    first, second = torch.full((3,), 0.25).double(), torch.full((3,), 0.75).double()
    losses = criterion(first, second, torch.tensor([1, 0, -1]))
    assert losses.tolist() == pytest.approx([1.7, 0.3, 2.7], abs=1e-14)
    assert criterion.predict(first, second).tolist() == [0, 0, 0]


def test_predicts_a_winner_only_beyond_the_threshold():
    criterion = ComparisonLoss(1.2)
    second = torch.tensor([-1.3, -1.1, criterion.threshold.item(), 1.3])
    assert criterion.predict(torch.zeros(4), second).tolist() == [-1, 0, 0, 1]


@pytest.mark.parametrize("threshold", [0.3, 1.7])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gradcheck(threshold, reduction):
    criterion = ComparisonLoss(threshold, reduction=reduction, dtype=torch.float64)
    first, second = torch.randn(2, 12, dtype=torch.float64, requires_grad=True)
    outcome = torch.arange(12) % 3 - 1

    def loss(first, second, raw):
        arguments = first, second, outcome
        return torch.func.functional_call(criterion, {"raw_threshold": raw}, arguments)

    assert torch.autograd.gradcheck(loss, (first, second, criterion.raw_threshold))


def test_learns_a_ranking_and_its_threshold():
    first, second = torch.randn(2, 400, 3)
    lead = (second - first) @ torch.tensor([1.0, -2.0, 0.5])
    outcome = lead.sign() * (lead.abs() > 1.5)
    w, criterion = torch.zeros(3, requires_grad=True), ComparisonLoss()
    optimizer = torch.optim.Adam([w, *criterion.parameters()], lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        criterion(first @ w, second @ w, outcome).backward()
        optimizer.step()
    assert (1.5 * w / criterion.threshold).tolist() == pytest.approx([1, -2, 0.5], abs=0.1)
    assert (criterion.predict(first @ w, second @ w) == outcome).float().mean() > 0.97


def test_the_threshold_stays_positive_without_draws():
    criterion, scores = ComparisonLoss(), torch.zeros(4)
    criterion(scores, scores, torch.ones(4)).backward()
    torch.optim.SGD(criterion.parameters(), lr=1e6).step()
    assert 0 < criterion.threshold < 1e-30


@pytest.mark.parametrize("threshold", [1e-8, 1.0, 25.0, 1e4])
def test_starts_at_the_threshold_given(threshold):
    criterion = ComparisonLoss(threshold, dtype=torch.float64)
    assert criterion.threshold.item() == pytest.approx(threshold, rel=1e-13, abs=0)


def test_loads_and_still_writes_format_version_1():
    criterion = ComparisonLoss()
    criterion.load_state_dict(STATE_V1)
    assert criterion.threshold.item() == pytest.approx(1.2)
    written = STATE_V1 | {"raw_threshold": STATE_V1["raw_threshold"][None]}
    torch.testing.assert_close(dict(ComparisonLoss(1.2).state_dict()), written)


def test_a_newer_format_is_refused_and_changes_nothing():
    criterion = ComparisonLoss(3.0)
    with pytest.raises(RuntimeError, match="format version 2"):
        criterion.load_state_dict({**STATE_V1, "_extra_state": torch.tensor([2])})
    assert criterion.threshold.item() == pytest.approx(3.0)


def test_half_precision_and_autocast():
    criterion, outcome = ComparisonLoss(), torch.arange(6) % 3 - 1
    first, second = torch.randn(2, 6).bfloat16()
    truth = criterion(first.float(), second.float(), outcome)
    torch.testing.assert_close(criterion(first, second, outcome), truth.bfloat16(), rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(criterion(first, second, outcome), truth, rtol=0, atol=0)


def test_compiles_as_one_graph_where_a_bad_outcome_gives_nan():
    criterion, outcome = ComparisonLoss(), torch.arange(6) % 3 - 1
    first, second = torch.randn(2, 6)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert compiled(first, second, outcome) == criterion(first, second, outcome)
    assert compiled(first, second, outcome + 1).isnan()


def test_bad_arguments_are_named():
    criterion, scores = ComparisonLoss(), torch.zeros(2)
    for threshold in 0, math.inf:
        with pytest.raises(ValueError, match="threshold must be"):
            ComparisonLoss(threshold)
    with pytest.raises(ValueError, match="outcome must be -1, 0 or 1, got 2"):
        criterion(scores, scores, torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="outcome must have"):
        criterion(scores, scores, torch.zeros(2, 1))
    with pytest.raises(ValueError, match="first and second"):
        criterion(scores, scores[:, None], torch.zeros(2))
