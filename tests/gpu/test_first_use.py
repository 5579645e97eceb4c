"""What follows from a first use's check: on a sound card, a faulty one, and one without tools."""

import contextlib
import gc
import warnings

import pytest
import torch
from support import Backend, assert_close, batch, emulation, evaluate, make, twin
from support import noisy as checks
from support.head import Unfused, head_batch, head_results
from torch.utils.checkpoint import checkpoint

import legendretron_fast as lf
from legendretron_fast._ops import backends, planning
from legendretron_fast._ops.operations import LOSS
from legendretron_fast._options import Operands, Options, Shard

triton = pytest.importorskip("triton")
kernels = backends.load_triton()
pytestmark = pytest.mark.emulated

AUTO, TRITON, CLASSES = Backend("auto", "cpu"), Backend("triton", "cpu"), 9


@pytest.fixture
def gpu(monkeypatch):
    """A card that this process has never used, and to which "auto" sends CPU tensors."""
    checks.taught(CLASSES)
    monkeypatch.setattr(kernels.trust, "_standings", {})
    monkeypatch.setattr(kernels.trust, "_said", set())
    monkeypatch.setattr(backends, "cpu", kernels)
    monkeypatch.setattr(backends, "on_host", lambda *_: False)
    with emulation.device(90) as gpu:
        yield gpu
    planning._plans.clear()


@pytest.fixture
def faulty(gpu):
    with emulation.wrong_exponential():
        yield gpu


@pytest.fixture
def syncs(monkeypatch):
    """Lists the copies to the host, which on the emulated card need do nothing."""
    seen = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: seen.append(1) or tensor)
    return seen


@contextlib.contextmanager
def said_once(text="disagree with the reference"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if "plain PyTorch" in str(each.message)]
    assert len(ours) == 1 and text in ours[0], ours


def assert_right(criterion, n=5, call=None):
    x, y = batch(criterion, n, CLASSES, AUTO)
    y[0], leaves = -100, [x.requires_grad_(), *criterion.parameters()]
    loss = (criterion if call is None else call)(x, y)
    found = loss, *torch.autograd.grad(loss, leaves, torch.tensor(0.5))
    truth = evaluate(twin(criterion), x.double(), y, torch.tensor(0.5))
    assert_close(dict(zip(truth, found, strict=True)), truth, 1e-5)


def test_the_faulty_card_is_wrong_without_the_check(faulty):
    with emulation.unchecked(), pytest.raises(AssertionError, match="'loss'"):
        assert_right(make("cross_entropy", CLASSES, AUTO))


@pytest.mark.chosen(loss="cross_entropy")
@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed"])
@pytest.mark.parametrize("loss", ["cross_entropy", "legendretron"])
def test_auto_says_so_once_and_gives_the_reference_s_result(loss, how, faulty):
    criterion = call = make(loss, CLASSES, AUTO)
    if how == "compiled":
        call = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    elif how == "checkpointed":

        def call(x, y):
            return checkpoint(criterion, x, y, use_reentrant=False)

    with said_once():
        assert_right(criterion, 5, call)
        launches = faulty.launch_count
        planning._plans.clear()
        assert_right(criterion, 7, call)
    assert faulty.launch_count == launches


def test_also_in_inference_mode_and_under_autocast(faulty):
    criterion = make("cross_entropy", CLASSES, AUTO)
    x, y = batch(criterion, 5, CLASSES, AUTO)
    with said_once(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        loss = criterion(x.clone(), y)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x, y))


def test_a_backward_pass_that_alone_is_wrong(gpu):
    criterion = make("legendretron", CLASSES, AUTO)

    with said_once("in the gradient of input"), contextlib.ExitStack() as later:

        def call(x, y):
            loss = criterion(x, y)
            later.enter_context(emulation.wrong_exponential())
            return loss

        with pytest.MonkeyPatch.context() as patch:  # its trial's forward pass is to be right too
            forward = kernels.plans.RowPlan.forward
            patch.setattr(
                kernels.plans.RowPlan, "forward", emulation.wrong_exponential(0.0)(forward)
            )
            assert_right(criterion, 5, call)
        assert_right(criterion)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("loss", ["cross_entropy", "legendretron"])
