"""A small convolutional net on Omniglot's 1,623 characters, with clean and noisy labels."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import experiment
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import legendretron_fast as lf
from legendretron_fast._train.loop import Recipe, train, with_label_noise

NOISES = (0.0, 0.4)
METHODS: dict[str, Callable[[int], Any]] = {
    "CE": lambda classes: lf.CrossEntropyLoss(),
    "LT": lf.LegendreTronLoss,
    "LT, learned scale": functools.partial(lf.LegendreTronLoss, learn_scale=True),
    "Canonical": lf.CanonicalLinkLoss,
    "Both": functools.partial(lf.LegendreTronLoss, squash="canonical"),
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
    epochs = []

    @torch.no_grad()
    def test(done: int, loss: float) -> None:
        model.eval()
        p = torch.cat([criterion.prob(model(batch)) for batch in images[~known].split(256)])
        epochs.append(experiment.quality(p.numpy(), y[~known]))
        model.train()

    recipe = RECIPE._replace(epochs=args.epochs or RECIPE.epochs)
    train(model, criterion, images[known], torch.from_numpy(labels), recipe, on_epoch=test)
    return {**epochs[-1], "curve": [epoch["accuracy"] for epoch in epochs]}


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


def draw(results: experiment.Results) -> Figure:
    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    for axes, noise in zip(figure.subplots(1, len(NOISES)), NOISES, strict=True):
        for colour, method in enumerate(METHODS):
            if runs := results.select(noise=noise, method=method):
                curve = np.mean([run["curve"] for run in runs], 0)
                axes.plot(np.arange(len(curve)) + 1, curve, f"C{colour}.-", label=method)
                axes.legend(loc="lower right")
        axes.set(title=f"{noise:.0%} label noise", xlabel="epoch", ylabel="test accuracy, %")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = experiment.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.set_defaults(seeds=3)
    args = experiment.parse(parser, argv)
    experiment.present(args.data, ["omniglot"])
    results = experiment.Results(args, "omniglot")
    for seed in range(args.seeds):
        for noise in NOISES:
            for method in args.methods:
                results.ensure(functools.partial(run, args), noise=noise, method=method, seed=seed)
    experiment.save_figure(draw(results), args.docs / "omniglot.png")
    image = "![Test accuracy by epoch](omniglot.png)"
    experiment.publish(args.docs, "omniglot", f"{report(results)}\n\n{image}")


if __name__ == "__main__":
    main()
