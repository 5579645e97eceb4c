"""When the table learns, what it learns, what it reports, and how it is stored."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support import emulation, evaluate
from support.head import Watch
from support.noisy import assert_alike, noisy_batch, same, state, taught

import legendretron_fast as lf
from legendretron_fast._ops.extension import native
from legendretron_fast.reference.noise_table import SLOTS, STRAY, UNIT

FIXTURE = Path(__file__).parents[1] / "fixtures" / "noisy_v1.pt"


def fresh(classes, backend, **options):
    return lf.NoisyLabelLoss(classes, backend=backend.name, device=backend.device, **options)


def test_one_row_by_hand(backend):
    criterion = fresh(3, backend)
    p = torch.tensor([[0.2, 0.7, 0.1]], dtype=torch.float64, device=backend.device)
    criterion(p.log(), p.new_zeros(1).long())
    q = (p**4 / (p**4).sum())[0].tolist()
    floor, kept = 0.5 / 3, 1200 / 1201
    own, stray = (0.49 * part / (0.5 * q[0] + floor) for part in (0.5 * q[0], floor))
    found = (criterion.counts[0, [0, 1, STRAY]].double() / UNIT / kept).tolist()
    assert found == pytest.approx([own, stray * q[1], stray * (1 - q[1])], abs=1e-6)
    assert criterion.rivals[0, 0] == 1 and criterion.counts.count_nonzero() == 3


@pytest.mark.parametrize(
    ("classes", "dtype"), [(40, torch.float64), (5, torch.float32), (4200, torch.bfloat16)]
)
@pytest.mark.chosen(90, classes=5)
@pytest.mark.sweep("classes")
def test_the_kernels_learn_as_the_reference(fused, classes, dtype):
    ours, reference = taught(classes, fused).train(), taught(classes).train()
    reference.backend = "reference"
    for step in range(20 if classes == 40 and not fused.is_gpu else 2):
        x, y = noisy_batch(70 if classes < 100 else 6, classes, 10 + step, dtype)
        y[::3], y[1] = 0, -100  # many claims on one label, which fill its slots and then evict
        ours(x.to(fused.device), y.to(fused.device)), reference(x, y)
        assert_alike(ours, reference)
    assert step < 19 or reference.counts[0, :SLOTS].all()


def test_every_instruction_set_and_thread_count():
    x, y = noisy_batch(300, 40, 10)
    reference = taught(40).train()
    reference.backend, threads = "reference", torch.get_num_threads()
    expected = evaluate(reference, x, y)
    try:
        for name in native.instruction_sets():
            native.use_instruction_set(name)
            tables = [taught(40).train() for _ in range(2)]
            for count, criterion in zip((1, 3), tables, strict=True):
                torch.set_num_threads(count)
                torch.testing.assert_close(evaluate(criterion, x, y), expected)
                assert_alike(criterion, reference)
            assert same(*tables)
    finally:
        torch.set_num_threads(threads)
        native.use_instruction_set(native.instruction_sets()[-1])


def test_it_learns_only_in_training_with_gradients(backend):
    criterion, (x, y) = taught(9, backend), noisy_batch(30, 9, 7, device=backend.device)
    before = state(criterion)
    evaluate(criterion, x, y)
    criterion.train()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            criterion(x, y)
    criterion.label_quality(x, y), criterion.prob(x), criterion.predict(x), criterion.table()
    assert same(criterion, before)
    loss = criterion(x.requires_grad_(), y)
    after = state(criterion)
    loss.backward(retain_graph=True), loss.backward()
    assert same(criterion, after) and not same(before, after)
    assert not list(criterion.parameters())


def test_bad_and_ignored_rows_never_reach_it_and_order_is_nothing(backend):
    x, y = noisy_batch(30, 9, 7, device=backend.device)
    clean, mixed = taught(9, backend).train(), taught(9, backend).train()
    junk, labels = x[:5].clone(), y[:5].clone()
    junk[0, 3], junk[1, 0], junk[2], junk[3], labels[3:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
        -100,
    )
    before = state(mixed)
    mixed(junk, labels)
    assert same(mixed, before)
    clean(x, y), mixed(torch.cat([junk, x.flip(0)]), torch.cat([labels, y.flip(0)]))
    assert same(clean, mixed)


def test_a_refused_batch_leaves_it_alone():
    criterion, (x, y) = taught(9).train(), noisy_batch(30, 9, 7)
    before, y[-1] = state(criterion), 9
    with pytest.raises(IndexError):
        criterion(x, y)
    assert same(criterion, before)


def test_the_update_reads_no_value_and_adds_two_launches(triton_backend):
    criterion = taught(9, triton_backend)
    x, y = noisy_batch(30, 9, 7, device=triton_backend.device)
    gpu, launches = emulation.active(), []
    for training in False, True:
        with Watch() as watch:
            criterion.train(training)(x, y)
        launches.append(gpu and gpu.launch_count)
    if not triton_backend.interpreted:  # whose copies are torch's operations too
        assert {name.split(".")[1] for name, _ in watch.calls} <= {"new_empty", "slice"}
    assert gpu is None or launches == [3, 3 + 5]
    assert not same(criterion, taught(9))


def test_a_batch_far_longer_than_the_memory_is_kept():
    criterion = lf.NoisyLabelLoss(2)
    criterion(*noisy_batch(50_000, 2))
    assert 600 < criterion.counts.sum() / UNIT < 800


def test_a_million_classes():
    criterion = lf.NoisyLabelLoss(10**6)
    x = torch.zeros(2, 10**6).index_fill(1, torch.tensor([999_999]), 30.0)
    evaluate(criterion, x, torch.tensor([5, 999_999]))
    assert criterion.confusions()[0][:2] == (999_999, 5)
    assert sum(buffer.nbytes for buffer in criterion.buffers()) < 213 * 10**6


def trained(criterion, noise):
    """A linear model's accuracy, on blobs whose labels moved to the next class or to any."""
    torch.manual_seed(0)
    truth = torch.arange(3000) % 20
    X = torch.randn(20, 16)[truth] + 0.6 * torch.randn(3000, 16)
    moves = {"none": 0, "pair": 1, "uniform": torch.randint(1, 20, (3000,))}[noise]
    y = (truth + moves * (torch.rand(3000) < 0.4)) % 20
    model = torch.nn.Linear(16, 20)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for rows in torch.randint(3000, (400, 128)):
        optimiser.zero_grad()
        criterion(model(X[rows]), y[rows]).backward()
        optimiser.step()
    logits = model(X).detach()
    return (criterion.predict(logits) == truth).float().mean(), logits, y, y != truth