def test_the_head_falls_back(loss, compiled, faulty):
    criterion = make(loss, CLASSES, AUTO)
    head = lf.LinearLoss(criterion, chunk_rows=2)
    tensors, y = head_batch(criterion, (5,), CLASSES, AUTO, torch.float32)
    if compiled:
        head.compile(fullgraph=True, backend="aot_eager")
    with said_once():
        ours = head_results(head, tensors, y)
    assert_close(ours, head_results(Unfused(twin(criterion, torch.float32)), tensors, y), 1e-5)


@pytest.mark.parametrize("loss", ["cross_entropy", "canonical", "legendretron"])
def test_so_do_its_log_probabilities_and_sparse_targets(loss, faulty):
    criterion = make(loss, CLASSES, AUTO)
    x, ids = torch.randn(5, CLASSES, requires_grad=True), torch.randint(CLASSES, (5, 2))
    target, weight = lf.SparseTarget(ids, torch.rand(5, 2)), torch.randn(CLASSES, CLASSES)

    def results(criterion):
        head = lf.LinearLoss(criterion)
        values = head.log_prob(x, weight, ids), head(x, weight, target)
        leaves = [x, *criterion.parameters()]
        return values, [torch.autograd.grad(value.sum(), leaves) for value in values]

    with pytest.warns(UserWarning, match="disagree"):
        ours = results(criterion)
    torch.testing.assert_close(ours, results(twin(criterion, torch.float32)))


@pytest.mark.chosen(compiled=True)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_noise_table_falls_back(compiled, faulty):
    criterion, plain = (checks.taught(CLASSES).train() for _ in range(2))
    call, plain.backend = criterion, "reference"
    if compiled:
        call = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="disagree") as caught:
        for seed in 7, 8:
            x, y = checks.noisy_batch(20, CLASSES, seed)
            assert_close(checks.evaluate(call, x, y), checks.evaluate(plain, x, y), 1e-5)
    assert sum("of the noise table disagree" in str(each.message) for each in caught) == 1
    checks.assert_alike(criterion, plain)


def test_gev_falls_back(faulty):
    criterion, x = lf.GEVLoss(0.25), torch.randn(5, 9)
    with said_once("of the GEV loss disagree"):
        ours = evaluate(criterion, x, x.sigmoid())
    assert_close(ours, evaluate(twin(criterion), x.double(), x.sigmoid().double()), 1e-5)


@pytest.mark.chosen
def test_triton_raises_each_time_and_names_the_card_and_the_versions(faulty):
    criterion = make("cross_entropy", CLASSES, TRITON)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="disagree with the reference") as error:
            assert_right(criterion)
        for part in "sm_90", torch.__version__, triton.__version__, "backend='reference'":
            assert part in str(error.value)


@pytest.mark.parametrize("error", [0.0, 0.02])
def test_a_shard_s_trial_sends_nothing_and_cannot_fall_back(error, gpu):
    sent, (x, y) = [], batch(None, 5, CLASSES, AUTO)
    options = Options(shard=Shard(CLASSES, 2 * CLASSES, 1, 2, sent.append))
    plan = planning.planned(LOSS, Operands(x, y), options, frozenset())
    refused = pytest.raises(RuntimeError, match="disagree") if error else contextlib.nullcontext()
    with emulation.wrong_exponential(error), refused:
        plan.forward(Operands(x, y))
    assert len(sent) == (0 if error else 1)


@pytest.mark.sweep("loss", "rank")
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("loss", ["softmax", "softmax+"])
def test_an_odd_shard_passes_its_trial(loss, rank, gpu):
    """Its trial has the fixed class of "softmax+", which only the last rank has itself."""
    net, (x, y) = lf.LegendreTronLoss(515), batch(None, 256, 515, AUTO)
    operands = Operands(x, y, rows=net.rows.detach(), scalars=net.scalars.detach())
    sent = []
    options = Options(loss=loss, shard=Shard(515 * rank, 1030, rank, 2, sent.append))
    plan = planning.planned(LOSS, operands, options, frozenset(["input"]))
    plan.backward(torch.ones(()), plan.forward(operands)[1], operands)
    assert len(sent) == 2


