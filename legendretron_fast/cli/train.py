"""`train`: fit a linear model and a loss to a data file, and test it."""

import argparse
import math
import sys
import time
from typing import Any

import numpy as np

from .._options import BACKENDS
from .._train import limits
from .._train.loop import SCALINGS, with_label_noise
from .._train.named_losses import NAMES
from . import _datasets, _noise
from ._datasets import describe, naming_rows, scores
from ._loss_flags import add_loss_option, loss_name

# These flags go to the estimator under their own names.
_SETTINGS = (
    *("loss", "recipe", "epochs", "batch_size", "learning_rate", "weight_decay", "scaling"),
    *("class_weight", "early_stopping", "backend"),
)


def _share(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text!r}")
    return value


def add_parser(commands: Any) -> None:
    summary = "train a linear model and a loss on a data file"
    parser = commands.add_parser("train", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("file", help=_datasets.FORMATS)

    add = parser.add_argument_group("data").add_argument
    _datasets.add_file_flags(add)
    add("--test", metavar="FILE", help="test on this file, and train on all of the other")
    add("--test-fraction", type=_share, metavar="F", help="rows to hold out (default: 0.2)")
    add("--label-noise", type=_share, default=0.0, metavar="F", help="training labels to corrupt")
    add("--test-first-index", type=int, choices=(0, 1), help="of --test (default: as in training)")
    add("--seed", type=int, default=0, help="of the split, the noise and the start (default: 0)")

    add = parser.add_argument_group("loss").add_argument
    add(
        "--loss",
        type=loss_name,
        choices=NAMES,
        default=NAMES[0],
        metavar="NAME",
        help=f"{', '.join(NAMES)} (default: %(default)s)",
    )
    add_loss_option(add)
    add("--backend", choices=BACKENDS, default="auto", help="triton trains on the GPU")

    add = parser.add_argument_group("training", "Unset values follow the recipe.").add_argument
    add("--recipe", choices=("default", "paper"), default="default")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add("--learning-rate", type=float, metavar="RATE")
    add("--weight-decay", type=float, metavar="L2")
    add("--scaling", choices=SCALINGS)
    add("--dtype", choices=("float32", "float64"))
    add("--class-weight", choices=("balanced",))
    add("--early-stopping", action="store_true", help="validate on a tenth of the training rows")

    add = parser.add_argument_group("output").add_argument
    add("--save", metavar="MODEL", help="write the model, for predict")
    add("--plot", metavar="IMAGE", help="draw the learning curve, the reliability and the link")


def _check_arguments(args: argparse.Namespace) -> None:
    if args.test and args.test_fraction is not None:
        raise ValueError("give --test or --test-fraction, not both")
    if args.test_first_index is not None and not args.test:
        raise ValueError("--test-first-index goes with --test")
    _datasets.check_seed(args.seed)
    _datasets.check_outputs([args.file, args.test], {"--save": args.save, "--plot": args.plot})


def _split(args: argparse.Namespace, data: Any, rng: np.random.Generator) -> tuple[Any, Any]:
    """The training rows, and the test rows or None."""
    held = math.ceil(len(data.y) * (0.2 if args.test_fraction is None else args.test_fraction))
    if held == len(data.y):
        raise ValueError(f"{args.file} has too few rows, {held}, to hold some out for testing")
    parts = np.split(rng.permutation(len(data.y)), [held])
    test, train = map(data.take, parts)
    return train, test if held else None


def run(args: argparse.Namespace) -> int:
    from ..estimators import LegendreTronClassifier

    _check_arguments(args)
    model = LegendreTronClassifier(
        **{name: getattr(args, name) for name in _SETTINGS},
        loss_options=dict(args.loss_option) or None,
        dtype=args.dtype or (None if args.recipe == "paper" else "float32"),
        random_state=args.seed,
        verbose=sys.stderr.isatty(),
    )
    model._validate_params()

    data = _datasets.read_labelled(args, "train on")
    test = _datasets.read_test(args, data) if args.test else None
    with limits.naming_memory_errors(f"train on {args.file}"):
        limits.check_model(args.file, data.X.shape[1], len(np.unique(data.y)))
        _train(args, model, data, test)
    return 0


def _train(args: argparse.Namespace, model: Any, data: Any, test: Any) -> None:
    from ..estimators import _saved

    rng = np.random.default_rng(args.seed)
    train, test = _split(args, data, rng) if test is None else (data, test)
    classes, labels = np.unique(train.y, return_inverse=True)
    if args.label_noise and len(classes) > 1:
        labels = with_label_noise(labels, len(classes), args.label_noise, rng)
    shape = f"{data.X.shape[1]:,} features, {len(classes):,} classes"
    noise = f", label noise {args.label_noise:g}" if args.label_noise else ""
    print(f"{'training rows':<18} {len(labels):,} ({shape}{noise})", flush=True)

    test = test and test.labelled(classes)
    shown = test or train
    accuracies: list[float] = []

    def monitor(done: int) -> None:
        with naming_rows(args.test or args.file, shown):
            accuracies.append((model.predict(shown.X) == shown.y).mean())

    start = time.perf_counter()
    try:
        model._fit(train.X, classes[labels], monitor=monitor if args.plot else None)
    except (TypeError, RuntimeError) as error:  # a --loss-option's type, or a missing backend
        if limits.is_out_of_memory(error):
            raise
        raise ValueError(f"cannot train with --loss {args.loss}: {error}") from error
    seconds = time.perf_counter() - start
    if args.save:
        _saved.write(args.save, model, data.layout)

    report = {"loss": args.loss, "training time": f"{seconds:.1f} s for {model.n_iter_} epochs"}
    report["weight decay"] = f"{model.weight_decay_:.3g} (scaling: {model.scaling_})"
    if test is not None:
        with naming_rows(args.test or args.file, test):
            report |= {"test rows": f"{len(test.y):,}", **scores(model, test, "test ")}
    if hasattr(model, "noise_rate_"):
        pairs = _noise.commonest(model.loss_.confusions(), classes, model._best(train.X))
        report |= _noise.report(model.loss_.noise_rate(), pairs)
    print(describe(report))
    if args.plot:
        from ._plot import draw

        draw(args.plot, model, shown, "test" if test else "training", accuracies)
