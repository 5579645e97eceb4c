"""The figures of `train --plot` and `audit --plot`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._files.atomic import replacing
from .._train import named_losses
from .._train.metrics import Outcomes
from ._noise import Pair
from ._scoring import Scoring, class_indices

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError(
        '--plot needs matplotlib: run pip install ".[train]" in a checkout'
    ) from error

_FORMATS = ("png", "pdf", "svg")
_LINK_ROWS, _LINK_POINTS = 256, 4000
_SCORES_PER_CHUNK = 2**21
_SMALLEST_SHOWN = 1e-8
_LABEL_LENGTH = 32


def image_format(path: str) -> str:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in _FORMATS:
        raise ValueError(f"--plot must end in .{', .'.join(_FORMATS)}; got {path}")
    return suffix


class Curve:
    """A fit's monitor, which tests each epoch's model on rows that it encodes only once."""

    def __init__(self, model: Any, data: Any) -> None:
        self.model, self.data = model, data
        self.features: Any = None
        self.accuracies: list[float] = []

    def logits(self, start: int, count: int) -> torch.Tensor:
        rows = self.features[start : start + count]
        return torch.from_numpy(rows @ self.model.coef_.T + self.model.intercept_)

    def __call__(self, done: int) -> None:
        if self.features is None:
            self.features = self.model.encode(self.data.X)
            self.labels = class_indices(self.data.y, self.model.classes_)
        size = max(1, _SCORES_PER_CHUNK // len(self.model.classes_))
        logits = (self.logits(start, size) for start in range(0, len(self.labels), size))
        best = torch.cat([self.model.loss_.predict(x).long().flatten() for x in logits])
        self.accuracies.append(np.mean(best.numpy() == self.labels))


def draw(path: str, curve: Curve, scoring: Scoring, part: str) -> None:
    """`part` says which rows `curve` and `scoring` are of."""
    model = curve.model
    panels = 3 if hasattr(model, "predict_proba") else 1
    figure = Figure(figsize=(4.2 * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    _learning_curve(axes[0], model, part, curve.accuracies)
    if panels == 3:
        _reliability(axes[1], Outcomes.joined(scoring.parts), part)
        _link(axes[2], model, curve.logits(0, _LINK_ROWS))
    _save(figure, path)


def draw_audit(path: str, found: Any, given: np.ndarray, pairs: list[Pair]) -> None:
    """The labels' quality under the noise rate, and the confused pairs of classes."""
    figure = Figure(figsize=(12.6, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    kept, bins = found.suggested == given, np.linspace(0, 1, 21)
    parts = [found.quality[~kept], found.quality[kept]]
    names = [f"another label suggested ({len(parts[0]):,})", f"label kept ({len(parts[1]):,})"]
    left.hist(parts, list(bins), stacked=True, color=["C3", "C0"], label=names)
    rate = "none, near chance" if np.isnan(found.noise_rate) else f"{found.noise_rate:.1%}"
    left.set(title=f"Estimated noise rate: {rate}", ylabel="rows")
    left.set(xlabel="quality: the probability that the given label is right")
    left.margins(y=0.25)  # room for the legend
    left.legend(loc="upper center")

    bars = right.barh(range(len(pairs)), [pair.rows for pair in pairs], color="C3")
    right.bar_label(bars, [f"{pair.rate:.0%}" for pair in pairs], padding=3)
    names = [f"{_short(pair.true)} → {_short(pair.given)}" for pair in pairs]
    right.set_yticks(range(len(pairs)), names, parse_math=False)  # a $ in a label is text
    right.margins(x=0.15)
    right.locator_params(axis="x", integer=True)
    right.set(ylim=(max(len(pairs), 5) - 0.4, -0.6), xlabel="rows, and share of the true class")
    right.set(title="Confusions: true class → given label" if pairs else "No confusions found")
    right.set_xlim(left=0)
    with warnings.catch_warnings():  # such a character is drawn as a box
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        _save(figure, path)


def _short(label: str) -> str:
    half = _LABEL_LENGTH // 2
    return label if len(label) <= _LABEL_LENGTH else f"{label[:half]}…{label[-half + 1 :]}"


def _save(figure: Figure, path: str) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=image_format(path), dpi=110)


def _learning_curve(axes: Any, model: Any, part: str, accuracies: list[float]) -> None:
    epochs = np.arange(1, model.n_iter_ + 1)
    marker = "o" if len(epochs) == 1 else None
    lines = axes.plot(epochs, model.loss_curve_, marker=marker, label="training loss")
    if model.validation_curve_:
        lines += axes.plot(epochs, model.validation_curve_, label="validation loss")
    right = axes.twinx()
    percent = 100 * np.array(accuracies)
    lines += right.plot(epochs, percent, "C2", marker=marker, label=f"{part} accuracy")
    right.set_ylabel("accuracy, %")
    right.legend(handles=lines, loc="center right")
    axes.set(title="Learning curve", xlabel="epoch", ylabel="loss")


def _reliability(axes: Any, outcomes: Outcomes, part: str) -> None:
    confidence, accuracy, share = outcomes.reliability()
    axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    axes.bar(confidence, share, width=0.04, color="lightgrey", label="share of rows")
    axes.plot(confidence, accuracy, "o-", label="accuracy")
    axes.set(title=f"Reliability on the {part} rows", xlabel="confidence")
    axes.legend()


def _link(axes: Any, model: Any, logits: torch.Tensor) -> None:
    """Probability against logit, as points: a class's probability depends on the whole row."""
    if named_losses.is_binary(model.loss):
        score = torch.linspace(float(logits.min()), float(logits.max()), 200).double()
        axes.plot(score, model.loss_.prob(score), label=f"gev, ξ = {model.loss_.xi:g}")
        axes.plot(score, score.sigmoid(), ":", color="grey", label="logistic")
        axes.set(title="Link", xlabel="score", ylabel="probability")
    else:
        p = model.loss_.prob(logits)
        logits = torch.nn.functional.pad(logits, (0, p.shape[1] - logits.shape[1]))
        # Each row's leading class is added, since an even sample of many classes would miss it.
        leading = p.argmax(1) + p.shape[1] * torch.arange(len(p))
        chosen = np.union1d(leading, np.linspace(0, p.numel() - 1, _LINK_POINTS).astype(int))
        x, p = logits.log_softmax(1).flatten()[chosen], p.flatten()[chosen]
        x, p = x[p > _SMALLEST_SHOWN], p[p > _SMALLEST_SHOWN]
        axes.plot(x, p, ".", markersize=3, alpha=0.4, label=model.loss)
        line = torch.linspace(float(x.min()), 0, 50).double()
        axes.plot(line, line.exp(), ":", color="black", label="softmax")
        axes.set(title="Link", xlabel="logit − logsumexp of its row", ylabel="probability")
        axes.set(yscale="log", ylim=(float(p.min()) / 2, 2))
        axes.locator_params(axis="x", nbins=6)
    axes.legend(loc="upper left")
