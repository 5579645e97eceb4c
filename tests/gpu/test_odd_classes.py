"""Rows that start anywhere within a vector, which the kernels read as a body and its edges."""

import pytest
import torch
from support import assert_accurate, assert_close, batch, emulation, evaluate, make, noisy, twin

from legendretron_fast._ops import planning
from legendretron_fast._ops.backends import load_triton
from legendretron_fast._ops.operations import LOSS, NOISY
from legendretron_fast._options import Operands, Options, Shard
from legendretron_fast.reference.noisy import FIELDS

pytestmark = pytest.mark.slow

pytest.importorskip("triton")
kernels = load_triton()


@pytest.fixture(autouse=True)
def vectors(monkeypatch):
    """Switches to a GPU's tiles, and has the logits of one load for each kernel that ran."""
    seen, dispatch = {}, kernels.schedule.dispatch

    def noting(launch, buffers):
        if tiles := getattr(launch.rest[-1], "tiles", None):
            seen[launch.kernel.fn.__name__] = tiles.vector
        return dispatch(launch, buffers)

    monkeypatch.setattr(planning, "_plans", {})
    monkeypatch.setattr(kernels.schedule, "dispatch", noting)
    monkeypatch.setattr(
        kernels.problem, "choose_tiles", lambda n, *rest: kernels.config.gpu_tiles(*rest)
    )
    with emulation.poisoned_outputs():
        yield seen


def at_the_edges(x, y, masks):
    """Put labels, tops and masks among the first and last classes, beside ignored rows of NaN."""
    n, classes = x.shape
    rows = torch.arange(n, device=x.device)
    y.copy_(torch.where(rows % 3 == 0, y, (rows * 5 % 18 - 9) % classes))
    x[rows[::2], (rows[::2] * 7 % 18 - 9) % classes] = 12
    if masks:
        x[rows[1::4], (y[1::4] + 1) % classes] = -torch.inf
        x[rows[3::4], (y[3::4] - 1) % classes] = -1e4
    x[5::11], y[5::11] = torch.nan, -100


@pytest.mark.chosen(90, loss="noisy", classes=1023, smoothing=0.0)
@pytest.mark.chosen(80, loss="cross_entropy", classes=8193, smoothing=0.1)
@pytest.mark.sweep("loss", "classes", "smoothing")
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [1023, 8193])  # one tile that is full, and a last that is empty
@pytest.mark.parametrize("loss", ["cross_entropy", "canonical", "noisy"])
def test_a_row_to_a_tile(triton_backend, vectors, loss, classes, smoothing):
    options = {"label_smoothing": smoothing, "z_loss": 0.01, "softcap": 30.0 if smoothing else None}
    if loss == "noisy":
        criterion = noisy.taught(classes, triton_backend, **options)
    else:
        criterion = make(loss, classes, triton_backend, **options)
    dtype = torch.float32 if smoothing else torch.bfloat16
    x, y = batch(criterion, 6 if smoothing else 9, classes, triton_backend, dtype)
    at_the_edges(x, y, not smoothing)
    assert_accurate(criterion, x, y)
    assert vectors["backward"] == 16 // x.element_size()


@pytest.mark.chosen(90, loss="legendretron", n=1000)
@pytest.mark.sweep("loss", "n")
@pytest.mark.parametrize(
    ("loss", "n", "classes", "dtype", "smoothing", "widths"),
    [
        ("legendretron", 128, 513, torch.bfloat16, 0.0, (2, 0)),
        ("legendretron", 250, 515, torch.float16, 0.1, (2, 2)),
        ("legendretron", 1000, 519, torch.bfloat16, 0.0, (8, 8)),
        ("legendretron", 251, 514, torch.float32, 0.0, (4, 4)),
        ("net_canonical", 120, 516, torch.bfloat16, 0.0, (8, 0)),
    ],
)
def test_a_net(triton_backend, vectors, loss, n, classes, dtype, smoothing, widths):
    criterion = make(loss, classes, triton_backend, label_smoothing=smoothing, reduction="sum")
    x, y = batch(criterion, n, classes, triton_backend, dtype)
    at_the_edges(x, y, not smoothing)
    assert_accurate(criterion, x, y)
    assert (vectors["project"], vectors["sweep"], vectors["backward"]) == (widths[0], *widths)


@pytest.mark.sweep("loss", "n")
@pytest.mark.parametrize(
    ("loss", "n", "classes", "dtype", "options"),
    [
        ("legendretron", 500, 519, torch.bfloat16, {}),
        ("legendretron", 70, 1048, torch.bfloat16, {}),
        ("legendretron", 40, 74, torch.float32, {"blocks": 4}),
        ("legendretron", 130, 515, torch.float32, {}),
        ("net_canonical", 70, 136, torch.float16, {"label_smoothing": 0.1}),
    ],
)
def test_the_newer_cards_tiles(triton_backend, monkeypatch, loss, n, classes, dtype, options):
    monkeypatch.setattr(kernels.runtime, "generation", lambda _: 10)
    criterion = make(loss, classes, triton_backend, reduction="sum", **options)
    x, y = batch(criterion, n, classes, triton_backend, dtype)
    at_the_edges(x, y, "label_smoothing" not in options)
    assert_accurate(criterion, x, y)