@pytest.mark.chosen
def test_it_waits_once_for_each_pass_and_changes_no_state(gpu, syncs):
    checked, unchecked = (checks.taught(CLASSES, TRITON).train() for _ in range(2))
    x, y = checks.noisy_batch(20, CLASSES, 7)
    state, before = torch.get_rng_state(), len(syncs)
    found = checks.evaluate(checked, x, y)
    assert len(syncs) - before == 4 and torch.equal(torch.get_rng_state(), state)

    planning._plans.clear()
    launches, before = gpu.launch_count, len(syncs)
    again = checks.evaluate(unchecked, x, y)
    assert len(syncs) == before and gpu.launch_count - launches <= 6
    assert checks.same(checked, unchecked) and all(map(torch.equal, found.values(), again.values()))
    before = len(syncs)
    checks.evaluate(checked, x[:3], y[:3])
    assert len(syncs) == before


def test_it_leaves_no_tensor_behind(gpu):
    """Under torch.compile's CUDA graphs, one would be an error."""

    def tensors():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is torch.Tensor]

    criterion, (x, y) = checks.taught(CLASSES, TRITON).train(), checks.noisy_batch(20, CLASSES, 7)
    before = tensors()
    checks.evaluate(criterion, x, y)
    assert set(map(id, tensors())) == set(map(id, before))


def _shifted_and_strided(x):
    return x.new_zeros(len(x), x.shape[1] + 19)[:, 1 : 1 + x.shape[1]].copy_(x)


@pytest.mark.parametrize(
    ("loss", "n", "classes", "place"),
    [
        ("legendretron", 1, CLASSES, torch.clone),
        ("cross_entropy", 5, 32, _shifted_and_strided),
        ("cross_entropy", 600, 1001, torch.clone),
        ("legendretron", 16_385, CLASSES, torch.clone),
        ("legendretron", 1024, 1001, torch.Tensor.bfloat16),
        ("entmax", 200, 8200, torch.clone),
    ],
)
def test_it_runs_the_call_s_own_binaries_and_no_others(loss, n, classes, place, gpu, monkeypatch):
    """The real launches are left out, so all that the card sees is the trials'."""
    built, build = set(), kernels.trust.Guard.build

    def building(*arguments):
        assert kernels.trust.lent() is None
        built.add((binary := build(*arguments)).hash)
        return binary

    monkeypatch.setattr(kernels.trust.Guard, "build", building)
    monkeypatch.setattr(kernels.schedule, "dispatch", lambda *_: None)
    criterion = make(loss, classes, TRITON)
    x, y = batch(criterion, n, classes, TRITON)
    evaluate(criterion, place(x), y)
    assert len(gpu.binaries) == len(built) >= 3


@pytest.mark.chosen
def test_a_capture_puts_it_off(faulty, syncs, monkeypatch):
    criterion = make("cross_entropy", CLASSES, AUTO)
    x, y = batch(criterion, 5, CLASSES, AUTO)
    with monkeypatch.context() as patch:
        patch.setattr(kernels.runtime, "capturing", lambda _: True)
        evaluate(criterion, x, y)
    assert not syncs and faulty.launch_count
    with said_once():
        assert_right(criterion)


@pytest.mark.chosen
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("cause", ["no compiler", "shared memory", "a compiler error"])
def test_a_kernel_that_cannot_be_built(cause, gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(cause)

    if cause == "no compiler":  # as on a real card, where making the driver takes one
        active = kernels.runtime.active_driver
        monkeypatch.setattr(kernels.runtime, "_drivers", type("", (), {"active": property(fail)})())
        monkeypatch.setattr(
            kernels.runtime, "active_driver", lambda _: active(torch.device("cuda"))
        )
        monkeypatch.setattr(kernels.runtime, "generation", lambda _: 9)
        monkeypatch.setattr(kernels.runtime, "card", lambda _: "a card")
    elif cause == "shared memory":
        monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda _: -1)
        caches = kernels.whole.whole_rows.device_caches
        monkeypatch.setattr(
            kernels.whole.whole_rows, "device_caches", type(caches)(caches.default_factory)
        )
    else:
        monkeypatch.setattr(kernels.whole.whole_rows, "run", fail)
    with pytest.raises(RuntimeError, match=f"(?s){cause}.*backend='reference'"):
        assert_right(make("cross_entropy", CLASSES, TRITON))
    with said_once(cause):
        for _ in range(2):
            assert_right(make("cross_entropy", CLASSES, AUTO))
    assert not gpu.launch_count


def test_a_full_card_is_no_reason_to_give_the_kernels_up(gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    criterion = make("cross_entropy", CLASSES, AUTO)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"out of memory$"):
        patch.setattr(kernels.whole.whole_rows, "run", fail)
        assert_right(criterion)
    assert_right(criterion)
    assert gpu.launch_count
