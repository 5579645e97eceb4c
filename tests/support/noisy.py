"""Helpers for the tests of the noisy-label loss, and the checks that run on several ranks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import legendretron_fast as lf
from legendretron_fast.reference.noise_table import FINE
from support import assert_close


def noisy_batch(n, classes, seed=0, dtype=torch.float32, device="cpu"):
    """A model that is mostly right, and labels of which 30% go to the next class, 10% anywhere."""
    like = {"generator": torch.Generator().manual_seed(seed)}
    truth, draw = torch.randint(classes, (n,), **like), torch.rand(n, **like)
    x = torch.randn(n, classes, dtype=torch.float64, **like)
    x[range(n), truth] += 4 + torch.tensor(classes).log()
    y = torch.where(draw > 0.9, torch.randint(classes, (n,), **like), truth + (draw < 0.3))
    return x.to(device, dtype), (y % classes).to(device)


def mixed(y, classes, share=0.7, smoothing=0.1):
    """The target of mixup with smoothing, whose second labels differ from the first."""
    second = (y + 1 + torch.arange(len(y)).to(y) % (classes - 1)) % classes
    one, other = (torch.nn.functional.one_hot(t, classes).float() for t in (y, second))
    return (1 - smoothing) * (share * one + (1 - share) * other) + smoothing / classes


def evaluate(criterion, x, y, upstream=None):
    """`support.evaluate`, but a probability target takes no gradient."""
    loss = criterion(x := x.detach().requires_grad_(), y)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return {"loss": loss.detach(), "input": torch.autograd.grad(loss, x, upstream)[0]}


def teach(criterion, x, y, upstream=None):
    """One training step's effect on the table. Returns the loss."""
    loss = criterion(x.detach().requires_grad_(), y)
    loss.backward(torch.ones_like(loss) if upstream is None else torch.as_tensor(upstream).to(loss))
    return loss.detach()


@functools.cache
def _taught_state(classes):
    criterion = lf.NoisyLabelLoss(classes, backend="reference")
    for seed in range(6):
        x, y = noisy_batch(min(20 * classes, 300), classes, seed)
        teach(criterion, x, y.where(y != 1, 2) % classes if seed else y.where(y != 1, 0))
    # Gates that are open, and part of the way up their ramps.
    stored, (counts, own) = (
        criterion.state_dict(),
        criterion.running_table.counts.totals[classes + 1 : classes + 3],
    )
    missed = 0.5 * min(0.6 * float(1 - own / counts), 0.2)
    stored["totals"][:4] = torch.tensor([2**50, 0.62 * FINE, 0.5 * FINE, missed * FINE])
    return stored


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
    tables = [c.running_table.counts for c in (a, b)]
    for part in (
        lambda t: t.counts / 2**24,
        lambda t: t.totals[:-3] / 2**24,
        lambda t: t.totals[-3:] / FINE,
    ):
        torch.testing.assert_close(*[part(t).cpu() for t in tables], rtol=1e-4, atol=1e-4)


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
        teach(call, x[rows[rank]], y[rows[rank]])
        teach(alone, x, y)
        assert same(criterion, alone) and criterion.counts.any()


def groups_learn_apart():
    rank = dist.get_rank()
    groups = dist.new_group([0, 1]), dist.new_group([2])
    criterion = lf.NoisyLabelLoss(9, process_group=groups[rank // 2])
    alone = lf.NoisyLabelLoss(9)
    teach(criterion, *noisy_batch(20, 9, rank))
    batches = [noisy_batch(20, 9, each) for each in ([0, 1], [2])[rank // 2]]
    teach(alone, *map(torch.cat, zip(*batches, strict=True)))
    assert same(criterion, alone)
    if rank == 0:  # evaluation waits for no one
        teach(copy.copy(criterion).eval(), *noisy_batch(20, 9))


def by_default_each_rank_keeps_its_own():
    """Also inside DDP, and with unequal numbers of batches."""
    rank, criterion, alone = dist.get_rank(), lf.NoisyLabelLoss(9), lf.NoisyLabelLoss(9)
    model = DistributedDataParallel(Model(criterion))
    with model.join():
        for step in range(2 + rank):
            for call in model, alone:
                teach(call, *noisy_batch(20, 9, 10 * rank + step))
    assert same(criterion, alone) and criterion.counts.any()
    if rank == 0:
        teach(criterion, *noisy_batch(20, 9))


def shards_learn_as_one_process(form, backend):
    rank, sizes = dist.get_rank(), [5, 1, 3]
    options = {"softcap": 20.0, "weight": torch.arange(1.0, 10), "z_loss": 0.01}
    options["label_smoothing"] = 0.1 * (form == "smoothed")
    whole, criterion = (taught(9, b, **options).train() for b in (None, backend))
    lf.distributed.shard_classes(criterion)
    for seed in 7, 8:
        x, y = noisy_batch(20, 9, seed)
        y[3] = -100
        y = mixed(y.clamp_min(0), 9) if form == "mixed" else y
        expected = evaluate(whole, x, y)
        own = y.split(sizes, 1)[rank] if form == "mixed" else y
        if form == "head":
            loss = lf.LinearLoss(criterion)(x.requires_grad_(), torch.eye(9).split(sizes)[rank], y)
            found = {"loss": loss, "input": torch.autograd.grad(loss, x)[0]}
        else:
            found = evaluate(criterion, x.split(sizes, 1)[rank], own)
            expected["input"] = expected["input"].split(sizes, 1)[rank]
        assert_close(found, expected, 1e-5)
        assert_alike(criterion, whole)
    assert torch.equal(criterion.predict(x.split(sizes, 1)[rank]), x.argmax(1))
    assert criterion.noise_rate() == pytest.approx(whole.noise_rate(), abs=1e-5)
