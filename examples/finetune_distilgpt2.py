"""Fine-tune distilgpt2 for a few steps on a text file, with cross-entropy and the learned losses.

    pip install transformers
    python examples/finetune_distilgpt2.py some_text.txt

Each loss starts from the same weights and sees the same batches, in a process of its own so that
the peaks of memory can be compared. The last tenth of the text is held out.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import legendretron_fast as lf

LOSSES = ("unfused", "cross-entropy", "legendretron", "canonical")


class UnfusedHead(nn.Module):
    """PyTorch's own way, for comparison: it holds all the logits."""

    def forward(self, features: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(features, weight).flatten(0, 1), target.flatten())


def make_head(loss: str, classes: int) -> nn.Module:
    if loss == "unfused":
        return UnfusedHead()
    if loss == "cross-entropy":
        return lf.LinearLoss(lf.CrossEntropyLoss())
    learned = lf.LegendreTronLoss if loss == "legendretron" else lf.CanonicalLinkLoss
    return lf.LinearLoss(learned(classes))


def next_token_loss(model: PreTrainedModel, head: nn.Module, tokens: Tensor) -> Tensor:
    # The model's own head is skipped. Its weight, tied to the embedding, goes to ours.
    features = model.base_model(tokens[:, :-1], use_cache=False).last_hidden_state
    return head(features, model.get_output_embeddings().weight, tokens[:, 1:])


@torch.no_grad()
def log_loss(model: PreTrainedModel, head: nn.Module, windows: Tensor, batch_size: int) -> float:
    """Nats a token. Each of these losses is −log p of the true token under its own link."""
    model.eval()
    batches = windows.split(batch_size)
    return sum(next_token_loss(model, head, b).item() * len(b) for b in batches) / len(windows)


def peak_mebibytes(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class Result(NamedTuple):
    step_seconds: float
    peak_mebibytes: float
    before: float
    after: float


def finetune(loss: str, train: Tensor, held_out: Tensor, options: argparse.Namespace) -> Result:
    train, held_out = train.to(options.device), held_out.to(options.device)
    torch.manual_seed(options.seed)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    head = make_head(loss, len(model.get_output_embeddings().weight)).to(options.device)
    optimizer = torch.optim.AdamW(
        [*model.parameters(), *head.parameters()], lr=options.learning_rate, fused=True
    )
    before = log_loss(model, head, held_out, options.batch_size)

    torch.manual_seed(options.seed)  # the same batches and dropout for every loss
    model.train()
    seconds = []
    for batch in torch.randint(len(train), (options.steps, options.batch_size)):
        start = time.perf_counter()
        value = next_token_loss(model, head, train[batch])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        value.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    after = log_loss(model, head, held_out, options.batch_size)
    return Result(statistics.median(seconds), peak_mebibytes(options.device), before, after)


def windows(options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Training and held-out windows of `context` inputs and one more token."""
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    length = options.context + 1
    count = len(tokens) // length
    if count < 2:
        sys.exit(
            f"{options.text} has {len(tokens)} tokens, and --context {options.context} needs at "
            f"least {2 * length}"
        )
    every = torch.tensor(tokens[: count * length]).view(count, length)
    split = count - max(1, count // 10)
    return every[:split], every[split:][: options.held_out]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    parser.add_argument("--steps", type=positive, default=5)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--context", type=positive, default=128, help="tokens in a window")
    parser.add_argument("--held-out", type=positive, default=16, help="windows, at most")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    train, held_out = windows(options)
    print(f"{'loss':<14}{'s/step':>8}{'peak MiB':>10}   held-out log loss")
    for loss in options.losses:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak, before, after = process.submit(
                finetune, loss, train, held_out, options
            ).result()
        print(f"{loss:<14}{seconds:8.2f}{peak:10.0f}   {before:.4f} -> {after:.4f}", flush=True)


if __name__ == "__main__":
    main()
