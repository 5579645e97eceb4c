"""What each rank does in the tests of data parallelism and checkpoints."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import legendretron_fast as lf
from legendretron_fast import LinearLoss
from legendretron_fast.distributed import shard_classes
from support import assert_close, twin
from support.head import CPU, Unfused, make_loss
from support.shard_checks import CLASSES, lopsided, mesh, whole


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6, dtype=torch.float64)
        self.out = nn.Linear(6, CLASSES, dtype=torch.float64)
        self.head = LinearLoss(make_loss("net_canonical", CLASSES, CPU), chunk_rows=3)

    def forward(self, x, y):
        return self.head(self.body(x).tanh(), self.out.weight, y, self.out.bias)


def single_process(model):
    model = copy.deepcopy(model)
    model.head = Unfused(twin(model.head.loss))
    return model


def shard(model, across):
    parallelize_module(model.out, across, ColwiseParallel())
    shard_classes(model.head.loss, across)
    return model


def optimiser_of(model):
    # Not Adam: it would blow rounding errors up where a gradient is zero.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimiser, steps, part=slice(None)):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(8, 4, dtype=torch.float64, generator=generator)
        y = torch.randint(CLASSES, (8,), generator=generator)
        model(x[part], y[part]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return dict(model.named_parameters())


def trained_alone(model, steps):
    model = single_process(model)
    return train(model, optimiser_of(model), range(steps))


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def own_rows():
    start = 4 * grid()["dp"].get_local_rank()
    return slice(start, start + 4)


def fsdp2_trains_and_saves(folder):
    model = Model()
    truth = trained_alone(model, 2)
    fully_shard(shard(model, grid()["tp"]), mesh=grid()["dp"])
    optimiser = optimiser_of(model)
    assert_close(whole(train(model, optimiser, range(2), own_rows())), truth, 1e-10)
    parameters, moments = get_state_dict(model, optimiser)
    dcp.save({"model": parameters, "optimiser": moments}, checkpoint_id=folder)
    with pytest.raises(ValueError, match="inside the forward of the fully_shard module"):
        model.head.predict(torch.ones(1, 6).double(), model.out.weight)
    with pytest.raises(ValueError, match=r"as in mesh\['tp'\]"):
        shard_classes(lf.CrossEntropyLoss(), grid())


def training_resumes(folder):
    truth, model = trained_alone(Model(), 3), Model()
    if dist.is_initialized():
        shard(model, mesh())
    optimiser = optimiser_of(model)
    parameters, moments = get_state_dict(model, optimiser)
    dcp.load({"model": parameters, "optimiser": moments}, checkpoint_id=folder)
    set_state_dict(model, optimiser, model_state_dict=parameters, optim_state_dict=moments)
    assert_close(whole(train(model, optimiser, [2])), truth, 1e-10)


def fsdp2_without_class_sharding():
    model = Model()
    truth = trained_alone(model, 2)
    fully_shard(model, mesh=mesh())
    part = slice(dist.get_rank(), None, 2)
    assert_close(whole(train(model, optimiser_of(model), range(2), part)), truth, 1e-10)

    head = fully_shard(LinearLoss(lf.LegendreTronLoss(CLASSES, init="paper")), mesh=mesh())
    with pytest.raises(RuntimeError, match="init='paper' cannot start under FSDP2"):
        head(torch.ones(2, 4), torch.ones(CLASSES, 4), torch.arange(2))


class Scorer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.loss = nn.Linear(4, 2, dtype=torch.float64), loss.double()

    def forward(self, x, y):
        first, second = self.body(x).unbind(1)
        if isinstance(self.loss, lf.ComparisonLoss):
            return self.loss(first, second, y % 3 - 1)
        return self.loss(first.sigmoid(), y % 2)


def fsdp2_with_scalar_parameters():
    for loss, optimiser in [
        (lf.ComparisonLoss(), optimiser_of),
        (
            lf.AUCMarginLoss(positive_rate=0.4),
            lambda model: lf.margin.PESG(model.body.parameters(), model.loss),
        ),
    ]:
        alone = Scorer(loss)
        model = fully_shard(copy.deepcopy(alone), mesh=mesh())
        truth, part = train(alone, optimiser(alone), range(3)), slice(dist.get_rank(), None, 2)
        assert_close(whole(train(model, optimiser(model), range(3), part)), truth, 1e-10)


def ddp_with_local_shards():
    model = Model()
    truth, first = trained_alone(model, 2), grid()["tp"].get_local_rank() == 0
    own = slice(0, 5) if first else slice(5, CLASSES)
    for name in ("weight", "bias"):
        setattr(model.out, name, nn.Parameter(getattr(model.out, name).detach()[own].clone()))
        truth[f"out.{name}"] = truth[f"out.{name}"][own]
    truth["head.loss.rows"] = truth["head.loss.rows"][..., own]
    shard_classes(model.head.loss, grid().get_group("tp"), local_logits=own.stop - own.start)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=grid().get_group("dp"))
    train(wrapped, optimiser_of(model), range(2), own_rows())
    assert_close(dict(model.named_parameters()), truth, 1e-10)


def _saved_loss():
    return make_loss("net_canonical", CLASSES, CPU)


def local_shards_save(folder):
    own = lopsided(CLASSES)
    criterion = shard_classes(_saved_loss(), local_logits=own.stop - own.start)
    dcp.save(criterion.state_dict(), checkpoint_id=folder)
    optimiser = optimiser_of(criterion)
    for parameter in criterion.parameters():
        parameter.grad = parameter.detach().clone()  # which becomes its momentum
    optimiser.step()
    dcp.save(get_state_dict(criterion, optimiser)[1], checkpoint_id=folder / "moments")


def optimiser_state_of_local_shards(folder):
    def build(optimiser):
        torch.manual_seed(0)
        criterion = shard_classes(_saved_loss(), local_logits=own.stop - own.start)
        return criterion, optimiser(criterion.parameters(), 0.01)

    def step(criterion, optimiser, seed):
        generator = torch.Generator().manual_seed(seed)
        x = 3 * torch.randn(8, CLASSES, dtype=torch.float64, generator=generator)
        optimiser.zero_grad()
        criterion(x[:, own].contiguous(), torch.arange(8)).backward()
        optimiser.step()

    def through_a_checkpoint(source, criterion, optimiser):
        saved, loaded = (
            dict(zip(("model", "optimiser"), get_state_dict(*pair), strict=True))
            for pair in (source, (criterion, optimiser))
        )
        dcp.save(saved, checkpoint_id=folder / type(optimiser).__name__)
        dcp.load(loaded, checkpoint_id=folder / type(optimiser).__name__)
        moments = loaded["optimiser"]
        set_state_dict(
            criterion, optimiser, model_state_dict=loaded["model"], optim_state_dict=moments
        )

    def through_a_file_for_each_rank(source, criterion, optimiser):
        torch.save(source[1].state_dict(), folder / f"{dist.get_rank()}.pt")
        criterion.load_state_dict(source[0].state_dict())
        optimiser.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt", weights_only=True))

    def in_memory(source, criterion, optimiser):
        criterion.load_state_dict(source[0].state_dict())
        optimiser.load_state_dict(copy.deepcopy(source[1].state_dict()))

    own = lopsided(CLASSES)
    for kind in torch.optim.Adam, torch.optim.Adafactor:
        for restore in through_a_checkpoint, through_a_file_for_each_rank, in_memory:
            source, resumed = build(kind), build(kind)
            for seed in range(2):
                step(*source, seed)
            restore(source, *resumed)
            for pair in source, resumed:
                step(*pair, 2)
            assert torch.equal(resumed[0].rows, source[0].rows), (kind, restore)


def local_shards_load(folder):
    saved, own = _saved_loss(), lopsided(CLASSES)
    for across, size in ((None, own.stop - own.start), (mesh(), None)):
        for source in ("checkpoint", "whole state dict"):
            criterion = shard_classes(_saved_loss(), across, local_logits=size)
            state = saved.state_dict()
            if source == "checkpoint":
                state = copy.deepcopy(criterion).state_dict()
                dcp.load(state, checkpoint_id=folder)
            criterion.load_state_dict(state)
            truth = dict(saved.named_parameters())
            truth["rows"] = truth["rows"][..., own if size else slice(None)]
            assert_close(whole(dict(criterion.named_parameters())), truth, 0)

        optimiser = optimiser_of(criterion)
        parameters, moments = get_state_dict(criterion, optimiser)
        dcp.load(moments, checkpoint_id=folder / "moments")
        set_state_dict(criterion, optimiser, model_state_dict=parameters, optim_state_dict=moments)
        found = {n: optimiser.state[p]["momentum_buffer"] for n, p in criterion.named_parameters()}
        assert_close(whole(found), truth, 0)
