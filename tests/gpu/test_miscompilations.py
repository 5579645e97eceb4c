"""Inputs on which compiled kernels have gone wrong, while Triton's interpreter was right."""

import math

import pytest
import torch
from support import assert_accurate, batch, make

import legendretron_fast as lf


def probabilities_like(x):
    return (2 * torch.randn(x.shape)).softmax(1).to(x.device)


# Triton's thread-locality pass rewrites a running sum of loads, and reads it as 0 inside its loop.


@pytest.mark.chosen(80)
def test_the_mass_of_a_target_that_spans_tiles(triton_backend):
    x = torch.zeros(1, 4000, device=triton_backend.device)
    x[0, -1] = 10
    criterion, y = lf.CrossEntropyLoss(backend="triton"), torch.full_like(x, 1 / 4000)
    right = math.log(3999 + math.exp(10)) - 10 / 4000  # 10.164
    assert criterion(x.requires_grad_(), y).item() == pytest.approx(right, rel=1e-6)
    assert_accurate(criterion, x, y)


@pytest.mark.chosen(90)
def test_float32_mixup_targets_for_bfloat16_logits(triton_backend):
    criterion = make("legendretron", 1000, triton_backend, reduction="none")
    x, _ = batch(criterion, 67, 1000, triton_backend, torch.bfloat16)
    assert_accurate(criterion, x, probabilities_like(x))


@pytest.mark.chosen(80)
def test_entmax_with_probability_targets(triton_backend):
    criterion = make("entmax", 26, triton_backend)
    x, _ = batch(criterion, 19, 26, triton_backend)
    assert_accurate(criterion, x, probabilities_like(x))


# Each lane has its own copy of a sum of products, and the copies can differ in their last bit.
# softgpu raises if they then decide a loop, or are stored to one address.


@pytest.mark.chosen(80)
def test_a_link_whose_newton_step_is_at_the_tolerance(triton_backend):
    criterion = make("canonical_fy", 1000, triton_backend)
    criterion.link.data.copy_(
        torch.tensor([[4.90057373, -0.0783969983], [0.740023911, 1.32203639]])
    )
    assert_accurate(criterion, *batch(criterion, 67, 1000, triton_backend, torch.bfloat16))


@pytest.mark.chosen(80)
def test_a_link_behind_the_net(triton_backend):
    criterion = make("net_canonical", 1000, triton_backend)
    assert_accurate(criterion, *batch(criterion, 67, 1000, triton_backend, torch.bfloat16))
