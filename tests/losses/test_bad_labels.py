"""A label out of range, in the plain PyTorch code: an error where it can be read, and else NaN."""

import pytest
import torch

import legendretron_fast as lf

WEIGHT = torch.tensor([1.0, 2, 3, 4])
CALLS = {
    "cross_entropy": lf.CrossEntropyLoss(WEIGHT, reduction="none", backend="reference"),
    "smoothed": lf.CrossEntropyLoss(label_smoothing=0.1, reduction="none", backend="reference"),
    "hinge": lf.WestonWatkinsLoss(reduction="none", backend="reference"),
    "twin": lambda x, y: lf.reference.loss(
        x, y, None, None, None, None, lf.autograd.Options(reduction="none")
    ),
    "fenchel_young": lf.reference.FenchelYoungLoss(
        lambda z: z.softmax(-1), lambda p: -(p * p).sum(-1), weight=WEIGHT, reduction="none"
    ),
    "partition": lambda x, y: lf.margin.ordered_partition_loss(x.long(), y, reduction="none"),
}


@pytest.mark.parametrize("label", [-1, 4, 2**40])
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_label(name, label):
    call, x, y = CALLS[name], torch.randn(3, 4), torch.tensor([1, label, -100])
    with pytest.raises(IndexError, match=f"target {label} is out of bounds"):
        call(x, y)
    # No value can be read under vmap, as on a GPU. An index out of range would raise here.
    losses, pullback = torch.func.vjp(lambda x: torch.vmap(call)(x[None], y[None])[0], x)
    assert losses[0] == call(x[:1], y[:1])[0] and losses[1].isnan() and losses[2] == 0
    if name != "partition":
        assert pullback(torch.ones(3))[0].isnan().any(1).tolist() == [False, True, False]
