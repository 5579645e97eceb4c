"""What each of two ranks checks of a loss beside a data-parallel model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import legendretron_fast as lf

BUILDERS = {
    "net": lambda: lf.LegendreTronLoss(6),
    "canonical": lambda: lf.CanonicalLinkLoss(6),
    "auc": lf.AUCMarginLoss,
    "comparison": lf.ComparisonLoss,
}


def loss_of(criterion, scores, labels):
    kind = type(getattr(criterion, "module", criterion))
    if issubclass(kind, lf.AUCMarginLoss):
        return criterion(scores[:, 0], labels % 2)
    if issubclass(kind, lf.ComparisonLoss):
        return criterion(scores[:, 0], scores[:, 1], labels % 3 - 1)
    return criterion(scores, labels)


class Both(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.model, self.criterion = nn.Linear(3, 6), criterion

    def forward(self, x, y):
        return loss_of(self.criterion, self.model(x.to(self.model.weight.dtype)), y)


def train(step, *optimizers, steps=8, before_update=lambda: None):
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        step(torch.randn(16, 3, generator=generator), torch.arange(16) % 6).backward()
        before_update()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def beside(model, criterion, apart=False, **options):
    groups = [*model.parameters()], [*criterion.parameters()]
    groups = groups if apart else [groups[0] + groups[1]]
    optimizers = [torch.optim.SGD(group, 0.01, foreach=False) for group in groups]
    train(lambda x, y: loss_of(criterion, model(x), y), *optimizers, **options)


def assert_equal_on_both_ranks(criterion):
    for parameter in criterion.parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, 0)
        assert torch.equal(parameter, first)


def a_loss_outside_ddp_raises():
    for i, build in enumerate(BUILDERS.values()):
        criterion = build()
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel\(criterion\)"):
            beside(
                DistributedDataParallel(nn.Linear(3, 6)),
                criterion,
                apart=i % 2,
                steps=2,
                before_update=lambda c=criterion: nn.utils.clip_grad_norm_(c.parameters(), 1e-3),
            )


def a_loss_outside_fsdp2_raises():
    model = fully_shard(nn.Linear(3, 6), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match="trained under FSDP"):
        beside(model, lf.CanonicalLinkLoss(6), steps=2)


def a_loss_added_after_the_wrapper_raises():
    model = DistributedDataParallel(nn.Linear(3, 6))
    model.module.criterion = criterion = lf.CanonicalLinkLoss(6)
    with pytest.raises(RuntimeError, match="before you wrap"):
        train(lambda x, y: criterion(model(x), y), torch.optim.SGD(model.parameters(), 0.01))


def a_loss_that_is_averaged_trains():
    for name in "net", "comparison":
        criterion = DistributedDataParallel(BUILDERS[name]())
        beside(DistributedDataParallel(nn.Linear(3, 6)), criterion)
        assert_equal_on_both_ranks(criterion)

    by_hand = lf.CanonicalLinkLoss(6)
    model = DistributedDataParallel(nn.Linear(3, 6))
    beside(model, by_hand, before_update=lambda: dist.all_reduce(by_hand.link.grad))
    assert_equal_on_both_ranks(by_hand)


def a_lone_rank_and_uneven_ranks_train():
    both = DistributedDataParallel(Both(lf.LegendreTronLoss(6)))
    if dist.get_rank() == 0:
        alone = lf.CanonicalLinkLoss(6)
        beside(nn.Linear(3, 6), alone)
        assert not torch.equal(alone.link, lf.CanonicalLinkLoss(6).link)
    with both.join():
        train(both, torch.optim.SGD(both.parameters(), 0.01), steps=2 + 6 * dist.get_rank())
    assert_equal_on_both_ranks(both)


def a_bfloat16_model_trains_its_loss_under_fsdp2():
    for name in "canonical", "comparison":
        both = Both(BUILDERS[name]()).bfloat16()
        (start,) = (p.detach().clone() for p in both.criterion.parameters())
        fully_shard(both, mesh=init_device_mesh("cpu", (2,)))
        train(both, torch.optim.Adam(both.parameters(), 0.001), steps=30)
        (end,) = both.criterion.parameters()
        assert ((end.full_tensor() - start).abs() > 0.01).all()


def a_sharded_loss_left_out_of_the_optimiser_raises():
    both = fully_shard(Both(lf.CanonicalLinkLoss(6)), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match="in no optimiser"):
        train(both, torch.optim.SGD(both.model.parameters(), 0.01))


CHECKS = [
    a_loss_outside_ddp_raises,
    a_loss_outside_fsdp2_raises,
    a_loss_added_after_the_wrapper_raises,
    a_loss_that_is_averaged_trains,
    a_lone_rank_and_uneven_ranks_train,
    a_bfloat16_model_trains_its_loss_under_fsdp2,
    a_sharded_loss_left_out_of_the_optimiser_raises,
]