@pytest.mark.sweep("gap")
@pytest.mark.parametrize(("gap", "vector"), [(8, 8), (3, 0)])
def test_a_slice_of_wider_rows(triton_backend, vectors, gap, vector):
    """Only with a gap of whole vectors do the gradient's rows start as the logits' do."""
    criterion = make("cross_entropy", 1021, triton_backend, reduction="none")
    x, y = batch(criterion, 9, 1021, triton_backend, torch.bfloat16)
    at_the_edges(x, y, True)
    wider = torch.full((9, 1021 + gap), torch.nan).to(x)
    for first in 0, 1:  # the second starts off a boundary too
        assert_accurate(criterion, wider.fill_(torch.nan)[:, first : first + 1021].copy_(x), y)
    assert vectors["backward"] == vector


@pytest.mark.sweep("loss")
@pytest.mark.parametrize(("loss", "n"), [("cross_entropy", 9), ("legendretron", 200)])
def test_shards(triton_backend, vectors, monkeypatch, loss, n):
    """The ranks take turns, and each round of turns settles one more of their exchanges."""
    monkeypatch.setenv(kernels.trust.SWITCH, "0")
    criterion, bounds = make(loss, 1032, triton_backend), [(0, 515), (515, 1032)]
    x, y = batch(criterion, n, 1032, triton_backend)
    at_the_edges(x, y, False)
    y[:4] = torch.tensor([513, 514, 515, 516])
    sent, found = [[], []], [None, None]

    def run(rank, first, last):
        own, others = [], sent[1 - rank]

        def all_reduce(tensor):
            own.append(tensor.clone())
            tensor += others[len(own) - 1] if len(own) <= len(others) else 0

        operands = Operands(x[:, first:last].contiguous(), y)
        if loss == "legendretron":
            rows = criterion.rows.detach()[..., first:last].contiguous()
            operands = operands._replace(rows=rows, scalars=criterion.scalars.detach())
        options = Options(shard=Shard(first, 1032, rank, 2, all_reduce))
        plan = kernels.plan(LOSS, operands, options, frozenset(["input"]))
        result, saved, _ = plan.forward(operands)
        found[rank] = result, plan.backward(x.new_ones(()), saved, operands).input
        sent[rank] = own

    for turn in range(4 if loss == "legendretron" else 3):
        run(turn % 2, *bounds[turn % 2])
    truth = evaluate(twin(criterion), x.double(), y)
    ours = {"loss": found[0][0], "input": torch.cat([found[0][1], found[1][1]], 1)}
    assert_close(ours, {name: truth[name] for name in ours}, 5e-6)
    assert vectors["sweep"] == 4


@pytest.mark.parametrize("lost", [0, -1])
def test_a_trial_misses_neither_end_of_a_long_row(triton_backend, monkeypatch, lost):
    criterion = make("cross_entropy", 50_257, triton_backend)
    x, y = batch(criterion, 3, 50_257, triton_backend, torch.bfloat16)
    plan = kernels.plan(LOSS, Operands(x, y), Options(), frozenset())
    monkeypatch.setenv(kernels.trust.SWITCH, "0")
    assert kernels.trials.of_pass(plan, False, False, None) is None

    def without_an_end(values, *rest):
        values = kernels.samples.placed(values, *rest)
        if values is not None and values.dim() == 2:
            values[:, lost] = -100
        return values

    monkeypatch.setattr(kernels.trials, "placed", without_an_end)
    assert "relative error" in kernels.trials.of_pass(plan, False, False, None)


@pytest.mark.sweep("classes")
@pytest.mark.parametrize("classes", [1021, 8203])
def test_the_best_of_tied_classes_is_the_first(triton_backend, vectors, classes):
    x = torch.zeros(24, classes, dtype=torch.bfloat16, device=triton_backend.device)
    for rows, tied in zip(x.chunk(3), [[0, 500], [classes - 300, -1], [1, -1]], strict=True):
        rows[:, tied] = 3
    y = torch.zeros(24, dtype=torch.int64, device=x.device)
    operands = Operands(x, y, sources=y[:, None], rates=x.new_ones(24, 3, dtype=torch.float32))
    saved = kernels.plan(NOISY, operands, Options(), frozenset()).forward(operands)[1]
    assert torch.equal(saved[: 24 * (FIELDS + 1)].view(24, -1)[:, 3].long(), x.argmax(1))
    assert 8 in vectors.values()