@pytest.mark.parametrize("noise", ["none", "pair", "uniform"])
def test_it_finds_the_noise(noise):
    criterion = lf.NoisyLabelLoss(20)
    assert criterion.noise_rate() == 0 and criterion.confusions() == []
    accuracy, logits, y, wrong = trained(criterion, noise)
    assert accuracy > 0.97
    assert criterion.noise_rate() == pytest.approx(wrong.float().mean().item(), abs=0.05)
    rates = [rate for _, _, rate in criterion.confusions()]
    assert (
        rates == sorted(rates, reverse=True)
        and criterion.confusions(3) == criterion.confusions()[:3]
    )
    if noise != "pair":
        assert rates[0] < 0.1
        return
    assert trained(lf.CrossEntropyLoss(), noise)[0] < 0.85
    assert {c[:2] for c in criterion.confusions(20)} == {(j, (j + 1) % 20) for j in range(20)}
    assert sum(rates[:20]) / 20 == pytest.approx(0.4, abs=0.05)
    worst = criterion.label_quality(logits, y).argsort()[: wrong.sum()]
    assert wrong[worst].float().mean() > 0.97


def test_the_predictions_are_about_the_true_class():
    criterion, (x, y) = taught(9, softcap=5.0, weight=torch.rand(9), z_loss=0.1), noisy_batch(12, 9)
    p, allowed = (5 * torch.tanh(x / 5)).softmax(1), torch.arange(9) % 2 == 0
    torch.testing.assert_close((criterion.prob(x), criterion.log_prob(x)), (p, p.log()))
    assert torch.equal(criterion.predict(x), x.argmax(1))
    torch.testing.assert_close(
        criterion.prob(x, allowed=allowed), p * allowed / (p * allowed).sum(1, True)
    )
    assert torch.equal(criterion.predict(x, allowed=allowed), (p * allowed).argmax(1))
    expected = p[range(12), y]
    y[0], expected[0] = -100, 1
    found = criterion.label_quality(x.view(3, 4, 9).mT, y.view(3, 4))
    torch.testing.assert_close(found, expected.view(3, 4))


