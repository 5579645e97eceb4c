"""Draw the README's picture from the recorded runs of noisy_swap.py. It needs no data."""

import argparse
from pathlib import Path

import experiment
import numpy as np
from matplotlib.figure import Figure

# Each panel's title, and the name of each of its cases.
PANELS = {
    "40% of the labels go to the next class": {"banking-pair": "Banking77", "aloi-pair": "aloi"},
    "40 to 50% go to any class": {
        "banking-uniform": "Banking77",
        "aloi-uniform": "aloi",
        "omniglot-uniform": "Omniglot",
    },
    "Real noise, from crowd workers": {"cifar-real": "CIFAR-100N", "news-real": "NoisyAG-News"},
    "Clean labels": {
        "cifar-clean": "CIFAR-100",
        "identities-clean": "5 rows a class",
        "encoder-clean": "a short fine-tune",
    },
}
_BLUE, _GREY, _ORANGE = "#0b62b0", "#6b6b6b", "#d9730d"
MARKS = {
    "CE": {"label": "cross-entropy", "marker": "o", "color": _GREY, "s": 30},
    "GCE": {"label": "tuned GCE", "marker": "|", "color": _ORANGE, "s": 130, "zorder": 4},
    "Noisy": {"label": "NoisyLabelLoss", "marker": "o", "color": _BLUE, "s": 55},
}


def accuracies(results: experiment.Results, cases: dict[str, str]) -> dict[str, dict[str, float]]:
    """Each case's mean accuracy by method."""
    return {
        name: {
            method: experiment.estimate(runs, "accuracy")[0]
            for method in MARKS
            if (runs := results.select(case=case, method=method))
        }
        for case, name in cases.items()
    }


def draw(results: experiment.Results) -> Figure:
    panels = {title: accuracies(results, cases) for title, cases in PANELS.items()}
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
        axes.set_yticks(range(len(sets)), list(sets))
        axes.set(xlim=(40, 100), ylim=(len(sets) - 0.4, -0.6))
        axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=3)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.grid(axis="x", color="0.9")
    every[-1].set_xlabel("test accuracy on true labels after the last epoch, %")
    marks = every[0].get_legend_handles_labels()
    figure.legend(*marks, loc="outside upper center", ncols=len(MARKS), frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, default=experiment.DOCS, help="where the picture goes")
    parser.set_defaults(results=experiment.RECORDED, epochs=None)
    args = parser.parse_args(argv)
    figure = draw(experiment.Results(args, "swap_runs"))
    experiment.save_figure(figure, args.docs / "gain.png", dpi=110)


if __name__ == "__main__":
    main()
