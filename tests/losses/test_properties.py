"""Generated cases against torch and the reference, and the mathematics that the docs claim."""

import entmax
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_accurate,
    assert_close,
    batch,
    error,
    evaluate,
    make,
    scramble,
)
from torch.autograd.functional import hessian, jacobian

import legendretron_fast as lf

pytestmark = pytest.mark.slow


def generated(backend, examples):
    share = 25 if backend.arch else 5 if backend.interpreted else 1  # each example compiles anew
    return settings(
        max_examples=examples // share,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def calls(draw, device, plus=False):
    """Logits, a target and `nn.CrossEntropyLoss`'s options, in every combination."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    classes = draw(st.sampled_from([2, 3, 15, 16, 17, 64, 257, 600]))
    shape = draw(st.sampled_from([(), (1,), (7,), (33,), (2, 3), (3, 1, 2)]))
    dtype, dim = draw(st.sampled_from(DTYPES)), min(1, len(shape))

    def tensor(width):
        sizes = [*shape[:dim], width, *shape[dim:]]
        order = draw(st.permutations(range(len(sizes))))
        step = draw(st.sampled_from([1, 1, 2]))
        memory = torch.randn([sizes[i] * step for i in order]).mul(3).to(device, dtype)
        view = memory[(slice(None, None, step),) * len(sizes)]
        return view.permute([order.index(i) for i in range(len(sizes))])

    x = tensor(classes - plus)
    options = {
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.0, 0.2, 1.0])),
    }
    if draw(st.booleans()):
        options["weight"] = (torch.rand(classes) + 0.5).to(x)
    if draw(st.booleans()):
        return x, tensor(classes).softmax(dim), classes, options
    options["ignore_index"] = draw(st.sampled_from([-100, 1, 10**6]))
    y = torch.randint(classes, shape, device=device)
    y = torch.where(torch.rand(shape, device=device) < 0.2, options["ignore_index"], y)
    if not options["label_smoothing"] and draw(st.booleans()):
        masked = torch.rand(x.shape, device=device) < 0.2
        x.masked_fill_(
            masked.scatter(dim, y.clamp(0, x.shape[dim] - 1).unsqueeze(dim), 0), -torch.inf
        )
    return x, y, classes, options


def test_cross_entropy_is_torchs(backend):
    @generated(backend, 200)
    @given(calls(backend.device))
    def check(call):
        x, y, _, options = call
        ours, theirs = (
            lf.CrossEntropyLoss(**options, backend=backend.name),
            torch.nn.CrossEntropyLoss(**options),
        )
        upstream = torch.randn_like(theirs(x, y))
        values, plain = evaluate(ours, x, y, upstream), evaluate(theirs, x, y, upstream)
        wide = y.double() if y.is_floating_point() else y
        truth = evaluate(theirs.double(), x.double(), wide, upstream)
        for name, value in values.items():
            assert (value.dtype, value.shape) == (plain[name].dtype, plain[name].shape)
            # A confident row's results are small differences of numbers near 1.
            scale = truth[name].nan_to_num().norm().clamp_min(1e-30)
            rounding = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
            floor = (
                8 * rounding * (1 + upstream.double().norm() / scale) + torch.finfo(x.dtype).eps / 2
            )
            assert error(value, truth[name]) <= max(3 * error(plain[name], truth[name]), floor), (
                name
            )

    check()


@pytest.mark.parametrize("squash", ["softmax", "softmax+", "canonical"])
def test_legendretron_is_its_reference(squash, fused):
    extras = st.fixed_dictionaries(
        {
            "blocks": st.integers(1, 3),
            "width": st.sampled_from([2, 4]),
            "depth": st.integers(1, 3),
            "learn_scale": st.booleans(),
            "z_loss": st.sampled_from([0.0, 0.01]),
            "softcap": st.sampled_from([None, 6.0]),
        }
    )

    @generated(fused, 50)
    @given(calls(fused.device, plus=squash == "softmax+"), extras)
    def check(call, more):
        x, y, classes, options = call
        criterion = lf.LegendreTronLoss(
            classes, squash=squash, backend=fused.name, **options, **more
        )
        criterion = scramble(criterion.to(x.device, torch.float64))
        # The other dtypes share this code but for their loads and stores; see test_losses.py.
        assert_accurate(criterion, x.double(), y.double() if y.is_floating_point() else y)

    check()


def doubles(values, backend):
    return torch.tensor(values, dtype=torch.float64, device=backend.device)


def test_canonical_check_values(backend):
    w, s = doubles([0.01, 0.1, 1], backend), doubles([0.1, 0.5, 2], backend)
    z, y = doubles([1, -0.5, 0.25, -3], backend), torch.tensor(2, device=backend.device)
    p = lf.functional.canonical_log_prob(z, w, s, backend=backend.name).exp()
    expected = [0.698024454663, 0.079853152789, 0.203474442985, 0.018647949563]
    assert p.tolist() == pytest.approx(expected, abs=1e-11)

    def loss(**options):
        return lf.functional.canonical_link_loss(z, y, w, s, backend=backend.name, **options).item()

    assert loss() == pytest.approx(1.592214869285, abs=1e-11)
    assert loss(objective="fenchel_young") == pytest.approx(1.331572216706, abs=1e-11)
    assert (loss(z_loss=1.0) - loss()) ** 0.5 == pytest.approx(1.255199632169, abs=1e-11)  # τ


@pytest.mark.parametrize("seed", range(4))
def test_the_canonical_link_is_the_gradient_of_a_convex_function(seed, backend):
    torch.manual_seed(seed)
    w, s = (2 * torch.randn(2, seed + 2, dtype=torch.float64, device=backend.device)).exp()
    z = 2 * torch.randn(5).to(w)

    def prob(z, w=w, s=s):
        return lf.functional.canonical_log_prob(z, w, s, backend=backend.name).exp()

    assert prob(z).sum().item() == pytest.approx(1, abs=1e-12)
    assert torch.equal(prob(z).argsort(), z.argsort())
    matrix = jacobian(prob, z)
    torch.testing.assert_close(matrix, matrix.T, rtol=0, atol=1e-12)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    torch.testing.assert_close(prob(z, w[:1], torch.ones_like(s[:1])), z.softmax(0))


def test_gradients_of_free_pairs(fused):
    pairs = doubles([[0.01, 0.1, 1], [0.1, 0.5, 2]], fused)
    x, y = batch(None, 3, 5, fused, torch.float64)

    def loss(x, w, s):
        return lf.functional.canonical_link_loss(x, y, w, s, backend=fused.name)

    leaves = [t.clone().requires_grad_() for t in (x, *pairs)]
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=fused.slow)


def test_under_fenchel_young_the_link_learns_from_the_likelihood(backend):
    criterion = make("canonical", 9, backend, torch.float64)
    x, y = batch(criterion, 5, 9, backend, torch.float64)
    likelihood = evaluate(criterion, x, y)["link"]
    criterion.objective = "fenchel_young"
    torch.testing.assert_close(evaluate(criterion, x, y)["link"], likelihood)


@pytest.mark.parametrize("classes", [2, 1000, 262_144])
def test_the_canonical_start_leaves_most_probability_to_softmax(classes):
    criterion = lf.CanonicalLinkLoss(classes)
    x = torch.randn(2, classes)
    share = criterion.floor_share(x)
    assert ((share > 0.05) & (share < 0.75)).all()
    w, s = criterion.link_terms()
    assert (w[-1], s[-1]) == (1, 1)
    # The curve is the map from z − τ to p, and the floor is all of it but the last term.
    p, t = criterion.prob(x[0]).double(), torch.linspace(-30, 1, 200_000, dtype=torch.float64)
    tau = x[0, 0] - t[torch.searchsorted(criterion.link_curve(t), p[0])]
    assert error(criterion.link_curve(x[0] - tau), p) < 1e-3
    assert 1 - (x[0] - tau).exp().sum().item() == pytest.approx(share[0].item(), abs=1e-3)


@pytest.mark.parametrize(
    "loss", ["cross_entropy", "canonical_fy", "entmax", "entmax1.25", "sparsemax"]
)
def test_fenchel_young_losses(loss, backend):
    criterion = make(loss, 12, backend, torch.float64, reduction="none")
    x, y = batch(criterion, 64, 12, backend, torch.float64)
    other = x.flip(0)
    results = evaluate(criterion, x, y)
    assert results["loss"].min() >= -1e-14
    torch.testing.assert_close(results["input"], criterion.prob(x) - torch.eye(12).to(x)[y])
    chord = (results["loss"] + criterion(other, y)) / 2
    assert (criterion((x + other) / 2, y) <= chord + 1e-13).all()


def test_softmax_plus_after_a_convex_gradient_need_not_be_monotone():
    stretch = torch.tensor([1.0, 100.0], dtype=torch.float64)
    matrix = jacobian(lambda x: lf.reference.softmax_plus(stretch * x)[:2], 0 * stretch)
    torch.testing.assert_close(9 * matrix, stretch.new_tensor([[2, -100], [-1, 200]]))
    assert torch.linalg.eigvalsh((matrix + matrix.T) / 2)[0].item() == pytest.approx(
        -1.126, abs=1e-3
    )


@pytest.mark.parametrize("scale", [0.01, 3.0], ids=["flat", "peaked"])
@pytest.mark.parametrize("alpha", [1.1, 1.3, 1.5, 1.8, 2.0])
def test_agreement_with_the_entmax_package(alpha, scale, backend):
    x, y = batch(None, 6, 300, backend, torch.float64, scale)
    exact = {1.5: entmax.Entmax15Loss, 2.0: entmax.SparsemaxLoss}.get(alpha)
    theirs = exact() if exact else entmax.EntmaxBisectLoss(alpha, n_iter=60)
    ours = lf.EntmaxLoss(alpha, backend=backend.name)
    assert_close(evaluate(ours, x, y), evaluate(theirs, x, y), 1e-10)
    x.requires_grad_()
    maps = ours.prob(x), entmax.entmax_bisect(x, alpha, n_iter=60)
    upstream = torch.randn_like(x)
    grads = [torch.autograd.grad(p, x, upstream)[0] for p in maps]
    assert max(error(*maps), error(*grads)) < 1e-9


def test_entmax_is_zero_at_its_own_prediction(backend):
    x, _ = batch(None, 4, 20, backend, torch.float64, 1.0)
    criterion = lf.EntmaxLoss(1.5, backend=backend.name)
    assert criterion(x, criterion.prob(x)).abs() < 1e-14


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "weight": torch.arange(1.0, 8)}])
def test_a_users_own_fenchel_young_loss(options):
    ours = lf.reference.FenchelYoungLoss(
        lambda z: entmax.sparsemax(z, -1), lambda p: (1 - p.square().sum(-1)) / 2, **options
    ).double()
    fused = lf.SparsemaxLoss(**options).double()
    x, y = torch.randn(5, 7, 2, dtype=torch.float64), torch.randint(7, (5, 2))
    y[0] = -100
    assert_close(evaluate(ours, x, y), evaluate(fused, x, y), 1e-12)
    torch.testing.assert_close(ours.prob(x), fused.prob(x))
    assert torch.equal(ours.predict(x), fused.predict(x))
    torch.testing.assert_close(hessian(lambda x: ours(x, y), x), hessian(lambda x: fused(x, y), x))
