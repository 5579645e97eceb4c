"""What devices other than the CPU lack, on fake tensors, which have a device and no values."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import legendretron_fast as lf
from legendretron_fast.modules.init import paper, streamed


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            assert tensor.dtype is not torch.float64 or tensor.device.type != "mps", function
        return result


@pytest.mark.parametrize("surrogate", ["squared_hinge", "cubed_hinge", "square"])
def test_pairwise_auc_makes_no_float64_on_mps(surrogate):
    with FakeTensorMode(), LikeMps():
        scores = torch.empty(9, device="mps")
        loss = lf.margin.pairwise_auc_loss(scores, scores > 0, surrogate=surrogate)
    assert (loss.device, loss.dtype) == (scores.device, torch.float32)


def test_the_streamed_start_makes_no_float64_on_mps(monkeypatch):
    monkeypatch.setattr(paper, "_any_counted", lambda counted: True)  # it reads a value
    criterion = lf.LegendreTronLoss(9, init="paper")
    with FakeTensorMode(), LikeMps():
        rows, x = (torch.empty(shape, device="mps") for shape in (criterion.rows.shape, (5, 9)))
        scalars = torch.empty(criterion.scalars.shape)  # a fake MPS tensor cannot be written to
        y = torch.zeros(5, dtype=torch.int64, device="mps")
        streamed.initialise(criterion, rows, scalars, [(y, x)], y, criterion._options())
    assert not criterion._pending


@pytest.mark.parametrize(
    ("config", "carrier"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_the_paper_start_sums_on_a_device_that_the_group_takes(config, carrier, monkeypatch):
    sent = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor: sent.append(tensor.device.type))
    with FakeTensorMode():
        assert paper._total(torch.ones(3)).is_cpu
    assert sent == [carrier]
