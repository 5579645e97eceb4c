"""A loss with parameters learns them however it is set up, or raises."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from support import data_parallel
from support.rank_pool import RankPool
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import legendretron_fast as lf
from legendretron_fast._core import optimisers
from legendretron_fast.modules import watch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*have not changed")]
BUILDERS = data_parallel.BUILDERS
X, Y = torch.arange(96.0).sin().view(32, 3), torch.arange(32) % 6


def backward(criterion, model):
    data_parallel.loss_of(criterion, model(X.to(model.weight)), Y).backward()


def train(criterion, include, steps=8, accumulate=1, lr=0.01):
    model = nn.Linear(3, 6)
    held = [*model.parameters(), *(criterion.parameters() if include else [])]
    optimizer = torch.optim.SGD(held, lr)
    for _ in range(steps):
        for _ in range(accumulate):
            backward(criterion, model)
        optimizer.step()
        optimizer.zero_grad()


def is_watched(criterion):
    return any(p._post_accumulate_grad_hooks for p in criterion.parameters())


@pytest.mark.parametrize("name", BUILDERS)
def test_a_loss_left_out_of_the_optimiser_raises_until_it_is_put_in(name):
    criterion = BUILDERS[name]()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"in no optimiser.*\*criterion.parameters\(\)"):
            train(criterion, include=False)
    held = torch.optim.SGD(criterion.parameters(), 0.01)
    train(criterion, include=False)
    assert not is_watched(criterion) and held.param_groups


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda loss: pickle.loads(pickle.dumps(loss)),
        lambda loss: loss.double().float(),
        lambda loss: copy.deepcopy(loss.requires_grad_(False)).requires_grad_(),
        pytest.param(lambda loss: torch.compile(loss, backend="aot_eager"), marks=pytest.mark.slow),
    ],
)
def test_so_does_a_copy(change):
    with pytest.raises(RuntimeError, match="in no optimiser"):
        train(change(lf.CanonicalLinkLoss(6)), include=False)


def test_so_does_one_parameter_that_the_model_clears():
    criterion, model = lf.LegendreTronLoss(6), nn.Linear(3, 6)
    optimizer = torch.optim.SGD([*model.parameters(), criterion.scalars], 0.01)
    with pytest.raises(RuntimeError, match="in no optimiser"):
        for _ in range(8):
            nn.Sequential(model, criterion).zero_grad()
            backward(criterion, model)
            optimizer.step()


@pytest.mark.parametrize("options", [{}, {"accumulate": 10}, {"lr": 0.0}], ids=str)
def test_sound_loops_end_the_watch(options):
    criterion = lf.LegendreTronLoss(6)
    train(criterion, include=True, **options)
    assert not is_watched(criterion)


def test_a_frozen_loss_stays_as_it_is():
    criterion = lf.CanonicalLinkLoss(6).requires_grad_(False)
    train(criterion, include=False)
    assert torch.equal(criterion.link, lf.CanonicalLinkLoss(6).link)


@pytest.mark.parametrize("how", ["by hand", "through a copy, after a warm-up"])
def test_updates_that_no_optimiser_makes_to_the_parameter_itself(how):
    criterion, model = lf.CanonicalLinkLoss(6), nn.Linear(3, 6)
    link = criterion.link
    master = link.detach().clone().requires_grad_()
    optimizer = torch.optim.SGD([*model.parameters(), *([] if how == "by hand" else [master])], 1)
    for step in range(12):
        backward(criterion, model)
        master.grad, link.grad = link.grad * (step > 8), None
        optimizer.step()
        link.data.copy_(link - 0.1 if how == "by hand" else master)
    assert not is_watched(criterion)


def test_backward_passes_with_no_optimiser_only_warn(monkeypatch):
    monkeypatch.setattr(watch, "_PATIENCE_IN_DOUBT", 4)
    criterion = lf.LegendreTronLoss(6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(criterion, include=False, steps=1, accumulate=9)
    assert len(caught) == 1 and not is_watched(criterion)


def test_no_hook_is_left_on_the_processs_optimisers(monkeypatch):
    monkeypatch.setattr(optimisers, "_hooks", weakref.WeakSet())  # other tests may have left one
    hooks = _global_optimizer_pre_hooks
    before, finished, dropped = set(hooks), lf.LegendreTronLoss(6), lf.CanonicalLinkLoss(6)
    train(finished, include=True, steps=2)
    train(dropped, include=True, steps=2)
    train(finished, include=True)
    assert len(set(hooks) - before) == 1
    del dropped
    gc.collect()
    assert not set(hooks) - before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_cast_to_half_precision_leaves_the_loss_as_it_is(name, dtype):
    criterion = BUILDERS[name]()
    before = copy.deepcopy(criterion.state_dict())
    model, _ = nn.Sequential(nn.Linear(3, 6), criterion).to(dtype)
    assert model.weight.dtype is dtype
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)
    backward(criterion, model)
    assert all(p.grad.dtype is torch.float32 and p.grad.any() for p in criterion.parameters())


def _cast_through_data():
    criterion = lf.CanonicalLinkLoss(6)
    criterion.link.data = criterion.link.data.bfloat16()
    return criterion


def _assigned():
    criterion = lf.CanonicalLinkLoss(6)
    criterion.load_state_dict(_cast_through_data().state_dict(), assign=True)
    return criterion


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: lf.CanonicalLinkLoss(6, dtype=torch.bfloat16), _cast_through_data, _assigned]
)
def test_parameters_that_are_in_half_precision_lose_no_update(build, closure):
    def trained(criterion):
        def step():
            optimizer.zero_grad()
            criterion(X.repeat(1, 2) * 5, Y).backward()

        optimizer = torch.optim.Adam(criterion.parameters(), 0.001)
        for count in range(60):
            optimizer.step(step if closure else step())
            if count == 30:  # which rounds the moments
                optimizer.load_state_dict(optimizer.state_dict())
        assert optimizers_hold(optimizer, criterion.link)
        return criterion.link.detach()

    def optimizers_hold(optimizer, link):
        return optimisers.held_by(optimizer)[0] is link and [*optimizer.state] == [link]

    half = build()
    start, exact = half.link.detach().clone(), trained(copy.deepcopy(half).float())
    assert ((exact - start).abs() > 0.04).all()
    # The result is rounded once, and the first step may pass before the cast is seen.
    torch.testing.assert_close(trained(half), exact.bfloat16(), rtol=2**-7, atol=0.002)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop])
@pytest.mark.parametrize("name", ["auc", "comparison"])
def test_state_from_when_single_numbers_had_no_dimension(name, kind):
    def steps(criterion, optimizer):
        def step():
            optimizer.zero_grad()
            data_parallel.loss_of(criterion, X, Y).backward()

        for _ in range(2):
            optimizer.step(step)
        return [p.item() for p in criterion.parameters()]

    old, new, file = BUILDERS[name](), BUILDERS[name](), io.BytesIO()
    for key, parameter in list(old.named_parameters()):
        assert parameter.shape == (1,)
        setattr(old, key, nn.Parameter(parameter.detach().squeeze()))
    optimizer, resumed = kind(old.parameters(), 0.1), kind(new.parameters(), 0.1)
    steps(old, optimizer)
    torch.save((old.state_dict(), optimizer.state_dict()), file)
    for each, state in zip((new, resumed), torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    unpickled = pickle.loads(pickle.dumps((old, optimizer)))
    assert steps(new, resumed) == steps(*unpickled) == steps(old, optimizer)


@pytest.fixture(scope="module")
def two_ranks():
    pool = RankPool(2)
    yield pool
    pool.close()


@pytest.mark.slow
@pytest.mark.parametrize("check", data_parallel.CHECKS, ids=lambda check: check.__name__)
def test_under_data_parallelism(two_ranks, check):
    two_ranks.run(check)
