"""Logits whose classes are in another dimension than 1."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import legendretron_fast as lf
from legendretron_fast.modules.base import MulticlassLoss

C = 6
BUILDERS = {
    "cross-entropy": lf.CrossEntropyLoss,
    "entmax": lf.EntmaxLoss,
    "sparsemax": lf.SparsemaxLoss,
    "canonical": functools.partial(lf.CanonicalLinkLoss, C),
    "net": functools.partial(lf.LegendreTronLoss, C, init="paper"),
    "both": functools.partial(lf.LegendreTronLoss, C, squash="canonical"),
    "softmax+": functools.partial(lf.LegendreTronLoss, C + 1, squash="softmax+"),
    "noisy": functools.partial(lf.NoisyLabelLoss, C),
    "weston-watkins": lf.WestonWatkinsLoss,
    "crammer-singer": lf.CrammerSingerLoss,
    "lee-lin-wahba": lf.LeeLinWahbaLoss,
}


def built(name, **options):
    torch.manual_seed(1)
    return BUILDERS[name](**options)


def test_every_multiclass_loss_is_here():
    kinds = {k for k in vars(lf).values() if isinstance(k, type) and issubclass(k, MulticlassLoss)}
    assert kinds == {type(built(name)) for name in BUILDERS}


# Every size is C, so that only the values can tell a wrong dimension.
@pytest.mark.parametrize(("dims", "dim"), [(3, -1), (3, 0), (4, 2), (2, 0), (2, -1)])
@pytest.mark.parametrize("name", BUILDERS)
def test_it_equals_moving_the_classes_by_hand(name, dims, dim):
    named, usual = (built(name, reduction="none", class_dim=d) for d in (dim, 1))
    x, y = torch.randn([C] * dims, requires_grad=True), torch.randint(C, [C] * (dims - 1))
    found, expected = named(x, y), usual(x.movedim(dim, 1), y)
    upstream = torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found, [x, *named.parameters()], upstream),
        torch.autograd.grad(expected, [x, *usual.parameters()], upstream),
    )
    allowed = torch.rand(list(x.movedim(dim, 1).shape)) < 0.6
    allowed[:, 0] = True
    if name == "softmax+":
        allowed = torch.cat([allowed, allowed[:, :1]], 1)
    for method in "predict", "prob", "log_prob", "net", "floor_share":
        if not hasattr(usual, method) or (method == "floor_share" and usual.link is None):
            continue
        masks = [None, allowed] if method in ("predict", "prob", "log_prob") else [None]
        for mask in masks:
            own = {} if mask is None else {"allowed": mask.movedim(1, dim)}
            moved = {} if mask is None else {"allowed": mask}
            expected = getattr(usual, method)(x.movedim(dim, 1), **moved)
            expected = expected.movedim(1, dim) if expected.dim() == dims else expected
            assert_close(getattr(named, method)(x, **own), expected)


def test_probability_targets_and_one_row():
    x, p = torch.randn(2, 3, C), torch.rand(2, 3, C).softmax(-1)
    loss, plain = lf.CrossEntropyLoss(class_dim=np.int64(2)), torch.nn.CrossEntropyLoss()
    assert_close(loss(x, p), plain(x.flatten(0, 1), p.flatten(0, 1)))
    assert_close(loss(x[0, 0], p[0, 0]), plain(x[0, 0], p[0, 0]))
    assert repr(loss) == "CrossEntropyLoss(class_dim=2)"


def test_the_functional_forms():
    x, y, net = torch.randn(C, C, C), torch.randint(C, (C, C)), built("both")
    F, margin = lf.functional, lf.margin
    forms = [F.cross_entropy, F.entmax_loss, F.sparsemax_loss]
    forms += [margin.weston_watkins_loss, margin.crammer_singer_loss, margin.lee_lin_wahba_loss]
    calls = [(form, (), {}) for form in forms]
    calls += [(F.canonical_link_loss, net.link_terms(), {})]
    calls += [(F.legendretron_loss, (net.rows, net.scalars), {"learn_scale": False})]
    for form, args, options in calls:
        assert_close(form(x, y, *args, class_dim=-1, **options), form(x.mT, y, *args, **options))


@pytest.mark.parametrize("name", ["cross-entropy", "both"])
def test_the_logits_are_not_copied(name):
    x, y = torch.randn(4, 50, C, requires_grad=True), torch.randint(C, (4, 50))

    def copies(loss, logits):
        with torch.profiler.profile(record_shapes=True) as profile:
            loss(logits, y).backward()
        shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::copy_"]
        return sum(np.prod(shape) == x.numel() for shape in shapes)

    assert copies(built(name, class_dim=-1), x) == 0
    assert x.grad.is_contiguous()
    assert copies(built(name), x.detach().mT.contiguous().requires_grad_()) > 0


def test_it_compiles():
    loss, x, y = built("both", class_dim=-1), torch.randn(2, 3, C), torch.randint(C, (2, 3))
    assert_close(torch.compile(loss, backend="eager", fullgraph=True)(x, y), loss(x, y))


def test_a_bad_dimension_is_refused():
    x, y = torch.randn(3, C), torch.zeros(3, dtype=torch.int64)
    for bad in 1.0, True, None:
        with pytest.raises(TypeError, match="class_dim must be an integer"):
            lf.CrossEntropyLoss(class_dim=bad)
        with pytest.raises(TypeError, match="class_dim must be an integer"):
            lf.functional.cross_entropy(x, y, class_dim=bad)
    with pytest.raises(ValueError, match=r"from -2 to 1 for input of shape \(3, 6\), got 2"):
        lf.CrossEntropyLoss(class_dim=2)(x, y)
    with pytest.raises(ValueError, match="3 classes along dimension 0"):
        built("canonical", class_dim=0)(x, y)
