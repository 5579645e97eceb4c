"""The losses and maps that plug into the row pipeline.

A forward pass is one or two stages. A stage has two functions:

    sweep(call, rows, first, last, earlier, out, C)   reads columns `first` to `last`, and stores a
                                                      partial record in `out`
    close(call, rows, parts, earlier, C) -> Closed    merges the partial records

`earlier` is the state that the stage before left. From the last state and one tile, the other
functions give the gradient in z for an upstream gradient of 1, the derivative in the target's
mass, and a map's result:

    gradient(call, rows, state, tile, mass, C)
    class_loss(call, state, tile, mass, C)
    value(call, state, tile, C)
"""

from typing import Any, NamedTuple

from legendretron_fast._options import Options

from . import canonical, entmax, hinge, identity, softmax


class Stage(NamedTuple):
    sweep: Any
    close: Any
    splits: bool = True  # whether several programs can share a row
    folds: bool = False  # whether `close` is cheap enough for the reducing program to repeat


class Plug(NamedTuple):
    stages: tuple[Stage, ...]
    gradient: Any
    class_loss: Any = None
    value: Any = None
    pullback: Stage | None = None  # a map's stage in the backward pass
    variant: str = ""


_SOFTMAX = Plug(
    (Stage(softmax.sweep, softmax.close, folds=True),), softmax.gradient, softmax.class_loss
)
_ROOT = Stage(canonical.sweep_moments, canonical.close_root)
_MASS = Stage(canonical.sweep_mass, canonical.close_mass)
_LABEL = Stage(canonical.sweep_moments, canonical.close_label)
_ENTMAX = Stage(entmax.sweep, entmax.close, splits=False, folds=True)
_HINGE = Stage(hinge.sweep, hinge.close, splits=False, folds=True)

NET = Plug((), identity.gradient, None, identity.value, Stage(identity.sweep, identity.close))


def _entmax_variant(alpha: float) -> str:
    return {1.0: "exp", 1.5: "square", 2.0: "linear"}.get(alpha, "power")


def for_loss(options: Options, dense: bool, net: bool) -> Plug:
    if options.loss == "canonical":
        stages = (_ROOT, _MASS) if dense or net else (_LABEL,)
        return Plug(stages, canonical.gradient, canonical.class_loss, variant=options.objective)
    if options.loss == "entmax":
        variant = _entmax_variant(options.alpha)
        return Plug((_ENTMAX,), entmax.gradient, entmax.class_loss, variant=variant)
    if options.loss in ("weston_watkins", "crammer_singer", "lee_lin_wahba"):
        return Plug((_HINGE,), hinge.gradient, variant=options.loss)
    if options.loss in ("softmax", "softmax+"):
        return _SOFTMAX
    raise ValueError(f"the Triton kernels have no loss {options.loss!r}")


def for_squash(options: Options) -> Plug:
    if options.loss == "canonical":
        # log p is minus the likelihood loss of each class, so that loss's gradient serves.
        return Plug((_ROOT,), canonical.gradient, None, canonical.value, _MASS, "likelihood")
    pullback = Stage(entmax.sweep_map, entmax.close_map)
    variant = _entmax_variant(options.alpha)
    return Plug((_ENTMAX,), entmax.map_gradient, None, entmax.value, pullback, variant)
