"""The cases of `noisy_swap.py`: ordinary training runs, with AdamW's defaults and nothing tuned.

Every case has two forms. The validation form, on which all settings were chosen, has other seeds
and scores other rows, and where there are enough it trains on other rows or classes too.
"""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import experiment
import numpy as np
import swap_texts
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Cosines(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return 30 * F.normalize(input) @ F.normalize(self.weight).T


def convolutions(_: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (1, 16), (16, 32), (32, 64):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, classes))
    return net.to(memory_format=torch.channels_last)


def hidden(width: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, classes))


def hidden_cosines(width: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 128), nn.ReLU(), Cosines(128, classes))


def wrong_start(width: int, classes: int) -> nn.Module:
    """Confident, and no better than chance."""
    model = nn.Linear(width, classes)
    model.weight.data *= 10
    return model


class Case(NamedTuple):
    set: str
    noise: str
    model: Callable[[int, int], nn.Module]
    rate: float
    epochs: int
    batch: int
    each: int = 0  # training rows for each class, if not all
    tail: int = 0  # the largest class over the smallest
    mixup: float = 0  # its α. The labels are then smoothed by 0.1, as in timm.


NOISY = {
    "cifar-real": Case("cifar100n", "real", hidden, 0.003, 30, 256),
    "banking-uniform": Case("banking77", "uniform 0.5", hidden, 0.003, 30, 256),
    "banking-pair": Case("banking77", "pair 0.4", hidden, 0.003, 30, 256),
    "omniglot-uniform": Case("omniglot", "uniform 0.4", convolutions, 0.003, 20, 64),
    "omniglot-light": Case("omniglot", "uniform 0.2", convolutions, 0.003, 20, 64),
    "aloi-uniform": Case("aloi", "uniform 0.5", nn.Linear, 0.01, 20, 256),
    "aloi-pair": Case("aloi", "pair 0.4", nn.Linear, 0.01, 20, 256),
    "banking-third": Case("banking77", "third 0.4", hidden, 0.003, 30, 256),
    "aloi-third": Case("aloi", "third 0.4", nn.Linear, 0.01, 20, 256),
}
CLEAN = {
    "identities-clean": Case("identities 5", "none", Cosines, 0.1, 3, 128),
    "identities-slow": Case("identities 10", "none", Cosines, 0.01, 4, 128),
    "banking-5shot": Case("banking77", "none", hidden, 0.003, 4, 32, each=5),
    "banking-10shot-cosine": Case("banking77", "none", Cosines, 0.01, 4, 32, each=10),
    "banking-5shot-long": Case("banking77", "none", hidden_cosines, 0.001, 20, 32, each=5),
    "banking-1epoch": Case("banking77", "none", hidden, 0.001, 1, 64),
    "banking-slow": Case("banking77", "none", hidden_cosines, 0.0001, 3, 64),
    "banking-tail": Case("banking77", "none", hidden, 0.001, 4, 64, tail=50),
    "banking-wrong-start": Case("banking77", "none", wrong_start, 0.003, 4, 64),
    "cifar-10shot": Case("cifar100n", "none", hidden, 0.003, 4, 32, each=10),
    "cifar-2epochs": Case("cifar100n", "none", hidden, 0.003, 2, 128),
    "cifar-cosine": Case("cifar100n", "none", hidden_cosines, 0.003, 4, 128),
    "cifar-tail": Case("cifar100n", "none", hidden, 0.003, 10, 128, tail=50),
    "cifar-30shot": Case("cifar100n", "none", hidden, 0.003, 4, 32, each=30),
    "cifar-weak": Case("cifar100n 16", "none", hidden, 0.003, 4, 128),
    "cifar-weak-20shot": Case("cifar100n 16", "none", hidden, 0.003, 10, 32, each=20),
    "aloi-1epoch": Case("aloi", "none", nn.Linear, 0.01, 1, 128),
    "aloi-cosine": Case("aloi", "none", hidden_cosines, 0.003, 2, 128),
    "aloi-tail": Case("aloi", "none", nn.Linear, 0.01, 10, 128, tail=20),
    "letter-2epochs": Case("letter", "none", hidden, 0.003, 2, 64),
    "letter-tail": Case("letter", "none", hidden, 0.003, 10, 64, tail=50),
    "dna-short": Case("dna", "none", hidden, 0.001, 2, 32, each=100),
    "dna-wrong-start": Case("dna", "none", wrong_start, 0.01, 4, 32),
    "satimage-short": Case("satimage", "none", hidden_cosines, 0.001, 2, 32),
    "usps-10shot": Case("usps", "none", hidden_cosines, 0.003, 4, 16, each=10),
    "omniglot-3epochs": Case("omniglot", "none", convolutions, 0.003, 3, 64),
    "cifar-clean": Case("cifar100n", "none", hidden, 0.003, 30, 256),
}
MIXUP = {
    f"banking-{name}, mixup {alpha}": Case("banking77", noise, hidden, 0.003, 30, 256, mixup=alpha)
    for name, noise in (("pair", "pair 0.4"), ("clean", "none"))
    for alpha in (0.2, 0.8)
}
UNSEEN = {
    "news-real": Case("news", "real", hidden, 0.003, 30, 256),
    "encoder-clean": Case("banking77 text", "none", swap_texts.Encoder, 0.0002, 3, 32, each=20),
    "encoder-pair": Case("banking77 text", "pair 0.3", swap_texts.Encoder, 0.0002, 8, 32, each=20),
}
CASES = NOISY | CLEAN | MIXUP | UNSEEN


