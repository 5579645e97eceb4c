"""What `save_pretrained` keeps of the loss, and `restore`."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import tiny_models as tiny
from support.tiny_models import VOCABULARY
from torch.testing import assert_close

import legendretron_fast as lf
from legendretron_fast.modules.base import MulticlassLoss

patch, restore = lf.huggingface.patch, lf.huggingface.restore
TOKENS = tiny.batch("llama")["input_ids"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "huggingface-v1"
KINDS = [k for k in vars(lf).values() if isinstance(k, type) and issubclass(k, MulticlassLoss)]


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not lf.NoisyLabelLoss])
def test_every_kind_of_loss_trains_and_comes_back(kind, tmp_path):
    options = {"weight": torch.rand(VOCABULARY), "ignore_index": 7, "softcap": 9.0}
    try:
        loss = kind(num_classes=VOCABULARY, **options)
    except TypeError:
        loss = kind(**options)
    alone, (stock, model), inputs = (
        copy.deepcopy(loss),
        tiny.pair("llama", loss),
        tiny.batch("llama"),
    )
    tiny.enable_checkpointing(model)
    labels = inputs["labels"][:, 1:].flatten()
    logits = stock(inputs["input_ids"]).logits[:, :-1].flatten(0, 1)
    (expected := alone(logits, labels.masked_fill(labels == -100, 7))).backward()
    assert_close(tiny.step(model, inputs)[0].loss, expected)
    assert_close(loss.state_dict(), alone.state_dict())

    other = restore(reloaded(model, tmp_path), tmp_path)
    assert repr(other.legendretron.loss) == repr(loss) and not other.legendretron.loss.training
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(*(m.eval()(TOKENS, labels=TOKENS)[:2] for m in (other, model)))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 2000}], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "bert sequence"])
def test_the_folder_loads_in_stock_transformers_and_restores(name, options, tmp_path):
    loss = tiny.learned(tiny.classes(name), blocks=1, terms=4, objective="fenchel_young")
    loss.link.requires_grad_(False)
    stock, model = tiny.pair(name, loss)
    loaded, inputs = reloaded(model, tmp_path, **options), tiny.batch(name)
    assert_close(loaded(**inputs).logits, stock.eval()(**inputs).logits)
    random = torch.get_rng_state()
    assert restore(loaded, str(tmp_path)) is loaded
    assert torch.equal(torch.get_rng_state(), random)
    assert_close(loaded(**inputs)[:2], model.eval()(**inputs)[:2])
    assert [p.requires_grad for p in loaded.legendretron.parameters()] == [False, True, True]


def test_a_bfloat16_model_keeps_a_float32_loss(tmp_path):
    model = patch(tiny.build("llama"), tiny.learned()).bfloat16()
    other = restore(reloaded(model, tmp_path), tmp_path)
    assert other.dtype is torch.bfloat16
    assert_close(other.legendretron.loss.state_dict(), tiny.learned().state_dict(), rtol=0, atol=0)


def test_a_loss_of_the_users_own_class(tmp_path):
    class Own(lf.CanonicalLinkLoss):
        pass

    model = patch(tiny.build("llama"), Own(VOCABULARY))
    model.legendretron.loss.link.data += 1
    other = reloaded(model, tmp_path)
    with pytest.raises(ValueError, match=r"is a Own, .* patch the model with one"):
        restore(other, tmp_path)
    assert_close(restore(patch(other, Own(VOCABULARY)), tmp_path).state_dict(), model.state_dict())


def test_a_checkpoint_of_another_kind_of_loss_is_refused():
    state = patch(tiny.build("llama"), lf.SparsemaxLoss()).state_dict()
    with pytest.raises(RuntimeError, match=r"is a SparsemaxLoss, but .* a CrossEntropyLoss"):
        tiny.pair("llama")[1].load_state_dict(state, strict=False)


def test_format_version_1():
    """Written by `patch(tiny.build("gpt2"), tiny.learned(label_smoothing=0.1)).save_pretrained`."""
    model = restore(hf.GPT2LMHeadModel.from_pretrained(FIXTURE), FIXTURE)
    expected = load_file(FIXTURE / "expected.safetensors")
    output = model(expected["tokens"], labels=expected["tokens"])
    found = output.loss, output.logits.log_softmax(-1)
    assert_close(found, (expected["loss"], expected["logits"]), rtol=1e-4, atol=1e-5)


def described(**changes):
    def change(tensors):
        record = json.loads(bytes(tensors["legendretron._extra_state"].tolist())) | changes
        text = list(json.dumps(record).encode())
        tensors["legendretron._extra_state"] = torch.tensor(text, dtype=torch.uint8)

    return change


DAMAGE = {
    "format version 2.*upgrade": described(version=2),
    "is a LinearLoss, which": described(**{"class": "LinearLoss"}),
    "cannot build the LegendreTronLoss.*'new'": described(options={"new": 1}),
    "needs the entries": described(options=None),
    "is damaged": lambda tensors: tensors["legendretron._extra_state"].fill_(200),
    "Missing key.*link": lambda tensors: tensors.pop("legendretron.loss.link"),
    "holds no loss": lambda tensors: tensors.pop("legendretron._extra_state"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_or_later_file_is_refused(words, tmp_path):
    tensors, model = load_file(FIXTURE / "model.safetensors"), tiny.build("gpt2")
    DAMAGE[words](tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match=words):
        restore(model, tmp_path)
    assert not hasattr(model, "legendretron")


def test_a_wrong_folder_is_explained(tmp_path):
    model = tiny.build("gpt2")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        restore(model, tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="holds none of"):
        restore(model, tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(ValueError, match="is not an index"):
        restore(model, tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="cannot read"):
        restore(model, tmp_path)
    with pytest.raises(ValueError, match=r"num_classes=53, but .* has 5 classes"):
        restore(tiny.build("bert sequence"), FIXTURE)


def test_a_classifiers_noise_table_learns_and_comes_back(tmp_path):
    model = patch(tiny.build("bert token"), lf.NoisyLabelLoss(tiny.LABELS))
    before = copy.deepcopy(model.legendretron.loss.state_dict())
    tiny.step(model, tiny.batch("bert token"))
    after = model.legendretron.loss.state_dict()
    assert not all(torch.equal(before[key], after[key]) for key in before)
    other = restore(reloaded(model, tmp_path), tmp_path)
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_language_model_that_was_saved_with_a_noise_table():
    """Release 0.1.0 wrote it after one step of `tiny.build("gpt2")`, with n_embd=4."""
    folder = FIXTURE.with_name("huggingface-noisy-v1")
    model = restore(hf.GPT2LMHeadModel.from_pretrained(folder), folder)
    stored = load_file(folder / "model.safetensors")["legendretron.loss.counts"]
    assert isinstance(model.legendretron.loss, lf.NoisyLabelLoss) and stored.any()
    assert torch.equal(model.legendretron.loss.state_dict()["counts"][:, :-1], stored[:, :-1])
    output, gradients = tiny.step(model.train(), tiny.batch("gpt2"))
    assert output.logits is None and all(grad.isfinite().all() for grad in gradients.values())
