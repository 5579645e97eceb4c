"""One shape for each regime of the Triton launcher, with a GPU's tiles even when interpreted."""

import itertools

import pytest
import torch
from support import assert_accurate, assert_close, batch, emulation, evaluate, make, noisy, twin

import legendretron_fast as lf
from legendretron_fast._ops import planning
from legendretron_fast._ops.backends import load_triton
from legendretron_fast._ops.operations import LOSS, NOISY
from legendretron_fast._options import Operands, Options
from legendretron_fast.reference.noisy import FIELDS

pytestmark = pytest.mark.slow

pytest.importorskip("triton")
kernels = load_triton()


@pytest.fixture(autouse=True)
def _fresh_plans_and_poisoned_buffers(monkeypatch):
    monkeypatch.setattr(planning, "_plans", {})
    with emulation.poisoned_outputs():
        yield


@pytest.fixture
def launches(monkeypatch):
    """Switches to a GPU's tiles, and lists the kernel and the programs of each first launch."""
    seen, dispatch = [], kernels.schedule.dispatch

    def noting(launch, buffers):
        seen.append((launch.kernel.fn.__name__, launch.programs))
        return dispatch(launch, buffers)

    monkeypatch.setattr(kernels.schedule, "dispatch", noting)
    monkeypatch.setattr(
        kernels.problem, "choose_tiles", lambda n, *rest: kernels.config.gpu_tiles(*rest)
    )
    return seen


@pytest.fixture
def problem(triton_backend):
    def build(loss, n, classes, dtype=torch.float32, **options):
        criterion = make(loss, classes, triton_backend, dtype, **options)
        return criterion, *batch(criterion, n, classes, triton_backend, dtype)

    return build


def names(launches):
    return [name for name, _ in launches]


