"""The fine-tuning example, on a tiny random GPT-2 that needs no download."""

import importlib
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
TEXT = "the cat sat on the mat. " * 40


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("finetune_distilgpt2")


@pytest.fixture
def arguments(tmp_path):
    symbols = [*sorted(set(TEXT.replace(" ", "Ġ"))), "<|endoftext|>"]
    vocabulary = {symbol: i for i, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=300, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    return [str(tmp_path / "text"), f"--model={tmp_path}", "--context=16", "--learning-rate=0.01"]


def test_every_loss_learns_and_the_fused_head_follows_the_unfused(example, arguments):
    options = example.parse(arguments)
    data = example.windows(options)
    results = {loss: example.finetune(loss, data, options) for loss in example.LOSSES}
    assert all(result.after < 0.9 * result.before for result in results.values())
    assert results["cross-entropy"].after == pytest.approx(results["unfused"].after, rel=1e-4)
    assert results["legendretron"].before == pytest.approx(results["unfused"].before, rel=0.01)


def test_the_command_prints_memory_and_log_loss(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *arguments, "--losses", "legendretron"])
    example.main()
    assert re.search(
        r"legendretron +[1-9]\d+ +[1-4]\.\d+ +5\.\d+ -> [1-4]\.", capsys.readouterr().out
    )


def test_the_command_compares_step_times(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *arguments, "--time", "--steps=2"])
    example.main()
    assert re.search(r"unfused +\S+ +1\.00\n(.* \d+\.\d\d\n){3}", capsys.readouterr().out)


def test_a_missing_or_short_text_is_explained(example, arguments):
    with pytest.raises(SystemExit, match=r"cannot read nowhere\.txt"):
        example.windows(example.parse(["nowhere.txt"]))
    with pytest.raises(SystemExit, match="has 960 tokens, and --context 500 needs at least 1500"):
        example.windows(example.parse([*arguments, "--context=500"]))
