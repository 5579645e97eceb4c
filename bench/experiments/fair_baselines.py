"""The learned losses against tuned baselines, on a linear model, with clean and noisy labels."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import experiment
import numpy as np
import torch
from baselines import ForwardCorrection, GeneralisedCrossEntropy
from paper_table import PUBLISHED

import legendretron_fast as lf
from legendretron_fast._train.loop import Recipe, train, with_label_noise
from legendretron_fast.estimators._features import Scaling

# Each kind of noise: its rate, and whether a label moves to the next class instead of to any.
NOISES = {"0": (0.0, False), "20%": (0.2, False), "50%": (0.5, False), "pair40%": (0.4, True)}
LARGE = ("aloi", "letter")  # these get the pair noise too, and rows of their own in the table

_NET = functools.partial(lf.LegendreTronLoss, learn_scale=True)  # as the estimator has it

# Each method's loss, from the class count, the noise and its knob; and the knob's values.
METHODS: dict[str, tuple[Callable[..., Any], Sequence[float | None]]] = {
    "CE": (lambda c, noise, knob: lf.CrossEntropyLoss(), [None]),
    "Smoothing": (lambda c, noise, knob: lf.CrossEntropyLoss(label_smoothing=knob), [0.02, 0.2]),
    "GCE": (lambda c, noise, knob: GeneralisedCrossEntropy(knob), [0.3, 0.7]),
    "Forward": (lambda c, noise, knob: ForwardCorrection(c, *noise), [None]),
    "LT": (lambda c, noise, knob: _NET(c), [None]),
    "Canonical": (lambda c, noise, knob: lf.CanonicalLinkLoss(c), [None]),
    "Both": (lambda c, noise, knob: _NET(c, squash="canonical"), [None]),
}
_BATCH = 256
_DECAY_POWERS = range(-2, 4)  # the decay is 10 ** power / rows
# The rate and the number of steps. Shorter than the default recipe, to afford the search.
_BUDGETS, _SMALL_BUDGET = {"aloi": (0.01, 2700), "letter": (0.02, 1500)}, (0.03, 400)


class Problem:
    """One seed's noisy training and validation rows, and its clean test rows."""

    def __init__(self, args: argparse.Namespace, name: str, noise: str, seed: int) -> None:
        X, y = experiment.load(args.data, name)
        self.classes, self.seed = int(y.max()) + 1, seed
        rng = np.random.default_rng(seed)
        known, test = experiment.split(len(y), rng)
        fit, validation = (known[rows] for rows in experiment.split(len(known), rng))
        rate, paired = NOISES[noise]
        noisy = with_label_noise(y, self.classes, rate, rng)
        if paired:
            noisy = (y + (noisy != y)) % self.classes
        self.X, self.labels = X[fit], torch.from_numpy(noisy[fit])
        self.scaling = Scaling.of(self.X, None, "standard")
        self.rows = self.scaling.apply(self.X, torch.float32, "cpu")
        self.validation, self.test = (X[validation], noisy[validation]), (X[test], y[test])
        learning_rate, steps = _BUDGETS.get(name, _SMALL_BUDGET)
        epochs = args.epochs or max(10, round(steps / math.ceil(len(fit) / _BATCH)))
        self.recipe = Recipe(epochs, _BATCH, learning_rate, 1 / len(fit))

    def fit(self, new_loss: Callable[[], Any], power: int) -> Callable[..., dict[str, float]]:
        """Train, and give a function that scores the result on rows and their labels."""
        torch.manual_seed(self.seed)
        linear, criterion = self.scaling.linear(self.X, self.classes, torch.float32), new_loss()
        recipe = self.recipe._replace(weight_decay=self.recipe.weight_decay * 10.0**power)
        train(linear, criterion, self.rows, self.labels, recipe)
        coef, intercept = (part.astype(np.float32) for part in self.scaling.fold(linear))

        @torch.no_grad()
        def score(X: Any, y: np.ndarray) -> dict[str, float]:
            logits = torch.from_numpy(X.astype(np.float32) @ coef.T + intercept)
            return experiment.quality(criterion.prob(logits).numpy(), y)

        return score


def run(args: argparse.Namespace, set: str, noise: str, method: str, seed: int) -> dict[str, Any]:
    """Climb to the best decay by validation accuracy, then try the knob's other values there."""
    problem = Problem(args, set, noise, seed)
    new_loss, knobs = METHODS[method]

    @functools.cache
    def trained(power: int, knob: float | None) -> Callable[..., dict[str, float]]:
        return problem.fit(lambda: new_loss(problem.classes, NOISES[noise], knob), power)

    @functools.cache
    def merit(power: int, knob: float | None) -> tuple[float, float]:
        quality = trained(power, knob)(*problem.validation)
        return quality["accuracy"], -quality["log_loss"]

    power = 0
    for step in (1, -1):
        while power + step in _DECAY_POWERS:
            if merit(power + step, knobs[0]) <= merit(power, knobs[0]):
                break
            power += step
    knob = max(knobs, key=lambda knob: merit(power, knob))
    return {**trained(power, knob)(*problem.test), "power": power, "knob": knob}


def _cells(results: experiment.Results, names: list[str], noise: str) -> list[str]:
    """The seed count and each method's accuracy, with the best in bold.

    Of several sets it is the mean of their means, which has no standard error.
    """
    found = [[results.select(set=name, noise=noise, method=m) for name in names] for m in METHODS]
    cells = [
        [{"accuracy": np.mean([experiment.estimate(runs, "accuracy")[0] for runs in sets])}]
        if len(sets) > 1 and all(sets)
        else min(sets, key=len)
        for sets in found
    ]
    means = [round(experiment.estimate(runs, "accuracy")[0], 1) if runs else -1 for runs in cells]
    texts = [experiment.cell(runs, "accuracy") for runs in cells]
    marked = [f"**{t}**" if m == max(means) else t for t, m in zip(texts, means, strict=True)]
    return [experiment.seed_count(runs for sets in found for runs in sets), *marked]


def report(results: experiment.Results) -> str:
    others = [name for name in PUBLISHED if name not in LARGE and results.select(set=name)]
    groups = {name: [name] for name in LARGE} | {f"{len(others)} others": others}
    rows = [
        [title, noise, *_cells(results, names, noise)]
        for title, names in groups.items()
        for noise in NOISES
        if names and all(results.select(set=name, noise=noise) for name in names)
    ]
    return experiment.table(["Set", "Noise", "Seeds", *METHODS], rows)


def main(argv: list[str] | None = None) -> None:
    parser = experiment.parser(__doc__, list(PUBLISHED))
    parser.add_argument(
        "--noises", nargs="+", choices=NOISES, default=list(NOISES), metavar="NOISE"
    )
    parser.set_defaults(seeds=3)
    args = experiment.parse(parser, argv)
    names = experiment.present(args.data, args.sets)
    results = experiment.Results(args, "fair_baselines")
    for seed in range(args.seeds):
        for name in names:
            for noise in args.noises:
                rate, paired = NOISES[noise]
                for method in METHODS:
                    # Without noise, forward correction is cross-entropy.
                    if (name in LARGE or not paired) and (rate or method != "Forward"):
                        key = {"set": name, "noise": noise, "method": method, "seed": seed}
                        results.ensure(functools.partial(run, args), **key)
    experiment.publish(args.docs, "fair_baselines", report(results))


if __name__ == "__main__":
    main()
