"""A linear classifier under any of the library's losses, with scikit-learn's interface."""

import copy
import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state, check_X_y
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import nn
from tqdm.auto import tqdm

from .._files import limits
from .._options import BACKENDS
from .._train import named_losses
from .._train.loop import PAPER_RECIPE, SCALINGS, Linear, Recipe
from . import _frames, _saved
from ._calibration import HeldOut, cross_fitted, likeliest
from ._features import Scaling
from ._fitted import INPUT, Fitted, has_probabilities
from ._fitting import EarlyStopping, class_weights, default_recipe, hold_out
from ._problem import Problem
from ._search import Choice, evenly, scalings_for, search


class LegendreTronClassifier(Fitted, ClassifierMixin, BaseEstimator):
    """A linear model trained with Adam, together with its loss if that has parameters.

    Args:
        loss: "legendretron", "canonical", "legendretron_canonical", "noisy_label", "cross_entropy",
            "sparsemax", "entmax", "gev" (two classes, the second being the positive one), or a
            hinge without probabilities: "weston_watkins", "crammer_singer", "lee_lin_wahba".
        loss_options: arguments for the loss's constructor, such as `{"alpha": 1.25}`.
        recipe: "default" takes batches of 256 for up to 30 epochs or 3,000 steps, whichever is
            more, and lowers the rate along a cosine. "paper" is that of Lam et al.: no scaling,
            batches of 64 for 240 epochs, the rate times 0.95 every four epochs, decay 0.01,
            float64, and for "legendretron" and "cross_entropy" a last logit fixed at 0.
        weight_decay: L2 on every parameter, the loss's too. With None the default recipe chooses
            it on held-out rows, together with the scaling and the length unless they are given.
        epochs, batch_size, learning_rate: None is the recipe's.
        scaling: "standard", "shared" (centre, and divide all features by one number), "max" (divide
            by each feature's largest magnitude) or "none". None is the recipe's. A sparse matrix
            stays sparse and gives the same model as a dense one.
        temperature, floor: the loss's probabilities are raised to the power 1 / temperature, and
            then the share `floor` is spread evenly. If neither is given they are chosen on held-out
            rows whenever the decay is. Otherwise None is a temperature of 1, and no floor.
        columns: the kind of any of a DataFrame's columns: "number", "category", "text", or "id",
            which leaves it out. The others are told by their contents.
        embed: the name or folder of a sentence encoder for the text, in place of TF-IDF.
        class_weight: "balanced", or a weight for each label.
        early_stopping, validation_fraction, n_iter_no_change: hold out that share of the rows, stop
            once their loss has not fallen for that many epochs, and keep the best epoch.
        dtype: "float32" or "float64", for training. None is the recipe's, or else that of `X`.
        backend: the loss's, for training. "triton" trains on the GPU.
        random_state: a seed or a generator, as in scikit-learn. torch's generator is left alone.
        verbose: show a progress bar.

    Attributes:
        classes_: the sorted labels.
        coef_, intercept_: the logits are `encode(X) @ coef_.T + intercept_`.
        loss_: the trained loss module, in float64, which turns logits into probabilities.
        weight_decay_, scaling_, learning_rate_, batch_size_, temperature_, floor_: what the
            fit used.
        metadata_: what `save` was given, in a loaded model. A fit empties it.
        n_iter_: the epochs run.
        loss_curve_, validation_curve_: the loss by epoch; the second is empty without early
            stopping.

    Raises:
        ValueError: from `fit`, where an argument is out of range or does not suit the loss.

    Example:
        >>> import numpy as np
        >>> from legendretron_fast.estimators import LegendreTronClassifier
        >>> truth = np.arange(600) % 3
        >>> X = 6 * np.eye(3)[truth] + np.random.default_rng(0).normal(size=(600, 3))
        >>> y = np.array(["cat", "dog", "eel"])[truth]
        >>> y[:180:3] = "dog"  # 60 of the 200 cats
        >>> model = LegendreTronClassifier("noisy_label", random_state=0).fit(X, y)
        >>> model.predict(X[:3]).tolist()
        ['cat', 'dog', 'eel']
        >>> model.predict_proba(X).shape == model.decision_function(X).shape == (600, 3)
        True
        >>> round(model.noise_rate_, 1), model.confusions_[0][:2]
        (0.1, ('cat', 'dog'))
        >>> int((model.label_quality(X, y) < 0.5).sum())
        60
        >>> import pandas as pd
        >>> table = pd.DataFrame({"weight": X[:, 0], "swims": np.where(truth == 2, "yes", "no")})
        >>> mixed = LegendreTronClassifier(weight_decay=0.01, epochs=5).fit(table, y)
        >>> mixed.columns_, mixed.encode(table).shape
        ({'weight': 'number', 'swims': 'category'}, (600, 3))
        >>> model.save("pets.model")
        >>> LegendreTronClassifier.load("pets.model").weight_decay_ == model.weight_decay_
        True
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "loss": [StrOptions(set(named_losses.NAMES))],
        "loss_options": [dict, None],
        "recipe": [StrOptions({"default", "paper"})],
        "epochs": [Interval(Integral, 1, None, closed="left"), None],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), None],
        "weight_decay": [Interval(Real, 0, None, closed="left"), None],
        "scaling": [StrOptions(set(SCALINGS)), None],
        "temperature": [Interval(Real, 0, None, closed="neither"), None],
        "floor": [Interval(Real, 0, 1, closed="left"), None],
        "columns": [dict, None],
        "embed": [str, None],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "early_stopping": ["boolean"],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "n_iter_no_change": [Interval(Integral, 1, None, closed="left")],
        "dtype": [StrOptions({"float32", "float64"}), None],
        "backend": [StrOptions(set(BACKENDS))],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        loss: str = "legendretron",
        *,
        loss_options: dict[str, Any] | None = None,
        recipe: str = "default",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        scaling: str | None = None,
        temperature: float | None = None,
        floor: float | None = None,
        columns: dict[Any, str] | None = None,
        embed: str | None = None,
        class_weight: str | dict[Any, float] | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        dtype: str | None = None,
        backend: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.loss = loss
        self.loss_options = loss_options
        self.recipe = recipe
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.scaling = scaling
        self.temperature = temperature
        self.floor = floor
        self.columns = columns
        self.embed = embed
        self.class_weight = class_weight
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.dtype = dtype
        self.backend = backend
        self.random_state = random_state
        self.verbose = verbose

    def __setstate__(self, state: dict[str, Any]) -> None:
        # What a pickle of release 0.1.0 lacks.
        added: dict[str, Any] = dict.fromkeys(("temperature", "floor", "columns", "embed"))
        if "coef_" in state:
            added |= {"temperature_": 1.0, "floor_": 0.0, "metadata_": {}, "_encoding": None}
        super().__setstate__(added | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = not named_losses.is_binary(self.loss)
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        monitor: Callable[[int], object] | None = None,
    ) -> "LegendreTronClassifier":
        """Train a new model.

        Args:
            X: an array, a DataFrame or a sparse matrix, (rows, features). A DataFrame may have
                categories, text and missing cells.
            y: labels of any type, (rows).
            sample_weight: None, or weights of at least 0, (rows).
            monitor: called with the number of epochs done, when the model predicts as it is then.
                A true result ends the training.

        Returns:
            The estimator.

        Raises:
            ValueError: a feature is not finite, there is one class, every weight is 0, an argument
                of the estimator is wrong, or the loss diverged.
        """
        self._validate_params()
        if hasattr(self, "coef_"):  # a fit that fails must not leave half of an older one
            delattr(self, "coef_")
        self._encoding = _frames.fit(X, self.columns, self.embed)
        self.metadata_: dict[str, Any] = {}
        if self._encoding is None:
            X, y = validate_data(self, X, y, **INPUT)
        else:
            validate_data(self, X, y, skip_check_array=True)
            X, y = check_X_y(_frames.transform(self._encoding, X), y, **INPUT)
        labels, weights = self._labels(X, y, sample_weight)
        if self._encoding is not None:  # a few columns of text can ask for a vast model
            limits.check_model("the encoded table", X.shape[1], len(self.classes_))
        if not weights.all():
            X, labels, weights = X[weights > 0], labels[weights > 0], weights[weights > 0]
        self._train(X, labels, weights, check_random_state(self.random_state), monitor)
        return self

    def _labels(self, X: Any, y: np.ndarray, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """Set `classes_`, and give each row's class index and weight."""
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"training needs two classes or more, but got one class: {y[0]}")
        if named_losses.is_binary(self.loss) and len(self.classes_) > 2:
            raise ValueError(
                f"Only binary classification is supported by the loss {self.loss!r}, but got "
                f"{len(self.classes_)} classes"
            )
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if weights.any():
            by_class = class_weights(self.class_weight, self.classes_, labels, weights)
            weights = weights * by_class[labels]
        if not weights.any():
            raise ValueError("every row has weight zero: check sample_weight and class_weight")
        return labels, weights

    def _recipe(self, weights: np.ndarray) -> Recipe:
        recipe = default_recipe(len(weights), float(weights.sum()), self.batch_size)
        given = {name: getattr(self, name) for name in Recipe._fields[:4]}
        given = {name: np.array(value).item() for name, value in given.items() if value is not None}
        return (PAPER_RECIPE if self.recipe == "paper" else recipe)._replace(**given)

    def _new_loss(self, backend: str = "auto") -> Any:
        entry = named_losses.entry(self.loss)
        paper = entry.paper if self.recipe == "paper" else {}
        options = {**entry.linear, **paper, **(self.loss_options or {})}
        return named_losses.build(self.loss, len(self.classes_), options, backend=backend)

    def _logit_count(self, criterion: nn.Module) -> int:
        fewer = named_losses.is_binary(self.loss) or named_losses.fixed_classes(criterion)
        return len(self.classes_) - fewer

    def _problem(self, X: Any, labels: np.ndarray, weights: np.ndarray, seed: int) -> Problem:
        paper = self.recipe == "paper"
        return Problem(
            *(X, labels, weights),
            new_loss=lambda: self._new_loss(self.backend),
            logit_count=self._logit_count,
            dtype=getattr(torch, self.dtype or ("float64" if paper else X.dtype.name)),
            seed=seed,
            device="cuda" if self.backend == "triton" and torch.cuda.is_available() else "cpu",
            binary=named_losses.is_binary(self.loss),
            padded=paper and named_losses.entry(self.loss).paper_pads,
        )

    def _choose(self, problem: Problem) -> Choice:
        """The scaling and the recipe, with a search for what was not given."""
        recipe = self._recipe(problem.weights)
        if self.recipe == "paper":
            return Choice(self.scaling or "none", recipe)
        scalings = (
            [self.scaling] if self.scaling else scalings_for(_frames.is_scaled(self._encoding))
        )
        if self.weight_decay is not None:
            return Choice(scalings[0], recipe)
        recipe = recipe if self.batch_size else evenly(recipe, len(problem.labels))
        free = self.epochs is None and self.learning_rate is None and not self.early_stopping
        return search(problem, recipe, scalings, may_shorten=free, verbose=self.verbose)

    def _train(
        self,
        X: Any,
        labels: np.ndarray,
        weights: np.ndarray,
        rng: np.random.RandomState,
        monitor: Callable[[int], object] | None,
    ) -> None:
        seed, validation = int(rng.randint(2**31 - 1)), None
        if self.early_stopping:
            held = hold_out(labels, self.validation_fraction, rng)
            validation = X[held], labels[held], weights[held]
            X, labels, weights = X[~held], labels[~held], weights[~held]
        problem = self._problem(X, labels, weights, seed)
        kind, recipe = choice = self._choose(problem)
        searched = self.recipe == "default" and self.weight_decay is None
        free = self.temperature is None and self.floor is None
        calibrates = searched and free and has_probabilities(self)
        self.temperature_, self.floor_ = float(self.temperature or 1), float(self.floor or 0)
        if calibrates and validation is None:
            self.temperature_, self.floor_ = likeliest(problem, cross_fitted(problem, choice))
        self.scaling_, self.weight_decay_ = kind, float(recipe.weight_decay)
        self.learning_rate_, self.batch_size_ = float(recipe.learning_rate), int(recipe.batch_size)

        scaling, learner = problem.scaled(kind)[0], problem.learner(kind)
        linear, model, criterion, _ = learner
        stopping = None
        if validation is not None:
            rows = scaling.apply(validation[0], problem.dtype, problem.device)
            stopping = EarlyStopping(model, criterion, rows, *problem.targets(*validation[1:]))

        def on_epoch(done: int, loss: float) -> bool:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update()
            if monitor is not None:
                self._keep(scaling, linear, criterion)
            stale = stopping is not None and stopping.epochs_since_best() >= self.n_iter_no_change
            return bool(monitor is not None and monitor(done)) or stale

        with tqdm(total=recipe.epochs, unit="epoch", disable=not self.verbose, leave=False) as bar:
            self.loss_curve_ = problem.train(
                learner, kind, recipe, by_row=stopping is not None, on_epoch=on_epoch
            )
        self.n_iter_ = len(self.loss_curve_)
        self.validation_curve_ = [] if stopping is None else stopping.losses
        if stopping is not None and validation is not None:
            stopping.restore()
            if calibrates:
                held_out = HeldOut(learner, rows, *validation[1:])
                self.temperature_, self.floor_ = likeliest(problem, [held_out])
        self._keep(scaling, linear, criterion)

    def _keep(self, scaling: Scaling, linear: Linear, criterion: Any) -> None:
        """Copy the model into the fitted attributes, which predict on the CPU in float64."""
        coef, intercept = scaling.fold(linear)
        fixed = self._logit_count(criterion) - len(coef)
        self.coef_ = np.pad(coef, ((0, fixed), (0, 0)))
        self.intercept_ = np.pad(intercept, (0, fixed))
        self.loss_ = copy.deepcopy(criterion).to("cpu", torch.float64).requires_grad_(False).eval()
        self.loss_.reduction = "mean"
        self.loss_.backend = "reference" if self.backend == "reference" else "auto"

    def save(self, path: str | os.PathLike[str], metadata: dict[str, Any] | None = None) -> None:
        """Write the fitted model atomically, in the format of `legendretron-fast train --save`.

        Args:
            path: the file to write or replace.
            metadata: anything that JSON holds, to come back as `metadata_`. None keeps that.

        Raises:
            ValueError: the model is not fitted.
            OSError: the file cannot be written.
        """
        check_is_fitted(self)
        _saved.write(path, self, self.metadata_ if metadata is None else metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LegendreTronClassifier":
        """Read a saved model. No code in the file is run.

        Args:
            path: a file that `save` or `legendretron-fast train --save` wrote.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: the file is damaged, is no model, or comes from a later release.
            OSError: it cannot be read.
        """
        return _saved.read(path, cls)
