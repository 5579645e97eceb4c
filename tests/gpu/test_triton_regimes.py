"""One shape for each regime of the Triton launcher, with a GPU's tiles even when interpreted."""

import numpy as np
import pytest
import torch
from support import Backend, assert_accurate, assert_close, batch, evaluate, make, twin

import legendretron_fast as lf
from legendretron_fast._ops.backends import load_triton
from legendretron_fast._options import Options

pytest.importorskip("triton")
kernels = load_triton()
TRITON = Backend("triton", "cpu" if kernels.INTERPRETED else "cuda")
interpreted_only = pytest.mark.skipif(not kernels.INTERPRETED, reason="changes the interpreter")


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """Anything read before it is written then shows as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def launches(monkeypatch):
    """Switches to a GPU's tiles, and lists each launch's kernel and number of programs."""
    seen, launch = [], kernels.runtime.launch

    def noting(kernel, programs, *args, **kwargs):
        seen.append((kernel.fn.__name__, programs))
        launch(kernel, programs, *args, **kwargs)

    monkeypatch.setattr(kernels.runtime, "launch", noting)
    monkeypatch.setattr(
        kernels.pipeline, "choose_tiles", lambda n, *rest: kernels.config.gpu_tiles(*rest)
    )
    return seen


def problem(loss, n, classes, dtype=torch.float32, **options):
    criterion = make(loss, classes, TRITON, dtype, **options)
    return criterion, *batch(criterion, n, classes, TRITON, dtype)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("loss", "classes"),
    [("cross_entropy", 4500), ("canonical", 4500), ("softmax+", 513), ("net_canonical", 520)],
)
def test_classes_split_between_programs(launches, loss, classes, smoothing):
    criterion, x, y = problem(loss, 3, classes, label_smoothing=smoothing, z_loss=0.01)
    y[0], y[1] = 0, classes - 1
    if not smoothing:
        x[1, : classes * 2 // 3] = -torch.inf  # a whole split
    assert_accurate(criterion, x, y)
    assert dict(launches)["sweep"] >= 2 * (1 if classes < 1000 else 3)


@pytest.mark.parametrize("loss", ["entmax", "entmax1.25", "sparsemax"])
def test_sparse_rows_of_several_tiles(launches, loss):
    assert_accurate(*problem(loss, 2, 4500, torch.float64, label_smoothing=0.1))


@pytest.mark.parametrize("hinge", ["WestonWatkinsLoss", "CrammerSingerLoss", "LeeLinWahbaLoss"])
def test_hinge_rows_of_several_tiles(launches, hinge):
    criterion = getattr(lf, hinge)
    x = torch.randn(2, 4500, dtype=torch.float64, device=TRITON.device)
    x[0, [3000, 4400]] = 9.0  # a tie between tiles
    assert_accurate(criterion(backend="triton"), x, torch.tensor([1, 4499], device=x.device))


@pytest.mark.parametrize(
    ("loss", "reduction"),
    [("legendretron", "mean"), ("net_canonical", "none"), ("canonical", "sum")],
)
def test_several_row_blocks_and_groups(launches, loss, reduction):
    criterion, x, y = problem(loss, 1100 if loss == "canonical" else 150, 10, reduction=reduction)
    y[::7] = -100
    assert_accurate(criterion, x, y)
    assert dict(launches)["sweep"] >= 3 and dict(launches)["backward"] >= 4


def test_many_rows_reduce_in_a_launch_of_their_own(launches):
    criterion, x, y = problem("cross_entropy", 17000, 3, weight=torch.rand(3))
    with torch.no_grad():
        loss, truth = criterion(x, y), twin(criterion)(x.double(), y)
    assert_close({"loss": loss}, {"loss": truth}, 1e-6)
    assert [name for name, _ in launches] == ["sweep", "finish", "finish"]


@pytest.mark.parametrize(("blocks", "width", "depth"), [(4, 8, 4), (3, 6, 2), (18, 2, 1)])
def test_nets_of_several_chunks(launches, blocks, width, depth):
    shape = {"blocks": blocks, "width": width, "depth": depth, "learn_scale": True}
    assert_accurate(*problem("legendretron", 3, 21, torch.float64, **shape))


@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_262144_classes(loss):
    assert_accurate(*problem(loss, 2, 262144, torch.float64))


@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_maps_over_several_tiles(launches, loss):
    criterion, x, _ = problem(loss, 2, 530 if loss == "legendretron" else 4500, torch.float64)
    upstream, results = torch.randn_like(x), []
    for module in (criterion, twin(criterion)):
        leaves = [x.detach().requires_grad_(), *module.parameters()]
        p = module.prob(leaves[0])
        results.append(dict(enumerate([p, *torch.autograd.grad(p, leaves, upstream)])))
    assert_close(*results, 1e-11)


def test_gev_blocks_and_cycling_weights(monkeypatch):
    monkeypatch.setattr(kernels.gev, "_MOST_PROGRAMS", 2)
    like = {"dtype": torch.float64, "device": TRITON.device}
    x, y = torch.randn(20000, 7, **like), torch.rand(20000, 7, **like).round()
    weights = {"weight": torch.rand(20000, 7, **like), "pos_weight": torch.rand(7, **like)}
    assert_accurate(lf.GEVLoss(0.25, backend="triton", **weights).to(**like), x, y)


@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize("loss", ["softmax", "canonical"])
def test_saved_is_wholly_written(loss, differentiable):
    criterion, x, y = problem("net_canonical", 3, 5, blocks=1)
    link = torch.rand(2, 3, device=x.device) if loss == "canonical" else None
    operands = x, y, None, criterion.rows.detach(), criterion.scalars.detach(), link, Options(loss)
    _, saved = kernels.loss_forward(*operands, differentiable)
    assert len(saved) == kernels.loss_saved_size(*operands)
    assert saved.isfinite().all()


@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_a_bad_label_spoils_its_own_row_only(monkeypatch, loss):
    # On a GPU nothing looks at the labels first.
    monkeypatch.setattr(kernels.operations, "check_labels", lambda *_: None)
    criterion, x, y = problem(loss, 4, 9, reduction="none", weight=torch.rand(9))
    good = evaluate(criterion, x, y)
    y[:3] = torch.tensor([9, -1, 2**32 + 1])
    bad = evaluate(criterion, x, y)
    for name in ("loss", "input"):
        assert bad[name][:3].isnan().all() and torch.equal(bad[name][3], good[name][3])


@interpreted_only
def test_no_program_reads_what_another_writes(launches, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    criterion, x, y = problem("legendretron", 20, 520, learn_scale=True)
    forwards, choose = evaluate(criterion, x, y), builder.set_grid_idx
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda i, *_: choose(builder.grid_dim[0] + ~i, 0, 0)
    )
    assert_close(evaluate(criterion, x, y), forwards, 0.0)


@pytest.fixture
def tensor_cores(monkeypatch):
    """Makes the interpreter drop the bits that a TF32 product ignores."""
    from triton.runtime.interpreter import TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    exact = builder.create_dot

    def dot(a, b, total, precision, *rest):
        if precision.name == "TF32":
            a, b = (
                TensorHandle((t.data.view(np.int32) & -0x2000).view(np.float32), t.dtype)
                for t in (a, b)
            )
        return exact(a, b, total, precision, *rest)

    monkeypatch.setattr(builder, "create_dot", dot)
    return lambda name: monkeypatch.setattr(kernels.runtime, "product_precision", lambda _: name)


@interpreted_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_split_products_keep_float32_accuracy(tensor_cores, dtype):
    case = problem("legendretron", 19, 301, dtype, learn_scale=True)
    tensor_cores("split")
    assert_accurate(*case)
    tensor_cores("tf32")
    with pytest.raises(AssertionError):
        assert_accurate(*case)


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD multiplies in float32")
def test_tf32_is_used_only_when_allowed(monkeypatch):
    monkeypatch.setattr(kernels.runtime, "INTERPRETED", False)
    precision = kernels.runtime.product_precision
    assert precision(torch.float32) == "split"
    torch.set_float32_matmul_precision("high")
    try:
        assert (precision(torch.float32), precision(torch.float64)) == ("tf32", "ieee")
    finally:
        torch.set_float32_matmul_precision("highest")
