"""Inputs that have broken other fused losses, on every backend and every loss they apply to."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    HALF_PARAMETERS,
    LOSSES,
    assert_accurate,
    assert_close,
    batch,
    emulation,
    error,
    evaluate,
    make,
    twin,
)

import legendretron_fast as lf

pytestmark = pytest.mark.slow

each_loss = pytest.mark.parametrize("loss", LOSSES)
each_family = pytest.mark.parametrize(
    "loss", ["cross_entropy", "legendretron", "canonical", "entmax"]
)


def problem(loss, backend, n=6, classes=21, dtype=torch.float32, **options):
    criterion = make(loss, classes, backend, dtype, **options)
    return criterion, *batch(criterion, n, classes, backend, dtype)


@each_family
def test_offsets_past_two_to_the_31(loss, fused):
    criterion, x, y = problem(loss, fused, n=3, dtype=torch.float16, reduction="none")
    if gpu := emulation.active():
        gpu.races = False  # their bookkeeping would take 32 GiB
    # Only the touched pages of these 4 GiB become resident on a CPU.
    storage = torch.UntypedStorage(2 * (2**31 + 64), device=x.device)
    far = x.new_empty(0).set_(storage, 0, x.shape, (2**30 + 8, 1)).copy_(x)
    assert_close(evaluate(criterion, far, y), evaluate(criterion, x, y), 0)


@each_loss
def test_operands_are_unchanged_and_backward_repeats(loss, backend):
    criterion, x, y = problem(loss, backend)
    leaves = [x.requires_grad_(), *criterion.parameters()]
    before = [t.detach().clone() for t in [*leaves, y]]
    doubled = 2 * criterion(x, y)
    first = torch.autograd.grad(doubled, leaves, retain_graph=True)
    second = torch.autograd.grad(doubled, leaves)
    assert all(map(torch.equal, [*first, *leaves, y], [*second, *before]))
    assert error(first[0], 2 * evaluate(twin(criterion), x.double(), y)["input"]) < 1e-5


@each_loss
def test_each_row_takes_its_own_upstream_gradient(loss, backend):
    criterion, x, y = problem(loss, backend, n=3, dtype=torch.float64, reduction="none")
    upstream = torch.arange(3).to(x)
    unit = evaluate(criterion, x, y)["input"]
    torch.testing.assert_close(
        evaluate(criterion, x, y, upstream)["input"], upstream[:, None] * unit
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "legendretron"])
def test_float16_is_scaled_before_it_is_rounded(loss, backend):
    criterion = LOSSES[loss](64, backend=backend.name).to(backend.device)
    x = (14 * torch.eye(64, device=backend.device)).half()
    y = torch.arange(64, device=backend.device)
    grad = evaluate(criterion, x, y, torch.tensor(1024.0))["input"]
    assert grad[0, 1].item() == pytest.approx(1.3e-5, rel=0.05)


def test_parameter_gradients_of_bfloat16_rows_accumulate_in_float32(backend):
    n = 512 if backend.slow else 16384
    criterion, x, y = problem("legendretron", backend, n=n, classes=8, dtype=torch.bfloat16)
    ours, truth = evaluate(criterion, x, y), evaluate(twin(criterion), x.double(), y)
    allowed = HALF_PARAMETERS if backend.is_gpu else 1e-5
    assert error(ours["rows"], truth["rows"]) < allowed
    assert error(ours["scalars"], truth["scalars"]) < allowed


@pytest.mark.parametrize("loss", ["cross_entropy", "legendretron"])
def test_bfloat16_subtracts_before_it_rounds(loss, backend):
    criterion = LOSSES[loss](2, backend=backend.name).to(backend.device)
    x = torch.tensor([[math.log(999), 0]], device=backend.device).bfloat16()
    grad = evaluate(criterion, x, torch.tensor([0], device=backend.device))["input"]
    assert grad[0, 0].item() == pytest.approx(-0.001, rel=0.05)


@pytest.mark.may_launch_nothing
@each_loss
@pytest.mark.parametrize("n", [0, 4], ids=["empty", "all_ignored"])
def test_no_rows_that_count(loss, n, backend):
    for reduction in ("mean", "sum", "none"):
        criterion, x, y = problem(loss, backend, n=n, reduction=reduction)
        y.fill_(-100)
        results = evaluate(criterion, x, y)
        expected = F.cross_entropy(x, y, reduction=reduction)
        torch.testing.assert_close(results.pop("loss"), expected, equal_nan=True)
        assert not any(grad.any() for grad in results.values())


@each_loss
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_ignored_rows_may_hold_nan(loss, compiled, backend, poisoned_outputs):
    if compiled and backend.name == "reference" and loss not in ("cross_entropy", "legendretron"):
        pytest.skip("the reference's root finders take long to trace")
    criterion, x, y = problem(loss, backend, dtype=torch.float64, reduction="none")
    kept = evaluate(criterion, x[::2], y[::2])
    x[1::2], y[1::2] = torch.nan, -100
    if compiled:
        criterion.compile(fullgraph=True, backend="aot_eager")
    results = evaluate(criterion, x, y)
    for name in ("loss", "input"):
        assert not results[name][1::2].any()
        results[name] = results[name][::2]
    assert_close(results, kept, 1e-12)


@each_loss
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_stays_in_its_row(loss, bad, backend):
    criterion, x, y = problem(loss, backend, classes=70, reduction="none")
    clean = evaluate(criterion, x, y)
    x[2, 40], y[2] = bad, 0
    results = evaluate(criterion, x, y)
    others = [0, 1, 3, 4, 5]
    assert not results["loss"][2].isfinite() if bad == torch.inf else results["loss"][2].isnan()
    for name in ("loss", "input"):
        torch.testing.assert_close(results[name][others], clean[name][others])


@each_family
@pytest.mark.sweep("loss")
@pytest.mark.chosen(80, loss="cross_entropy")
def test_wholly_masked_blocks(loss, backend):
    classes = 10_000 if backend.slow else 100_000
    criterion = make(loss, classes, backend)
    x = torch.full((1, classes), -torch.inf, device=backend.device)
    x[0, classes // 2] = 1.5
    results = evaluate(criterion, x, torch.tensor([classes // 2], device=x.device))
    assert all(value.abs().max() < 1e-5 for value in results.values())


@pytest.mark.parametrize("loss", ["legendretron", "softmax+", "net_canonical"])
def test_padding_lanes_stay_out_of_the_sum(loss, fused):
    # Real classes lie far below the z that a padding lane of zeros would get.
    criterion, x, y = problem(loss, fused, classes=19, dtype=torch.float64)
    assert_accurate(criterion, x - 30, y)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_large_common_offset(smoothing, backend):
    x = torch.full((1, 4), 1e8, device=backend.device)
    y = torch.tensor([1], device=x.device)
    criterion = lf.CrossEntropyLoss(label_smoothing=smoothing, backend=backend.name)
    assert criterion(x, y).item() == pytest.approx(math.log(4))
    for loss in ("canonical", "entmax"):
        criterion = make(loss, 4, backend, label_smoothing=smoothing)
        assert_close(evaluate(criterion, x, y), evaluate(criterion, x * 0, y), 1e-6)


def test_softmax_plus_far_below_the_fixed_class(backend):
    criterion = lf.LegendreTronLoss(5, squash="softmax+", backend=backend.name).to(backend.device)
    x = torch.full((1, 4), -800.0, device=backend.device)
    assert criterion.prob(x).tolist() == [[0, 0, 0, 0, 1]]
    assert criterion.log_prob(x).isfinite().all()
    assert criterion(x, torch.tensor([4], device=x.device)).item() == 0


@each_family
@pytest.mark.sweep("loss")
def test_strides(loss, backend):
    criterion, x, y = problem(loss, backend, dtype=torch.float64, reduction="none")
    upstream = torch.tensor(1.5).to(x).expand(len(x))
    truth = evaluate(criterion, x, y, upstream.contiguous())
    labels = torch.stack([y, y + 99], 1)[:, 0]
    sliced, stepped = F.pad(x, (3, 4))[:, 3:-4], x.repeat_interleave(2, 1)[:, ::2]
    for view in (x.T.contiguous().T, sliced, stepped):
        assert_close(evaluate(criterion, view, labels, upstream), truth, 1e-13)
    repeated = x[:1].expand_as(x)
    assert_close(evaluate(criterion, repeated, y), evaluate(criterion, repeated.clone(), y), 1e-13)


@each_family
@pytest.mark.parametrize("label", [21, -1])
def test_a_label_out_of_range(loss, label, backend):
    criterion, x, y = problem(loss, backend)
    y[3] = label
    if backend.is_gpu:
        assert criterion(x, y).isnan()
    else:
        with pytest.raises(IndexError, match=f"target {label} is out of bounds"):
            criterion(x, y)


@each_family
def test_float_options_keep_float32_under_compile(loss, fused):
    criterion, x, y = problem(loss, fused, label_smoothing=0.1, softcap=8.0)
    eager = evaluate(criterion, x, y)
    criterion.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    compiled = evaluate(criterion, x, y)
    assert all(value.dtype == torch.float32 for value in compiled.values())
    assert_close(compiled, eager, 0)


@each_loss
def test_float32_parameters_with_bfloat16_logits_under_autocast(loss, backend):
    criterion, x, y = problem(loss, backend, dtype=torch.bfloat16)
    assert criterion(x, y).dtype == F.cross_entropy(x, y.clamp_max(3)).dtype
    with torch.autocast(backend.device, torch.bfloat16):
        results = evaluate(criterion, x, y)
        assert results["loss"].dtype == F.cross_entropy(x, y.clamp_max(3)).dtype == torch.float32
    assert results["input"].dtype == torch.bfloat16
    assert error(results["loss"], twin(criterion)(x.double(), y)) < 1e-5


def test_sparsemax_with_a_mask(backend):
    x = torch.tensor([0, 0, -torch.inf], device=backend.device)
    results = evaluate(lf.SparsemaxLoss(backend=backend.name), x, torch.tensor(0, device=x.device))
    assert results["loss"].item() == pytest.approx(0.25)
    assert results["input"].tolist() == pytest.approx([-0.5, 0.5, 0])


@pytest.mark.parametrize("alpha", [1.25, 1.5, 2.0])
def test_entmax_far_from_zero_in_bfloat16(alpha, backend):
    x = torch.full((1, 128), -1008.0, dtype=torch.bfloat16, device=backend.device)
    x[0, 5] = -1000
    p = lf.functional.entmax(x, alpha, backend=backend.name)
    assert torch.equal(p, (x == -1000).to(p))


@pytest.mark.chosen(80, alpha=1.01)
@pytest.mark.parametrize(("alpha", "edge"), [(1.01, -100), (1.08, -12.5), (1.32, -3.125)])
def test_entmax_with_a_logit_on_the_edge_of_the_support(alpha, edge, backend):
    # (α − 1) · edge rounds to −1, though it is not quite that.
    x = torch.tensor([[0, -1, edge]], dtype=torch.float32, device=backend.device)
    assert_accurate(lf.EntmaxLoss(alpha, backend=backend.name), x, x.new_zeros(1).long())


@pytest.mark.parametrize("loss", ["legendretron", "canonical"])
def test_hooks_that_change_the_saved_strides(loss, fused):
    criterion, x, _ = problem(loss, fused, classes=8, dtype=torch.float64)
    x, y = (t.repeat(1, 3)[:, :8] for t in (x, torch.randn_like(x).softmax(1)))
    truth = evaluate(twin(criterion), x, y)
    for pack in torch.Tensor.contiguous, torch.Tensor.detach, torch.Tensor.contiguous:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            assert_close(evaluate(criterion, x, y), truth, 1e-11)


@pytest.mark.parametrize("alpha", [1.0, 1 + 1e-7])
def test_entmax_at_one_is_softmax(alpha, backend):
    _, x, y = problem("entmax", backend)
    criterion = lf.EntmaxLoss(alpha, backend=backend.name)
    assert_close(evaluate(criterion, x, y), evaluate(torch.nn.CrossEntropyLoss(), x, y), 1e-5)
    assert error(criterion.prob(x), x.softmax(1)) < 1e-5


@pytest.mark.gpu
@each_loss
def test_cuda_graph_capture(loss, backend):
    if backend.name != "triton":
        pytest.skip("graphs are for the GPU kernels")
    criterion, x, y = problem(loss, backend)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        evaluate(criterion, x, y)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(criterion, x, y)
    x.normal_()
    graph.replay()
    assert_close(captured, evaluate(criterion, x, y), 0)


@pytest.mark.gpu
@each_family
def test_a_gpu_that_is_not_current(loss, backend):
    if backend.name != "triton" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert_accurate(*problem(loss, backend._replace(device="cuda:1")))
