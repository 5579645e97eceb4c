"""The precision that docs/gpu.md promises of the compiled products, which no interpreter has."""

import pytest
import torch
from support import HALF_PARAMETERS, assert_accurate, batch, error, evaluate, make, twin

import legendretron_fast as lf
from legendretron_fast.autograd import FusedLoss

N, CLASSES = 70, 1000


@pytest.fixture
def gpu(triton_backend):
    if triton_backend.interpreted:
        pytest.skip("the interpreter multiplies exactly")
    return triton_backend


def _flat(x, y):
    x /= 30


def _peaked(x, y):
    x[range(N), y] += 20 * torch.rand(N, device=x.device)


def _confident(x, y):
    x[range(N), y] = 20


def _offset(x, y):
    x += 100


def _masked(x, y):
    for start, mask in enumerate([-torch.inf, -1e4, torch.finfo(x.dtype).min, -9024]):
        x[:, start::7] = mask
    x[range(N), y] = 5
    x[1, 4::7] = torch.tensor(-9000, dtype=x.dtype)  # the edge: in bfloat16 it is not a mask


def _check(criterion, x, y, scale):
    upstream = torch.tensor(scale)
    truth = evaluate(twin(criterion), x.double(), y, upstream)
    plain = evaluate(twin(criterion, torch.float32), x, y, upstream)
    ours = evaluate(criterion, x, y, upstream)
    options = criterion._options()._replace(out_dtype=torch.float32)
    loss = FusedLoss.apply(x, y, None, *criterion._learned(), options)
    assert abs(loss.item() - truth["loss"].item()) <= 1e-4
    # The reference rounds its float32 gradient once, which is the best that the dtype allows.
    assert error(ours["input"], truth["input"]) <= 1.25 * error(plain["input"], truth["input"])
    for name, _ in criterion.named_parameters():
        # Where 1 − p is under about 1e-5, float32 itself does not have it to 8 bits.
        allowed = max(HALF_PARAMETERS, 3 * error(plain[name], truth[name]))
        assert error(ours[name], truth[name]) <= allowed, name


@pytest.mark.chosen(90, loss="legendretron", dtype=torch.bfloat16)
@pytest.mark.chosen(80, loss="legendretron", dtype=torch.float16)
@pytest.mark.sweep("loss", "dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loss", ["legendretron", "softmax+", "net_canonical", "canonical"])
def test_sixteen_bit_logits(gpu, loss, dtype):
    criterion = make(loss, CLASSES + (loss == "softmax+"), gpu, dtype)
    for change in _flat, _peaked, _confident, _offset, _masked:
        x, y = batch(criterion, N, criterion.num_classes, gpu, dtype)
        y = y.clamp_max(CLASSES - 1)
        change(x, y)
        _check(criterion, x, y, 2.0**15 if dtype is torch.float16 else 1.0)


@pytest.mark.chosen(90)
def test_sixteen_bit_logits_at_the_start_of_training(gpu):
    criterion = lf.LegendreTronLoss(CLASSES, backend="triton", device=gpu.device)
    for change in _flat, _peaked, _offset:
        x, y = batch(criterion, N, CLASSES, gpu, torch.bfloat16)
        change(x, y)
        _check(criterion, x, y, 1.0)


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD multiplies in float32")
@pytest.mark.sweep()
def test_float32_is_cut_short_only_while_torch_allows_it(gpu):
    criterion = make("legendretron", CLASSES, gpu, learn_scale=True)
    x, y = batch(criterion, N, CLASSES, gpu)
    assert_accurate(criterion, x, y)
    exact = evaluate(criterion, x, y)
    torch.set_float32_matmul_precision("high")
    try:
        quick = evaluate(criterion, x, y)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0 < error(quick["rows"], exact["rows"]) < 1e-4
    assert torch.equal(evaluate(criterion, x, y)["rows"], exact["rows"])
