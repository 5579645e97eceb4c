"""`demo`: speed and accuracy on a generated problem, with no file and no extras."""

import argparse
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._benchmark import cases, measure
from .._train import named_losses
from .._train.loop import Linear, Recipe, train, with_label_noise

_CLASSES, _FEATURES = 1000, 128  # as in aloi
_TRAIN_ROWS, _TEST_ROWS = 40_000, 5_000
_SPREAD = 2.0  # of a class around its centre, whose features have spread 1
_RECIPE = Recipe(epochs=8)
_UNIFORM_NOISE, _PAIR_NOISE = 0.5, 0.4
_LOSSES = "cross_entropy", "noisy_label", "canonical", "legendretron"
_LABELS = {
    cases.BASELINE: "F.cross_entropy, eager",
    "fused": "LegendreTronLoss, fused",
    "reference": "the same in plain PyTorch",
    "paper": "the same the paper's way",
}


def add_parser(commands: Any) -> None:
    summary = "show speed and accuracy on a generated problem"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=run)


def _show_speed() -> None:
    problem = cases.Problem(_RECIPE.batch_size, _CLASSES)
    print(f"Forward plus backward, {problem.rows} rows x {_CLASSES:,} classes, float32:")
    steps = cases.steps("legendretron", problem, ["reference", "paper"])
    for record in measure.compare(steps, "cpu", 0.5):
        label = _LABELS[record["case"]]
        print(f"  {label:<28}{record['median_ms']:>8.2f} ms{record['ratio']:>8.2f} x")


def _fit(loss: str, x: Tensor, y: Tensor, test_x: Tensor, test_y: Tensor) -> str:
    torch.manual_seed(0)
    model, criterion = Linear(_FEATURES, _CLASSES), named_losses.build(loss, _CLASSES, {})
    start = time.perf_counter()
    train(model, criterion, x, y, _RECIPE)
    seconds = time.perf_counter() - start
    trained: Any = criterion
    with torch.no_grad():
        accuracy = (trained.predict(model(test_x)) == test_y).float().mean()
    return f"  {type(criterion).__name__:<28}{accuracy:>8.1%} test accuracy{seconds:>7.1f} s"


def run(args: argparse.Namespace) -> int:
    machine = measure.machine("cpu")
    print("C++ kernels on {hardware} ({instruction_set}, {threads} threads).\n".format(**machine))
    _show_speed()

    print(
        f"\nThe data below is synthetic: {_CLASSES:,} Gaussian clusters in {_FEATURES} dimensions, "
        f"shaped like aloi.\nA linear model trains on {_TRAIN_ROWS:,} rows for "
        f"{_RECIPE.epochs} epochs. The test labels are clean."
    )
    torch.manual_seed(0)
    y = torch.randint(_CLASSES, (_TRAIN_ROWS + _TEST_ROWS,))
    x = torch.randn(_CLASSES, _FEATURES)[y] + _SPREAD * torch.randn(len(y), _FEATURES)
    x /= x.std()
    test, x, y = (x[_TRAIN_ROWS:], y[_TRAIN_ROWS:]), x[:_TRAIN_ROWS], y[:_TRAIN_ROWS]
    uniform = with_label_noise(y.numpy(), _CLASSES, _UNIFORM_NOISE, np.random.default_rng(0))
    paired = (y + (torch.rand(len(y)) < _PAIR_NOISE)) % _CLASSES
    for title, labels in {
        "Clean labels": y,
        f"{_UNIFORM_NOISE:.0%} of the training labels wrong at random": torch.from_numpy(uniform),
        f"{_PAIR_NOISE:.0%} of the training labels sent to the next class": paired,
    }.items():
        print(f"\n{title}:")
        for loss in _LOSSES:
            print(_fit(loss, x, labels, *test), flush=True)
    return 0
