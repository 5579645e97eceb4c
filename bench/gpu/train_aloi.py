"""Train a linear model through the compiled Triton kernels, beside the C++.

    python bench/gpu/train_aloi.py aloi.libsvm.xz

It takes `LegendreTronLoss`, `NoisyLabelLoss`, and the first of those through `LinearLoss`. Each
time the two models share their start and their batches, and each follows its own gradients. It
exits with 1 unless every step's two losses are within 1e-4. Without a GPU the kernels run on
softgpu. It needs the `train` extra.
"""

import argparse
import copy
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)
import card
import numpy as np
import torch
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import legendretron_fast as lf
from legendretron_fast._files import files
from legendretron_fast._ops.extension import MissingKernelsError
from legendretron_fast.estimators import LegendreTronClassifier

TOLERANCE = 1e-4
LOSSES = "LegendreTronLoss", "NoisyLabelLoss", "LinearLoss"
_BATCH, _RATE = 256, 0.01
_WARM_UP, _WRONG = 1000, 0.3  # steps, and the share of labels that go to the next class


def steps(
    model: nn.Module, criterion: nn.Module, batches: list[tuple[Tensor, Tensor]], device: str
) -> Iterator[float]:
    model, criterion = model.to(device), criterion.to(device)
    optimiser = torch.optim.Adam([*model.parameters(), *criterion.parameters()], _RATE)
    for x, y in batches:
        optimiser.zero_grad()
        x, y = x.to(device), y.to(device)
        if isinstance(criterion, lf.LinearLoss):
            loss = criterion(x, model.weight, y, model.bias)
        else:
            loss = criterion(model(x), y)
        loss.backward()
        optimiser.step()
        yield loss.item()


def _taught(model: nn.Module, features: Tensor, labels: Tensor) -> lf.NoisyLabelLoss:
    """A new table would be cross-entropy throughout, so this trains until it corrects."""
    criterion = lf.NoisyLabelLoss(int(labels.max()) + 1)
    drawn = torch.randint(len(labels), (_WARM_UP, _BATCH))
    for _ in steps(model, criterion, [(features[rows], labels[rows]) for rows in drawn], "cpu"):
        pass
    print(f"after {_WARM_UP} steps in C++, the noise rate is {criterion.noise_rate():.2f}")
    return criterion


def compare(X: Any, y: np.ndarray, loss: str, count: int, device: str) -> bool:
    """Whether the two backends' losses agree at each of `count` steps."""
    torch.manual_seed(0)
    dense = X if isinstance(X, np.ndarray) else X.toarray()
    features = torch.from_numpy(StandardScaler().fit_transform(dense)).float()
    classes, indices = np.unique(y, return_inverse=True)
    labels = torch.from_numpy(indices)
    model = nn.Linear(features.shape[1], len(classes))
    criterion: Any = lf.LegendreTronLoss(len(classes))
    if loss == "NoisyLabelLoss":
        labels = (labels + (torch.rand(len(labels)) < _WRONG)) % len(classes)
        criterion = _taught(model, features, labels)
    drawn = (rows for _ in itertools.count() for rows in torch.randperm(len(y)).split(_BATCH))
    batches = [(features[rows], labels[rows]) for rows in itertools.islice(drawn, count)]
    runs = []
    for backend, place in ("triton", device), ("cpu", "cpu"):
        own_model, own = copy.deepcopy((model, criterion))
        own.backend = backend
        own = lf.LinearLoss(own, chunk_rows=_BATCH // 2) if loss == "LinearLoss" else own
        runs.append(steps(own_model, own, batches, place))
    print(loss)
    print(f"{'step':>4}{'Triton':>12}{'C++':>12}{'difference':>12}")
    gaps = []
    for step, (triton, cpp) in enumerate(zip(*runs, strict=True), 1):
        gaps.append(abs(triton - cpp))
        print(f"{step:4}{triton:12.6f}{cpp:12.6f}{gaps[-1]:12.1e}", flush=True)
    within = sum(gap <= TOLERANCE for gap in gaps)
    print(f"{within} of {count} steps are within {TOLERANCE}; at most {np.max(gaps):.1e} apart.")
    return within == count


def accuracy(X: Any, y: np.ndarray) -> float:
    """Of the estimator's default recipe, on a fifth of the rows that it did not see."""
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
    model = LegendreTronClassifier(backend="triton", dtype="float32", random_state=0, verbose=True)
    return model.fit(X, y).score(X_test, y_test)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="a LIBSVM or .npz file")
    add("--steps", type=int, default=50, help="default: 50")
    add("--losses", nargs="+", choices=LOSSES, default=LOSSES, help="default: all")
    add(
        "--to-the-end",
        action="store_true",
        help="on a real GPU: instead, train with the default recipe and report test accuracy",
    )
    args, emulated = parser.parse_args(argv), not torch.cuda.is_available()
    if args.steps < 1:
        parser.error(f"argument --steps: must be 1 or more, got {args.steps}")
    if args.to_the_end and emulated:
        parser.error("--to-the-end needs a real GPU, and torch sees none")
    try:
        data = files.read(args.data)
        if data.y is None:
            raise ValueError(f"{args.data} has no labels")
        with card.in_use(emulated) as gpu:
            print(f"{args.data.name}, {len(data.y):,} rows, on {gpu.card}")
            if not args.to_the_end:
                agree = [compare(data.X, data.y, n, args.steps, gpu.device) for n in args.losses]
                return 0 if all(agree) else 1
            print(f"test accuracy {accuracy(data.X, data.y):.2%}")
            return 0
    except (ValueError, OSError, MissingKernelsError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
