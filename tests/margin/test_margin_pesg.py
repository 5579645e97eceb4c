import copy
import io

import pytest
import torch
from support import evaluate

from legendretron_fast.margin import PESG, AUCMarginLoss

X = torch.tensor([0.9, 0.2, 0.4, -0.5, 0.1], dtype=torch.float64)
LABELS = torch.tensor([1, 1, 0, 0, 0])
AFTER_TWO_STEPS = [0.9491186944, 0.049496832, 0, 0.042879168]


def loss_at(a, b, alpha, **options):
    """A loss loaded from format version 1, which every later release must read."""
    values = torch.tensor([a, b, alpha], dtype=torch.float64)
    state = {"a": values[0], "b": values[1], "alpha": values[2], "_extra_state": torch.tensor([1])}
    criterion = AUCMarginLoss(dtype=torch.float64, **options)
    criterion.load_state_dict(state)
    return criterion


class Run:
    """The model s = w·x, from (w, a, b, alpha) = (1, 0, 0, 0)."""

    def __init__(self, params=lambda run: [run.w], margin=1.0, **options):
        self.w = torch.ones((), dtype=torch.float64, requires_grad=True)
        self.criterion = loss_at(0, 0, 0, margin=margin, positive_rate=0.4)
        self.optimizer = PESG(params(self), self.criterion, **{"gamma": 0.5, **options})

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.criterion(self.w * X, LABELS)
        loss.backward()
        return loss

    def steps(self, count):
        for _ in range(count):
            self.optimizer.step(self.closure)
        return [p.item() for p in (self.w, *self.criterion.parameters())]


@pytest.mark.parametrize("rate", [0.4, None])
def test_check_values(rate):
    assert loss_at(0.3, -0.1, 0.5, positive_rate=rate)(X, LABELS).item() == pytest.approx(0.1284)
    saddle = evaluate(loss_at(0.55, 0, 0.45, positive_rate=rate), X, LABELS)
    assert saddle["loss"].item() == pytest.approx(0.1116, abs=1e-15)
    assert [saddle[name].item() for name in ("a", "b", "alpha")] == pytest.approx([0, 0, 0])


def test_gradcheck_with_the_duals_gradient_reversed():
    criterion = loss_at(0.3, -0.1, 0.5, margin=0.7)

    def loss(scores, a, b, alpha):
        reversed_again = 2 * alpha.detach() - alpha
        state = {"a": a, "b": b, "alpha": reversed_again}
        return torch.func.functional_call(criterion, state, (scores, LABELS))

    assert torch.autograd.gradcheck(loss, (X.clone().requires_grad_(), *criterion.parameters()))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_an_ordinary_optimiser_reaches_the_saddle(kind):
    run = Run()
    run.optimizer = kind(
        [run.w, *run.criterion.parameters()], 0.8 if kind is torch.optim.SGD else 0.02
    )
    best = 0.55 / (0.1225 + 0.14 + 0.55**2)
    assert run.steps(400) == pytest.approx([best, 0.55 * best, 0, 1 - 0.55 * best], abs=1e-3)


def test_a_negative_dual_counts_as_zero_and_can_come_back():
    below, zero = (evaluate(loss_at(0.3, -0.1, alpha), X, LABELS) for alpha in (-0.5, 0))
    assert below.pop("alpha") < zero.pop("alpha") < 0
    torch.testing.assert_close(below, zero)


def test_an_optimiser_that_maximises_over_the_dual_is_refused():
    run = Run()
    a, b, alpha = run.criterion.parameters()
    groups = [{"params": [run.w, a, b]}, {"params": [alpha], "maximize": True}]
    run.optimizer = torch.optim.SGD(groups, 0.1)
    with pytest.raises(RuntimeError, match="maximize=True"):
        run.steps(1)


@pytest.mark.parametrize("rows, rate", [(slice(2), None), (slice(2, 5), None), (slice(0), 0.4)])
def test_one_class_at_the_batchs_own_rate_or_no_rows_give_zero(rows, rate):
    result = evaluate(loss_at(0.3, -0.1, 0.5, positive_rate=rate), X[rows], LABELS[rows])
    assert not any(value.any() for value in result.values())


def test_with_a_fixed_rate_single_examples_average_to_the_batch():
    criterion = loss_at(0.3, -0.1, 0.5, positive_rate=0.4)
    singles = [criterion(X[i, None], LABELS[i, None]) for i in range(5)]
    torch.testing.assert_close(sum(singles) / 5, criterion(X, LABELS))


