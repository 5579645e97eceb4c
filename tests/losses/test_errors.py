"""Bad input gets an error that names it."""

import subprocess
import sys

import pytest
import torch

import legendretron_fast as lf

X, Y = torch.zeros(4, 6, requires_grad=True), torch.zeros(4, dtype=torch.long)
ROWS, SCALARS = torch.zeros(2, 9, 6), torch.zeros(2, 28)
ONES = torch.ones(2)
F = lf.functional
pytestmark = pytest.mark.filterwarnings("ignore:.*takes learn_scale=True by default")


@pytest.mark.parametrize(
    "make",
    [lf.CrossEntropyLoss, lambda **o: lf.LegendreTronLoss(6, **o), lf.EntmaxLoss],
    ids=["cross_entropy", "legendretron", "entmax"],
)
@pytest.mark.parametrize(
    ("x", "y", "kind", "message"),
    [
        (X, Y[:3], ValueError, r"target has shape \(3,\).*\(4, 6\)"),
        (X, Y[:, None], ValueError, r"target has shape \(4, 1\)"),
        (X, Y.float(), ValueError, "dtype torch.float32.*integer labels"),
        (X, X[:, :5], ValueError, r"target has shape \(4, 5\)"),
        (X[..., None], Y, ValueError, r"labels of shape \(4, 1\)"),
        (X[0, 0], Y[0], ValueError, "got a scalar"),
        (X[:, :0], Y, ValueError, "from 1 to 16,777,216 classes, got 0"),
        (X.long(), Y, TypeError, "input must be float32.*int64"),
        (X.cfloat(), Y, TypeError, "input must be float32.*complex64"),
        (X.to_sparse(), Y, TypeError, "input must be a dense tensor"),
        (X, Y.bool(), TypeError, "target must be integer labels or probabilities.*bool"),
        (X.detach().numpy(), Y, TypeError, "input must be a tensor, got ndarray"),
        (X, [0, 0, 0, 0], TypeError, "target must be a tensor, got list"),
        (X, Y.to("meta"), ValueError, "target is on meta but input is on cpu"),
        (X[:1, :1].expand(1, 2**24 + 1), Y[:1], ValueError, "16,777,216 classes, got 16,777,217"),
        (X[:1].expand(2**31, 6), Y[:1].expand(2**31), ValueError, "at most 2,147,483,647 rows"),
    ],
    ids=lambda value: "",
)
@pytest.mark.may_launch_nothing
def test_bad_tensors(make, x, y, kind, message, backend):
    with pytest.raises(kind, match=message):
        make(backend=backend.name)(x, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lf.CrossEntropyLoss(backend="gpu"), "backend must be one of 'auto'.*got 'gpu'"),
        (lambda: lf.CrossEntropyLoss(reduction="avg"), "reduction must be one of.*got 'avg'"),
        (lambda: lf.CrossEntropyLoss(label_smoothing=1.5), "label_smoothing must be from 0 to 1"),
        (lambda: lf.CrossEntropyLoss(z_loss=-1), "z_loss must be finite and at least 0"),
        (lambda: lf.CrossEntropyLoss(softcap=0), "softcap must be None, or finite and above 0"),
        (lambda: lf.CrossEntropyLoss(ignore_index=1.5), "ignore_index must be an integer"),
        (lambda: lf.EntmaxLoss(2.5), "alpha must be from 1 to 2, got 2.5"),
        (lambda: lf.EntmaxLoss(z_loss=0.1), "z_loss"),
        (lambda: lf.LegendreTronLoss(1), "num_classes must be from 2 to"),
        (lambda: lf.LegendreTronLoss(2**24 + 1), "num_classes must be from 2 to 16,777,216"),
        (lambda: lf.LegendreTronLoss(6.0), "num_classes must be an integer"),
        (lambda: lf.LegendreTronLoss(6, width=3), "width must be even"),
        (lambda: lf.LegendreTronLoss(6, blocks=17), r"at most 128, got 17 \* 2 \* 4"),
        (lambda: lf.LegendreTronLoss(6, squash="entmax"), "squash must be one of"),
        (lambda: lf.LegendreTronLoss(6, init="zero"), "init must be one of"),
        (lambda: lf.LegendreTronLoss(6, terms=2), "go with squash='canonical'"),
        (lambda: lf.LegendreTronLoss(6, dtype=torch.long), "dtype must be float32"),
        (lambda: lf.LegendreTronLoss(6, weight=ONES), r"weight must have shape \(6,\)"),
        (lambda: lf.LegendreTronLoss(6).link_terms(), "no canonical link"),
        (lambda: lf.LegendreTronLoss(7)(X, Y), "input has 6 logits, but the net takes 7"),
        (lambda: lf.LegendreTronLoss(6, squash="softmax+")(X, Y), r"takes 5 \(num_classes - 1"),
        (lambda: lf.LegendreTronLoss(7, init="paper")(X, Y), "the net takes 7"),
        (lambda: lf.LegendreTronLoss(7).predict(X), "the net takes 7"),
        (
            lambda: lf.LegendreTronLoss(6, device="meta")(X, Y),
            "rows is on meta but input is on cpu",
        ),
        (lambda: lf.CanonicalLinkLoss(7)(X, Y), "input has 6 classes.*num_classes is 7"),
        (lambda: lf.CanonicalLinkLoss(6, terms=9), "terms must be from 1 to 8"),
        (lambda: lf.CanonicalLinkLoss(6, objective="l2"), "objective must be one of"),
        (lambda: F.cross_entropy(X, Y, reduction="avg"), "reduction must be one of"),
        (lambda: F.cross_entropy(X, Y, label_smoothing=-0.1), "label_smoothing must be from"),
        (lambda: F.cross_entropy(X, Y, z_loss=torch.nan), "z_loss must be finite"),
        (lambda: F.cross_entropy(X, Y, softcap=0.0), "softcap must be None"),
        (lambda: F.entmax_loss(X, Y, 0.5), "alpha must be from 1 to 2"),
        (lambda: F.canonical_link_loss(X, Y, ONES, ONES, objective="l2"), "objective must be"),
        (lambda: F.cross_entropy(X, Y, ONES), "one entry for each of the 6 classes"),
        (lambda: F.cross_entropy(X, Y, X[0].clone().requires_grad_()), "weights get none"),
        (lambda: F.cross_entropy(X, X, ignore_index=2), "no meaning for probability targets"),
        (lambda: F.cross_entropy(X.to("meta"), Y.to("meta"), backend="cpu"), "takes CPU tensors"),
        (lambda: F.legendretron_loss(X, Y, ROWS[:, 1:], SCALARS), "rows must have shape"),
        (
            lambda: F.legendretron_loss(X, Y, ROWS, SCALARS[:1]),
            r"scalars must have shape \(2, 28\)",
        ),
        (lambda: F.legendretron_loss(X, Y, ROWS, SCALARS, squash="canonical"), "a link goes with"),
        (lambda: F.canonical_link_loss(X, Y, ONES, ONES[:1]), "vectors of one length"),
        (lambda: F.canonical_link_loss(X, Y, ONES, -ONES), "must be positive, but term 0"),
        (lambda: F.canonical_link_loss(X, Y, 0 * ONES, ONES, backend="reference"), "be positive"),
    ],
    ids=lambda value: "",
)
def test_bad_settings(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_without_triton_or_the_extras():
    program = """
import os, sys
os.environ.pop("TRITON_INTERPRET", None)
for name in ("triton", "sklearn", "tqdm", "matplotlib"):
    sys.modules[name] = None
import pytest, torch
import legendretron_fast as lf
from legendretron_fast.cli import main

x, y = torch.randn(4, 6, requires_grad=True), torch.arange(4)
lf.LegendreTronLoss(6)(x, y).backward()
assert x.grad.any()
with pytest.raises(RuntimeError, match="needs the triton package"):
    lf.LegendreTronLoss(6, backend="triton")(x, y)
assert main(["train", "any.txt"]) == 2

del sys.modules["triton"]
if __import__("importlib.util").util.find_spec("triton"):
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        lf.LegendreTronLoss(6, backend="triton")(x, y)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[train]" in done.stderr
