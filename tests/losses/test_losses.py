"""Values and gradients of every multiclass loss, against float64 truth."""

import pytest
import torch
from support import (
    DTYPES,
    LOSSES,
    assert_accurate,
    assert_close,
    batch,
    evaluate,
    make,
    twin,
)
from torch.func import functional_call

import legendretron_fast as lf

each_loss = pytest.mark.parametrize("loss", LOSSES)


def soft_target(n, classes, backend, dtype=torch.float64):
    return (2 * torch.randn(n, classes)).softmax(1).to(backend.device, dtype)


def all_options(loss, classes):
    options = {"weight": torch.rand(classes) + 0.5, "label_smoothing": 0.1, "softcap": 7.0}
    return options if "max" in loss.replace("softmax", "") else {**options, "z_loss": 0.01}


@each_loss
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep("loss", "dtype")
@pytest.mark.chosen(80, loss="softmax+", dtype=torch.float16)
@pytest.mark.chosen(90, loss="sparsemax", dtype=torch.bfloat16)
def test_plain_labels(loss, dtype, fused):
    criterion = make(loss, 301, fused, dtype, reduction="none")
    assert_accurate(criterion, *batch(criterion, 19, 301, fused, dtype))


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_masks_and_ignored_rows(loss, reduction, fused):
    options = {"weight": torch.rand(40) + 0.5, "ignore_index": 3, "reduction": reduction}
    criterion = make(loss, 40, fused, torch.float64, **options)
    x, y = batch(criterion, 13, 40, fused, torch.float64)
    y[::4] = 3
    y[1] = 39
    spared = torch.arange(x.shape[1], device=x.device) == y[:, None]
    x[(torch.rand_like(x) < 0.3) & ~spared] = -torch.inf
    assert_accurate(criterion, x, y)
    assert not evaluate(criterion, x, y)["input"][x == -torch.inf].any()


@each_loss
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.sweep("loss", "soft")
@pytest.mark.chosen(80, loss="entmax1.25", soft=False, dtype=torch.float64)
def test_all_options_together(loss, soft, dtype, fused):
    criterion = make(loss, 70, fused, dtype, reduction="none", **all_options(loss, 70))
    x, y = batch(criterion, 9, 70, fused, dtype)
    y[0], y[1] = -100, 69
    assert_accurate(criterion, x, soft_target(9, 70, fused, dtype) if soft else y)


@each_loss
def test_masked_classes_without_mass_count_for_nothing(loss, fused):
    criterion = make(loss, 20, fused, torch.float64)
    x, _ = batch(criterion, 5, 20, fused, torch.float64)
    y = soft_target(5, 20, fused)
    x[:, 4:9], y[:, 4:9] = -torch.inf, 0
    assert criterion(x, y).isfinite()
    assert_accurate(criterion, x, y)


@each_loss
def test_a_masked_label_has_infinite_loss_and_finite_gradients(loss, backend):
    criterion = make(loss, 6, backend, torch.float64, reduction="none")
    x, y = batch(criterion, 3, 6, backend, torch.float64)
    y[1] = 2
    x[1, 2] = -torch.inf
    results = evaluate(criterion, x, y)
    assert results.pop("loss").isinf().tolist() == [False, True, False]
    assert all(grad.isfinite().all() for grad in results.values())


@each_loss
@pytest.mark.parametrize("classes", [2, 3, 17])
def test_few_classes(loss, classes, fused):
    criterion = make(loss, classes, fused, torch.float64, reduction="none")
    assert_accurate(criterion, *batch(criterion, 35, classes, fused, torch.float64))


@pytest.mark.parametrize(
    ("blocks", "width", "depth"),
    [(1, 2, 1), (1, 4, 4), (3, 2, 3), (5, 6, 1), (2, 8, 8), (64, 2, 1)],
)
def test_net_sizes(blocks, width, depth, fused):
    criterion = lf.LegendreTronLoss(
        33, blocks=blocks, width=width, depth=depth, init="paper", backend=fused.name
    ).to(fused.device, torch.float64)
    x, y = batch(criterion, 6, 33, fused, torch.float64)
    with torch.no_grad():
        criterion.eval().scalars[:, 0] = 0.5 + 0.1 * torch.randn(blocks)  # a near 1
        criterion.scalars[:, 2:] += 0.2 * torch.randn_like(criterion.scalars[:, 2:])
    assert_accurate(criterion, x, y)


@pytest.mark.parametrize("terms", [1, 2, 8])
def test_link_sizes(terms, fused):
    criterion = make("canonical", 30, fused, torch.float64, terms=terms)
    assert_accurate(criterion, *batch(criterion, 5, 30, fused, torch.float64))


