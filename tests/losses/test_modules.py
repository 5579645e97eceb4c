"""The learned modules: their starts and their stored state."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import Backend, assert_close, batch, evaluate, make

import legendretron_fast as lf
from legendretron_fast._core.net_layout import unpack
from legendretron_fast.reference.net import blocks_of, sp

CPU = Backend("auto", "cpu")
LEARNED = ["legendretron", "softmax+", "net_canonical", "canonical"]


@pytest.mark.parametrize("classes", [2, 3, 26, 1000, 50_257])
@pytest.mark.parametrize("confidence", [0, 12])
def test_a_fresh_loss_is_within_one_percent_of_cross_entropy(classes, confidence):
    y = torch.randint(classes, (32,))
    x = 2 * torch.randn(32, classes) + confidence * F.one_hot(y, classes) - 80
    criterion = lf.LegendreTronLoss(classes)
    assert criterion(x, y).item() == pytest.approx(F.cross_entropy(x, y).item(), rel=0.01)
    assert evaluate(criterion, x, y)["rows"].abs().amax(-1).min() > 0


def test_a_constant_added_to_a_row_changes_nothing():
    criterion = make("legendretron", 12, CPU, torch.float64, learn_scale=True)
    x, y = batch(criterion, 5, 12, CPU, torch.float64)
    assert_close(
        evaluate(criterion, x + 9 * torch.randn(5, 1), y), evaluate(criterion, x, y), 1e-12
    )


def test_the_scale_is_learned_only_on_request():
    x, y = torch.randn(8, 5), torch.randint(5, (8,))
    for options, learned in [({}, False), ({"learn_scale": True}, True), ({"init": "paper"}, True)]:
        assert evaluate(lf.LegendreTronLoss(5, **options), x, y)["scalars"][:, 0].any() == learned
    criterion = lf.LegendreTronLoss(5)
    before = criterion(x, y)
    criterion.scalars.data[:, 0] = 0  # as weight decay would leave it
    assert criterion(x, y) == before


def test_the_paper_start_standardises_the_first_training_batch():
    criterion = lf.LegendreTronLoss(9, init="paper", dtype=torch.float64)
    x, y = batch(criterion, 50, 9, CPU, torch.float64)
    start = criterion.scalars.detach().clone()
    criterion.eval()(x, y)
    criterion.train().predict(x)
    with torch.no_grad():
        criterion(x, y)
    assert torch.equal(criterion.scalars, start)

    criterion(torch.cat([x, x * torch.nan]), torch.cat([y, y * 0 - 100]))
    units, _, raw = blocks_of(criterion.rows, criterion.scalars, 2, True)[0]
    hidden = sp(x @ units[0].T + raw.bias[0])
    linked = (hidden @ sp(raw.link_weight[0, 0]) + raw.link_bias[0]) / 2 + x @ units[1, 0]
    normed = (linked + raw.bias[1, 0] + raw.shift[0]) * raw.log_scale[0].exp()
    assert normed.mean().item() == pytest.approx(0, abs=1e-12)
    assert normed.std(correction=0).item() == pytest.approx(1, abs=1e-5)
    for block in criterion.scalars:
        assert unpack(block, 2, 4).log_scale.all() and unpack(block, 2, 4).out_log_scale

    reloaded = lf.LegendreTronLoss(9, init="paper", dtype=torch.float64)
    reloaded.load_state_dict(criterion.state_dict())
    done = criterion.scalars.detach().clone()
    for module in (criterion, reloaded, copy.deepcopy(criterion)):
        module(5 * x, y)
        assert torch.equal(module.scalars, done)


@pytest.mark.parametrize("copies", [1, 6])
def test_the_paper_start_on_rows_without_spread(copies):
    criterion = lf.LegendreTronLoss(9, init="paper")
    criterion(torch.randn(1, 9).expand(copies, 9), torch.zeros(copies, dtype=torch.long))
    for block in criterion.scalars:
        assert not unpack(block, 2, 4).log_scale.any() and not unpack(block, 2, 4).out_log_scale


def test_the_paper_start_waits_for_rows_that_count():
    criterion = lf.LegendreTronLoss(9, init="paper")
    x, y = torch.randn(8, 9), torch.randint(9, (8,))
    criterion(x[:0], y[:0])
    criterion(x, y * 0 - 100)
    criterion(x * torch.nan, y)
    with pytest.raises(RuntimeError, match="cannot start inside"):
        torch.func.grad(criterion)(x, y)
    criterion(x, y)
    assert unpack(criterion.scalars[0], 2, 4).log_scale.all()


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("loss", LEARNED)
def test_copies_and_state_dicts(loss):
    criterion = make(loss, 7, CPU, weight=torch.rand(7))
    x, y = batch(criterion, 5, 7, CPU)
    fresh = make(loss, 7, CPU, weight=torch.ones(7))
    fresh.load_state_dict(through_a_file(criterion.state_dict(), weights_only=True))
    whole = through_a_file(criterion, weights_only=False)
    for other in (fresh, whole, copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))):
        assert (
            other.rows is not criterion.rows
            if hasattr(other, "rows")
            else other.link is not criterion.link
        )
        assert_close(evaluate(other, x, y), evaluate(criterion, x, y), 0)


def test_stored_version_1():
    stored = torch.load(Path(__file__).parents[1] / "fixtures" / "losses_v1.pt", weights_only=True)
    assert len(stored) == 4
    for record in stored:
        criterion = getattr(lf, record["class"])(5, **record["options"])
        criterion.load_state_dict(record["state"])
        torch.testing.assert_close(criterion.log_prob(record["logits"]), record["log_prob"])
        found, old = criterion.state_dict()["_extra_state"], record["state"]["_extra_state"]
        assert torch.equal(found[1:], old[1:]) and not getattr(criterion, "plain_share", 0)


@pytest.mark.parametrize("name", ["noisy", "net", "net without a share"])
def test_stored_version_2(name):
    path = Path(__file__).parents[1] / "fixtures" / "state_v2.pt"
    record = torch.load(path, weights_only=False)[name]
    loaded = type(record["module"])(9).eval()
    loaded.load_state_dict(record["state_dict"])
    for criterion in loaded, record["module"]:
        torch.testing.assert_close(criterion(record["x"], record["y"]), record["loss"])
        torch.testing.assert_close(criterion.log_prob(record["x"]), record["log_prob"])
        torch.testing.assert_close(criterion.state_dict(), record["state_dict"], rtol=0, atol=0)
        if name == "noisy":
            assert criterion.noise_rate() == pytest.approx(record["noise_rate"], abs=1e-12)


def test_a_state_of_another_loss_or_version_is_refused_whole():
    state = lf.LegendreTronLoss(6, squash="softmax+").state_dict()
    criterion = lf.LegendreTronLoss(5)  # parameters of the same shapes
    before = criterion.rows.detach().clone()
    with pytest.raises(RuntimeError, match=r"'num_classes': 6.*'num_classes': 5"):
        criterion.load_state_dict(state)
    state["_extra_state"][0] = 3
    with pytest.raises(RuntimeError, match="format version 3"):
        criterion.load_state_dict(state)
    assert torch.equal(criterion.rows, before)


def test_cross_entropy_shares_torchs_state_and_arguments():
    theirs, ours = torch.nn.CrossEntropyLoss(torch.rand(4)), lf.CrossEntropyLoss(torch.ones(4))
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == ["weight"] and torch.equal(ours.weight, theirs.weight)
    with pytest.warns(UserWarning, match="size_average"):
        assert lf.CrossEntropyLoss(None, False).reduction == "sum"


@pytest.mark.parametrize("build", [lf.LegendreTronLoss, lf.CanonicalLinkLoss])
def test_meta_construction_and_to(build):
    with torch.device("meta"):
        criterion = build(6)
        assert criterion(torch.empty(3, 6), torch.empty(3, dtype=torch.long)).is_meta
    criterion.to_empty(device="cpu")
    torch.manual_seed(1)
    criterion.reset_parameters()
    torch.manual_seed(1)
    x, y = torch.ones(3, 6).cumsum(1), torch.arange(3)
    expected = build(6)(x, y)
    assert criterion(x, y) == expected
    for dtype, kept in (torch.bfloat16, torch.float32), (torch.float64, torch.float64):
        results = evaluate(criterion.to(dtype), x.to(dtype), y)
        assert results["loss"].dtype is results["input"].dtype is dtype
        assert {results[name].dtype for name, _ in criterion.named_parameters()} == {kept}
        assert results["loss"].item() == pytest.approx(expected.item(), rel=0.01)


SCORES, LABELS = torch.linspace(0, 1, 12).view(2, 6), torch.tensor([0, 1])


@pytest.mark.parametrize("name", ["monotone_net", "legendretron_loss"])
def test_the_functional_forms_have_the_modules_defaults(name):
    criterion, function = make("legendretron", 6, CPU), getattr(lf.functional, name)
    given = (SCORES,) if name == "monotone_net" else (SCORES, LABELS)
    expected = criterion.net(*given) if name == "monotone_net" else criterion(*given)
    arguments = *given, criterion.rows, criterion.scalars
    assert torch.equal(function(*arguments), expected)
    assert not torch.allclose(function(*arguments, learn_scale=True), expected)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), expected)


def test_the_canonical_links_clean_prob_is_its_fast_term():
    criterion, x = lf.CanonicalLinkLoss(5, softcap=4.0), 3 * torch.randn(6, 5, 2)
    p, allowed = criterion.clean_prob(x), torch.tensor([True, False, True, True, False])[:, None]
    torch.testing.assert_close(p, (4 * torch.tanh(x / 4)).softmax(1))
    fast = p * (1 - criterion.floor_share(x))[:, None]
    torch.testing.assert_close(criterion.link_curve(fast.log()), criterion.prob(x))
    torch.testing.assert_close(
        criterion.clean_prob(x, allowed=allowed), p * allowed / (p * allowed).sum(1, keepdim=True)
    )
    with pytest.raises(ValueError, match="num_classes is 5"):
        criterion.clean_prob(x[:, :4])


@pytest.mark.parametrize("build", [lf.EntmaxLoss, lf.SparsemaxLoss])
def test_a_sparse_loss_refuses_a_z_loss_that_is_set_later(build):
    criterion = build()
    criterion.z_loss = 0.1
    with pytest.raises(ValueError, match="z_loss has no meaning"):
        criterion(SCORES, LABELS)
