"""`train`: fit a linear model and a loss to a data file, and test it."""

import argparse
import math
import sys
import time
from typing import Any

import numpy as np

from .._files import limits
from .._options import BACKENDS
from .._train.loop import SCALINGS, with_label_noise
from .._train.named_losses import NAMES
from . import _datasets, _file_flags, _noise, _outputs
from ._loss_flags import add_loss_option, loss_name
from ._scoring import Scoring, describe

# These flags go to the estimator under their own names.
_SETTINGS = (
    *("loss", "recipe", "epochs", "batch_size", "learning_rate", "weight_decay", "scaling"),
    *("class_weight", "early_stopping", "backend", "temperature", "floor", "embed"),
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
    parser.add_argument("file", help=_file_flags.FORMATS)

    _file_flags.add_to(parser)

    add = parser.add_argument_group("testing").add_argument
    add("--test", metavar="FILE", help="test on this file, and train on all of the other")
    add("--test-fraction", type=_share, metavar="F", help="rows to hold out (default: 0.2)")
    add("--label-noise", type=_share, default=0.0, metavar="F", help="training labels to corrupt")
    _file_flags.add_places(add, "--test-")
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
    add("--temperature", type=float, metavar="T")
    add("--floor", type=_share, metavar="F")
    add("--dtype", choices=("float32", "float64"))
    add("--class-weight", choices=("balanced",))
    add("--early-stopping", action="store_true", help="validate on a tenth of the training rows")

    add = parser.add_argument_group("output").add_argument
    add("--save", metavar="MODEL", help="write a model of every row, for predict")
    add("--plot", metavar="IMAGE", help="draw the learning curve, the reliability and the link")


def _check_arguments(args: argparse.Namespace) -> None:
    if args.test and args.test_fraction is not None:
        raise ValueError("give --test or --test-fraction, not both")
    for flag in "first-index", "header", "skip-rows":
        if getattr(args, "test_" + flag.replace("-", "_")) not in (None, []) and not args.test:
            raise ValueError(f"--test-{flag} goes with --test")
    _outputs.check_seed(args.seed)
    _outputs.check_outputs([args.file, args.test], {"--save": args.save, "--plot": args.plot})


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
    data = _datasets.read_labelled(args, "train on")
    test = _datasets.read_test(args, data.layout) if args.test else None
    model = LegendreTronClassifier(
        **{name: getattr(args, name) for name in _SETTINGS},
        loss_options=dict(args.loss_option) or None,
        columns=data.layout.kinds,
        dtype=args.dtype or (None if args.recipe == "paper" else "float32"),
        random_state=args.seed,
        verbose=sys.stderr.isatty(),
    )
    with limits.naming_memory_errors(f"train on {args.file}"):
        limits.check_model(args.file, data.X.shape[1], len(np.unique(data.y)))
        _train(args, model, data, test)
    return 0


def _labels(args: argparse.Namespace, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    classes, labels = np.unique(y, return_inverse=True)
    if args.label_noise and len(classes) > 1:
        labels = with_label_noise(labels, len(classes), args.label_noise, rng)
    return classes[labels]


def _fit(model: Any, X: Any, y: np.ndarray, monitor: Any = None) -> Any:
    try:
        return model.fit(X, y, monitor=monitor)
    except (TypeError, RuntimeError) as error:  # a --loss-option's type, or a missing backend
        if limits.is_out_of_memory(error):
            raise
        raise ValueError(f"cannot train with --loss {model.loss}: {error}") from error


def _on_every_row(tested: Any, X: Any, y: np.ndarray, growth: float) -> Any:
    """A model with the settings of the tested one, which had `growth` times fewer rows."""
    used = "weight_decay", "scaling", "learning_rate", "batch_size", "temperature", "floor"
    settings = tested.get_params() | {name: getattr(tested, name + "_") for name in used}
    if tested.early_stopping:
        best = 1 + np.argmin(tested.validation_curve_)
        model = type(tested)(**settings | {"early_stopping": False})
        return _fit(model, X, y, monitor=lambda done: done >= best)
    if tested.batch_size is None and tested.recipe == "default":  # as many steps, and as even
        settings["batch_size"] = math.ceil(tested.batch_size_ * growth)
    return _fit(type(tested)(**settings | {"epochs": tested.n_iter_}), X, y)


def _train(args: argparse.Namespace, model: Any, data: Any, test: Any) -> None:
    rng = np.random.default_rng(args.seed)
    train, test = _split(args, data, rng) if test is None else (data, test)
    y = _labels(args, train.y, rng)
    shape = f"{data.X.shape[1]:,} features, {len(set(train.y)):,} classes"
    noise = f", label noise {args.label_noise:g}" if args.label_noise else ""
    print(f"{'training rows':<18} {len(y):,} ({shape}{noise})", flush=True)

    curve = None
    if args.plot:
        from ._plot import Curve

        curve = Curve(model, test or train)
    start = time.perf_counter()
    _fit(model, train.X, y, curve)
    seconds = time.perf_counter() - start

    report = {"loss": args.loss, "training time": f"{seconds:.1f} s for {model.n_iter_} epochs"}
    report["weight decay"] = f"{model.weight_decay_:.3g} (scaling: {model.scaling_})"
    if model.temperature_ != 1 or model.floor_:
        report["temperature"] = f"{model.temperature_:.3g} (floor: {model.floor_:g})"
    if args.save:
        saved = model
        if len(y) < len(data.y) or args.early_stopping:
            saved = _on_every_row(model, data.X, _labels(args, data.y, rng), len(data.y) / len(y))
        file = {key: getattr(data.layout, key) for key in _datasets.REMEMBERED}
        saved.save(args.save, {"file": file})
        report["saved"] = f"a model of all {len(data.y):,} rows ({len(saved.classes_):,} classes)"
    scoring = Scoring(model, test or train, args.test or args.file)
    if test is not None or curve:
        scoring.predictions()
    if test is not None:
        report |= {"test rows": f"{len(test.y):,}", **scoring.report("test ")}
    if hasattr(model, "noise_rate_"):
        pairs = _noise.of_model(model.confusions_, model.predict(train.X).tolist(), y.tolist())
        report |= _noise.report(model.noise_rate_, pairs, "the loss has seen too few rows")
    print(describe(report))
    if curve:
        from ._plot import draw

        draw(args.plot, curve, scoring, "test" if test else "training")
