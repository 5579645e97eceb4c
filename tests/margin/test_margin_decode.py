import itertools
import math

import pytest
import torch

from legendretron_fast import margin
from legendretron_fast.margin import (
    ordered_partition_loss,
    predict_or_abstain,
    predict_ordered_partition,
)


def by_label(loss, rows, **options):
    """The loss of each row under each label."""
    n, classes = rows.shape
    labels = torch.arange(classes).repeat(n)
    losses = loss(rows.repeat_interleave(classes, 0), labels, reduction="none", **options)
    return losses.view(n, classes).double()


def all_partitions(classes):
    rows = itertools.product(range(classes), repeat=classes)
    return torch.tensor([row for row in rows if len(set(row)) == max(row) + 1])


def test_check_values():
    buckets = predict_ordered_partition(torch.tensor([[1.2, 0.9, -0.3, 0.1]]))
    assert buckets.tolist() == [[0, 0, 1, 1]]
    assert by_label(ordered_partition_loss, buckets).tolist() == [[1, 1, 5, 5]]
    partitions = all_partitions(3)
    risks = by_label(ordered_partition_loss, partitions) @ torch.tensor([0.45, 0.4, 0.15]).double()
    assert partitions[risks.argmin()].tolist() == [0, 0, 1]
    assert risks.min().item() == pytest.approx(1.45)


def test_a_partition_costs_what_its_scores_cost_and_decodes_to_itself():
    partitions = all_partitions(5)
    scores = -partitions.double()
    hinges = by_label(margin.weston_watkins_loss, scores, backend="reference")
    assert torch.equal(by_label(ordered_partition_loss, partitions), hinges)
    assert torch.equal(by_label(ordered_partition_loss, 7 * partitions - 3), hinges)
    assert torch.equal(predict_ordered_partition(scores), partitions)
    noise = 0.1 * torch.rand(scores.shape)
    assert torch.equal(predict_ordered_partition(scores + noise), partitions)


def test_the_decoder_cuts_at_the_middle_of_the_widest_gap():
    scores = torch.cat([2 * torch.randn(100, 6), torch.randint(12, (100, 6)) / 4]).double()
    for row, buckets in zip(scores, predict_ordered_partition(scores), strict=True):
        depth = row.max() - row
        edges = [*sorted(depth.frac().tolist()), 1.0]
        low, high = max(itertools.pairwise(edges), key=lambda gap: gap[1] - gap[0])
        levels = (depth - (low + high) / 2).floor()
        assert torch.equal(buckets, levels.unique(return_inverse=True)[1])


def test_excess_partition_risk_is_bounded_by_excess_hinge_risk():
    classes, partitions = 4, all_partitions(4)
    p = (1.5 * torch.randn(3000, classes)).double().softmax(1)
    bayes, best = (p @ by_label(ordered_partition_loss, partitions).T).min(1)
    scores = torch.rand(3000, 1) * torch.randn(3000, classes).double() - partitions[best]
    hinge = (p * by_label(margin.weston_watkins_loss, scores, backend="reference")).sum(1) - bayes
    discrete = (p * by_label(ordered_partition_loss, predict_ordered_partition(scores))).sum(1)
    assert (discrete > bayes + 0.01).any()
    assert (discrete - bayes <= classes * hinge + 1e-12).all()


def test_masked_huge_and_nan_scores():
    inf = math.inf
    scores = [[0, -inf, -1e30, math.nan, -0.1], [-inf] * 5, [inf, 0, inf, 0, 0]]
    expected = [[0, 2, 1, 2, 0], [0] * 5, [0, 1, 0, 1, 1]]
    assert predict_ordered_partition(torch.tensor(scores)).tolist() == expected


def test_shapes_and_ignored_labels():
    scores, labels = 2 * torch.randn(2, 5, 3).bfloat16(), torch.tensor([[0, 4, -100], [1, 2, 3]])
    buckets = predict_ordered_partition(scores)
    assert torch.equal(buckets[1, :, 2], predict_ordered_partition(scores[1, :, 2]))
    losses = ordered_partition_loss(buckets, labels, reduction="none")
    assert losses[0, 2] == 0
    assert losses[1, 2] == ordered_partition_loss(buckets[1, :, 2], labels[1, 2])
    assert ordered_partition_loss(buckets, labels) == losses.sum() / 5
    assert predict_or_abstain(scores)[1, 2] == predict_or_abstain(scores[1, :, 2])
    assert predict_ordered_partition(torch.zeros(0, 3)).shape == (0, 3)
    assert predict_ordered_partition(torch.zeros(2, 1)).tolist() == [[0], [0]]
    assert predict_or_abstain(torch.zeros(2, 1)).tolist() == [0, 0]


def test_abstains_unless_the_lead_exceeds_the_threshold():
    scores = torch.tensor([[0, 1, 0.25], [0, 1, 0.5], [2, 2, 0], [math.nan, 3, 0]])
    assert predict_or_abstain(scores).tolist() == [1, -1, -1, -1]
    assert predict_or_abstain(scores, 0.25).tolist() == [1, 1, -1, -1]


@pytest.mark.parametrize("threshold", [0.25, 0.5, 0.8])
def test_excess_abstention_risk_is_bounded_by_excess_hinge_risk(threshold):
    p, scores = (1.5 * torch.randn(3000, 4)).double().softmax(1), torch.randn(3000, 4).double()
    bayes = (1 - p.amax(1)).clamp_max(0.5)
    choice = predict_or_abstain(scores, threshold)
    risk = torch.where(choice < 0, 0.5, 1 - p[torch.arange(3000), choice])
    hinge = (p * by_label(margin.crammer_singer_loss, scores, backend="reference")).sum(1)
    assert (risk - bayes <= (hinge - 2 * bayes) / (2 * min(threshold, 1 - threshold)) + 1e-12).all()


def test_bad_arguments_are_named():
    buckets, labels = torch.tensor([[0, 1, 1]]), torch.tensor([0])
    with pytest.raises(ValueError, match="threshold"):
        predict_or_abstain(torch.zeros(2, 3), 1.0)
    with pytest.raises(ValueError, match="at least 1 class"):
        predict_ordered_partition(torch.zeros(2, 0))
    with pytest.raises(TypeError, match="buckets must hold integers"):
        ordered_partition_loss(buckets.float(), labels)
    with pytest.raises(IndexError, match="target 3"):
        ordered_partition_loss(buckets, labels + 3)
    with pytest.raises(ValueError, match="target has shape"):
        ordered_partition_loss(buckets, labels.repeat(2))
