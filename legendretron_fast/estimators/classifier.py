"""A linear classifier under any of the library's losses, with scikit-learn's interface."""

import copy
import os
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state, gen_batches
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._options import BACKENDS, TRAITS
from .._train import named_losses
from .._train.loop import PAPER_RECIPE, Linear, Recipe, train
from . import _saved
from ._features import SCALINGS, Scaling
from ._fitting import EarlyStopping, class_weights, default_recipe, hold_out
from ._scores import linear_scores
from ._unmasked import without_masks

_INPUT = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_SCORES_PER_CHUNK = 2**21  # bounds the memory of a prediction


class LegendreTronClassifier(ClassifierMixin, BaseEstimator):
    """A linear model trained with Adam, together with its loss if that has parameters.

    Args:
        loss: "legendretron", "canonical", "legendretron_canonical", "cross_entropy", "sparsemax",
            "entmax", "gev" (two classes, the second being the positive one), or a hinge without
            probabilities: "weston_watkins", "crammer_singer", "lee_lin_wahba".
        loss_options: arguments for the loss's constructor, such as `{"alpha": 1.25}`.
        recipe: "default" standardises, takes batches of 256 for 30 epochs or 3,000 steps, whichever
            is more, lowers the rate along a cosine, and decays by 1 / rows. "paper" is that of Lam
            et al.: no scaling, batches of 64 for 240 epochs, the rate times 0.95 every four epochs,
            decay 0.01, float64, and for "legendretron" and "cross_entropy" a last logit fixed at 0.
        epochs, batch_size, learning_rate, weight_decay: None is the recipe's. The decay is L2 on
            every parameter, the loss's too.
        scaling: "standard", "max" (divide by each feature's largest magnitude) or "none". None is
            the recipe's. A sparse matrix stays sparse and gives the same model as a dense one.
        class_weight: "balanced", or a weight for each label.
        early_stopping: hold out `validation_fraction` of the rows, stop once their loss has not
            fallen for `n_iter_no_change` epochs, and keep the best epoch.
        dtype: "float32" or "float64", for training. None is the recipe's, or else that of `X`.
        backend: the loss's, for training. "triton" trains on the GPU.
        verbose: show a progress bar.

    Attributes:
        coef_, intercept_: the logits are `X @ coef_.T + intercept_`, on unscaled features.
        loss_: the trained loss module, in float64, which turns logits into probabilities.
        loss_curve_, validation_curve_: the loss by epoch; the second is empty without early
            stopping.
        n_iter_: epochs run.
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
        self.class_weight = class_weight
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.dtype = dtype
        self.backend = backend
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = not named_losses.is_binary(self.loss)
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LegendreTronClassifier":
        """Train on an array, a DataFrame or a sparse matrix, with labels of any type."""
        return self._fit(X, y, sample_weight)

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        monitor: Callable[[int], object] | None = None,
    ) -> "LegendreTronClassifier":
        """`monitor` is told of each epoch done, and may predict with the model as it is then."""
        self._validate_params()
        if hasattr(self, "coef_"):  # a fit that fails must not leave half of an older one
            delattr(self, "coef_")
        X, y = validate_data(self, X, y, **_INPUT)
        labels, weights = self._encode(X, y, sample_weight)
        if not weights.all():
            X, labels, weights = X[weights > 0], labels[weights > 0], weights[weights > 0]
        rng = check_random_state(self.random_state)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.randint(2**31 - 1)))
            self._train(X, labels, weights, rng, monitor)
        return self

    def _encode(self, X: Any, y: np.ndarray, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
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

    def _train(
        self,
        X: Any,
        labels: np.ndarray,
        weights: np.ndarray,
        rng: np.random.RandomState,
        monitor: Callable[[int], object] | None,
    ) -> None:
        paper = self.recipe == "paper"
        dtype = getattr(torch, self.dtype or ("float64" if paper else X.dtype.name))
        device = "cuda" if self.backend == "triton" and torch.cuda.is_available() else "cpu"
        if self.early_stopping:
            held = hold_out(labels, self.validation_fraction, rng)
            validation = X[held], labels[held], weights[held]
            X, labels, weights = X[~held], labels[~held], weights[~held]
        scaling = Scaling.of(X, weights, self.scaling or ("none" if paper else "standard"))

        def tensors(X: Any, labels: np.ndarray, weights: np.ndarray) -> tuple[Any, Tensor, Tensor]:
            target = torch.from_numpy(labels).to(device, torch.int64)
            target = target.to(dtype)[:, None] if named_losses.is_binary(self.loss) else target
            relative = torch.from_numpy(weights / weights.mean()).to(device, dtype)
            return scaling.apply(X, dtype, device), target, relative

        criterion = self._new_loss(self.backend).to(device, dtype)
        fixed = int(paper and named_losses.entry(self.loss).paper_pads)
        linear = scaling.linear(X, self._logit_count(criterion) - fixed, dtype).to(device)
        model = nn.Sequential(linear, nn.ZeroPad1d((0, 1))) if fixed else linear
        stopping = None
        if self.early_stopping:
            stopping = EarlyStopping(model, criterion, *tensors(*validation))
        weighted = stopping is not None or weights.min() < weights.max()
        criterion.reduction = "none" if weighted else "mean"
        recipe = self._recipe(weights)

        def on_epoch(done: int, loss: float) -> bool:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update()
            if monitor is not None:
                self._keep(scaling, linear, criterion)
                monitor(done)
            return stopping is not None and stopping.epochs_since_best() >= self.n_iter_no_change

        rows, target, relative = tensors(X, labels, weights)
        with tqdm(total=recipe.epochs, unit="epoch", disable=not self.verbose, leave=False) as bar:
            self.loss_curve_ = train(
                *(model, criterion, rows, target, recipe),
                row_weights=relative if weighted else None,
                on_epoch=on_epoch,
            )
        self.n_iter_ = len(self.loss_curve_)
        self.validation_curve_ = [] if stopping is None else stopping.losses
        if stopping is not None:
            stopping.restore()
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _chunks(self, X: Any) -> Iterator[slice]:
        return gen_batches(X.shape[0], max(1, _SCORES_PER_CHUNK // len(self.classes_)))

    def _logits(self, X: Any) -> Iterator[Tensor]:
        """The linear model's output, some rows at a time."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_INPUT)
        coef = np.ascontiguousarray(self.coef_.T)
        for rows in self._chunks(X):
            yield torch.from_numpy(linear_scores(X[rows], coef, self.intercept_, rows.start))

    def _unmasked(self, X: Any) -> Iterator[tuple[Any, Tensor]]:
        """`_logits`, each with a form of the loss that takes none of them for a mask."""
        return ((without_masks(self.loss_, x), x) for x in self._logits(X))

    def _best(self, X: Any) -> np.ndarray:
        """Each row's index into `classes_`."""
        best = [loss.predict(x).long().flatten().numpy() for loss, x in self._unmasked(X)]
        return np.concatenate(best)

    def _probabilities(self, X: Any) -> Iterator[np.ndarray]:
        for loss, x in self._unmasked(X):
            p = loss.prob(x).numpy()
            yield np.hstack([1 - p, p]) if named_losses.is_binary(self.loss) else p

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores whose largest is the prediction; for two classes, one whose sign is."""
        if named_losses.is_binary(self.loss):
            return self.predict_proba(X)[:, 1] - 0.5
        scores = np.concatenate([loss._scores(x).numpy() for loss, x in self._unmasked(X)])
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self._best(X)  # first, as it says if the model is not fitted
        return self.classes_[best]

    @available_if(lambda self: self.loss not in TRAITS or TRAITS[self.loss].probabilistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities, with a column for each of `classes_`."""
        return np.concatenate(list(self._probabilities(X)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model atomically, in the format of `legendretron-fast train --save`."""
        check_is_fitted(self)
        _saved.write(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LegendreTronClassifier":
        """Read a saved model. No code in the file is run."""
        return _saved.read(path, cls)[0]
