"""`LinearLoss` against the unfused loss: values, gradients and predictions."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, error, twin
from support.head import CPU, HEAD_LOSSES, Unfused, head_batch, head_results, make_loss

import legendretron_fast as lf
from legendretron_fast import LinearLoss

CLASSES = 19


def assert_equals_unfused(criterion, tensors, y, chunk_rows=4):
    upstream = torch.randn(y.shape[: tensors["features"].dim() - 1], dtype=torch.float64)
    upstream = upstream if criterion.reduction == "none" else torch.tensor(-1.7).double()
    ours = head_results(LinearLoss(criterion, chunk_rows=chunk_rows), tensors, y, upstream)
    assert_close(ours, head_results(Unfused(twin(criterion)), tensors, y, upstream), 1e-10)


@pytest.mark.parametrize("loss", HEAD_LOSSES)
@pytest.mark.sweep("loss")
def test_every_loss_with_ragged_chunks_and_ignored_rows(backend, loss):
    weight = torch.rand(CLASSES, dtype=torch.float64) + 0.5
    criterion = make_loss(loss, CLASSES, backend, weight=weight)
    tensors, y = head_batch(criterion, (9,), CLASSES, backend)
    y[[1, 8]] = -100
    assert_equals_unfused(criterion, tensors, y)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.sweep("soft")
def test_reductions_options_and_leading_dimensions(backend, reduction, soft):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "reduction": reduction}
    criterion = make_loss("softmax+", CLASSES, backend, weight=torch.rand(CLASSES), **options)
    tensors, y = head_batch(criterion, (2, 3), CLASSES, backend)
    y[0, 1] = -100
    if soft:
        y = torch.randn(2, 3, CLASSES).to(tensors["weight"]).softmax(-1)
    assert_equals_unfused(criterion, tensors, y)


def test_one_row_without_a_batch_dimension(fused):
    criterion = make_loss("cross_entropy", CLASSES, fused, reduction="none")
    assert_equals_unfused(criterion, *head_batch(criterion, (), CLASSES, fused))


def test_strided_arguments_are_read_and_left_alone(fused):
    criterion = make_loss("legendretron", CLASSES, fused)
    tensors, y = head_batch(criterion, (2, 4), CLASSES, fused)
    tensors = {"features": tensors["features"][:, :-1], "weight": tensors["weight"]}
    tensors["weight"] = tensors["weight"].T.contiguous().T
    before = copy.deepcopy((tensors, y))
    assert_equals_unfused(criterion, tensors, y.int()[:, 1:], chunk_rows=None)
    torch.testing.assert_close((tensors, y), before, rtol=0, atol=0)


def test_a_bias_of_minus_infinity_masks_its_class(fused):
    criterion = make_loss("legendretron", CLASSES, fused)
    tensors, y = head_batch(criterion, (5,), CLASSES, fused)
    tensors["bias"][-3:] = -torch.inf
    assert_equals_unfused(criterion, tensors, y % (CLASSES - 3))


@pytest.mark.parametrize("trained", ["features", "weight", "bias", "loss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_everything_else_frozen(trained, reduction):
    criterion = make_loss("net_canonical", CLASSES, CPU, reduction=reduction)
    tensors, y = head_batch(criterion, (9,), CLASSES, CPU)
    truth = head_results(Unfused(twin(criterion)), tensors, y)
    criterion.requires_grad_(trained == "loss")
    leaves = {**tensors, **dict(criterion.named_parameters())}
    if trained != "loss":
        tensors[trained].requires_grad_()
    LinearLoss(criterion, chunk_rows=4)(**tensors, target=y).sum().backward()
    grads = {name: t.grad for name, t in leaves.items() if t.grad is not None}
    names = ["rows", "scalars", "link"] if trained == "loss" else [trained]
    assert_close(grads, {name: truth[name] for name in names}, 1e-10)


def test_a_weight_tied_to_the_embedding():
    criterion = make_loss("legendretron", CLASSES, CPU)
    table = torch.randn(CLASSES, 6, dtype=torch.float64, requires_grad=True)
    tokens = torch.randint(CLASSES, (2, 7))
    ours, truth = [
        torch.autograd.grad(head(table[tokens[:, :-1]].tanh(), table, tokens[:, 1:]), table)[0]
        for head in (LinearLoss(criterion, chunk_rows=5), Unfused(twin(criterion)))
    ]
    assert error(ours, truth) < 1e-10


@pytest.mark.parametrize("rows", [0, 5], ids=["empty", "all ignored"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.may_launch_nothing
def test_no_row_counts(backend, rows, reduction):
    criterion = make_loss("net_canonical", CLASSES, backend, reduction=reduction)
    tensors, y = head_batch(criterion, (rows,), CLASSES, backend)
    results = head_results(LinearLoss(criterion), tensors, y.fill_(-100))
    loss = results.pop("loss")
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert all((grad == 0).all() for grad in results.values())


def test_nan_features_stay_in_their_row(backend):
    criterion = make_loss("legendretron", CLASSES, backend, reduction="none")
    tensors, y = head_batch(criterion, (6,), CLASSES, backend)
    head = LinearLoss(criterion, chunk_rows=4)
    y[2] = -100
    clean = head_results(head, tensors, y)
    tensors["features"][2] = torch.nan
    assert_close(head_results(head, tensors, y), clean, 0)
    y[2] = 0
    assert head(**tensors, target=y).isnan().tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, False), *itertools.product([torch.bfloat16, torch.float16], [False, True])],
)
@pytest.mark.sweep("dtype")
@pytest.mark.chosen(80, dtype=torch.bfloat16, autocast=True)
def test_as_accurate_as_unfused_pytorch_in_the_same_dtypes(fused, dtype, autocast):
    criterion = make_loss("legendretron", 200, fused, torch.float32)
    tensors, y = head_batch(criterion, (21,), 200, fused, torch.float32 if autocast else dtype)
    truth = head_results(Unfused(twin(criterion)), {n: t.double() for n, t in tensors.items()}, y)
    with torch.autocast(fused.device, dtype if autocast else None, enabled=autocast):
        ours = head_results(LinearLoss(criterion, chunk_rows=8), tensors, y)
        plain = head_results(Unfused(twin(criterion, torch.float32)), tensors, y)
    for name, value in ours.items():
        assert value.dtype == plain[name].dtype, name
        floor = 16 * torch.finfo(torch.float32).eps
        assert error(value, truth[name]) <= 3 * max(error(plain[name], truth[name]), floor), name


def test_bfloat16_gradients_over_1024_chunks_are_as_good_as_over_one():
    criterion = lf.CrossEntropyLoss()
    tensors, y = head_batch(criterion, (1024,), CLASSES, CPU, torch.bfloat16)
    truth = head_results(Unfused(twin(criterion)), {n: t.double() for n, t in tensors.items()}, y)
    one, many = [head_results(LinearLoss(criterion, chunk_rows=n), tensors, y) for n in (1024, 1)]
    for name in ("weight", "bias"):
        assert error(many[name], truth[name]) <= 1.1 * error(one[name], truth[name]) < 0.02


def test_a_half_precision_weight_gradient_in_blocks_of_classes():
    criterion = lf.CrossEntropyLoss()
    tensors, y = head_batch(criterion, (9,), 2500, CPU, torch.bfloat16, width=16)
    plain = head_results(Unfused(twin(criterion)), tensors, y)["weight"]
    ours = head_results(LinearLoss(criterion, chunk_rows=4), tensors, y)["weight"]
    assert error(ours, plain) < torch.finfo(torch.bfloat16).eps


def test_a_float16_loss_scale_comes_before_rounding(fused):
    # The off-target gradient, exp(-14) / 64, is 1.3e-8: below float16 unless it is scaled first.
    features = torch.eye(64, dtype=torch.float16, device=fused.device).requires_grad_()
    weight = (14 * features.detach()).requires_grad_()
    head = LinearLoss(lf.CrossEntropyLoss(backend=fused.name), chunk_rows=48)
    (1024 * head(features, weight, torch.arange(64, device=fused.device))).backward()
    assert weight.grad[0, 1].item() == pytest.approx(1.33e-5, rel=0.01)
    assert features.grad[0, 1].item() == pytest.approx(14 * 1.33e-5, rel=0.01)


@pytest.mark.parametrize("squash", ["softmax", "softmax+"])
@pytest.mark.parametrize("classes", [5, 40], ids=["fewer classes than units", "more"])
def test_the_paper_init_sees_the_whole_batch(squash, classes):
    options = {"squash": squash, "init": "paper", "softcap": 4.0, "dtype": torch.float64}
    criterion = lf.LegendreTronLoss(classes, **options)
    unfused, fresh = copy.deepcopy(criterion), criterion.scalars.detach().clone()
    tensors, y = head_batch(criterion, (50,), classes, CPU)
    tensors["bias"][1], y[y == 1] = -torch.inf, -100
    head = LinearLoss(criterion, chunk_rows=16)
    with torch.no_grad():
        head(**tensors, target=y)
    head(**tensors, target=torch.full_like(y, -100))
    assert torch.equal(criterion.scalars, fresh)
    assert_close(head_results(head, tensors, y), head_results(Unfused(unfused), tensors, y), 1e-8)
    head(2 * tensors["features"], tensors["weight"], y)
    assert error(criterion.scalars, unfused.scalars) < 1e-9 < error(fresh, unfused.scalars)


@pytest.mark.parametrize("loss", HEAD_LOSSES)
def test_topk(backend, loss):
    criterion = make_loss(loss, CLASSES, backend, softcap=9.0)
    tensors, _ = head_batch(criterion, (2, 3), CLASSES, backend)
    head, truth = LinearLoss(criterion, chunk_rows=4), twin(criterion)
    values, indices = head.topk(**tensors, k=3)
    logits = F.linear(*tensors.values()).flatten(0, 1)
    has_probabilities = hasattr(truth, "log_prob")
    scores = truth.log_prob(logits) if has_probabilities else 9 * (logits / 9).tanh()
    assert values.shape == indices.shape == (2, 3, 3) and not values.requires_grad
    assert error(values.flatten(0, 1), scores.topk(3).values) < 1e-9
    assert error(values.flatten(0, 1), scores.gather(1, indices.flatten(0, 1))) < 1e-9
    assert torch.equal(indices[..., 0].flatten(), truth.predict(logits))


def test_predict_follows_the_net_and_can_name_the_fixed_class():
    criterion = make_loss("softmax+", CLASSES, CPU)
    tensors, _ = head_batch(criterion, (200,), CLASSES, CPU)
    tensors["bias"] -= 5
    logits = F.linear(*tensors.values())
    predicted = LinearLoss(criterion, chunk_rows=64).predict(**tensors)
    assert torch.equal(predicted, twin(criterion).predict(logits))
    assert (predicted == CLASSES - 1).any()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"features": [1.0]}, TypeError, "features must be a tensor, got list"),
        ({"target": None}, TypeError, "target must be a tensor, got NoneType"),
        ({"features": torch.ones(3, 5)}, ValueError, r"got \(3, 5\) and \(7, 4\)"),
        ({"weight": torch.ones(4)}, ValueError, r"weight \(C, D\)"),
        ({"weight": torch.ones(8, 4)}, ValueError, "weight has 8 rows.*num_classes=7 takes 7"),
        ({"weight": torch.ones(7, 4).half()}, TypeError, "one dtype.*weight torch.float16"),
        ({"weight": torch.ones(7, 4).int()}, TypeError, "weight must be float32.*int32"),
        ({"weight": torch.ones(7, 4, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(6)}, ValueError, r"bias must have shape \(7,\), got \(6,\)"),
        ({"target": torch.zeros(4).long()}, ValueError, r"labels of shape \(3,\)"),
        ({"target": torch.zeros(3)}, ValueError, r"probabilities of shape \(3, 7\)"),
        ({"target": torch.zeros(3).bool()}, TypeError, "target must be integer labels"),
        ({"target": torch.tensor([0, 1, 7])}, IndexError, "7"),
        ({"target": torch.tensor([0, 1, -1])}, IndexError, "-1"),
    ],
)
def test_bad_arguments(change, kind, message):
    good = {
        "features": torch.ones(3, 4),
        "weight": torch.ones(7, 4),
        "target": torch.ones(3).long(),
    }
    with pytest.raises(kind, match=message):
        LinearLoss(lf.CanonicalLinkLoss(7), chunk_rows=2)(**{**good, **change})


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [(100,), (4, 25)])
def test_a_bad_label_is_named_by_its_row_in_the_batch(name, shape):
    y = torch.zeros(100, dtype=torch.int64)
    y[:10], y[77] = -100, 9
    head = LinearLoss(lf.CrossEntropyLoss(backend=name), chunk_rows=16)
    with pytest.raises(IndexError, match=r"target 9 is out of bounds in row 77: .* 0 to 8"):
        head(torch.ones(*shape, 4), torch.ones(9, 4), y.view(shape))


def test_bad_settings():
    with pytest.raises(TypeError, match=r"lf.CrossEntropyLoss\(\); got torch.nn"):
        LinearLoss(torch.nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="chunk_rows must be from 1"):
        LinearLoss(lf.CrossEntropyLoss(), chunk_rows=0)
    for k in (0, 8):
        with pytest.raises(ValueError, match=f"k must be from 1 to 7, got {k}"):
            LinearLoss(lf.CrossEntropyLoss()).topk(torch.ones(3, 4), torch.ones(7, 4), k)
