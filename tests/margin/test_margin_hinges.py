import math

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, assert_accurate, assert_close, batch, emulation, evaluate, twin

from legendretron_fast import margin

HINGES = {
    "weston_watkins": margin.WestonWatkinsLoss,
    "crammer_singer": margin.CrammerSingerLoss,
    "lee_lin_wahba": margin.LeeLinWahbaLoss,
}
CHECK_VALUES = {
    "weston_watkins": [0.7, 1.5, 6.1, 4.5],
    "crammer_singer": [0.7, 1.3, 2.5, 2.1],
    "lee_lin_wahba": [2.275, 2.575, 3.775, 3.375],
}


@pytest.fixture(params=HINGES)
def hinge(request):
    return request.param


def make(hinge, backend, **options):
    return HINGES[hinge](backend=backend.name, **options).to(backend.device)


def assert_matches_twin(criterion, x, y, upstream=None):
    truth = evaluate(twin(criterion), x.double(), y, upstream)
    assert_close(evaluate(criterion, x, y, upstream), truth, 1e-5)


def test_check_values(hinge, backend):
    x = torch.tensor([[1.2, 0.9, -0.3, 0.1]] * 4, dtype=torch.float64, device=backend.device)
    y = torch.arange(4, device=backend.device)
    losses = make(hinge, backend, reduction="none")(x, y)
    assert losses.tolist() == pytest.approx(CHECK_VALUES[hinge], abs=1e-14)


def test_the_functional_form_takes_every_option(hinge, backend):
    weight = torch.rand(5, device=backend.device)
    options = {"weight": weight, "ignore_index": 2, "reduction": "sum", "softcap": 2.0}
    criterion = make(hinge, backend, **options)
    x, y = batch(criterion, 8, 5, backend)
    y[0] = 2
    functional = getattr(margin, f"{hinge}_loss")
    assert torch.equal(functional(x, y, backend=backend.name, **options), criterion(x, y))


def test_weston_watkins_is_torchs_multi_margin_loss_times_the_classes(backend):
    criterion = make("weston_watkins", backend)
    x, y = batch(criterion, 9, 37, backend, torch.float64)
    theirs = torch.nn.MultiMarginLoss()
    expected = {name: 37 * value for name, value in evaluate(theirs, x, y).items()}
    assert_close(evaluate(criterion, x, y), expected, 1e-13)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_gradcheck(hinge, backend, softcap):
    criterion = make(hinge, backend, reduction="none", softcap=softcap)
    x, y = batch(criterion, 3, 5, backend, torch.float64, scale=1.0)
    assert torch.autograd.gradcheck(lambda x: criterion(x, y), x.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    "dtype, n, classes",
    [(dtype, 7, 33) for dtype in DTYPES]
    + [(torch.float32, 2, classes) for classes in (1, 2, 5001)],
    ids=str,
)
@pytest.mark.sweep("hinge", "dtype")
@pytest.mark.chosen(80, hinge="weston_watkins", dtype=torch.float16)
@pytest.mark.chosen(90, hinge="lee_lin_wahba", classes=5001)
def test_accuracy(hinge, fused, dtype, n, classes):
    criterion = make(hinge, fused, reduction="none")
    assert_accurate(criterion, *batch(criterion, n, classes, fused, dtype))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_weights_softcap_and_ignored_rows_together(hinge, fused, reduction):
    options = {"weight": torch.rand(21), "softcap": 4.0, "ignore_index": 3}
    criterion = make(hinge, fused, reduction=reduction, **options)
    x, y = batch(criterion, 12, 21, fused)
    y[::4] = 3
    assert_accurate(criterion, x, y)


def test_the_mean_divides_by_the_weights_of_the_rows_that_count(hinge, backend):
    x = torch.tensor([[1.2, 0.9, -0.3, 0.1]] * 3, device=backend.device)
    y = torch.tensor([0, -100, 3], device=backend.device)
    loss = make(hinge, backend, weight=torch.tensor([1.0, 2, 3, 4]))(x, y)
    assert loss.item() == pytest.approx((CHECK_VALUES[hinge][0] + 4 * CHECK_VALUES[hinge][3]) / 5)


def test_kinks_and_ties_take_the_references_subgradient(hinge, fused):
    x = torch.randint(-2, 3, (8, 64), device=fused.device).float()
    x[0], x[1] = 0, F.one_hot(torch.tensor(40), 64)
    x[2] = torch.tensor([-1.0, 1.0]).repeat(32)
    y = torch.tensor([0, 40, 1, 5, 63, 17, 32, 2], device=fused.device)
    assert_matches_twin(make(hinge, fused, reduction="none"), x, y)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_masked_class_is_as_good_as_absent(hinge, backend, softcap):
    criterion = make(hinge, backend, softcap=softcap)
    x, y = batch(criterion, 4, 20, backend)
    masked = x.new_full((4, 60), -math.inf)
    masked[:, 1::3] = x
    ours, truth = evaluate(criterion, masked, 3 * y + 1), evaluate(twin(criterion), x.double(), y)
    assert not ours["input"][masked.isinf()].any()
    assert_close({**ours, "input": ours["input"][:, 1::3]}, truth, 1e-5)


def test_everything_masked_but_the_target(hinge, backend):
    x = torch.full((1, 100_000), -math.inf, device=backend.device)
    x[0, 50_000] = 2.0
    result = evaluate(make(hinge, backend), x, torch.tensor([50_000], device=backend.device))
    assert result["loss"] == 0 and not result["input"].any()


