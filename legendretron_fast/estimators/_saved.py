"""The saved model: an .npz archive of plain arrays and a JSON header. See docs/training.md."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np
import torch

from .._train.atomic import replacing

FORMAT, VERSION = "legendretron-fast classifier", 1
_LOSS = "loss."


def _plain(value: Any) -> Any:
    """What JSON holds of a setting. A generator's state is not worth keeping."""
    return value.item() if isinstance(value, np.generic) else None


def write(path: str | os.PathLike[str], model: Any, first_index: int | None = None) -> None:
    """Save a fitted classifier, with the first feature index of its LIBSVM file if it had one."""
    parameters = model.get_params()
    if isinstance(model.class_weight, dict):  # JSON would turn the labels into strings
        parameters["class_weight"] = list(model.class_weight.items())
    header = {"format": FORMAT, "version": VERSION, "first_index": first_index}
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
    if hasattr(model, "feature_names_in_"):
        arrays["feature_names"] = model.feature_names_in_.astype(str)
    if arrays["classes"].dtype == object:
        raise ValueError(f"only numbers and strings can be saved as labels, got {classes[0]!r}")
    with replacing(path) as file:
        np.savez(file, **arrays)


def read(path: str | os.PathLike[str], cls: type) -> tuple[Any, int | None]:
    """The classifier, and the `first_index` that it was saved with."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                arrays = dict(archive)
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] == VERSION:
                return _restore(cls, header["parameters"], arrays), header["first_index"]
        except (
            *(ValueError, KeyError, TypeError, RuntimeError),
            *(EOFError, zipfile.BadZipFile, zlib.error),
        ) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{path} is not a saved model, or is damaged: {cause}") from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads version "
        f"{VERSION}: upgrade legendretron-fast"
    )


def _restore(cls: type, parameters: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(parameters["class_weight"], list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    model = cls(**parameters)
    model._validate_params()
    model.classes_ = arrays["classes"]
    with torch.random.fork_rng(devices=[]):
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
