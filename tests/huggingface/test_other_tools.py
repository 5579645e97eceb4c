"""A patched model under tools that replace, wrap, copy, export, resize or offload it."""

import copy
import functools
import inspect
import pickle
from types import MethodType

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from support import tiny_models as tiny
from support.tiny_models import VOCABULARY
from torch.testing import assert_close

import legendretron_fast as lf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*cannot be fused")]
patch = lf.huggingface.patch


def replace_forward(model):
    """As TRL does: a call with labels goes from the body to a head of the trainer's own."""
    before = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, input_ids, labels=None, **rest):
        if labels is None:
            return before(input_ids, **rest)
        logits = self.lm_head(self.base_model(input_ids).last_hidden_state)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model.forward = MethodType(forward, model)


@pytest.mark.parametrize("lora", [False, True])
def test_a_forward_that_goes_round_the_patch_raises(lora):
    model, inputs = tiny.pair("llama", tiny.learned())[1], tiny.batch("llama")
    expected = model(inputs["input_ids"]).logits
    replace_forward(model)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(RuntimeError, match="goes round the patch"):
        model(**inputs)
    assert_close(model(inputs["input_ids"]).logits, expected)


@pytest.mark.parametrize("name", ["llama", "t5", "bert sequence"])
def test_a_patch_that_was_taken_away_raises_until_it_is_put_back(name):
    model, inputs = tiny.pair(name, tiny.learned(tiny.classes(name)))[1].eval(), tiny.batch(name)
    expected = model(**inputs).loss
    model.forward = MethodType(type(model).forward, model)
    with pytest.raises(RuntimeError, match="goes round the patch"):
        model(**inputs)
    assert patch(model, model.legendretron.loss)(**inputs).loss == expected


def test_the_body_can_be_called_alone():
    stock, model = tiny.pair("llama", tiny.learned())
    tokens = tiny.batch("llama")["input_ids"]
    assert_close(model.model(tokens).last_hidden_state, stock.model(tokens).last_hidden_state)


@pytest.mark.parametrize(
    "loss",
    [
        lf.SparsemaxLoss(),
        lf.NoisyLabelLoss(tiny.LABELS),
        lf.WestonWatkinsLoss(),
        lf.CrossEntropyLoss(torch.rand(tiny.LABELS)),
        lf.CanonicalLinkLoss(tiny.LABELS, objective="fenchel_young"),
    ],
    ids=repr,
)
def test_training_on_the_logits_alone_raises(loss):
    model, inputs = tiny.pair("bert sequence", loss)[1], tiny.batch("bert sequence")
    with pytest.raises(RuntimeError, match="has been given no labels"):
        F.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"]).backward()
    extra = model(inputs["input_ids"]).logits.softmax(1).square().sum()
    (extra + model(**inputs).loss).backward()


@pytest.mark.parametrize(
    "option",
    [{"label_smoothing_factor": 0.1}, {"compute_loss_func": lambda out, *_, **__: out[0].sum()}],
    ids="".join,
)
@pytest.mark.slow
def test_trainer_cannot_keep_the_labels_to_itself(option, tmp_path):
    model = tiny.pair("llama", lf.EntmaxLoss())[1]
    tiny.step(model, tiny.batch("llama"))
    with pytest.raises(RuntimeError, match="give label_smoothing and weight to the loss"):
        tiny.train(model, tmp_path, tiny.dataset("llama"), **option)


@pytest.mark.slow
def test_trainers_smoothing_is_that_of_a_loss_that_is_its_links_likelihood(tmp_path):
    models = []
    for own, trainers in (0.1, 0.0), (0.0, 0.1):
        models.append(tiny.pair("llama", lf.CanonicalLinkLoss(VOCABULARY, label_smoothing=own))[1])
        settings = {"label_smoothing_factor": trainers, "optim": "sgd", "learning_rate": 0.3}
        tiny.train(models[-1], tmp_path, tiny.dataset("llama"), max_steps=2, **settings)
    assert_close(*(dict(model.named_parameters()) for model in models))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "t5", "bert sequence"])
def test_cross_entropy_gives_the_stock_logits(name, dtype):
    stock, model = (m.to(dtype).eval() for m in tiny.pair(name))
    assert_close(*(m(**tiny.batch(name)).logits for m in (model, stock)), rtol=0, atol=0)


def test_a_link_that_is_softmax_generates_as_the_stock_model_under_a_penalty():
    stock, model = tiny.pair("llama", lf.CanonicalLinkLoss(VOCABULARY, terms=1))
    prompt = tiny.batch("llama", 16)["input_ids"]
    options = {"max_new_tokens": 6, "repetition_penalty": 1.3}
    assert torch.equal(*(m.eval().generate(prompt, **options) for m in (model, stock)))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"do_sample": True, "top_k": 1}], ids=str
)
def test_a_sparse_link_takes_the_best_token_that_a_constraint_leaves(options):
    stock, model = (m.eval() for m in tiny.pair("llama", lf.SparsemaxLoss()))
    prompt = tiny.batch("llama", 1)["input_ids"]
    left = stock(prompt).logits[0, -1].argsort()[:20]
    assert not model(prompt).logits[0, -1].softmax(0)[left].any()
    constraint = {"prefix_allowed_tokens_fn": lambda *_: left.tolist()}
    assert model.generate(prompt, max_new_tokens=1, **constraint, **options)[0, -1] == left[-1]


