"""The head's products through oneDNN. It is chosen on AVX-512, but runs on any CPU."""

import types

import pytest
import torch
from support import assert_close, error, twin
from support.head import CPU, Unfused, Watch, as_on_a_gpu, head_batch, head_results, make_loss

import legendretron_fast as lf
from legendretron_fast import LinearLoss
from legendretron_fast._ops.head import products

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN"
)
OP = "mkldnn._linear_pointwise.default"


@pytest.fixture(autouse=True)
def _chosen(monkeypatch):
    monkeypatch.setattr(products, "_AVX512", True)


@pytest.mark.parametrize("onednn", ["used", "turned off", "gone", "on a GPU"])
def test_a_large_float32_weight(onednn, monkeypatch):
    if onednn == "turned off":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if onednn == "gone":
        monkeypatch.setattr(torch.ops, "mkldnn", types.SimpleNamespace())
    criterion = make_loss("legendretron", 4099, CPU, torch.float32)
    tensors, y = head_batch(criterion, (23,), 4099, CPU, torch.float32, width=257)
    tensors["features"] = tensors["features"].T.contiguous().T / 8
    tensors["bias"] = tensors["bias"].repeat_interleave(2)[::2]
    tensors["bias"][0], y[y == 0] = -torch.inf, 1  # the padding's logits are then not finite
    truth = head_results(Unfused(twin(criterion)), {n: t.double() for n, t in tensors.items()}, y)
    with as_on_a_gpu() if onednn == "on a GPU" else Watch() as watch:
        ours = head_results(LinearLoss(criterion, chunk_rows=10), tensors, y)
    assert_close(ours, truth, 1e-5)
    rows = [len(arguments[0]) for name, arguments in watch.calls if name == OP]
    assert rows == ([10, 10, 10, 10, 4, 4] if onednn == "used" else [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_few_shapes_reach_it_however_many_rows_count(dtype, monkeypatch):
    # It keeps memory for each shape.
    monkeypatch.setattr(products, "_ONEDNN_WEIGHTS", range(2**29))
    criterion = lf.CrossEntropyLoss()
    tensors, labels = head_batch(criterion, (256,), 19, CPU, dtype)
    head, seen = LinearLoss(criterion, chunk_rows=256), set()
    names = (OP,) if dtype is torch.float32 else ("aten.addmm.out", "aten.mm.default")
    for kept in range(1, 257):
        y = labels.masked_fill(torch.arange(256) >= kept, -100)
        with Watch() as watch:
            ours = head_results(head, tensors, y)
            head.topk(tensors["features"][:kept], tensors["weight"], 1, tensors["bias"])
        calls = [arguments for name, arguments in watch.calls if name in names]
        assert len(calls) == 3
        seen |= {next(len(t) for t in arguments if t.dim() == 2) for arguments in calls}
        for name, plain in head_results(Unfused(criterion), tensors, y).items():
            assert error(ours[name], plain) < 8 * torch.finfo(dtype).eps, (kept, name)
    assert len(seen) <= 17
