"""Draw the README's picture from the recorded runs of noisy_labels.py. It needs no data."""

import argparse
from pathlib import Path

import experiment
import numpy as np
from matplotlib.figure import Figure

# Each panel's title, and its kinds of noise.
PANELS = {
    "40% of the labels go to the next class": ("pair 40%",),
    "40% go to similar classes": ("near 40%",),
    "40 to 50% go to any class": ("uniform 50%", "uniform 40%"),
    "Real noise, from keyword rules and from crowd workers": ("crowd", "rules"),
    "Clean labels": ("none",),
}
NAMES = {"banking77": "Banking77", "cifar100n": "CIFAR-100N", "omniglot": "Omniglot"}
_BLUE, _GREY, _ORANGE = "#0b62b0", "#6b6b6b", "#d9730d"
MARKS = {
    "CE": {"label": "cross-entropy", "marker": "o", "color": _GREY, "s": 30},
    "GCE": {"label": "tuned GCE", "marker": "|", "color": _ORANGE, "s": 130, "zorder": 4},
    "Noisy": {"label": "NoisyLabelLoss", "marker": "o", "color": _BLUE, "s": 55},
}


def accuracies(results: experiment.Results, noises: tuple[str, ...]) -> dict[str, dict[str, float]]:
    """Each set's mean accuracy by method, under these kinds of noise."""
    found: dict[str, dict[str, list[float]]] = {}
    for run in results.runs:
        if run["noise"] in noises and run["method"] in MARKS:
            found.setdefault(run["set"], {}).setdefault(run["method"], []).append(run["accuracy"])
    return {
        name: {method: float(np.mean(values)) for method, values in found[name].items()}
        for name in sorted(found)
        if {"CE", "Noisy"} <= found[name].keys()
    }


def draw(results: experiment.Results) -> Figure:
    panels = {title: accuracies(results, noises) for title, noises in PANELS.items()}
    heights = [len(sets) for sets in panels.values()]
    figure = Figure(figsize=(7.2, 2.4 + 0.2 * sum(heights)), layout="constrained")
    every = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    for axes, (title, sets) in zip(every, panels.items(), strict=True):
        for row, means in enumerate(sets.values()):
            axes.plot([means["CE"], means["Noisy"]], [row, row], color=_BLUE, alpha=0.3, lw=4)
            gain = round(means["Noisy"], 1) - round(means["CE"], 1)
            text = f"{gain:+.1f}".replace("-", "−")
            axes.text(max(means.values()) + 1.2, row, text, color=_BLUE, va="center", weight="bold")
        for method, mark in MARKS.items():
            values = [means.get(method, np.nan) for means in sets.values()]
            axes.scatter(values, range(len(sets)), **{"zorder": 3, **mark})
        axes.set_yticks(range(len(sets)), [NAMES.get(name, name) for name in sets])
        axes.set(xlim=(40, 100), ylim=(len(sets) - 0.4, -0.6))
        axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=3)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.grid(axis="x", color="0.9")
    every[-1].set_xlabel("test accuracy on true labels, %")
    marks = every[0].get_legend_handles_labels()
    figure.legend(*marks, loc="outside upper center", ncols=len(MARKS), frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, default=experiment.DOCS, help="where the picture goes")
    parser.set_defaults(results=experiment.RECORDED, epochs=None)
    args = parser.parse_args(argv)
    figure = draw(experiment.Results(args, "noisy_runs"))
    experiment.save_figure(figure, args.docs / "gain.png", dpi=110)


if __name__ == "__main__":
    main()
