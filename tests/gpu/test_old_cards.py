"""A card that Triton does not support, such as a T4."""

import pytest
import torch
from support import ROW_LOSSES, Backend, assert_close, batch, emulation, evaluate, make, twin
from support.head import Unfused, head_batch, head_results

import legendretron_fast as lf
from legendretron_fast._ops import backends, planning

AUTO, TRITON = Backend("auto", "cpu"), Backend("triton", "cpu")


@pytest.fixture
def t4(monkeypatch):
    """Tensors say that they are on a GPU, and torch says that it is an sm_75."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backends, "_HAS_TRITON", True)
    monkeypatch.setattr(backends, "_cards", {})
    monkeypatch.setattr(planning, "_plans", {})
    monkeypatch.setattr(backends, "load_triton", lambda: pytest.fail("it went to Triton"))
    with pytest.warns(UserWarning, match="Triton does not support this card") as warnings:
        yield
    assert sum("this card" in str(warning.message) for warning in warnings) == 1


@pytest.mark.parametrize("loss", ROW_LOSSES)
def test_auto_gives_the_right_result(loss, t4):
    criterion = make(loss, 9, AUTO)
    x, y = batch(criterion, 5, 9, AUTO)
    assert_close(evaluate(criterion, x, y), evaluate(twin(criterion), x.double(), y), 1e-5)


def test_so_do_gev_and_the_head(t4):
    criterion, x = lf.GEVLoss(0.25), torch.randn(5, 9, dtype=torch.float64)
    assert_close(evaluate(criterion, x, x.sigmoid()), evaluate(twin(criterion), x, x.sigmoid()), 0)
    criterion = make("legendretron", 9, AUTO, torch.float64)
    tensors, y = head_batch(criterion, (5,), 9, AUTO)
    ours = head_results(lf.LinearLoss(criterion, chunk_rows=2), tensors, y)
    assert_close(ours, head_results(Unfused(twin(criterion)), tensors, y), 1e-10)


@pytest.mark.emulated
@pytest.mark.chosen
@pytest.mark.parametrize("loss", ["legendretron", "entmax", "crammer_singer", "gev", "head"])
def test_triton_says_why_it_cannot_run(loss):
    x, y = batch(None, 5, 9, TRITON)
    calls = {
        "gev": lambda: lf.GEVLoss(0.25, backend="triton")(x, x.sigmoid()),
        "head": lambda: lf.LinearLoss(make("legendretron", 9, TRITON))(x, torch.eye(9), y),
    }
    reason = r"needs compute capability 8\.0 or later.* has 7\.5; backend='auto'"
    with emulation.device(75) as gpu, pytest.raises(RuntimeError, match=reason):
        calls.get(loss, lambda: make(loss, 9, TRITON)(x, y))()
    assert not gpu.launch_count
