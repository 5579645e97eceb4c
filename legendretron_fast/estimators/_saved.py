"""The saved model: an .npz archive of plain arrays and a JSON header. See docs/training.md."""

import json
import os
from typing import Any

import numpy as np
import torch

from .._train import limits, npz
from .._train.atomic import replacing
from .._train.data import Layout

FORMAT, VERSION = "legendretron-fast classifier", 2
_LOSS = "loss."
_NO_LAYOUT = Layout()
# What the fit used, with their types. Each may be absent.
_CHOSEN = {
    "weight_decay": (int, float),
    "scaling": (str,),
    "learning_rate": (int, float),
    "batch_size": (int,),
}


def _plain(value: Any) -> Any:
    """What JSON holds of a setting. A generator's state is not worth keeping."""
    return value.item() if isinstance(value, np.generic) else None


def write(path: str | os.PathLike[str], model: Any, layout: Layout = _NO_LAYOUT) -> None:
    """Save a fitted classifier, with the layout of the file that it was trained on."""
    parameters = model.get_params()
    if isinstance(model.class_weight, dict):  # JSON would turn the labels into strings
        parameters["class_weight"] = list(model.class_weight.items())
    header = {"format": FORMAT, "version": VERSION, "first_index": layout.first_index}
    header |= {"label": layout.label} | {key: getattr(model, key + "_", None) for key in _CHOSEN}
    classes = model.classes_
    arrays = {
        "header": np.array(json.dumps({**header, "parameters": parameters}, default=_plain)),
        "classes": np.array(classes.tolist()) if classes.dtype == object else classes,
        "coef": model.coef_,
        "intercept": model.intercept_,
        "loss_curve": np.array(model.loss_curve_),
        "validation_curve": np.array(model.validation_curve_),
        **{_LOSS + key: value.numpy() for key, value in model.loss_.state_dict().items()},
    }
    if (names := getattr(model, "feature_names_in_", layout.names)) is not None:
        arrays["feature_names"] = np.array(names, dtype=str)
    if arrays["classes"].dtype == object:
        raise ValueError(f"only numbers and strings can be saved as labels, got {classes[0]!r}")
    with replacing(path) as file:
        np.savez(file, **arrays)


def read(path: str | os.PathLike[str], cls: type) -> tuple[Any, Layout]:
    """The classifier, and the layout that it was saved with."""
    with open(path, "rb") as file, limits.naming_memory_errors(f"read {path}"):
        try:
            arrays, _ = npz.read(file, str(path))
        except npz.UnreadableError as error:
            raise _damaged(path, error) from error
        try:
            header = json.loads(arrays["header"].item())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] == 1:
                header |= {"label": None, "version": 2}
            header = dict.fromkeys(_CHOSEN) | header
            if header["version"] == VERSION:
                _check_header(header)
                _check_arrays(arrays)
                model = _restore(cls, header["parameters"], arrays)
                vars(model).update({k + "_": header[k] for k in _CHOSEN if header[k] is not None})
                return model, _layout(header, arrays)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            if limits.is_out_of_memory(error):
                raise
            raise _damaged(path, error) from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads versions 1 to "
        f"{VERSION}: upgrade legendretron-fast"
    )


def _damaged(path: str | os.PathLike[str], error: Exception) -> ValueError:
    cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
    return ValueError(f"{path} is not a saved model, or is damaged: {cause}")


def _layout(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Layout:
    first, names = header["first_index"], arrays.get("feature_names")
    return Layout(
        first_index=None if first is None else int(first),
        label=header["label"],
        names=None if names is None else names.astype(str).tolist(),
    )


def _check_header(header: dict[str, Any]) -> None:
    if header["first_index"] not in (None, 0, 1):
        raise ValueError(f"its first_index is {header['first_index']!r}")
    for key, types in {"label": (str,), **_CHOSEN}.items():
        if header[key] is not None and not isinstance(header[key], types):
            raise ValueError(f"its {key} is {header[key]!r}")


def _check_arrays(arrays: dict[str, np.ndarray]) -> None:
    """A model with any of these faults would predict something, and be wrong without a sign."""
    for name, axes in {"coef": 2, "intercept": 1, "loss_curve": 1, "validation_curve": 1}.items():
        if arrays[name].ndim != axes or arrays[name].dtype.kind != "f":
            raise ValueError(f"{name} is {arrays[name].dtype} {arrays[name].shape}")
    for name in ("coef", "intercept", *(key for key in arrays if key.startswith(_LOSS))):
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"{name} holds NaN or infinity")
    classes, features = arrays["classes"], arrays["coef"].shape[1]
    if classes.ndim != 1 or len(classes) < 2 or not (classes[:-1] < classes[1:]).all():
        raise ValueError("classes must be two or more labels, sorted and distinct")
    if "feature_names" in arrays and arrays["feature_names"].shape != (features,):
        raise ValueError(f"it has {arrays['feature_names'].size} names for {features} features")


def _check_net_size(model: Any, arrays: dict[str, np.ndarray]) -> None:
    """A few bytes of header must not make us build a net far larger than the file's."""
    model.classes_ = arrays["classes"][:2]
    if (rows := getattr(model._new_loss(), "rows", None)) is not None:
        planned = *rows.shape[:-1], rows.shape[-1] + len(arrays["classes"]) - 2
        if (shape := arrays[_LOSS + "rows"].shape) != planned:
            raise ValueError(f"{_LOSS}rows has shape {shape}, not {planned}")


def _restore(cls: type, parameters: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(parameters["class_weight"], list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    model = cls(**parameters)
    model._validate_params()
    with torch.random.fork_rng(devices=[]):
        _check_net_size(model, arrays)
        model.classes_ = arrays["classes"]
        criterion = model._new_loss("reference" if model.backend == "reference" else "auto")
    state = {key.removeprefix(_LOSS): arrays[key] for key in arrays if key.startswith(_LOSS)}
    criterion.double().load_state_dict({key: torch.tensor(state[key]) for key in state})
    model.loss_ = criterion.requires_grad_(False).eval()
    model.coef_, model.intercept_ = arrays["coef"], arrays["intercept"]
    logits, model.n_features_in_ = model.coef_.shape
    if logits != model._logit_count(criterion) or model.intercept_.shape != (logits,):
        raise ValueError(f"it has {logits} logits for {len(model.classes_)} classes")
    model.loss_curve_ = arrays["loss_curve"].tolist()
    model.validation_curve_ = arrays["validation_curve"].tolist()
    model.n_iter_ = len(model.loss_curve_)
    if "feature_names" in arrays:
        model.feature_names_in_ = arrays["feature_names"].astype(object)
    return model
