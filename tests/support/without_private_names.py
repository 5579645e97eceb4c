"""For each private name of torch, import the package without it, and check a training step.

torch itself needs most of these names, so one is gone only during the import, which is when the
package looks. Each gets a fork of this process, so that torch is imported once.
Run it with OMP_NUM_THREADS=1, since OpenMP's threads do not survive a fork.
"""

import functools
import importlib
import json
import multiprocessing
import sys

import torch
import torch._dynamo
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def check_steps(lf):
    criterion = lf.LegendreTronLoss(7, init="paper", dtype=torch.float64)
    x, y = torch.randn(9, 7, dtype=torch.float64, requires_grad=True), torch.arange(9) % 7
    criterion(x, y)
    leaves, eye = [x, *criterion.parameters()], torch.eye(7, dtype=torch.float64)
    truth = F.cross_entropy(lf.reference.monotone_net(*leaves, learn_scale=True), y)
    grads = torch.autograd.grad(truth, leaves)
    for loss in (
        criterion(x, y),
        lf.LinearLoss(criterion)(x, eye, y),
        checkpoint(criterion, x, y, use_reentrant=False),
        torch.compile(criterion, backend="eager", fullgraph=True)(x, y),
    ):
        torch.testing.assert_close((loss, torch.autograd.grad(loss, leaves)), (truth, grads))
    torch.testing.assert_close(torch.func.grad(criterion)(x, y), grads[0])
    with forward_ad.dual_level():
        dual = criterion(forward_ad.make_dual(x, x.detach()), y)
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, (grads[0] * x).sum())


def check_without(module, name):
    owner = importlib.import_module(module)
    value = vars(owner).pop(name)
    lf = importlib.import_module("legendretron_fast")
    setattr(owner, name, value)
    if callable(value):
        assert not any(kept is value for kept in vars(lf._core.torch_state).values())
    check_steps(lf)


if __name__ == "__main__":
    # What torch sets up on first use, for all the forks.
    torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))
    torch.compile(functools.partial(torch.add, other=1), backend="eager")(torch.ones(1))
    for pair in json.loads(sys.argv[1]):
        process = multiprocessing.get_context("fork").Process(target=check_without, args=pair)
        process.start()
        process.join()
        print(pair[1], process.exitcode, flush=True)
