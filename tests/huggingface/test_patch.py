"""A patched model's forward and backward passes, against the stock model's."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf
from support import tiny_models as tiny
from support.tiny_models import BATCH, CLASSIFIERS, FUSED, TIME, VOCABULARY
from torch.testing import assert_close

import legendretron_fast as lf
from legendretron_fast.huggingface import _call

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*cannot be fused")]
patch = lf.huggingface.patch


def assert_same_step(stock, model, inputs):
    (expected, wanted), (output, found) = tiny.step(stock, inputs), tiny.step(model, inputs)
    assert_close(output.loss, expected.loss)
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    return output


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(40)}], ids=str)
@pytest.mark.parametrize("name", [*FUSED, *CLASSIFIERS])
def test_cross_entropy_is_the_stock_loss(name, extra):
    output = assert_same_step(*tiny.pair(name), tiny.batch(name) | extra)
    assert (output.logits is None) == (name in FUSED)


def test_labels_that_are_shifted_already():
    inputs = tiny.batch("llama")
    inputs["shift_labels"] = inputs["labels"].flip(0)
    assert_same_step(*tiny.pair("llama"), inputs)


@pytest.mark.parametrize("name", FUSED)
def test_the_logits_exist_only_a_chunk_at_a_time(name, monkeypatch):
    monkeypatch.setattr(_call, "LinearLoss", functools.partial(lf.LinearLoss, chunk_rows=4))
    for model, rows in zip(tiny.pair(name), (BATCH * TIME, 4), strict=True):
        shapes = tiny.products(model, tiny.batch(name))
        assert max(a for a, b in shapes if b == VOCABULARY) == rows


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "granite", "bert", "bart", *CLASSIFIERS])
def test_a_learned_loss_is_that_loss_of_the_stock_logits(name):
    loss = tiny.learned(tiny.classes(name), label_smoothing=0.1)
    stock, model = tiny.pair(name, copy.deepcopy(loss))
    inputs = tiny.batch(name)
    output, found = tiny.step(model, inputs)

    torch.manual_seed(3)
    logits, labels = stock(**inputs).logits, inputs["labels"]
    if name in ("gpt2", "gemma2", "granite"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    expected = loss(logits.flatten(0, -2), labels.flatten())
    expected.backward()
    wanted = tiny.gradients(stock)
    wanted |= {f"legendretron.loss.{key}": grad for key, grad in tiny.gradients(loss).items()}
    assert_close(output.loss, expected)
    assert_close(found, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["gemma2", "bert", "t5", *CLASSIFIERS])
def test_evaluation_sees_the_links_probabilities_at_the_stock_level(name):
    loss = tiny.learned(tiny.classes(name))
    stock, model = tiny.pair(name, loss)
    inputs = tiny.batch(name)
    logits, output = stock.eval()(**inputs).logits, model.eval()(**inputs)
    assert type(output.logits) is type(output.loss) is torch.Tensor
    log_p, labels = output.logits.log_softmax(-1), inputs["labels"]
    assert_close(log_p, loss.log_prob(logits.flatten(0, -2)).view_as(logits))
    assert_close(output.logits.logsumexp(-1), logits.logsumexp(-1))
    if name == "gemma2":
        logits, labels = logits[:, :-1], labels[:, 1:]
    assert_close(output.loss, loss(logits.flatten(0, -2), labels.flatten()))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_generate_follows_the_link(name):
    loss = tiny.learned()
    with torch.no_grad():
        loss.rows.normal_()
    stock, model = tiny.pair(name, loss)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    prompt = tiny.batch(name)["input_ids"]
    ours, theirs = (m.eval().generate(prompt, **options) for m in (model, stock))
    assert_close(ours.logits[0].log_softmax(1), loss.log_prob(theirs.logits[0]))
    assert torch.equal(ours.sequences[:, -len(ours.logits)], loss.predict(theirs.logits[0]))
    assert not torch.equal(ours.logits[0].argmax(1), theirs.logits[0].argmax(1))


def test_a_pipeline_follows_the_link():
    loss = tiny.learned(tiny.LABELS)
    stock, model = tiny.pair("bert sequence", loss)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat"]
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    pipeline = hf.pipeline("text-classification", model.eval(), tokenizer=tokenizer, device="cpu")
    scores = {row["label"]: row["score"] for row in pipeline("the cat", top_k=None)}
    expected = loss.prob(stock.eval()(**tokenizer("the cat", return_tensors="pt")).logits)[0]
    assert_close(torch.tensor([scores[key] for key in sorted(scores)]), expected)


@pytest.mark.parametrize(
    "loss",
    [lf.SparsemaxLoss(), lf.WestonWatkinsLoss(), lf.CrossEntropyLoss(ignore_index=7, softcap=3.0)],
    ids=repr,
)
def test_other_losses_and_their_options(loss):
    stock, model = tiny.pair("llama", loss)
    inputs = tiny.batch("llama")
    inputs["labels"][:, 1] = 7
    logits, labels = stock(inputs["input_ids"]).logits, inputs["labels"][:, 1:].flatten()
    labels = labels.masked_fill(labels == -100, loss.ignore_index)
    assert_close(model(**inputs).loss, loss(logits[:, :-1].flatten(0, 1), labels))
    found = model(inputs["input_ids"]).logits.flatten(0, 1)
    if hasattr(loss, "prob"):
        assert_close(found.softmax(1), loss.prob(logits.flatten(0, 1)))
        assert torch.equal(found.softmax(1) == 0, loss.prob(logits.flatten(0, 1)) == 0)
    else:
        assert_close(found, logits.flatten(0, 1))


@pytest.mark.parametrize("class_dim", [-1, 0, 2])
@pytest.mark.parametrize("name", ["llama", "bert token"])
def test_the_model_knows_where_its_classes_are(name, class_dim):
    usual, model = (
        tiny.pair(name, tiny.learned(tiny.classes(name), class_dim=dim))[1]
        for dim in (1, class_dim)
    )
    assert_same_step(usual, model, tiny.batch(name))
    assert_close(*(m.eval()(**tiny.batch(name))[:2] for m in (usual, model)))


def _masked_in_place(logits):
    rows = logits.view(-1, VOCABULARY)
    logits[..., 5] = -20.0
    return rows.view(logits.shape)


def _looked_at(logits):
    with torch.no_grad():
        logits.max()
    return logits


_BIAS = torch.linspace(-1, 1, VOCABULARY)
FOLDED = {
    "scale, bias, scale": lambda z: (2 * z + _BIAS) / 3,
    "a cap with two scales": lambda z: (z * 0.3).tanh() * 5,
    "rows": lambda z: z[0:, torch.arange(TIME).flip(0)][..., :, :].contiguous(),
    "a mask of rows": lambda z: z[torch.ones(BATCH, TIME, dtype=torch.bool)].unsqueeze(0),
    "upcast": lambda z: z.float().to("cpu", non_blocking=True),
}
BUILT = {
    "in place, under a view": _masked_in_place,
    "read without gradients": _looked_at,
    "a bias after a cap": lambda z: z.tanh() + _BIAS,
    "two caps": lambda z: (3 * z.tanh()).tanh(),
    "a negative scale": lambda z: z.tanh() * -2,
    "classes reordered": lambda z: z[..., torch.arange(VOCABULARY).flip(0)],
    "rounded": lambda z: z.bfloat16(),
    "itself twice": lambda z: z + z,
    "a bias for each row": lambda z: z + _BIAS * torch.arange(TIME)[:, None],
}


def with_head(change):
    models = tiny.pair("phi")
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    return models


def assert_warns_once(stock, model, inputs, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_step(stock, model, inputs)
    (message,) = [str(w.message) for w in caught if "cannot be fused" in str(w.message)]
    assert reason in message


@pytest.mark.parametrize("name", FOLDED)
def test_what_is_folded_into_the_head(name):
    assert_same_step(*with_head(FOLDED[name]), tiny.batch("phi"))


@pytest.mark.parametrize("name", BUILT)
def test_what_cannot_be_folded_runs_unfused_and_says_so_once(name):
    assert_warns_once(*with_head(BUILT[name]), tiny.batch("phi"), "plain linear layer")


def test_a_head_that_is_no_linear_layer():
    assert_warns_once(*tiny.pair("deberta"), tiny.batch("deberta"), "plain linear layer")


def test_two_softcaps():
    stock, model = tiny.pair("gemma2", lf.CrossEntropyLoss(softcap=1e4))
    assert_warns_once(stock, model, tiny.batch("gemma2"), "softcap")
    assert model.legendretron.loss.softcap == 1e4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_gradient_checkpointing(name, reentrant):
    _, model = tiny.pair(name, tiny.learned())
    checkpointed = copy.deepcopy(model)
    tiny.enable_checkpointing(checkpointed, {"use_reentrant": reentrant})
    assert_same_step(model, checkpointed, tiny.batch(name))


@pytest.mark.parametrize("how", ["cast before", "cast after", "autocast"])
@pytest.mark.parametrize("name", ["gemma2", "bart", "bert token"])
def test_bfloat16_leaves_the_loss_in_float32(name, how):
    exact, inputs = tiny.learned(tiny.classes(name)), tiny.batch(name)
    truth, model = tiny.pair(name, exact)[1], tiny.build(name)
    patch(model.bfloat16() if how == "cast before" else model, copy.deepcopy(exact))
    if how == "cast after":
        model.to(torch.bfloat16)
    assert_close(model.legendretron.loss.state_dict(), exact.state_dict(), rtol=0, atol=0)
    assert model.dtype is (torch.float32 if how == "autocast" else torch.bfloat16)
    for module in *model.modules(), *truth.modules():  # the dtype changes dropout's draws
        module.training = module in (model, truth)
    with torch.autocast("cpu", enabled=how == "autocast"):
        value = model(**inputs).loss
        assert model.eval()(**inputs).logits.dtype is torch.float32
    value.backward()
    expected, wanted = tiny.step(truth, inputs)
    assert value.dtype is torch.float32 and value != value.bfloat16()
    assert_close(value, expected.loss, rtol=0.02, atol=0)
    found = torch.cat([grad.flatten() for grad in tiny.gradients(model).values()])
    wanted = torch.cat([grad.flatten() for grad in wanted.values()])
    assert (found - wanted).norm() < 0.1 * wanted.norm()


def test_a_half_precision_loss_is_made_float32():
    model = patch(tiny.build("gpt2"), lf.CanonicalLinkLoss(VOCABULARY).half())
    assert model.legendretron.loss.link.dtype is torch.float32


def test_the_interface_is_the_stock_models():
    stock, model = tiny.pair("bart")
    assert type(model) is type(stock)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    inputs = tiny.batch("bart")
    by_position = inspect.signature(stock.forward).bind(**inputs)
    by_position.apply_defaults()
    for mode in True, False:
        expected = tiny.step(model.train(mode), inputs)[0]
        torch.manual_seed(3)
        found = model.forward(*by_position.args, return_dict=False)
        assert type(found) is tuple
        assert_close(found[:2], (expected.loss, expected.logits))


def test_a_copy_uses_its_own_weights_and_loss():
    model, inputs = tiny.pair("llama", tiny.learned())[1], tiny.batch("llama")
    before = model(**inputs).loss
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    replica = model._replicate_for_data_parallel()  # as nn.DataParallel makes one
    replica._modules = copy.deepcopy(model._modules)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    for other in *copies, replica:
        assert_close(other(**inputs).loss, before)


def test_a_second_patch_replaces_the_first():
    stock, model = tiny.pair("llama", tiny.learned())
    assert patch(model, lf.CrossEntropyLoss()) is model
    assert_same_step(stock, model, tiny.batch("llama"))


def test_a_head_that_is_replaced_later_is_fused_too():
    stock, model = tiny.pair("llama")
    tiny.step(model, tiny.batch("llama"))
    stock.lm_head = torch.nn.Linear(16, VOCABULARY)
    model.lm_head = copy.deepcopy(stock.lm_head)
    assert_same_step(stock, model, tiny.batch("llama"))


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_compile(name):
    model, inputs = tiny.pair(name, tiny.learned())[1], tiny.batch(name)
    expected, wanted = tiny.step(model, inputs)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(tiny.step(compiled, inputs)[0].loss, expected.loss)
    assert_close(tiny.gradients(model), wanted)
    assert max(len(graph.graph.nodes) for graph in graphs) > 50
    count = len(graphs)
    tiny.step(compiled, tiny.batch(name, seed=5))
    assert len(graphs) == count


def test_without_labels_the_model_compiles_whole():
    model, inputs = tiny.pair("llama", tiny.learned())[1], tiny.batch("llama")
    tiny.step(model, inputs)
    compiled = torch.compile(model.eval(), backend="eager", fullgraph=True)
    assert_close(compiled(inputs["input_ids"]).logits, model(inputs["input_ids"]).logits)


@pytest.mark.parametrize(
    ("name", "changes", "loss", "error", "words"),
    [
        ("gpt2", {}, torch.nn.CrossEntropyLoss(), TypeError, "multiclass loss module"),
        ("gpt2", {}, lf.CanonicalLinkLoss(50), ValueError, "num_classes=50, but GPT2.* has 53"),
        ("gpt2", {}, lf.CrossEntropyLoss(reduction="sum"), ValueError, "reduction='mean'"),
        ("gpt2", {}, lf.LegendreTronLoss(54, squash="softmax+"), ValueError, "C − 1 logits"),
        ("gpt2", {}, lf.NoisyLabelLoss(53), ValueError, "entropy as label noise"),
        ("bert", {}, lf.NoisyLabelLoss(53), ValueError, "entropy as label noise"),
        ("bert base", {}, lf.CrossEntropyLoss(), TypeError, "BertModel takes no labels"),
        ("bert sequence", {"num_labels": 1}, lf.CrossEntropyLoss(), ValueError, "num_labels=1"),
        ("bert sequence", {"problem_type": "regression"}, lf.SparsemaxLoss(), ValueError, "regre"),
    ],
)
def test_a_refused_patch_leaves_the_model_alone(name, changes, loss, error, words):
    model = tiny.build(name, **changes)
    with pytest.raises(error, match=words):
        patch(model, loss)
    assert not hasattr(model, "legendretron") and "forward" not in vars(model)


def test_what_is_refused_when_the_model_runs():
    with pytest.raises(TypeError, match="must be a transformers PreTrainedModel"):
        patch(torch.nn.Linear(2, 2), lf.CrossEntropyLoss())
    model, inputs = tiny.pair("llama")[1], tiny.batch("llama")
    with pytest.raises(TypeError, match=r"labels must be .* integer classes, got torch\.float32"):
        model(inputs["input_ids"], labels=inputs["labels"].float())
    with pytest.raises(IndexError, match="53"):
        model(inputs["input_ids"], labels=torch.full_like(inputs["labels"], 53))
    model.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(RuntimeError, match=r"did not pass its labels to F\.cross_entropy"):
        model.eval()(**inputs)
    with pytest.raises(RuntimeError, match=r"must have shape \(batch, 2\)"):
        tiny.pair("bert choice")[1](inputs["input_ids"][None])


def test_transformers_stays_optional():
    program = """
import sys, torch, legendretron_fast as lf
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
lf.huggingface.patch(torch.nn.Identity(), lf.CrossEntropyLoss())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("needs transformers: pip install transformers\n")
