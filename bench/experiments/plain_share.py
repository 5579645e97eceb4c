"""What `plain_share` does for the raw logits' argmax, and for `predict`.

The default was chosen from the table of validation rows. The test rows are scored only for it, for
the paper's objective and for cross-entropy.
"""

import argparse
import functools
from typing import Any

import experiment
import omniglot
import torch
from noisy_problems import Problem
from torch import nn

import legendretron_fast as lf
from legendretron_fast._benchmark import markdown
from legendretron_fast._options import PLAIN_SHARE

# AdamW's rate, the epochs and the batch.
SETS = {"letter": (0.02, 30, 256), "aloi": (0.01, 8, 256), "omniglot": (0.003, 6, 128)}
SHARES = {"validation": (None, 0.2, 0.3, 0.4, 0.5), "test": (None, 0.0, PLAIN_SHARE)}


def run(args: argparse.Namespace, set: str, rows: str, share: Any, seed: int) -> dict[str, Any]:
    problem = Problem(args.data, set, "none", seed, rows == "validation")
    X, y, (rate, epochs, batch) = problem.X, problem.labels, SETS[set]
    classes, epochs = problem.classes, args.epochs or epochs
    model = omniglot.network(classes) if problem.deep else nn.Linear(X.shape[1], classes)
    criterion: Any = lf.CrossEntropyLoss()
    if share is not None:
        criterion = lf.LegendreTronLoss(classes, plain_share=share)
    optimiser = torch.optim.AdamW([*model.parameters(), *criterion.parameters()], rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for part in torch.randperm(len(X)).split(batch):
            optimiser.zero_grad()
            criterion(model(X[part]), y[part]).backward()
            optimiser.step()
        schedule.step()
    with torch.no_grad():
        logits, truth = model.eval()(problem.held_X), torch.from_numpy(problem.held_truth)
    answers = {"argmax": logits.argmax(1), "predict": criterion.predict(logits)}
    return {name: 100 * (found == truth).float().mean().item() for name, found in answers.items()}


def main(argv: list[str] | None = None) -> None:
    args = experiment.parse(experiment.parser(__doc__, list(SETS)), argv)
    results, table = experiment.Results(args, "plain_share"), []
    for rows, shares in SHARES.items():
        for share in shares:
            for name in experiment.present(args.data, args.sets):
                for seed in range(1 if args.seeds is None else args.seeds):
                    key = {"set": name, "rows": rows, "share": share, "seed": seed}
                    results.ensure(functools.partial(run, args), **key)
            cells = [results.select(set=name, rows=rows, share=share) for name in SETS]
            both = [
                f"{experiment.cell(c, 'argmax')} / {experiment.cell(c, 'predict')}" for c in cells
            ]
            table.append([rows, "cross-entropy" if share is None else str(share), *both])
    header = ["Rows", "`plain_share`", *SETS]
    experiment.publish(args.docs, "plain_share", markdown.table(header, table))


if __name__ == "__main__":
    main()
