"""Whether a canonical link that was learned on one problem helps on a smaller one."""

import argparse
import functools
import math
from typing import Any

import experiment
import numpy as np
import torch

import legendretron_fast as lf
from legendretron_fast._train.loop import Recipe, train, with_label_noise
from legendretron_fast.estimators._features import Scaling

# A set, and which of its classes. The two parts of aloi share none.
PARTS = {
    "aloi, first": ("aloi", range(200)),
    "aloi, other": ("aloi", range(200, 230)),
    **{name: (name, range(1000)) for name in ("letter", "vowel", "iris")},
}
PAIRS = [
    ("aloi, first", "aloi, other"),
    ("aloi, first", "letter"),
    ("aloi, first", "iris"),
    ("letter", "aloi, other"),
    ("letter", "vowel"),
]
SOURCE_NOISE, NOISES = 0.5, (0.5, 0.0)
METHODS = "CE", "Fresh link", "Carried", "Carried, frozen"
_BATCH, _RATE, _SOURCE_STEPS, _TARGET_STEPS = 256, 0.02, 1500, 500


class Problem:
    def __init__(self, args: argparse.Namespace, part: str, noise: float, seed: int) -> None:
        name, classes = PARTS[part]
        X, y = experiment.load(args.data, name)
        kept = np.isin(y, classes)
        X, y = X[kept], y[kept] - classes.start
        rng = np.random.default_rng(seed)
        fit, test = experiment.split(len(y), rng)
        self.classes, self.seed, self.epochs = int(y.max()) + 1, seed, args.epochs
        self.labels = torch.from_numpy(with_label_noise(y[fit], self.classes, noise, rng))
        self.X, self.test = X[fit], (X[test], y[test])
        self.scaling = Scaling.of(self.X, None, "standard")

    def accuracy(self, criterion: Any, steps: int) -> float:
        """Train a linear model and `criterion`, and test them on clean labels."""
        torch.manual_seed(self.seed)
        count = len(self.labels)
        epochs = self.epochs or round(steps / math.ceil(count / _BATCH))
        linear = self.scaling.linear(self.X, self.classes, torch.float32)
        rows = self.scaling.apply(self.X, torch.float32, "cpu")
        train(linear, criterion, rows, self.labels, Recipe(epochs, _BATCH, _RATE, 1 / count))
        (X, y), (coef, intercept) = self.test, self.scaling.fold(linear)
        return 100 * float(np.mean((X @ coef.T + intercept).argmax(1) == y))


def report(results: experiment.Results) -> str:
    rows = []
    for noise in NOISES:
        for pair in PAIRS:
            if runs := results.select(source=pair[0], target=pair[1], noise=noise):
                counts = zip(pair, runs[0]["classes"], strict=True)
                names = [f"{PARTS[part][0]}, {classes}" for part, classes in counts]
                cells = [experiment.cell(runs, method) for method in METHODS]
                rows.append([*names, f"{noise:.0%}", experiment.seed_count([runs]), *cells])
    return experiment.table(["From, classes", "To, classes", "Noise", "Seeds", *METHODS], rows)


def main(argv: list[str] | None = None) -> None:
    parser = experiment.parser(__doc__)
    parser.add_argument("--sources", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument("--targets", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument("--noises", nargs="+", type=float, choices=NOISES, default=NOISES)
    parser.set_defaults(seeds=5)
    args = experiment.parse(parser, argv)
    sets = experiment.present(args.data, dict.fromkeys(name for name, _ in PARTS.values()))
    results = experiment.Results(args, "link_transfer")

    @functools.cache
    def learned(part: str, seed: int) -> lf.CanonicalLinkLoss:
        problem = Problem(args, part, SOURCE_NOISE, seed)
        problem.accuracy(link := lf.CanonicalLinkLoss(problem.classes), _SOURCE_STEPS)
        return link

    def run(source: str, target: str, noise: float, seed: int) -> dict[str, Any]:
        link, problem = learned(source, seed), Problem(args, target, noise, seed)
        carried = functools.partial(lf.CanonicalLinkLoss.from_link, link, problem.classes)
        losses = lf.CrossEntropyLoss(), lf.CanonicalLinkLoss(problem.classes)
        losses += carried(), carried(freeze=True)
        found = [problem.accuracy(loss, _TARGET_STEPS) for loss in losses]
        found[2:] = [accuracy - found[1] for accuracy in found[2:]]
        return {"classes": [link.num_classes, problem.classes]} | dict(
            zip(METHODS, found, strict=True)
        )

    def available(part: str) -> bool:
        name, classes = PARTS[part]
        return name in sets and experiment.load(args.data, name)[1].max() > classes.start

    for source, target in PAIRS:
        chosen = source in args.sources and target in args.targets
        if chosen and available(source) and available(target):
            for noise in args.noises:
                for seed in range(args.seeds):
                    results.ensure(run, source=source, target=target, noise=noise, seed=seed)
    experiment.publish(args.docs, "link_transfer", report(results))


if __name__ == "__main__":
    main()
