"""The losses that the estimator and the train command know by name. It needs no extras."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from .._core.checks import check_choice
from .._options import TRAITS
from ..margin import CrammerSingerLoss, LeeLinWahbaLoss, WestonWatkinsLoss
from ..modules.base import MulticlassLoss
from ..modules.canonical import CanonicalLinkLoss
from ..modules.fixed import CrossEntropyLoss, EntmaxLoss, SparsemaxLoss
from ..modules.gev import GEVLoss
from ..modules.legendretron import LegendreTronLoss
from ..modules.noisy import NoisyLabelLoss


class _Entry(NamedTuple):
    constructor: Callable[..., nn.Module]
    fixed: Mapping[str, Any] = {}
    defaults: Mapping[str, Any] = {}
    linear: Mapping[str, Any] = {}  # the defaults for a linear model
    paper: Mapping[str, Any] = {}  # and those of the paper's recipe
    paper_pads: bool = False  # whether that recipe fixes the model's last logit at 0
    binary: bool = False  # takes one score and one label of 0 or 1 for each output


# Unlike a deep model, a linear one gains by the scale. The estimator predicts through the net.
_SCALED = {"learn_scale": True, "plain_share": 0.0}
_LOSSES = {
    "legendretron": _Entry(
        LegendreTronLoss, linear=_SCALED, paper={"squash": "softmax+", "init": "paper"}
    ),
    "canonical": _Entry(CanonicalLinkLoss),
    "legendretron_canonical": _Entry(
        LegendreTronLoss, fixed={"squash": "canonical"}, linear=_SCALED
    ),
    "cross_entropy": _Entry(CrossEntropyLoss, paper_pads=True),
    "sparsemax": _Entry(SparsemaxLoss),
    "entmax": _Entry(EntmaxLoss),
    "gev": _Entry(GEVLoss, defaults={"xi": 0.0}, binary=True),
    "weston_watkins": _Entry(WestonWatkinsLoss),
    "crammer_singer": _Entry(CrammerSingerLoss),
    "lee_lin_wahba": _Entry(LeeLinWahbaLoss),
    "noisy_label": _Entry(NoisyLabelLoss),
}
NAMES = tuple(_LOSSES)

# The constructors' other arguments follow from the data, or are the estimator's own.
_OPTIONS = (
    *(
        "blocks",
        "width",
        "depth",
        "squash",
        "init",
        "learn_scale",
        "plain_share",
        "terms",
        "objective",
    ),
    *("alpha", "xi", "label_smoothing", "z_loss", "softcap"),
)


def entry(name: str) -> _Entry:
    check_choice("loss", name, NAMES)
    return _LOSSES[name]


def is_binary(name: object) -> bool:
    """False too for a name that is none of ours, which an estimator may hold until it is fitted."""
    return name in NAMES and _LOSSES[str(name)].binary


def fixed_classes(criterion: nn.Module) -> int:
    """How many more classes `criterion` has than it takes logits."""
    if not isinstance(criterion, MulticlassLoss):
        return 0
    return TRAITS[criterion._options().loss].fixed_class


def build(name: str, classes: int, options: Mapping[str, Any], **settings: Any) -> nn.Module:
    """The loss `name`, given a user's `options` and the caller's own `settings`."""
    known = entry(name)
    arguments = inspect.signature(known.constructor).parameters
    accepted = [key for key in _OPTIONS if key in arguments and key not in known.fixed]
    for key in options:
        if key not in accepted:
            raise ValueError(
                f"the loss {name!r} has no option {key!r}; it has {', '.join(accepted) or 'none'}"
            )
    if "num_classes" in arguments:
        settings["num_classes"] = classes
    return known.constructor(**{**known.defaults, **options, **known.fixed}, **settings)
