"""Trainer, PEFT and several ranks."""

import contextlib
import copy
import re
from pathlib import Path

import peft
import pytest
import torch
from packaging.version import Version
from support import tiny_models as tiny
from support import tiny_ranks
from support.rank_pool import RankPool
from support.tiny_models import VOCABULARY
from torch.testing import assert_close

import legendretron_fast as lf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*cannot be fused")]
patch, restore = lf.huggingface.patch, lf.huggingface.restore


def logged(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral", "bert", "t5", "bert sequence"])
def test_trainer_takes_the_stock_models_steps(name, tmp_path):
    stock, model = tiny.pair(name)
    rows = tiny.dataset(name)
    settings = {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.3}
    expected, found = (tiny.train(m, tmp_path, rows, **settings) for m in (stock, model))
    assert logged(found) == pytest.approx(logged(expected), rel=1e-4)
    assert_close(dict(model.named_parameters()), dict(stock.named_parameters()))
    assert found.evaluate(rows)["eval_loss"] == pytest.approx(expected.evaluate(rows)["eval_loss"])


def test_accumulation_equals_a_larger_batch(tmp_path):
    models = [tiny.pair("llama", tiny.learned())[1] for _ in range(2)]
    for model, parts in zip(models, (1, 4), strict=True):
        sizes = {"gradient_accumulation_steps": parts, "per_device_train_batch_size": 4 // parts}
        tiny.train(model, tmp_path, tiny.dataset("llama"), optim="sgd", learning_rate=0.3, **sizes)
    assert_close(*(model.state_dict() for model in models))


def test_trainer_in_bfloat16_predicts_through_the_link(tmp_path):
    model, rows = tiny.pair("llama", tiny.learned())[1], tiny.dataset("llama")
    trainer = tiny.train(model, tmp_path, rows, bf16=True)
    assert not torch.equal(model.legendretron.loss.link, tiny.learned().link)
    logits = torch.as_tensor(trainer.predict(rows[:3]).predictions)
    with torch.autocast("cpu"):
        raw = type(model).forward(model, tiny.batch("llama", 16)["input_ids"][:3]).logits
        expected = model.legendretron.loss.log_prob(raw.flatten(0, 1))
    assert_close(logits.log_softmax(-1).flatten(0, 1), expected)


def test_the_loss_has_a_rate_of_its_own(tmp_path):
    stock, model = tiny.pair("llama", lf.CanonicalLinkLoss(VOCABULARY))
    link = model.legendretron.loss.link
    start = link.detach().clone()
    settings = {"max_steps": 1, "learning_rate": 1e-4, "loss_lr": 0.1}
    tiny.train(model, tmp_path, tiny.dataset("llama"), **settings)
    assert (link - start).abs().max().item() == pytest.approx(0.1, rel=1e-3)  # Adam's first step
    moved = (model.lm_head.weight - stock.lm_head.weight).abs().max().item()
    assert moved == pytest.approx(1e-4, rel=0.05)

    groups = lf.huggingface.parameter_groups(model, 0.1)
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(map(id, model.parameters()))
    with pytest.raises(ValueError, match="call patch"):
        lf.huggingface.parameter_groups(stock, 0.1)
    with pytest.raises(ValueError, match="loss_lr must be"):
        lf.huggingface.parameter_groups(model, -1)


def with_lora(model, **options):
    torch.manual_seed(4)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))


BUILDERS = {
    "whole": lambda: patch(tiny.build("llama"), tiny.learned()),
    "lora, then patch": lambda: patch(with_lora(tiny.build("llama")), tiny.learned()),
    "patch, then lora": lambda: with_lora(patch(tiny.build("llama"), tiny.learned())),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_resuming_continues_the_loss(name, tmp_path):
    whole, resumed = BUILDERS[name](), BUILDERS[name]()
    settings = {"save_strategy": "steps", "save_steps": 2, "loss_lr": 0.05}
    tiny.train(whole, tmp_path, tiny.dataset("llama"), **settings)
    assert not torch.equal(whole.legendretron.loss.link, resumed.legendretron.loss.link)
    checkpoint = str(tmp_path / "checkpoint-2")
    tiny.train(resumed, tmp_path, tiny.dataset("llama"), resume=checkpoint, **settings)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*BUILDERS][1:])
def test_lora_trains_and_saves_the_loss_and_not_the_head(name, tmp_path):
    model, inputs = BUILDERS[name](), tiny.batch("llama")
    learning = tiny.step(model, inputs)[1]
    assert all("lora_" in key or ".legendretron.loss." in key for key in learning)
    assert sum(".legendretron.loss." in key for key in learning) == 3
    weight = model.get_output_embeddings().weight.shape
    assert weight in tiny.products(BUILDERS["whole"](), inputs)
    assert weight not in tiny.products(model, inputs)

    expected = model.eval()(inputs["input_ids"]).logits
    model.save_pretrained(tmp_path)
    warning = pytest.warns(UserWarning, match="unexpected adapter keys")
    with warning if Version(peft.__version__) >= Version("0.22") else contextlib.nullcontext():
        loaded = peft.PeftModel.from_pretrained(tiny.build("llama"), tmp_path)
    assert restore(loaded, tmp_path) is loaded
    assert_close(loaded(inputs["input_ids"]).logits, expected)
    with loaded.disable_adapter():
        stock = tiny.build("llama").eval()
        assert_close(loaded(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)
    assert all(p.requires_grad for p in loaded.legendretron.parameters())
    assert peft.get_model_status(loaded).enabled is True
    assert_close(loaded.merge_and_unload()(inputs["input_ids"]).logits, expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_peft_on_the_head_itself():
    inputs = tiny.batch("llama")
    for options in {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}:
        stock = with_lora(tiny.build("llama"), **options)
        model = patch(copy.deepcopy(stock), lf.CrossEntropyLoss())
        if "target_modules" in options:
            with pytest.warns(UserWarning, match="cannot be fused"):
                model(**inputs)
        assert_close(tiny.step(model, inputs)[1], tiny.step(stock, inputs)[1])


def test_the_docs_blocks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.build("gpt2").save_pretrained("base")
    page = (Path(__file__).parents[2] / "docs" / "huggingface.md").read_text()
    first, second = re.findall(r"```python\n(.*?)```", page, re.S)[:2]
    names = {"rows": tiny.dataset("gpt2")}
    exec(first.replace("distilbert/distilgpt2", "base"), names)
    trained = names["model"].legendretron.loss
    assert (
        trained.link - lf.CanonicalLinkLoss(VOCABULARY).to(trained.link).link
    ).abs().max() > 0.01
    exec(second, names)
    assert_close(names["loss"].link, trained.link, check_device=False)


@pytest.fixture(scope="module")
def two_ranks():
    pool = RankPool(2)
    yield pool
    pool.close()


def test_ddp_equals_one_process(two_ranks):
    two_ranks.run(tiny_ranks.ddp)


@pytest.mark.parametrize("layout", tiny_ranks.LAYOUTS)
def test_fsdp2_equals_one_process(layout, two_ranks):
    two_ranks.run(tiny_ranks.fsdp2, layout)


def test_fsdp2_in_bfloat16_with_the_loss_in_float32(two_ranks):
    two_ranks.run(tiny_ranks.fsdp2_in_bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_fsdp2_on_a_bfloat16_model_learns_its_link(two_ranks, apart):
    two_ranks.run(tiny_ranks.fsdp2_on_a_bfloat16_model, apart)


def test_fsdp2s_state_dict_saves_and_loads(two_ranks, tmp_path):
    two_ranks.run(tiny_ranks.fsdp2_state, tmp_path)
