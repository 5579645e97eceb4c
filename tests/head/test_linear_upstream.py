"""An upstream gradient that is not finite, as when a summed loss is divided by a count of 0."""

import contextlib

import pytest
import torch
from support.head import CPU, HEAD_LOSSES, Unfused, as_on_a_gpu, head_batch, head_results, make_loss

from legendretron_fast import LinearLoss

CLASSES = 19
INFINITE = torch.tensor(torch.inf)
WAYS = pytest.mark.parametrize("way", ["eager", "compiled", "gpu"])


def results(way, criterion, tensors, y, upstream=INFINITE):
    head = LinearLoss(criterion, chunk_rows=4)
    if way == "compiled":
        head = torch.compile(head, backend="aot_eager", fullgraph=True)
    with as_on_a_gpu() if way == "gpu" else contextlib.nullcontext():
        return head_results(head, tensors, y, upstream)


def assert_same_zeros(ours, truth):
    for name in truth:
        assert torch.equal(ours[name] == 0, truth[name] == 0), name
        assert torch.equal(ours[name].isfinite(), truth[name].isfinite()), name


@WAYS
@pytest.mark.may_launch_nothing
def test_no_token_gives_zero_gradients(backend, way):
    criterion = make_loss("legendretron", CLASSES, backend, reduction="sum", blocks=1, depth=1)
    tensors, y = head_batch(criterion, (5,), CLASSES, backend)
    assert not any(t.any() for t in results(way, criterion, tensors, y.fill_(-100)).values())


@pytest.mark.parametrize("way", ["eager", "gpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("upstream", [torch.inf, torch.nan])
@pytest.mark.parametrize("loss", HEAD_LOSSES)
def test_no_token_with_every_loss_and_dtype(loss, upstream, dtype, way):
    criterion = make_loss(loss, CLASSES, CPU, torch.float32, reduction="sum")
    tensors, y = head_batch(criterion, (5,), CLASSES, CPU, dtype)
    ours = results(way, criterion, tensors, y.fill_(-100), torch.tensor(upstream))
    assert not any(t.any() for t in ours.values())


@WAYS
def test_an_empty_batch_of_probabilities(way):
    criterion = make_loss("net_canonical", CLASSES, CPU, reduction="sum")
    tensors, _ = head_batch(criterion, (0,), CLASSES, CPU)
    ours = results(way, criterion, tensors, torch.empty(0, CLASSES, dtype=torch.float64))
    assert not any(t.any() for t in ours.values())


@WAYS
@pytest.mark.parametrize("loss", ["cross_entropy", "legendretron", "canonical", "crammer_singer"])
def test_some_rows_ignored(loss, way):
    criterion = make_loss(loss, CLASSES, CPU, reduction="sum")
    tensors, y = head_batch(criterion, (6,), CLASSES, CPU)
    y[[1, 4]] = -100
    ours = results(way, criterion, tensors, y)
    assert_same_zeros(ours, head_results(Unfused(criterion), tensors, y, INFINITE))
    assert torch.equal((ours["features"] == 0).all(1), y == -100)


def test_the_host_also_keeps_the_zeros_of_masked_classes():
    criterion = make_loss("legendretron", CLASSES, CPU, reduction="sum")
    tensors, y = head_batch(criterion, (6,), CLASSES, CPU)
    tensors["bias"][0], y[y == 0] = -torch.inf, -100
    ours = results("eager", criterion, tensors, y)
    assert_same_zeros(ours, head_results(Unfused(criterion), tensors, y, INFINITE))