def go_on(criterion):
    criterion = criterion.train()
    return [evaluate(criterion, *noisy_batch(30, 9, seed)) for seed in (7, 8)]


@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        lambda c: pickle.loads(pickle.dumps(c)),
        lambda c: copy.deepcopy(c).half(),
        lambda c: copy.deepcopy(c).to(torch.bfloat16).float(),
    ],
)
def test_copies_and_casts_go_on_alike_and_apart(again):
    criterion = taught(9)
    other, before = again(criterion), state(criterion)
    found = go_on(torch.compile(other, fullgraph=True, backend="eager"))
    assert same(criterion, before) and other._token != criterion._token
    torch.testing.assert_close(found, go_on(criterion), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_version_1_opens(assign):
    stored = torch.load(FIXTURE, weights_only=False)
    loaded = lf.NoisyLabelLoss(9, device="meta" if assign else "cpu")
    loaded.load_state_dict(stored["state_dict"], assign=assign)
    for criterion in loaded, stored["module"]:
        assert same(criterion, stored["state_dict"])
        assert criterion.noise_rate() == stored["noise_rate"]
        torch.testing.assert_close(tuple(criterion.table()), stored["table"])
        losses = [criterion.train()(stored["x"], stored["y"]) for _ in range(2)]
        torch.testing.assert_close(losses, stored["losses"])


@pytest.mark.parametrize(
    ("edit", "keeps"),
    [
        (lambda a, b: sum(a / 10 for _ in range(10)), "all"),
        (lambda a, b: (a + b) / 2, "rate"),
        (lambda a, b: a.bfloat16(), "rate"),
        (lambda a, b: a.half(), "nothing"),  # the counts overflow
    ],
)
def test_an_averaged_or_cast_state_loads_as_a_sound_table(edit, keeps):
    original, later, criterion = taught(300), taught(300).train(), lf.NoisyLabelLoss(300)
    later(*noisy_batch(100, 300, 7))
    criterion.load_state_dict({k: edit(v, state(later)[k]) for k, v in state(original).items()})
    sources, rates, floor, _ = criterion.table()
    chances = torch.zeros(300).index_add(0, sources.clamp_min(0).flatten(), rates.flatten())
    torch.testing.assert_close(chances + floor.sum(), torch.ones(300))
    rate = original.noise_rate() if keeps != "nothing" else 0
    assert criterion.noise_rate() == pytest.approx(rate, abs=0.02)
    assert keeps != "all" or torch.equal(criterion.rivals, original.rivals)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s | {"_extra_state": torch.tensor([2, 9, 16])}, "format version 2"),
        (lambda s: state(lf.NoisyLabelLoss(8)), "'num_classes': 8"),
        (lambda s: s | {"counts": -s["counts"]}, "negative or NaN"),
        (lambda s: {k: v for k, v in s.items() if k != "totals"}, "Missing key"),
    ],
)
def test_a_refused_state_changes_nothing(damage, message):
    criterion, other = taught(9), taught(9)
    go_on(other)
    with pytest.raises(RuntimeError, match=message):
        criterion.load_state_dict(damage(state(other)))
    assert same(criterion, taught(9))


def test_from_the_meta_device(poisoned_outputs):
    criterion, (x, y) = lf.NoisyLabelLoss(9, device="meta"), noisy_batch(4, 9, device="meta")
    assert criterion(x, y).is_meta
    criterion.to_empty(device="cpu").reset_parameters()
    assert same(criterion, lf.NoisyLabelLoss(9))