def test_a_masked_target_costs_infinity(hinge, backend):
    x = torch.tensor([[0.0, -math.inf, 1.0]], device=backend.device)
    assert make(hinge, backend)(x, torch.tensor([1], device=backend.device)) == math.inf


@pytest.mark.parametrize("column", [0, 1, 39])
def test_a_nan_score_is_not_hidden(hinge, backend, column):
    x = torch.randn(2, 40, device=backend.device)
    x[0, column] = math.nan
    y = torch.tensor([1, 1], device=backend.device)
    assert make(hinge, backend, reduction="none")(x, y).isnan().tolist() == [True, False]


def test_huge_equal_scores_keep_their_margin(hinge, backend):
    x = torch.full((1, 4), 1e8, device=backend.device)
    loss = make(hinge, backend)(x, torch.tensor([0], device=backend.device))
    assert loss == (1 if hinge == "crammer_singer" else 3)


def test_an_ignored_row_of_nan_counts_for_nothing(hinge, backend):
    criterion = make(hinge, backend, reduction="none")
    x, y = batch(criterion, 3, 20, backend)
    x[1], y[1] = math.nan, -100
    result = evaluate(criterion, x, y)
    assert result["loss"][1] == 0 and not result["input"][1].any()
    assert result["loss"].isfinite().all() and result["input"].isfinite().all()


@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.may_launch_nothing
def test_no_row_counts(hinge, backend, n):
    x = torch.randn(n, 5, device=backend.device)
    y = torch.full((n,), -100, device=backend.device)
    mean, total = (evaluate(make(hinge, backend, reduction=r), x, y) for r in ("mean", "sum"))
    assert mean["loss"].isnan() and total["loss"] == 0
    assert not mean["input"].any() and not total["input"].any()


def test_backward_twice_leaves_the_scores_alone(hinge, fused):
    criterion = make(hinge, fused)
    x, y = batch(criterion, 4, 20, fused)
    before = x.clone()
    loss = 2 * criterion(x.requires_grad_(), y)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(x, before)
    torch.testing.assert_close(first, 2 * evaluate(twin(criterion), before, y)["input"])


def test_strided_operands(hinge, fused):
    criterion = make(hinge, fused, reduction="none")
    x, y = batch(criterion, 12, 23, fused)
    upstream = torch.tensor([1.5], device=fused.device).expand(6)
    for view in x[::2], x.T.contiguous().T[:6], x[:6].repeat(1, 2)[:, 3:26]:
        assert_matches_twin(criterion, view, y[::2], upstream)


def test_rows_beyond_32_bit_offsets(hinge, fused):
    criterion = make(hinge, fused, reduction="none")
    x, y = batch(criterion, 3, 8, fused, torch.bfloat16)
    if gpu := emulation.active():
        gpu.races = False  # their bookkeeping would take 32 GiB
    storage = torch.UntypedStorage(2 * (2**31 + 24), device=x.device)  # untouched pages are free
    far = x.new_empty(0).set_(storage, 0, x.shape, (2**30 + 8, 1)).copy_(x)
    assert_close(evaluate(criterion, far, y), evaluate(criterion, x, y), 0)


def test_extra_dimensions(hinge, backend):
    x = torch.randn(2, 5, 3, device=backend.device)
    y = torch.randint(5, (2, 3), device=backend.device)
    criterion = make(hinge, backend, reduction="none")
    flat = criterion(x.transpose(1, 2).reshape(6, 5), y.flatten())
    assert torch.equal(criterion(x, y), flat.view(2, 3))
    assert criterion(x[0, :, 0], y[0, 0]) == flat[0]


def test_autocast_gives_float32(hinge, backend):
    criterion = make(hinge, backend)
    x, y = batch(criterion, 4, 9, backend, torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        loss = criterion(x, y)
    torch.testing.assert_close(loss, twin(criterion)(x.float(), y))


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_is_named(hinge, backend, label):
    criterion = make(hinge, backend)
    x, y = batch(criterion, 2, 5, backend)
    y[1] = label
    if backend.is_gpu:
        assert criterion(x, y).isnan()
    else:
        with pytest.raises(IndexError, match=f"target {label} "):
            criterion(x, y)


def test_compiles_as_one_graph(hinge, backend):
    torch.compiler.reset()
    criterion = make(hinge, backend, softcap=6.0)
    x, y = batch(criterion, 5, 11, backend)
    x[1], y[1] = math.nan, -100
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_close(evaluate(compiled, x, y), evaluate(criterion, x, y), 1e-6)


@pytest.mark.gpu
def test_cuda_graph_capture(hinge):
    criterion = HINGES[hinge]()
    x, y = torch.randn(8, 50, device="cuda"), torch.randint(50, (8,), device="cuda")
    graphed = torch.cuda.make_graphed_callables(
        lambda x, y: criterion(x, y), (x.clone().requires_grad_(), y)
    )
    torch.testing.assert_close(graphed((2 * x).requires_grad_(), y), criterion(2 * x, y))


def test_what_has_no_meaning_is_refused(hinge):
    for option in "label_smoothing", "z_loss":
        with pytest.raises(TypeError, match=option):
            HINGES[hinge](**{option: 0.1})
        criterion = HINGES[hinge]()
        setattr(criterion, option, 0.1)
        with pytest.raises(ValueError, match=f"{option} has no meaning"):
            criterion(torch.randn(2, 3), torch.tensor([0, 1]))
    with pytest.raises(TypeError, match="integer labels"):
        HINGES[hinge]()(torch.randn(2, 3), torch.rand(2, 3))
