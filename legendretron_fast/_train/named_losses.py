"""The losses that the estimator and the train command know by name. It needs no extras."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from .._core.checks import check_choice
from ..margin import CrammerSingerLoss, LeeLinWahbaLoss, WestonWatkinsLoss
from ..modules.canonical import CanonicalLinkLoss
from ..modules.fixed import CrossEntropyLoss, EntmaxLoss, SparsemaxLoss
from ..modules.gev import GEVLoss
from ..modules.legendretron import LegendreTronLoss


class _Entry(NamedTuple):
    constructor: Callable[..., nn.Module]
    fixed: Mapping[str, Any] = {}
    defaults: Mapping[str, Any] = {}


_LOSSES = {
    "legendretron": _Entry(LegendreTronLoss),
    "canonical": _Entry(CanonicalLinkLoss),
    "legendretron_canonical": _Entry(LegendreTronLoss, fixed={"squash": "canonical"}),
    "cross_entropy": _Entry(CrossEntropyLoss),
    "sparsemax": _Entry(SparsemaxLoss),
    "entmax": _Entry(EntmaxLoss),
    "gev": _Entry(GEVLoss, defaults={"xi": 0.0}),
    "weston_watkins": _Entry(WestonWatkinsLoss),
    "crammer_singer": _Entry(CrammerSingerLoss),
    "lee_lin_wahba": _Entry(LeeLinWahbaLoss),
}
NAMES = tuple(_LOSSES)

# The constructors' other arguments follow from the data, or are the estimator's own.
_OPTIONS = (
    *("blocks", "width", "depth", "squash", "init", "learn_scale", "terms", "objective"),
    *("alpha", "xi", "label_smoothing", "z_loss", "softcap"),
)


def build(name: str, classes: int, options: Mapping[str, Any], **settings: Any) -> nn.Module:
    """The loss `name`, given a user's `options` and the caller's own `settings`."""
    check_choice("loss", name, NAMES)
    entry = _LOSSES[name]
    arguments = inspect.signature(entry.constructor).parameters
    accepted = [key for key in _OPTIONS if key in arguments and key not in entry.fixed]
    for key in options:
        if key not in accepted:
            raise ValueError(
                f"the loss {name!r} has no option {key!r}; it has {', '.join(accepted) or 'none'}"
            )
    if "num_classes" in arguments:
        settings["num_classes"] = classes
    return entry.constructor(**{**entry.defaults, **options, **entry.fixed}, **settings)