@pytest.mark.parametrize(
    "options", [{"weight": 9 * torch.rand(VOCABULARY)}, {"ignore_index": 7}], ids="".join
)
@pytest.mark.parametrize("training", [False, True])
def test_a_count_of_the_labels_leaves_the_losss_own_mean(options, training):
    model = tiny.pair("llama", lf.CrossEntropyLoss(**options))[1].train(training)
    inputs = tiny.batch("llama")
    inputs["labels"][:, 1] = 7
    count = (inputs["labels"][:, 1:] != -100).sum()
    expected, wanted = tiny.step(model, inputs)
    output, found = tiny.step(model, inputs | {"num_items_in_batch": count})
    assert_close((output.loss, found), (expected.loss, wanted))
    inputs["labels"][:] = -100
    assert model(**inputs, num_items_in_batch=count).loss == 0


@pytest.fixture
def mixed_precision():
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(True)


def test_copies_under_accelerates_mixed_precision_have_their_own_weights(mixed_precision):
    stock, model = tiny.pair("llama", tiny.learned())
    model, inputs = mixed_precision.prepare(model), tiny.batch("llama")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    expected, snapshot = model(**inputs).loss, copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert snapshot(**inputs).loss == expected != model(**inputs).loss
    unwrapped = mixed_precision.unwrap_model(snapshot, keep_fp32_wrapper=False)
    exact = tiny.pair("llama", tiny.learned())[1](**inputs).loss
    assert pickle.loads(pickle.dumps(unwrapped))(**inputs).loss == exact


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [tiny.learned, lambda _: lf.SparsemaxLoss()])
def test_export(build, strict):
    model = tiny.pair("bert sequence", build(tiny.LABELS))[1].eval()
    tokens, others = (tiny.batch("bert sequence", seed=seed)["input_ids"] for seed in (1, 2))
    program = torch.export.export(model, (tokens,), strict=strict)
    assert_close(program.module()(others).logits, model(others).logits)


@pytest.mark.parametrize("size", [VOCABULARY - 3, VOCABULARY + 3])
@pytest.mark.parametrize("name", ["gpt2", "bart", "bert"])
def test_the_loss_follows_resized_embeddings(name, size):
    loss = tiny.learned(weight=torch.rand(VOCABULARY))
    logits = torch.randn(4, VOCABULARY + 3)
    before = loss.net(logits[:, :VOCABULARY])
    model = copy.deepcopy(tiny.pair(name, loss)[1])
    model.resize_token_embeddings(size, mean_resizing=False)
    resized, tokens = model.legendretron.loss, torch.arange(size - 6, size)[None]
    assert loss.num_classes == VOCABULARY and resized.weight.shape == (size,)
    assert tiny.step(model, {"input_ids": tokens, "labels": tokens})[1][
        "legendretron.loss.rows"
    ].any()
    tiny.learned(size, weight=torch.ones(size)).load_state_dict(resized.state_dict())
    if size > VOCABULARY:
        assert_close(resized.net(logits)[:, :VOCABULARY], before, rtol=1e-4, atol=1e-4)


def test_a_classifiers_loss_stays_and_another_head_is_explained():
    model = tiny.pair("bert sequence", tiny.learned(tiny.LABELS))[1]
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    assert model.legendretron.loss.num_classes == tiny.LABELS
    model = tiny.pair("llama", tiny.learned())[1]
    model.set_output_embeddings(torch.nn.Linear(16, 60))
    with pytest.raises(ValueError, match="patch the model again"):
        model(tiny.batch("llama")["input_ids"])


@pytest.mark.parametrize("patched_first", [False, True])
def test_an_offloaded_model(patched_first):
    inputs, model = tiny.batch("llama"), tiny.build("llama")
    steps = [
        lambda: accelerate.cpu_offload(model, torch.device("cpu")),
        lambda: patch(model, tiny.learned()),
    ]
    for step in reversed(steps) if patched_first else steps:
        step()
    assert model.lm_head.weight.is_meta
    whole = tiny.pair("llama", tiny.learned())[1]
    for training in True, False:
        found, expected = (m.train(training)(**inputs) for m in (model, whole))
        assert_close((found.loss, found.logits), (expected.loss, expected.logits))


def test_the_loss_goes_to_where_an_offloaded_head_runs():
    model = tiny.build("llama")
    accelerate.cpu_offload(model, torch.device("cpu"))
    loss, asked = lf.CanonicalLinkLoss(VOCABULARY), []
    loss._apply = lambda fn: asked.append(fn(torch.ones(1)).device.type)
    patch(model, loss)
    assert asked == ["cpu"]


def test_a_head_under_zero_3_is_given_its_own_reason():
    model = tiny.pair("llama")[1]
    model.lm_head.weight.ds_id = 0
    with pytest.warns(UserWarning, match="ZeRO-3"):
        model(**tiny.batch("llama"))
