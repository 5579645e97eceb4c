"""Test AUC on mammography: each AUC loss, beside the logistic loss and LibAUC.

    pip install --no-deps libauc==2.0.1
    python bench/margin/mammography.py DATA

DATA holds mammography.npz, with `X` and `y`. Each seed draws a stratified 60/20/20 split and a
network with 32 hidden units. Every method gets six settings and 20 epochs of batch 256, with the
rate divided by 3 after each quarter. The setting and the epoch are chosen on the validation part.
"""

import argparse
import importlib.util
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from legendretron_fast import margin

EPOCHS, STAGES, BATCH = 20, 4, 256
Part = tuple[Tensor, Tensor]


class Trainer(NamedTuple):
    criterion: nn.Module
    optimizer: torch.optim.Optimizer
    next_stage: Callable[[], None] = lambda: None
    needs_positives: bool = False


class Method(NamedTuple):
    build: Callable[[nn.Module, float, float], Trainer]  # from the model, lr and positive rate
    settings: list[tuple[float, bool]]  # lr, and whether scores go through a sigmoid


def with_adam(criterion: nn.Module, **options: bool) -> Callable[..., Trainer]:
    return lambda model, lr, _: Trainer(
        criterion, torch.optim.Adam(model.parameters(), lr), **options
    )


def auc_margin(model: nn.Module, lr: float, rate: float) -> Trainer:
    criterion = margin.AUCMarginLoss(positive_rate=rate)
    optimizer = margin.PESG(model.parameters(), criterion, lr)
    return Trainer(criterion, optimizer, optimizer.next_stage)


def libauc_margin(model: nn.Module, lr: float, rate: float) -> Trainer:
    from libauc.losses import AUCMLoss
    from libauc.optimizers import PESG

    criterion = AUCMLoss(version="v1", device="cpu")
    optimizer = PESG(model.parameters(), criterion, lr, device="cpu", verbose=False)
    return Trainer(criterion, optimizer, optimizer.update_regularizer, needs_positives=True)


def methods() -> dict[str, Method]:
    adam = list(itertools.product([0.003, 0.02, 0.1], [False, True]))
    # The AUC-margin loss carries a factor of about 0.02 here, and bounded scores take large steps.
    pesg = [(0.03, False), (0.1, False), (0.3, False), (0.3, True), (0.9, True), (3.0, True)]
    logistic = [(lr, False) for lr in (0.001, 0.003, 0.01, 0.02, 0.05, 0.1)]
    result = {
        "logistic": Method(with_adam(nn.BCEWithLogitsLoss()), logistic),
        "pairwise squared hinge": Method(with_adam(margin.PairwiseAUCLoss()), adam),
        "pairwise square": Method(with_adam(margin.PairwiseAUCLoss(surrogate="square")), adam),
        "AUC-margin, PESG": Method(auc_margin, pesg),
    }
    if importlib.util.find_spec("libauc") is None:
        print("libauc is not installed, so it is left out")
        return result
    from libauc.losses import PairwiseAUCLoss

    pairwise = with_adam(PairwiseAUCLoss("squared_hinge", 1.0), needs_positives=True)
    result["LibAUC pairwise squared hinge"] = Method(pairwise, adam)
    result["LibAUC AUC-margin, PESG"] = Method(libauc_margin, pesg)
    return result


def split(X: np.ndarray, y: np.ndarray, seed: int) -> list[Part]:
    train, rest = train_test_split(np.arange(len(y)), test_size=0.4, stratify=y, random_state=seed)
    parts = train, *train_test_split(rest, test_size=0.5, stratify=y[rest], random_state=seed)
    X = (X - X[train].mean(0)) / X[train].std(0)
    return [(torch.tensor(X[part]).float(), torch.tensor(y[part]).float()) for part in parts]


def epochs(
    method: Method, lr: float, sigmoid: bool, parts: list[Part], seed: int
) -> Iterator[tuple[float, float]]:
    """Validation and test AUC after each epoch, until the run ends or diverges."""
    (x, y), *held_out = parts
    torch.manual_seed(seed)
    order = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
    trainer = method.build(model, lr, y.mean().item())
    for epoch in range(1, EPOCHS + 1):
        for rows in torch.randperm(len(y), generator=order).split(BATCH):
            if trainer.needs_positives and not y[rows].any():
                continue
            trainer.optimizer.zero_grad()
            trainer.criterion.zero_grad()  # LibAUC's optimiser does not hold alpha
            scores = model(x[rows])
            trainer.criterion(scores.sigmoid() if sigmoid else scores, y[rows]).backward()
            trainer.optimizer.step()
        if epoch % (EPOCHS // STAGES) == 0:
            trainer.next_stage()
            for group in trainer.optimizer.param_groups:
                group["lr"] /= 3
        scored = [(labels, model(features).detach()) for features, labels in held_out]
        if not all(scores.isfinite().all() for _, scores in scored):
            return
        yield roc_auc_score(*scored[0]), roc_auc_score(*scored[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of data files")
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    arguments = parser.parse_args()
    path = arguments.data / "mammography.npz"
    if not path.is_file() or arguments.seeds < 2:
        parser.error(f"needs the file {path}, and at least 2 seeds")
    with np.load(path) as data:
        X, y = data["X"], data["y"] == data["y"].max()
    torch.set_num_threads(1)

    for name, method in methods().items():
        tests, chosen = [], []
        for seed in range(arguments.seeds):
            parts = split(X, y, seed)
            runs = [
                (validation, test, setting)
                for setting in method.settings
                for validation, test in epochs(method, *setting, parts, seed)
            ]
            _, test, setting = max(runs, key=lambda run: run[0])
            tests.append(test)
            chosen.append(setting)
        error = statistics.stdev(tests) / math.sqrt(len(tests))
        print(f"{name:<30} {statistics.mean(tests):.4f} ± {error:.4f}  {chosen}", flush=True)


if __name__ == "__main__":
    main()
