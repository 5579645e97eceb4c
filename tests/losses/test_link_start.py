"""The canonical link's start trains like cross-entropy at any number of classes."""

import pytest
import torch

import legendretron_fast as lf
from legendretron_fast._train.loop import Linear, Recipe, train


@pytest.mark.parametrize("classes", [2, 3, 26, 1000, 32_768, 262_144])
def test_the_floor_does_not_starve_a_fresh_model(classes):
    features, labels = torch.eye(4), torch.arange(4) * (classes - 1) // 3

    def progress(criterion):
        """The first gradient's size, and the lead of the true class after a short training."""
        logits = torch.zeros(4, classes, requires_grad=True)
        (gradient,) = torch.autograd.grad(criterion(logits, labels), logits)
        torch.manual_seed(0)
        model = Linear(4, classes)
        train(model, criterion, features, labels, Recipe(epochs=40, learning_rate=0.5))
        top = model(features).detach().topk(2)
        assert torch.equal(top.indices[:, 0], labels)
        return gradient.norm(), (top.values[:, 0] - top.values[:, 1]).min()

    link = lf.CanonicalLinkLoss(classes)
    (gradient, lead), (plain_gradient, plain_lead) = progress(link), progress(lf.CrossEntropyLoss())
    assert gradient > plain_gradient / 3
    assert lead > 0.9 * plain_lead