@each_loss
def test_gradcheck(loss, fused):
    criterion = make(loss, 5, fused, torch.float64, reduction="none")
    x, y = batch(criterion, 3, 5, fused, torch.float64, scale=1.0)
    # This objective's link learns from the likelihood, so its gradient is not the loss's.
    parameters = {} if loss == "canonical_fy" else dict(criterion.named_parameters())

    def call(x, *values):
        return functional_call(criterion, dict(zip(parameters, values, strict=True)), (x, y))

    leaves = x.requires_grad_(), *parameters.values()
    assert torch.autograd.gradcheck(call, leaves, fast_mode=fused.slow)


@pytest.mark.parametrize("loss", ["legendretron", "net_canonical"])
@pytest.mark.parametrize("learned", ["input", "rows", "scalars"])
def test_one_gradient_alone(loss, learned, fused):
    criterion = make(loss, 20, fused, torch.float64)
    x, y = batch(criterion, 5, 20, fused, torch.float64)
    truth = evaluate(twin(criterion), x, y)[learned]
    criterion.requires_grad_(False)
    leaf = (x if learned == "input" else getattr(criterion, learned)).requires_grad_()
    criterion(x, y).backward()
    assert_close({learned: leaf.grad}, {learned: truth}, 1e-11)


def mapped(criterion, method, x, upstream):
    leaves = {"input": x.detach().requires_grad_(), **dict(criterion.named_parameters())}
    if method == "net":
        leaves.pop("link", None)
    result = getattr(criterion, method)(leaves["input"])
    grads = torch.autograd.grad(result, list(leaves.values()), upstream[:, : result.shape[1]])
    return {"result": result, **dict(zip(leaves, grads, strict=True))}


@each_loss
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.sweep("loss")
def test_prediction_maps(loss, softcap, fused):
    criterion = make(loss, 45, fused, torch.float64, softcap=softcap)
    x, y = batch(criterion, 7, 45, fused, torch.float64)
    x[2, 5:30] = -torch.inf
    upstream = torch.randn(7, 45, dtype=x.dtype, device=x.device)
    for method in ["prob", "net"] if hasattr(criterion, "net") else ["prob"]:
        truth = mapped(twin(criterion), method, x, upstream)
        assert_close(mapped(criterion, method, x, upstream), truth, 1e-11)
    p = criterion.prob(x)
    torch.testing.assert_close(p.sum(1), p.new_ones(7))
    assert torch.equal(criterion.predict(x), p.argmax(1))
    if loss in ("cross_entropy", "legendretron", "softmax+", "net_canonical", "canonical"):
        y[2], criterion.plain_share = 0, 0.0
        nll = torch.nn.functional.nll_loss(criterion.log_prob(x), y)
        torch.testing.assert_close(nll, criterion(x, y))


@pytest.mark.parametrize("centered", [True, False])
def test_net_alone(centered, backend):
    criterion = make("legendretron", 6, backend, torch.float64)
    x, _ = batch(criterion, 3, 6, backend, torch.float64)
    leaves = x.requires_grad_(), criterion.rows, criterion.scalars

    def net(*leaves):
        return lf.functional.monotone_net(
            *leaves, centered=centered, learn_scale=True, backend=backend.name
        )

    oracle = lf.reference.potential_net(*leaves, centered=centered, learn_scale=True)
    assert_close({"z": net(*leaves)}, {"z": oracle}, 1e-13)
    assert torch.autograd.gradcheck(net, leaves, fast_mode=backend.name != "cpu")


@pytest.mark.parametrize("loss", ["cross_entropy", "softmax+", "net_canonical", "entmax"])
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 3, 2)], ids=str)
def test_shapes(loss, shape, backend):
    criterion = make(loss, 5, backend, torch.float64, reduction="none")
    x, y = batch(criterion, torch.Size(shape).numel(), 5, backend, torch.float64)
    soft = soft_target(len(x), 5, backend)

    def fold(rows):
        return rows.reshape(*shape, -1).movedim(-1, min(1, len(shape))).contiguous()

    torch.testing.assert_close(criterion(fold(x), y.view(shape)), criterion(x, y).view(shape))
    torch.testing.assert_close(criterion(fold(x), fold(soft)), criterion(x, soft).view(shape))
    torch.testing.assert_close(criterion.prob(fold(x)), fold(criterion.prob(x)))
    assert torch.equal(criterion.predict(fold(x)), criterion.predict(x).view(shape))


def test_public_function(backend):
    criterion = make("legendretron", 9, backend, torch.float64, learn_scale=True)
    x, y = batch(criterion, 4, 9, backend, torch.float64)
    leaves = x.requires_grad_(), criterion.rows, criterion.scalars
    options = lf.autograd.Options(backend=backend.name, learn_scale=True)
    losses = [
        lf.autograd.FusedLoss.apply(x, y, None, *leaves[1:], None, options),
        lf.functional.legendretron_loss(x, y, *leaves[1:], learn_scale=True, backend=backend.name),
    ]
    truth = lf.reference.loss(x, y, None, *leaves[1:], None, options)
    for loss in losses:
        torch.testing.assert_close(loss, truth)
        expected = torch.autograd.grad(truth, leaves, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)