class Data(NamedTuple):
    X: np.ndarray
    truth: np.ndarray
    given: np.ndarray
    known: np.ndarray  # the rows to train on
    scored: np.ndarray


def _identities(each: int, final: bool) -> Data:
    """500 points on a sphere, each seen a few times through noise."""
    rng = np.random.default_rng(0 if final else 1)
    y, centres = np.tile(np.arange(500), each + (2 if final else 10)), rng.normal(size=(500, 32))
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    X = centres[y] + 0.1 * rng.normal(size=(len(y), 32))
    return Data(X, y, y, np.arange(500 * each), np.arange(500 * each, len(y)))


def _with_real_noise(folder: Path, name: str, final: bool) -> Data:
    with np.load(str(experiment.find(folder, name))) as archive:
        X, truth, given, split = (archive[key] for key in ("X", "y_clean", "y_noisy", "split"))
    X, rows = X.astype("f4") - X.astype("f4").mean(0), np.flatnonzero(split == 0)
    if final:
        known, scored = rows[:15000], np.flatnonzero(split == 1)
    elif name == "cifar100n":
        known, scored = rows[15000:30000], rows[30000:]
    else:
        scored = np.random.default_rng(1).permutation(rows)[:1500]
        known = np.setdiff1d(np.flatnonzero(split < 2), scored)
    return Data(X / X.std(), truth, given, known, scored)


