"""State that is averaged, cast, refused, parametrized, or missing from a checkpoint."""

import copy

import pytest
import torch
from support import scramble
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import legendretron_fast as lf

BUILDERS = {
    "net": lambda classes=9: lf.LegendreTronLoss(classes, squash="canonical"),
    "canonical": lambda classes=9: lf.CanonicalLinkLoss(classes),
    "auc": lambda classes=None: lf.AUCMarginLoss(),
    "comparison": lambda classes=None: lf.ComparisonLoss(),
}
EDITS = {
    "mean": lambda v: sum(v / 10 for _ in range(10)),
    "mean of many": lambda v: sum(v / 97 for _ in range(97)),
    "ema": lambda v: 0.999 * v + 0.001 * v,
    "half": lambda v: v.half(),
    "bfloat16": lambda v: v.bfloat16(),
    "there and back": lambda v: v.bfloat16().float(),
    "mean in half": lambda v: sum(v.half() / 3 for _ in range(3)),
}
X, Y = 3 * torch.arange(270.0).sin().view(30, 9), torch.arange(30) % 9


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def assert_holds(module, state):
    torch.testing.assert_close(dict(module.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("classes", [9, 50_257, 70_001])  # the last overflows float16
@pytest.mark.parametrize("name", BUILDERS)
def test_an_averaged_or_cast_state_loads(name, classes, edit):
    original = scramble(BUILDERS[name](classes)).state_dict()
    state = {key: EDITS[edit](value) for key, value in original.items()}
    criterion = BUILDERS[name](classes)
    criterion.load_state_dict(state)
    expected = {key: value.float() for key, value in state.items()}
    assert_holds(criterion, expected | {"_extra_state": original["_extra_state"]})


@pytest.mark.parametrize("edit", EDITS)
def test_other_settings_are_still_told_apart(edit):
    for own, other in [
        (lf.CanonicalLinkLoss(26), lf.CanonicalLinkLoss(27)),
        (lf.LegendreTronLoss(9), lf.LegendreTronLoss(9, learn_scale=True)),
    ]:
        with pytest.raises(RuntimeError, match="is of a loss with"):
            own.load_state_dict({k: EDITS[edit](v) for k, v in other.state_dict().items()})


def started_and_its_unstarted_copy():
    criterion = lf.LegendreTronLoss(9, init="paper")
    unstarted = copy.deepcopy(criterion)
    criterion(X, Y)
    return criterion, unstarted


CALLS = {
    "eager": lambda loss: loss(5 * X, Y),
    "compiled": lambda loss: torch.compile(loss, fullgraph=True, backend="aot_eager")(5 * X, Y),
    "head": lambda loss: lf.LinearLoss(loss)(X, 5 * torch.eye(9), Y),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("ema", [False, True])
def test_an_averaged_copy_does_not_start_again(ema, call):
    criterion, unstarted = started_and_its_unstarted_copy()
    averaged = AveragedModel(unstarted, multi_avg_fn=get_ema_multi_avg_fn() if ema else None)
    for source in unstarted, criterion:
        averaged.update_parameters(source)
    before = averaged.module.scalars.detach().clone()
    reloaded = copy.deepcopy(unstarted)
    reloaded.load_state_dict(averaged.module.state_dict())
    for loss in averaged.module, reloaded:
        CALLS[call](loss)
        assert torch.equal(loss.scalars, before) and not loss.state_dict()["_extra_state"][-1]
    start = unstarted.scalars.detach().clone()
    CALLS[call](unstarted)
    assert not torch.equal(unstarted.scalars, start)


def test_a_mean_of_a_pending_and_a_started_checkpoint_is_started():
    criterion, unstarted = started_and_its_unstarted_copy()
    first, second = snapshot(unstarted), snapshot(criterion)
    mean = {key: 0.9 * first[key] + 0.1 * second[key] for key in first}
    criterion.load_state_dict(mean)
    criterion(5 * X, Y)
    assert torch.equal(criterion.scalars, mean["scalars"])


def test_an_average_of_the_floating_point_entries_alone_is_started():
    criterion, unstarted = started_and_its_unstarted_copy()
    shadow = snapshot(unstarted)
    for key, value in criterion.state_dict().items():
        if value.is_floating_point():
            shadow[key].lerp_(value, 0.01)
    criterion.load_state_dict(shadow)
    criterion(5 * X, Y)
    assert torch.equal(criterion.scalars, shadow["scalars"])


def last_parameter(state):
    return [key for key in state if key != "_extra_state"][-1]


DAMAGE = {
    "shape": lambda s: s | {last_parameter(s): torch.zeros(2, 7)},
    "no tensor": lambda s: s | {last_parameter(s): 0.5},
    "missing": lambda s: {k: v for k, v in s.items() if k != "_extra_state"},
    "unexpected": lambda s: s | {"other": torch.zeros(1)},
    "version": lambda s: s | {"_extra_state": 2 * s["_extra_state"]},
    "another kind": lambda s: s | {"_extra_state": torch.tensor([1, 9])},
    "no vector": lambda s: s | {"_extra_state": {"version": 1}},
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_refused_state_changes_nothing(name, damage, assign):
    criterion = BUILDERS[name]()
    before, parameters = snapshot(criterion), list(criterion.parameters())
    state = DAMAGE[damage](dict(scramble(BUILDERS[name]()).state_dict()))
    with pytest.raises(RuntimeError):
        criterion.load_state_dict(state, assign=assign)
    if damage not in ("missing", "unexpected"):  # a parent reports those, once all has loaded
        with pytest.raises(RuntimeError):
            nn.Sequential(criterion).load_state_dict({f"0.{k}": v for k, v in state.items()})
    assert_holds(criterion, before)
    assert all(a is b for a, b in zip(parameters, criterion.parameters(), strict=True))


def test_other_refusals_change_nothing():
    def gev(value, size):
        return lf.GEVLoss(0.0, weight=torch.full((3,), value), pos_weight=torch.ones(size))

    started, pending = started_and_its_unstarted_copy()
    for own, state, message in [
        (
            BUILDERS["net"](),
            lf.LegendreTronLoss(9, squash="canonical", terms=4).state_dict(),
            r"link.*\(2, 3\).*\(2, 2\)",
        ),
        (gev(1.0, 3), gev(2.0, 4).state_dict(), "pos_weight"),
        (lf.LinearLoss(pending), {"loss.scalars": started.scalars}, "Missing key"),
        (pending, started.state_dict() | {"weight": torch.ones(9)}, "Unexpected key"),
    ]:
        before = snapshot(own)
        with pytest.raises(RuntimeError, match=message):
            own.load_state_dict(state)
        assert_holds(own, before)


def test_pesg_refuses_another_optimisers_state():
    criterion = lf.AUCMarginLoss()
    optimiser = lf.margin.PESG([nn.Parameter(torch.ones(2))], criterion)
    other = torch.optim.SGD([{"params": g["params"]} for g in optimiser.param_groups], 7.0)
    before = optimiser.state_dict()
    with pytest.raises(ValueError, match="not of a PESG"):
        optimiser.load_state_dict(other.state_dict())
    assert optimiser.state_dict() == before


class Doubled(nn.Module):
    def forward(self, value):
        return 2 * value

    def right_inverse(self, value):
        return value / 2


@pytest.mark.parametrize("step", [Doubled, lambda: nn.Hardtanh(-8, 8)])
@pytest.mark.parametrize("name", ["net", "canonical", "comparison"])
def test_parametrized_losses_move_load_copy_and_reset(name, step):
    criterion = BUILDERS[name]()
    names = [name for name, _ in criterion.named_parameters()]
    for each in names:
        register_parametrization(criterion, each, step())
    criterion = copy.deepcopy(scramble(criterion)).to("cpu", torch.float64).float()
    criterion.load_state_dict(criterion.state_dict())
    torch.manual_seed(1)
    criterion.reset_parameters()
    torch.manual_seed(1)
    fresh = BUILDERS[name]()
    assert all(torch.equal(getattr(criterion, each), getattr(fresh, each)) for each in names)


@pytest.mark.parametrize("call", ["eager", "head"])
def test_the_paper_start_reaches_parametrized_scalars(call):
    plain = lf.LegendreTronLoss(9, init="paper")
    wrapped = register_parametrization(copy.deepcopy(plain), "scalars", Doubled())
    assert CALLS[call](wrapped) == CALLS[call](plain)
    assert torch.equal(wrapped.scalars, plain.scalars)


@pytest.fixture
def model_with(poisoned_outputs):
    """The class of a transformers model whose `criterion` comes from a given builder."""
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "tiny"

    def model_with(build):
        class Model(transformers.PreTrainedModel):
            config_class = Config

            def __init__(self, config=None):
                super().__init__(config or Config())
                self.head, self.criterion = nn.Linear(4, 9), build()
                self.post_init()

        return Model

    return model_with


@pytest.mark.parametrize("name", BUILDERS)
def test_from_pretrained_starts_a_missing_loss_and_keeps_a_saved_one(name, model_with, tmp_path):
    model_with(nn.Identity)().save_pretrained(tmp_path / "without")
    model = model_with(BUILDERS[name]).from_pretrained(tmp_path / "without")
    fresh = BUILDERS[name]()
    if name == "net":  # whose start is random
        assert model.criterion(X, Y).item() == pytest.approx(fresh(X, Y).item(), rel=0.01)
    else:
        assert_holds(model.criterion, fresh.state_dict())

    trained = snapshot(scramble(model.criterion))
    model.save_pretrained(tmp_path / "with")
    loaded = type(model).from_pretrained(tmp_path / "with").criterion
    assert_holds(loaded, trained)
    assert_holds(model_with(lambda: loaded)().criterion, trained)


def test_from_pretrained_with_other_settings(model_with, tmp_path):
    def load(build, **options):
        return model_with(build).from_pretrained(tmp_path, **options).criterion

    saved = model_with(lambda: scramble(lf.LegendreTronLoss(9)))()
    saved.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="'learn_scale': 0"):
        load(lambda: lf.LegendreTronLoss(9, learn_scale=True))
    weight = torch.rand(12)
    wider = load(lambda: lf.LegendreTronLoss(12, weight=weight), ignore_mismatched_sizes=True)
    assert torch.equal(wider.weight, weight)
    assert wider.rows.isfinite().all() and torch.equal(wider.scalars, saved.criterion.scalars)


WEIGHTED = {
    "cross-entropy": lambda weight: lf.CrossEntropyLoss(weight),
    "hinge": lambda weight: lf.WestonWatkinsLoss(weight=weight),
    "link": lambda weight: lf.CanonicalLinkLoss(9, weight=weight),
    "noisy": lambda weight: lf.NoisyLabelLoss(9, weight=weight),
    "gev": lambda weight: lf.GEVLoss(0.0, pos_weight=weight),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_from_pretrained_keeps_class_weights_or_says_that_it_cannot(name, model_with, tmp_path):
    def load(weight, folder):
        model = model_with(lambda: WEIGHTED[name](weight())).from_pretrained(tmp_path / folder)
        return model.criterion

    key, target = ("pos_weight", X.sigmoid()) if name == "gev" else ("weight", Y)
    weight = torch.arange(1.0, 10)
    expected = WEIGHTED[name](weight)(X, target)
    model_with(nn.Identity)().save_pretrained(tmp_path / "without")
    model_with(lambda: WEIGHTED[name](weight))().save_pretrained(tmp_path / "with")
    assert load(lambda: weight, "without")(X, target) == expected
    assert load(lambda: torch.arange(1.0, 10, device="cpu"), "without")(X, target) == expected
    assert load(lambda: torch.ones(9), "with")(X, target) == expected
    assert load(lambda: torch.ones(9, device="cpu"), "with")(X, target) == expected

    lost = copy.deepcopy(load(lambda: torch.arange(1.0, 10), "without"))
    with pytest.raises(RuntimeError, match=rf"no '{key}' .* device='cpu'"):
        lost(X, target)
    setattr(lost, key, weight)
    assert lost(X, target) == expected and not lost._forward_pre_hooks


def test_from_pretrained_with_a_noise_table(model_with, tmp_path):
    model_with(nn.Identity)().save_pretrained(tmp_path / "without")
    model = model_with(lambda: lf.NoisyLabelLoss(9)).from_pretrained(tmp_path / "without")
    assert_holds(model.criterion, lf.NoisyLabelLoss(9).state_dict())
    model.criterion.train()(X.clone().requires_grad_(), Y).backward()
    model.save_pretrained(tmp_path / "with")
    loaded = type(model).from_pretrained(tmp_path / "with", dtype=torch.bfloat16).criterion
    assert_holds(loaded, model.criterion.state_dict())
    assert loaded.counts.any() and loaded.totals.any()
