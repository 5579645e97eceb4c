"""A small convolutional net on Omniglot's 1,623 characters, with clean and noisy labels."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import experiment
import numpy as np
import torch
from torch import nn

import legendretron_fast as lf
from legendretron_fast._train.loop import Recipe, train, with_label_noise

NOISES = (0.0, 0.4)
METHODS: dict[str, Callable[[int], Any]] = {
    "CE": lambda classes: lf.CrossEntropyLoss(),
    "LT": functools.partial(lf.LegendreTronLoss, plain_share=0),
    "LT, learned scale": functools.partial(lf.LegendreTronLoss, learn_scale=True, plain_share=0),
    "Canonical": lf.CanonicalLinkLoss,
    "Both": functools.partial(lf.LegendreTronLoss, squash="canonical", plain_share=0),
}
_LAST_TRAINING_DRAWER = 16  # of 20
# The decay was chosen for cross-entropy, training on drawers 1 to 14 and validating on 15 and 16.
RECIPE = Recipe(epochs=6, batch_size=128, learning_rate=0.005, weight_decay=0.001)


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, size in (1, 16, 5), (16, 32, 3), (32, 64, 3):
        convolution = nn.Conv2d(inputs, outputs, size, stride=2, padding=size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    head = nn.Linear(64 * 4 * 4, 128, bias=False), nn.BatchNorm1d(128), nn.Linear(128, classes)
    return nn.Sequential(*layers, nn.Flatten(), *head).to(memory_format=torch.channels_last)


def run(args: argparse.Namespace, noise: float, method: str, seed: int) -> dict[str, Any]:
    pixels, y = experiment.load(args.data, "omniglot")
    with np.load(str(experiment.find(args.data, "omniglot"))) as archive:
        known = archive["drawer"] <= _LAST_TRAINING_DRAWER
    images, classes = (
        torch.from_numpy(pixels).div(255).float().view(-1, 1, 28, 28),
        int(y.max()) + 1,
    )
    labels = with_label_noise(y[known], classes, noise, np.random.default_rng(seed))
    model, criterion = network(classes), METHODS[method](classes)
    recipe = RECIPE._replace(epochs=args.epochs or RECIPE.epochs)
    train(model, criterion, images[known], torch.from_numpy(labels), recipe)
    model.eval()
    with torch.no_grad():
        p = torch.cat([criterion.prob(model(batch)) for batch in images[~known].split(256)])
    return experiment.quality(p.numpy(), y[~known])


def report(results: experiment.Results) -> str:
    digits = {"accuracy": 1, "log_loss": 2, "calibration": 1}
    rows = []
    for noise in NOISES:
        for method in METHODS:
            if runs := results.select(noise=noise, method=method):
                cells = [experiment.cell(runs, measure, digits[measure]) for measure in digits]
                rows.append([f"{noise:.0%}", method, str(len(runs)), *cells])
    header = ["Noise", "Loss", "Seeds", "Accuracy, %", "Log loss", "Calibration error, %"]
    return experiment.table(header, rows)


def main(argv: list[str] | None = None) -> None:
    parser = experiment.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--noises", nargs="+", type=float, choices=NOISES, default=NOISES)
    parser.set_defaults(seeds=1)
    args = experiment.parse(parser, argv)
    experiment.present(args.data, ["omniglot"])
    results = experiment.Results(args, "omniglot")
    for seed in range(args.seeds):
        for noise in args.noises:
            for method in args.methods:
                results.ensure(functools.partial(run, args), noise=noise, method=method, seed=seed)
    experiment.publish(args.docs, "omniglot", report(results))


if __name__ == "__main__":
    main()
