"""What swapping cross-entropy for the canonical link does, with nothing tuned."""

import argparse
import functools
from typing import Any

import experiment
import numpy as np
from paper_table import NOISES, PUBLISHED

from legendretron_fast._train.loop import with_label_noise
from legendretron_fast.estimators import LegendreTronClassifier


def run(args: argparse.Namespace, set: str, noise: float, seed: int) -> dict[str, Any]:
    X, y = experiment.load(args.data, set)
    rng = np.random.default_rng(seed)
    train, test = experiment.split(len(y), rng)
    labels = with_label_noise(y[train], y.max() + 1, noise, rng)
    result, untuned = {}, {"scaling": "standard", "weight_decay": 1 / len(train)}
    for loss in ("cross_entropy", "canonical"):
        model = LegendreTronClassifier(loss, epochs=args.epochs, dtype="float32", random_state=seed)
        model.set_params(**untuned).fit(X[train], labels)
        result[loss] = 100 * model.score(X[test], y[test])
    return {**result, "gain": result["canonical"] - result["cross_entropy"]}


def report(results: experiment.Results) -> str:
    header = ["Set", "Seeds"]
    header += [title for noise in NOISES for title in (f"CE, {noise:.0%}", "Gain")]
    rows = []
    for name in PUBLISHED:
        cells = [results.select(set=name, noise=noise) for noise in NOISES]
        if any(cells):
            texts = [experiment.cell(runs, m) for runs in cells for m in ("cross_entropy", "gain")]
            rows.append([name, experiment.seed_count(cells), *texts])
    return experiment.table(header, rows)


def main(argv: list[str] | None = None) -> None:
    parser = experiment.parser(__doc__, [name for name in PUBLISHED if name != "aloi"])
    parser.set_defaults(seeds=3)
    args = experiment.parse(parser, argv)
    names = experiment.present(args.data, args.sets)
    results = experiment.Results(args, "equal_settings")
    for seed in range(args.seeds):
        for name in names:
            for noise in NOISES:
                results.ensure(functools.partial(run, args), set=name, noise=noise, seed=seed)
    experiment.publish(args.docs, "equal_settings", report(results))


if __name__ == "__main__":
    main()