@pytest.mark.chosen(80, loss="cross_entropy", smoothing=0.0)
@pytest.mark.sweep("loss", "smoothing")
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("loss", "classes"),
    [("cross_entropy", 8200), ("canonical", 8200), ("softmax+", 257), ("net_canonical", 264)],
)
def test_classes_split_between_programs(problem, launches, loss, classes, smoothing):
    criterion, x, y = problem(loss, 3, classes, label_smoothing=smoothing, z_loss=0.01)
    y[0], y[1] = 0, classes - 1
    if not smoothing:
        x[1, : classes * 2 // 3] = -torch.inf  # a whole split
    assert_accurate(criterion, x, y)
    assert dict(launches)["sweep"] >= 2 * (1 if classes < 1000 else 3)


@pytest.mark.chosen(90, loss="entmax", classes=16400)
@pytest.mark.sweep("loss", "classes")
@pytest.mark.parametrize("classes", [8200, 16400])
@pytest.mark.parametrize("loss", ["entmax", "entmax1.25", "sparsemax"])
def test_sparse_rows_of_several_tiles(problem, launches, loss, classes):
    criterion, x, y = problem(loss, 2, classes, label_smoothing=0.1 * (loss == "sparsemax"))
    x[1] /= 3000  # a wide support, which takes more of Newton's steps than there are rounds
    assert_accurate(criterion, x, y)
    most = max(programs for name, programs in launches if name == "sweep")
    assert most >= 8 or (most == 2 and classes == 8200)


@pytest.mark.sweep("loss")
@pytest.mark.parametrize("loss", ["weston_watkins", "crammer_singer", "lee_lin_wahba"])
def test_hinge_rows_split_between_programs(problem, launches, loss):
    criterion, x, y = problem(loss, 3, 8200)
    x[0, [3000, 8100]] = 19.0  # a tie between splits
    x[2, :5000], y[:] = -1e4, torch.tensor([1, 8199, 6000])
    assert_accurate(criterion, x, y)
    assert dict(launches)["sweep"] == 6


@pytest.mark.chosen(90, loss="cross_entropy")
@pytest.mark.sweep("loss")
@pytest.mark.parametrize("loss", ["cross_entropy", "canonical", "entmax", "lee_lin_wahba"])
def test_whole_rows_get_their_gradient_ahead(problem, launches, loss):
    criterion, x, y = problem(loss, 21, 100)
    for ignored, upstream in (0, 1.0), (0, -2.5), (3, 1.0), (21, 1.0):
        y[:ignored], upstream = -100, torch.tensor(upstream)
        truth = evaluate(twin(criterion), x.double(), y, upstream)
        assert_close(evaluate(criterion, x, y, upstream), truth, 5e-6)
    assert names(launches)[:3] == ["whole_rows", "total", "backward"]


@pytest.mark.sweep("classes")
@pytest.mark.parametrize("classes", [100, 1000])  # several rows to a tile, and one
def test_scaling_an_early_gradient_keeps_zeros_and_nans(problem, launches, monkeypatch, classes):
    monkeypatch.setattr(kernels.plans, "check_target", lambda *_: None)
    criterion, x, y = problem("cross_entropy", 5, classes)
    x[0], y[:3] = torch.nan, torch.tensor([-100, -100, classes])
    for upstream in 0.25, torch.inf:
        dx = evaluate(criterion, x, y, torch.tensor(upstream))["input"]
        assert not dx[:2].any() and dx[2].isnan().all()
        assert (dx[3:].isfinite() == (upstream == 0.25)).all()
    assert not evaluate(criterion, x, y.fill_(-100), torch.tensor(torch.inf))["input"].any()


@pytest.mark.chosen(90, loss="noisy", classes=1000)
@pytest.mark.sweep("loss", "classes")
@pytest.mark.parametrize("classes", [1000, 8200])
@pytest.mark.parametrize("loss", ["canonical", "entmax", "lee_lin_wahba", "noisy"])
def test_a_tile_of_one_ignored_row_is_skipped(problem, triton_backend, launches, loss, classes):
    criterion, x, y = problem("cross_entropy" if loss == "noisy" else loss, 4, classes)
    if loss == "noisy":
        criterion = noisy.taught(classes, triton_backend)
    x[0], y[::2] = torch.nan, -100
    assert_accurate(criterion, x, y)


@pytest.mark.sweep("classes")
@pytest.mark.parametrize("classes", [1000, 8200])
def test_ignored_rows_leave_saved_wholly_written(triton_backend, launches, classes):
    x, y = noisy.noisy_batch(3, classes, device=triton_backend.device)
    sources = torch.stack([y, y.roll(1)], 1)
    operands = Operands(x, y, sources=sources, rates=torch.full((3, 4), 0.25).to(x))
    x[1], y[1] = torch.nan, -100
    saved = kernels.plan(NOISY, operands, Options(), frozenset(["input"])).forward(operands)[1]
    evidence = saved[: 3 * (FIELDS + 2)].view(3, -1)
    assert not saved.isnan().any() and evidence.any(1).tolist() == [True, False, True]


@pytest.mark.sweep("loss", "classes")
@pytest.mark.parametrize(
    ("loss", "classes"), [("softmax", 61), ("softmax", 1001), ("softmax", 8201), ("net", 541)]
)
def test_a_gradient_in_the_place_of_padded_logits(problem, launches, loss, classes):
    criterion, given, y = problem("legendretron", 5, classes)
    buffer = torch.full((5, -(-classes // 8) * 8), torch.nan).to(given)
    x, y[1] = buffer[:, :classes].copy_(given), -100
    net = {"rows": criterion.rows.detach(), "scalars": criterion.scalars.detach()}
    operands, found = Operands(x, y, **net if loss == "net" else {}), []
    for overwrite in False, True:
        options = Options(reduction="sum", overwrite=overwrite)
        plan, grad = kernels.plan(LOSS, operands, options, frozenset(["input"])), x.new_ones(())
        result, saved, early = plan.forward(operands, grad)
        dx = (early or plan.backward(grad, saved, operands)).input
        found.append({"loss": result, "input": dx})
    assert dx.data_ptr() == x.data_ptr() and buffer[:, classes:].isnan().all()
    assert_close(*found, 1e-6)


@pytest.mark.sweep("loss")
@pytest.mark.parametrize(
    ("loss", "n", "reduction"),
    [("legendretron", 290, "mean"), ("net_canonical", 290, "none"), ("canonical", 1100, "sum")],
)
def test_several_row_blocks_and_groups(problem, launches, loss, n, reduction):
    criterion, x, y = problem(loss, n, 10, reduction=reduction)
    y[::7], x[::14] = -100, torch.nan
    assert_accurate(criterion, x, y)
    assert dict(launches)["backward"] >= 5


@pytest.mark.sweep()
def test_many_rows_reduce_in_a_launch_of_their_own(problem, launches, monkeypatch):
    monkeypatch.setattr(kernels.pipeline, "_FOLDED_ROWS", 32)
    assert_accurate(*problem("legendretron", 40, 10, weight=torch.rand(10)))
    assert names(launches)[2:5] == ["sweep", "finish", "total"]


@pytest.mark.sweep()
def test_more_subtotals_than_one_read_takes(triton_backend):
    count, device = 2500, triton_backend.device
    subtotals, saved = torch.rand(count, 2, device=device), torch.empty(5, device=device)
    kernels.reduction.total[(1,)](saved, subtotals, saved[4:], 0, 0, count, 1)
    losses, weights = subtotals.double().sum(0).tolist()
    assert saved.tolist() == pytest.approx([weights] * 4 + [losses / weights], rel=1e-6)


@pytest.mark.sweep("blocks")
@pytest.mark.parametrize(
    ("blocks", "width", "depth", "dtype"),
    [(4, 8, 4, torch.float64), (3, 6, 2, torch.float32), (9, 2, 1, torch.bfloat16)],
)
def test_nets_of_several_chunks(problem, launches, blocks, width, depth, dtype):
    shape = {"blocks": blocks, "width": width, "depth": depth, "learn_scale": True}
    assert_accurate(*problem("legendretron", 3, 21, dtype, **shape))


@pytest.mark.sweep("loss")
@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_262144_classes(problem, triton_backend, loss):
    if triton_backend.arch:
        pytest.skip("the emulator would take minutes")
    assert_accurate(*problem(loss, 2, 262144, torch.float64))


@pytest.mark.sweep("loss")
@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_maps_over_several_tiles(problem, launches, loss):
    criterion, x, _ = problem(loss, 2, 270 if loss == "legendretron" else 8200, torch.float64)
    upstream, results = torch.randn_like(x), []
    for module in (criterion, twin(criterion)):
        leaves = [x.detach().requires_grad_(), *module.parameters()]
        p = module.prob(leaves[0])
        results.append(dict(enumerate([p, *torch.autograd.grad(p, leaves, upstream)])))
    assert_close(*results, 1e-11)
    assert "emit" in names(launches)


@pytest.mark.sweep()
def test_gev_blocks_and_cycling_weights(triton_backend, monkeypatch):
    monkeypatch.setattr(kernels.gev, "_MOST_PROGRAMS", 2)
    n = 20000 if triton_backend.interpreted else 500
    like = {"dtype": torch.float64, "device": triton_backend.device}
    x, y = torch.randn(n, 7, **like), torch.rand(n, 7, **like).round()
    weights = {"weight": torch.rand(n, 7, **like), "pos_weight": torch.rand(7, **like)}
    assert_accurate(lf.GEVLoss(0.25, backend="triton", **weights).to(**like), x, y)


@pytest.mark.sweep("loss")
@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize("loss", ["softmax", "canonical"])
def test_saved_is_wholly_written(problem, loss, differentiable):
    criterion, x, y = problem("net_canonical", 3, 5, blocks=1)
    link = torch.rand(2, 3, device=x.device) if loss == "canonical" else None
    call = LOSS, Operands(x, y, None, criterion.rows.detach(), criterion.scalars.detach(), link)
    call += (Options(loss=loss),)
    saved = kernels.plan(*call, frozenset(["input"] * differentiable)).forward(call[1])[1]
    assert len(saved) == kernels.saved_size(*call)
    assert not saved.isnan().any()


@pytest.mark.sweep("loss")
@pytest.mark.parametrize("loss", ["legendretron", "canonical", "entmax"])
def test_a_bad_label_spoils_its_own_row_only(problem, monkeypatch, loss):
    # On a GPU nothing looks at the labels first.
    monkeypatch.setattr(kernels.plans, "check_target", lambda *_: None)
    criterion, x, y = problem(loss, 4, 9, reduction="none", weight=torch.rand(9))
    good = evaluate(criterion, x, y)
    y[:3] = torch.tensor([9, -1, 2**32 + 1])
    bad = evaluate(criterion, x, y)
    for name in ("loss", "input"):
        assert bad[name][:3].isnan().all() and torch.equal(bad[name][3], good[name][3])


def test_no_card_s_tiles_read_past_the_net_s_stored_columns():
    """Those are padded to the tiles of the default demands."""
    config, either = kernels.config, (False, True)
    demands = (16, 32, 64, 128), (2, 4, 8), either, either, either, (0, 8, 9, 10, 12)
    for case in itertools.starmap(config.Demands, itertools.product(*demands)):
        pad = config.gpu_tiles(1000, config.Demands(case.lanes, case.element_size)).columns
        assert pad % config.gpu_tiles(1000, case).columns == 0, case
