"""One road from module to kernel: the public Functions, the one validator, and the plans' cache."""

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, LOSSES, assert_close, batch, evaluate, make, twin

import legendretron_fast as lf
from legendretron_fast import _options
from legendretron_fast._ops import backends
from legendretron_fast.autograd import Options


def last_function(result):
    node = result.grad_fn
    while not type(node).__name__.startswith("Fused"):
        node = node.next_functions[0][0]
    return type(node).__name__.removesuffix("Backward")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_goes_through_the_public_function(loss, dtype):
    criterion = LOSSES[loss](7)
    x = torch.randn(3, 7 - (loss == "softmax+"), dtype=dtype, requires_grad=True)
    assert last_function(criterion(x, torch.arange(3))) == "FusedLoss"


def test_maps_and_gev_go_through_theirs():
    x = torch.randn(3, 7, requires_grad=True)
    assert last_function(lf.LegendreTronLoss(7).net(x)) == "FusedNet"
    assert last_function(lf.EntmaxLoss().prob(x)) == "FusedSquash"
    assert last_function(lf.GEVLoss(0.0)(x, torch.ones_like(x))) == "FusedGEV"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_true_is_no_index_even_after_one_was(requires_grad, backend):
    x, y = batch(None, 3, 5, backend)
    x.requires_grad_(requires_grad)
    lf.functional.cross_entropy(x, y, ignore_index=1, backend=backend.name)
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        lf.functional.cross_entropy(x, y, ignore_index=True, backend=backend.name)


def test_weights_may_require_a_gradient_where_none_is_taken(backend):
    x, y = batch(None, 4, 3, backend)
    weight, labels = torch.nn.Parameter(torch.rand_like(x[0])), (x > 0).float()
    calls = [
        lambda w: lf.functional.cross_entropy(x, y, w, backend=backend.name),
        lambda w: lf.functional.gev_loss(x, labels, 0.0, pos_weight=w, backend=backend.name),
        lambda w: lf.LinearLoss(lf.CrossEntropyLoss(w, backend=backend.name))(x, x[:3], y),
    ]
    for call in calls:
        with torch.no_grad():
            assert torch.equal(call(weight), call(weight.detach()))
        with pytest.raises(ValueError, match="weights get none"):
            call(weight)


@pytest.mark.parametrize("name", ["input", "rows", "scalars", "link", "weight"])
def test_operands_that_torch_negates_lazily(name, fused):
    criterion = make("net_canonical", 6, fused, weight=torch.rand(6) + 0.5)
    x, y = batch(criterion, 3, 6, fused)
    tensors = {"input": x, "weight": criterion.weight, **dict(criterion.named_parameters())}

    def loss():
        input, *others = (tensors[n] for n in ("input", "weight", "rows", "scalars", "link"))
        return lf.autograd.FusedLoss.apply(input, y, *others, criterion._options())

    expected = loss()
    tensors[name] = torch._neg_view(-tensors[name])
    assert torch.equal(loss(), expected)


def test_an_option_that_changes_in_place_is_read_afresh(fused):
    x, y = batch(None, 3, 5, fused)
    smoothing = torch.tensor(0.1)
    for _ in range(2):
        ours = lf.functional.cross_entropy(x, y, label_smoothing=smoothing, backend=fused.name)
        torch.testing.assert_close(ours, F.cross_entropy(x, y, label_smoothing=float(smoothing)))
        smoothing += 0.3


def test_rows_that_overlap(fused):
    criterion = make("cross_entropy", 3, fused)
    x, y = torch.randn(9, device=fused.device).unfold(0, 3, 1), torch.arange(7).to(fused.device) % 3
    assert_close(evaluate(criterion, x, y), evaluate(twin(criterion), x.double(), y), 1e-6)


def test_a_fault_in_a_kernel_is_not_hidden(monkeypatch):
    def broken(*_):
        raise RuntimeError("a fault in the kernel")

    monkeypatch.setattr(backends.cpu.native.Kernel, "one_pass", broken)
    with pytest.raises(RuntimeError, match="a fault in the kernel"):
        lf.CrossEntropyLoss()(torch.randn(3, 5, requires_grad=True), torch.arange(3))


@pytest.mark.parametrize("like", ["softmax", "entmax", "lee_lin_wahba"])
@pytest.mark.may_launch_nothing
def test_a_loss_that_a_backend_lacks_is_an_error(like, backend, monkeypatch):
    # As when a new loss has its row in the table, and no implementation yet.
    monkeypatch.setitem(_options.TRAITS, "new", _options.TRAITS[like])
    x, y = batch(None, 3, 5, backend)
    options = Options("new", backend=backend.name)
    with pytest.raises(ValueError, match="no loss 'new'"):
        lf.autograd.FusedLoss.apply(x, y, None, None, None, None, options)