def test_compiles_as_one_graph():
    criterion = loss_at(0.3, -0.1, 0.5)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    ours, eager = (list(evaluate(c, X, LABELS).values()) for c in (compiled, criterion))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize(
    "params",
    [
        lambda run: [run.w],
        lambda run: [run.w, *run.criterion.parameters()],
        lambda run: [{"params": [run.w]}, {"params": run.criterion.parameters()}],
        lambda run: [("w", run.w), ("loss.alpha", run.criterion.alpha)],
    ],
)
def test_two_steps_however_the_parameters_are_given(params):
    assert Run(params).steps(2) == pytest.approx(AFTER_TWO_STEPS, abs=1e-14)


def test_weight_decay_and_schedulers():
    decay = Run(weight_decay=0.25).steps(1)[0] - Run().steps(1)[0]
    assert decay == pytest.approx(-0.1 * 0.25)
    run = Run(lr=0.4)
    torch.optim.lr_scheduler.ConstantLR(run.optimizer, factor=0.25)
    assert run.steps(2) == pytest.approx(AFTER_TWO_STEPS, abs=1e-14)


def test_alpha_stops_at_zero():
    assert Run(margin=0.1).steps(3)[3] == 0


def test_a_stage_ends_with_its_own_average_as_the_reference():
    run = Run()
    for length in 3, 2:
        average = sum(run.steps(1)[0] for _ in range(length)) / length
        run.optimizer.next_stage()
        assert run.optimizer.state[run.w]["reference"].item() == pytest.approx(average, abs=1e-15)


def test_stages_reach_the_saddle():
    run = Run(lr=0.8, gamma=0.05)
    for _ in range(20):
        w, a, b, alpha = run.steps(25)
        run.optimizer.next_stage()
    best = 0.55 / (0.1225 + 0.14 + 0.55**2)  # the gap between the means, and the variances
    assert [w, a, b, alpha] == pytest.approx([best, 0.55 * best, 0, 1 - 0.55 * best], abs=1e-6)


def test_a_checkpoint_or_a_copy_resumes_mid_stage():
    run, resumed, file = Run(), Run(lr=9.0), io.BytesIO()
    run.steps(3)
    torch.save([run.w, run.criterion.state_dict(), run.optimizer.state_dict()], file)
    w, criterion, optimizer = torch.load(io.BytesIO(file.getvalue()))
    resumed.w.data.copy_(w)
    resumed.criterion.load_state_dict(criterion)
    resumed.optimizer.load_state_dict(optimizer)
    ends = []
    for each in copy.deepcopy(run), resumed, run:
        each.steps(2)
        each.optimizer.next_stage()
        ends.append(each.steps(2))
    assert ends[0] == ends[1] == ends[2]


def test_loads_format_version_1_and_refuses_a_newer_one():
    settings = {"lr": 0.1, "gamma": 0.5, "weight_decay": 0.0}
    groups = [{**settings, "dual": ids == [3], "params": ids} for ids in ([0], [1, 2], [3])]
    state = {0: {"step": 4, "reference": torch.tensor(3.0), "average": torch.tensor(2.0)}}
    run = Run(lr=9.0)
    with pytest.raises(RuntimeError, match="format version 2"):
        run.optimizer.load_state_dict({"state": state, "param_groups": groups, "version": 2})
    run.optimizer.load_state_dict({"state": state, "param_groups": groups, "version": 1})
    assert run.steps(1)[0] - Run().steps(1)[0] == pytest.approx(0.1 * 0.5 * (3 - 1))
    assert run.optimizer.state_dict()["version"] == 1


def test_bad_arguments_are_named():
    for name in "lr", "gamma", "weight_decay":
        with pytest.raises(ValueError, match=f"{name} must be finite and at least 0"):
            Run(**{name: -1.0})
    with pytest.raises(TypeError, match="criterion must be an AUCMarginLoss"):
        PESG([torch.zeros(1, requires_grad=True)], 0.1)
    with pytest.raises(ValueError, match="positive_rate"):
        AUCMarginLoss(positive_rate=1.0)
    with pytest.raises(ValueError, match="labels must be 0 or 1"):
        AUCMarginLoss()(X, LABELS + 1)
