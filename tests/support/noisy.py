"""Helpers for the tests of the noisy-label loss, and the checks that run on several ranks."""

import copy
import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import legendretron_fast as lf


def noisy_batch(n, classes, seed=0, dtype=torch.float32, device="cpu"):
    """A model that is mostly right, and labels of which 30% go to the next class, 10% anywhere."""
    like = {"generator": torch.Generator().manual_seed(seed)}
    truth, draw = torch.randint(classes, (n,), **like), torch.rand(n, **like)
    x = torch.randn(n, classes, dtype=torch.float64, **like)
    x[range(n), truth] += 4 + torch.tensor(classes).log()
    y = torch.where(draw > 0.9, torch.randint(classes, (n,), **like), truth + (draw < 0.3))
    return x.to(device, dtype), (y % classes).to(device)


@functools.cache
def _taught_state(classes):
    criterion = lf.NoisyLabelLoss(classes, backend="reference")
    for seed in range(6):
        x, y = noisy_batch(min(20 * classes, 300), classes, seed)
        criterion(x, y.where(y != 1, 2) % classes if seed else y.where(y != 1, 0))
    return criterion.state_dict()


def taught(classes, backend=None, **options):
    """A loss in evaluation mode whose table has rivals, some of them ahead of the label's class."""
    result = lf.NoisyLabelLoss(classes, backend=backend.name if backend else "auto", **options)
    result.load_state_dict({**result.state_dict(), **_taught_state(classes)})
    return result.to(backend.device if backend else "cpu").eval()


def state(criterion):
    return {name: value.cpu().clone() for name, value in criterion.state_dict().items()}


def same(a, b):
    a, b = (state(each) if isinstance(each, torch.nn.Module) else each for each in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_alike(a, b):
    """Two tables that saw the same rows through other roundings."""
    assert torch.equal(a.rivals.cpu(), b.rivals.cpu())
    for name in ("counts", "totals"):
        torch.testing.assert_close(*[state(c)[name] / 2**24 for c in (a, b)], rtol=1e-4, atol=1e-4)


class Model(torch.nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.scale, self.criterion = torch.nn.Parameter(torch.ones(())), criterion

    def forward(self, x, y):
        return self.criterion(self.scale * x, y)


def ranks_learn_as_one_process(how, backend):
    rank, world = dist.get_rank(), dist.get_world_size()
    criterion, alone = (lf.NoisyLabelLoss(9, sync=s, backend=backend.name) for s in (True, False))
    call = criterion
    if how == "wrapped":
        call = DistributedDataParallel(Model(criterion))
    elif how == "compiled":
        call = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for step in range(3):
        x, y = noisy_batch(40, 9, step)
        # Uneven parts, and in the last step nothing for the first rank to learn from.
        rows = torch.arange(40).tensor_split([7, 19][: world - 1])
        if step == 2:
            y[rows[0]] = -100
        call(x[rows[rank]].requires_grad_(), y[rows[rank]]).backward()
        alone(x, y)
        assert same(criterion, alone) and criterion.noise_rate() > 0


def groups_learn_apart():
    rank = dist.get_rank()
    groups = dist.new_group([0, 1]), dist.new_group([2])
    criterion = lf.NoisyLabelLoss(9, process_group=groups[rank // 2])
    alone = lf.NoisyLabelLoss(9, sync=False)
    criterion(*noisy_batch(20, 9, rank))
    batches = [noisy_batch(20, 9, each) for each in ([0, 1], [2])[rank // 2]]
    alone(*map(torch.cat, zip(*batches, strict=True)))
    assert same(criterion, alone)
    if rank == 0:  # evaluation waits for no one
        copy.copy(criterion).eval()(*noisy_batch(20, 9))


def sharding_is_refused():
    import pytest

    with pytest.raises(TypeError, match="NoisyLabelLoss cannot be sharded"):
        lf.distributed.shard_classes(lf.NoisyLabelLoss(9))
