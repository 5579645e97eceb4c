"""Fine-tune distilgpt2 on a text, as it is and patched with each of three losses.

    pip install transformers
    python examples/finetune_distilgpt2.py [some_text.txt]

Each loss starts from the same weights and sees the same batches, in a process of its own so that
the peaks of memory can be compared. The last tenth of the text is held out, and the tenth before it
is for choosing the learning rates.
"""

import argparse
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import legendretron_fast as lf

LOSSES = {
    "unfused": None,  # the stock model, which holds all the logits
    "cross-entropy": lambda classes: lf.CrossEntropyLoss(),
    "legendretron": lf.LegendreTronLoss,
    "canonical": lf.CanonicalLinkLoss,
}


def set_up(
    name: str, options: argparse.Namespace
) -> tuple[PreTrainedModel, Callable[[Tensor], None]]:
    """The model, and its training step."""
    torch.manual_seed(options.seed)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(bool(re.search(options.train, key)))

    if make_loss := LOSSES[name]:
        lf.huggingface.patch(model, make_loss(model.config.vocab_size))
        parameters = lf.huggingface.parameter_groups(model, options.loss_rate)
    else:
        parameters = model.parameters()
    optimizer = torch.optim.AdamW(parameters, options.learning_rate, weight_decay=0, fused=True)

    def step(tokens: Tensor) -> None:
        tokens = tokens.to(options.device)
        value = model.train()(tokens, labels=tokens, use_cache=False).loss
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        value.item()  # waits for a GPU

    return model, step


@torch.no_grad()
def log_loss(model: PreTrainedModel, windows: Tensor) -> float:
    """Nats a token. Each of these losses is −log p of the true token under its own link."""
    model.eval()
    one_by_one = windows.to(model.device).split(1)  # so that training makes the peak of memory
    return statistics.mean(model(window, labels=window).loss.item() for window in one_by_one)


def peak_mebibytes(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class Windows(NamedTuple):
    train: Tensor
    validation: Tensor
    held_out: Tensor


class Result(NamedTuple):
    peak_mebibytes: float
    validation: float
    before: float
    after: float


def batches(train: Tensor, options: argparse.Namespace) -> Tensor:
    """The same batches, and then the same dropout, for every loss."""
    torch.manual_seed(options.seed)
    order = torch.randperm(len(train))
    return train[order[torch.arange(options.steps * options.batch_size) % len(train)]].view(
        options.steps, options.batch_size, -1
    )


def finetune(name: str, text: Windows, options: argparse.Namespace) -> Result:
    model, step = set_up(name, options)
    before = log_loss(model, text.held_out)
    for tokens in batches(text.train, options):
        step(tokens)
    validation, after = log_loss(model, text.validation), log_loss(model, text.held_out)
    return Result(peak_mebibytes(options.device), validation, before, after)


def step_seconds(train: Tensor, options: argparse.Namespace) -> dict[str, float]:
    """Medians over steps that the losses take in turn, after one step each to warm up."""
    steps = {name: set_up(name, options)[1] for name in options.losses}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for tokens in batches(train, options):
        for name, step in steps.items():
            start = time.perf_counter()
            step(tokens)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:] or times) for name, times in seconds.items()}


def read(path: Path | None) -> str:
    if path is None:  # the language reference that comes with Python, each paragraph once
        paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
        return "\n".join(dict.fromkeys(paragraphs))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")


def windows(options: argparse.Namespace) -> Windows:
    text, length = read(options.text), options.context
    if length < 2:
        sys.exit(f"--context must be at least 2, got {length}")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    count = len(tokens) // length
    if count < 3:
        sys.exit(
            f"{options.text or 'the text'} has {len(tokens)} tokens, and --context {length} needs "
            f"at least {3 * length}"
        )
    tenth = max(1, count // 10)
    every = torch.tensor(tokens[: count * length]).view(count, length)
    train, *rest = every.split([count - 2 * tenth, tenth, tenth])
    spread = torch.linspace(0, tenth - 1, min(tenth, options.held_out)).round().long()
    return Windows(train, *(part[spread] for part in rest))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, nargs="?", help="a UTF-8 text file; by default Python's reference")
    add("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    add("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    add("--time", action="store_true", help="compare step times, and nothing else")
    add("--steps", type=positive, default=5)
    add("--batch-size", type=positive, default=8)
    add("--context", type=positive, default=128, help="tokens in a window")
    add("--held-out", type=positive, default=16, help="windows, at most; as many for validation")
    add("--train", default="", metavar="REGEX", help="train only the weights whose names match")
    add("--learning-rate", type=float, default=5e-5)
    add("--loss-rate", type=float, default=1e-2, help="the learning rate of the loss")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    text = windows(options)
    if options.time:
        seconds = step_seconds(text.train, options)
        print(f"{'loss':<14}{'s/step':>8}   of {options.losses[0]}")
        for name, value in seconds.items():
            print(f"{name:<14}{value:8.2f}   {value / seconds[options.losses[0]]:.2f}")
        return
    print(f"{'loss':<14}{'peak MiB':>8}   validation   held-out log loss")
    for name in options.losses:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, validation, *held_out = process.submit(finetune, name, text, options).result()
        change = "{:.4f} -> {:.4f}".format(*held_out)
        print(f"{name:<14}{peak:8.0f}   {validation:10.4f}   {change}", flush=True)


if __name__ == "__main__":
    main()
