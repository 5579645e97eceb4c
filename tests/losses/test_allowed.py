"""Ruling classes out after the net."""

import pytest
import torch
from support import LOSSES, Backend, batch, error, make
from support.head import head_batch

import legendretron_fast as lf

CPU = Backend("auto", "cpu")
KEPT = torch.tensor([0, 2, 3, 6])
ALLOWED = torch.zeros(7, dtype=torch.bool).index_fill(0, KEPT, True)


def squashed(criterion, z):
    """The squash alone, on as many classes as `z` has."""
    if hasattr(criterion, "alpha"):
        return lf.reference.entmax(z, criterion.alpha)
    if getattr(criterion, "link", None) is None:
        return z.softmax(-1)
    return lf.reference.canonical_log_prob(z, *criterion.link_terms()).exp()


@pytest.mark.may_launch_nothing  # a plain softmax is torch's
@pytest.mark.parametrize("loss", LOSSES)
def test_the_squash_sees_only_the_allowed_classes_and_the_net_all(loss, backend):
    criterion = make(loss, 7, backend, torch.float64, softcap=5.0)
    x, _ = batch(criterion, 9, 7, backend, torch.float64)
    allowed, kept = ALLOWED.to(x.device), KEPT.to(x.device)
    x.requires_grad_()
    z = criterion.net(x) if hasattr(criterion, "net") else 5 * (x / 5).tanh()
    expected = squashed(criterion, torch.nn.functional.pad(z, (0, 7 - z.shape[1]))[:, kept])
    p = criterion.prob(x, allowed=allowed)
    assert not p[:, ~allowed].any() and error(p[:, kept], expected) < 1e-10
    assert error(criterion.log_prob(x, allowed=allowed).exp(), p) < 1e-12
    assert torch.equal(criterion.predict(x, allowed=allowed), kept[expected.argmax(1)])
    ours, truth = (torch.autograd.grad(q[:, 0].sum(), x)[0] for q in (p, expected))
    assert error(ours, truth) < 1e-9


@pytest.mark.parametrize(
    "criterion",
    [
        lf.WestonWatkinsLoss(),
        lf.CrammerSingerLoss(),
        lf.LeeLinWahbaLoss(),
        lf.reference.FenchelYoungLoss(lambda z: z.softmax(-1), None),
    ],
    ids=lambda criterion: type(criterion).__name__,
)
def test_the_other_multiclass_modules(criterion):
    x = torch.randn(9, 7)
    assert torch.equal(criterion.predict(x, allowed=ALLOWED), KEPT[x[:, KEPT].argmax(1)])


def test_the_mask_broadcasts_and_may_rule_out_the_fixed_class():
    criterion, x = make("softmax+", 7, CPU), torch.randn(4, 6, 3) - 5
    allowed = torch.arange(7)[:, None] < torch.arange(3, 7)[:, None, None]
    p = criterion.prob(x) * allowed
    torch.testing.assert_close(criterion.prob(x, allowed=allowed), p / p.sum(1, keepdim=True))
    assert torch.equal(criterion.predict(x, allowed=allowed), p.argmax(1))
    assert criterion.predict(x[0, :, 0], allowed=allowed[0, :, 0]) == p[0, :, 0].argmax()


def test_a_prediction_is_allowed_even_if_its_logit_is_masked():
    x = torch.zeros(1, 3).index_fill(1, torch.tensor([2]), -torch.inf)
    assert lf.CrossEntropyLoss().predict(x, allowed=torch.arange(3) == 2) == 2


@pytest.mark.parametrize("method", ["prob", "log_prob", "predict"])
def test_a_bad_mask_is_refused(method):
    call, x = getattr(lf.LegendreTronLoss(7), method), torch.randn(2, 7)
    for mask, kind, message in [
        (ALLOWED.float(), TypeError, "boolean tensor.*torch.float32"),
        ([0, 2], TypeError, "boolean tensor.*list"),
        (ALLOWED[1:], ValueError, r"broadcast.*\(2, 7\).*got \(6,\)"),
        (ALLOWED[None, None], ValueError, "broadcast"),
        (ALLOWED.to("meta"), ValueError, "is on meta"),
        (torch.stack([ALLOWED, ALLOWED & False]), ValueError, r"none in row \[1\]"),
    ]:
        with pytest.raises(kind, match=message):
            call(x, allowed=mask)


def test_compiled_and_with_a_row_that_allows_nothing():
    criterion, x = make("legendretron", 7, CPU), torch.randn(2, 7)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(allowed):
        return criterion.prob(x, allowed=allowed), criterion.predict(x, allowed=allowed)

    p, best = both(torch.stack([ALLOWED, ALLOWED & False]))
    torch.testing.assert_close(p[0], criterion.prob(x, allowed=ALLOWED)[0])
    assert p[1].isnan().all() and best.tolist() == [p[0].argmax(), -1]


def head_case(criterion, shape=(2, 11)):
    tensors, _ = head_batch(criterion, shape, 7, CPU)
    allowed = torch.rand(*shape, 7) < 0.5
    allowed[..., 5] = True
    return tensors, allowed, torch.nn.functional.linear(*tensors.values()).movedim(-1, 1)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_linear_head(loss):
    criterion = make(loss, 7, CPU, torch.float64, softcap=5.0)
    head, (tensors, by_row, logits) = lf.LinearLoss(criterion, chunk_rows=9), head_case(criterion)
    for allowed in by_row, by_row[:, :1], ALLOWED:
        mask = allowed.expand(2, 11, 7).movedim(-1, 1)
        values, classes = head.topk(**tensors, k=7, allowed=allowed)
        truth = criterion.log_prob(logits, allowed=mask).movedim(1, -1)
        torch.testing.assert_close(values, truth.gather(-1, classes))
        torch.testing.assert_close(values, truth.sort(descending=True).values)
        best = head.predict(**tensors, allowed=allowed)
        assert torch.equal(best, criterion.predict(logits, allowed=mask))
    with pytest.raises(ValueError, match=r"broadcast.*\(2, 11, 7\)"):
        head.predict(**tensors, allowed=ALLOWED[1:])


@pytest.mark.parametrize("criterion", [lf.LegendreTronLoss(7).double(), lf.WestonWatkinsLoss()])
def test_the_linear_head_compiled_and_transformed(criterion):
    head, (tensors, allowed, _) = lf.LinearLoss(criterion), head_case(criterion, (4,))
    truth = head.topk(**tensors, k=3, allowed=allowed)
    assert torch.equal(truth.values.isfinite(), allowed.gather(1, truth.indices))
    allowed[0] = False
    compiled = torch.compile(head.topk, fullgraph=True, backend="aot_eager")
    mapped = torch.vmap(lambda f, a: head.topk(**tensors | {"features": f}, k=3, allowed=a))
    for values, classes in (
        compiled(**tensors, k=3, allowed=allowed),
        mapped(tensors["features"], allowed),
    ):
        torch.testing.assert_close(values[1:], truth.values[1:])
        assert torch.equal(classes[1:, 0], truth.indices[1:, 0]) and (classes[0] == -1).all()
