"""The losses that the estimator and the train command know by name. It needs no extras."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ._checks import check_choice


class _Entry(NamedTuple):
    module: str
    constructor: str
    fixed: Mapping[str, Any] = {}
    defaults: Mapping[str, Any] = {}


_TOP, _MARGIN = "legendretron_fast", "legendretron_fast.margin"
_LOSSES = {
    "legendretron": _Entry(_TOP, "LegendreTronLoss"),
    "canonical": _Entry(_TOP, "CanonicalLinkLoss"),
    "legendretron_canonical": _Entry(_TOP, "LegendreTronLoss", fixed={"squash": "canonical"}),
    "cross_entropy": _Entry(_TOP, "CrossEntropyLoss"),
    "sparsemax": _Entry(_TOP, "SparsemaxLoss"),
    "entmax": _Entry(_TOP, "EntmaxLoss"),
    "gev": _Entry(_TOP, "GEVLoss", defaults={"xi": 0.0}),
    "weston_watkins": _Entry(_MARGIN, "WestonWatkinsLoss"),
    "crammer_singer": _Entry(_MARGIN, "CrammerSingerLoss"),
    "lee_lin_wahba": _Entry(_MARGIN, "LeeLinWahbaLoss"),
}
NAMES = tuple(_LOSSES)
WITHOUT_PROBABILITIES = tuple(name for name in NAMES if _LOSSES[name].module == _MARGIN)

# The constructors' other arguments follow from the data, or are the estimator's own.
_OPTIONS = (
    *("blocks", "width", "depth", "squash", "init", "learn_scale", "terms", "objective"),
    *("alpha", "xi", "label_smoothing", "z_loss", "softcap"),
)


def build(name: str, classes: int, options: Mapping[str, Any], **settings: Any) -> nn.Module:
    """The loss `name`, given a user's `options` and the caller's own `settings`."""
    check_choice("loss", name, NAMES)
    entry = _LOSSES[name]
    constructor = getattr(importlib.import_module(entry.module), entry.constructor)
    arguments = inspect.signature(constructor).parameters
    accepted = [key for key in _OPTIONS if key in arguments and key not in entry.fixed]
    for key in options:
        if key not in accepted:
            raise ValueError(
                f"the loss {name!r} has no option {key!r}; it has {', '.join(accepted) or 'none'}"
            )
    if "num_classes" in arguments:
        settings["num_classes"] = classes
    return constructor(**{**entry.defaults, **options, **entry.fixed}, **settings)