@functools.cache
def read(folder: Path, name: str, final: bool) -> Data:
    name, _, number = name.partition(" ")
    if name == "identities":
        return _identities(int(number), final)
    if name == "news":
        X, truth, given, trains = swap_texts.news(folder)
        return Data(X, truth, given, np.flatnonzero(trains), np.flatnonzero(~trains))
    if name in ("banking77", "cifar100n"):
        data = _with_real_noise(folder, name, final)
        if number == "text":
            with np.load(str(experiment.find(folder, name))) as archive:
                return data._replace(X=swap_texts.tokens(archive["text"]), scored=data.scored[::3])
        X = data.X[:, : int(number)] if number else data.X  # with few features, classes overlap
        return data._replace(X=X / X.std())
    X, y = experiment.load(folder, name)
    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, "f4")
    place = np.argsort(np.random.default_rng(0).permutation(len(y))) / len(y)
    held = place < 0.2 if final else (place >= 0.2) & (place < 0.4)
    known = place >= (0.2 if final else 0.4)
    if name == "omniglot":
        kept = y % 8 == (3 if final else 5)
        with np.load(str(experiment.find(folder, name))) as archive:
            drawer = archive["drawer"][kept]
        X, y, held = (
            X[kept].reshape(-1, 1, 28, 28),
            y[kept] // 8,
            drawer > 16 if final else drawer <= 4,
        )
        return Data((X - X.mean()) / X.std(), y, y, np.flatnonzero(~held), np.flatnonzero(held))
    if name == "aloi":
        kept = y % 4 == (2 if final else 0)
        X, y = X[kept], y[kept] // 4
        held = np.random.default_rng(0).random(len(y)) < 0.2 if final else held[kept]
        known = ~held
    X = (X - X.mean(0)) / (X.std(0) + 0.1)
    return Data(X, y, y, np.flatnonzero(known), np.flatnonzero(held))


class Problem:
    """A case's rows and labels. The seed draws the noise, the model's start and the batches."""

    def __init__(self, folder: Path, name: str, seed: int, final: bool) -> None:
        self.case = case = CASES[name]
        self.seed = seed = seed + (0 if final else 100)
        data = read(folder, case.set, final)
        self.X, self.truth = torch.as_tensor(data.X).float(), torch.tensor(data.truth).long()
        self.classes, self.scored, known = int(data.truth.max()) + 1, data.scored, data.known
        if case.each or case.tail:
            rng, parts = np.random.default_rng(seed), []
            for rank, label in enumerate(rng.permutation(self.classes)):
                share = (case.tail or 1) ** (-rank / (self.classes - 1))
                size = case.each or max(2, round(len(known) / self.classes * share))
                parts.append(rng.permutation(known[data.truth[known] == label])[:size])
            known = np.concatenate(parts)
        torch.manual_seed(seed)
        kind, _, amount = case.noise.partition(" ")
        step = torch.randint(1, self.classes, self.truth.shape) if kind == "uniform" else 1
        moved = torch.rand(self.truth.shape) < float(amount or 0)
        moved &= (self.truth % 3 == 0) | (kind != "third")  # pair noise in every third class
        self.labels = (self.truth + step * moved) % self.classes
        if kind == "real":
            self.labels = torch.tensor(data.given).long()
        self.known = torch.tensor(known)
        self.wrong = (self.labels != self.truth)[self.known].float().mean().item()

    def epochs(self, criterion: Any, count: int | None = None) -> Iterator[float]:
        """Train, and give the accuracy on the scored rows' true labels after each epoch."""
        case, rng = self.case, np.random.default_rng(self.seed)
        model, count = case.model(self.X.shape[1], self.classes), count or case.epochs
        optimiser = torch.optim.AdamW(model.parameters(), case.rate, fused=True)
        for epoch in range(count):
            optimiser.param_groups[0]["lr"] = (
                case.rate * (1 + math.cos(math.pi * epoch / count)) / 2
            )
            for rows in self.known[torch.randperm(len(self.known))].split(case.batch):
                x, target = self.X[rows], self.labels[rows]
                if case.mixup:
                    share = float(rng.beta(case.mixup, case.mixup))
                    dense = 0.9 * F.one_hot(target, self.classes) + 0.1 / self.classes
                    x, target = (torch.lerp(t.flip(0), t, share) for t in (x, dense))
                criterion.batch = rows  # for a loss that keeps something for each example
                optimiser.zero_grad()
                criterion(model(x), target).backward()
                optimiser.step()
            with torch.no_grad():
                guesses = model.eval()(self.X[self.scored]).argmax(1)
            model.train()
            yield 100 * (guesses == self.truth[self.scored]).float().mean().item()
