"""A few made-up rows for a trial, from a generator of their own.

The caller's own rows would not do: ignored, masked or saturated ones show nothing, and NaN would
raise a false alarm. These are well conditioned, and keep clear of every loss's kinks.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from legendretron_fast._ops.operations import GEV, Operation
from legendretron_fast._options import TRAITS, Operands, Options, Shard, class_count
from legendretron_fast.reference import gev, noise_gates, noise_table, noisy
from legendretron_fast.reference.noise_table import FINE, SLOTS, UNIT, Lesson, NoiseCounts

from .binaries import ALIGNMENT

# Up to 36 of these steps are exact in bfloat16, and no number of them makes a margin of 1.
_STEP, _MOST_STEPS = 7 / 32, 32
_GEV_ELEMENTS, _GEV_SOFT = 1101, 77  # a whole block of hard labels, and a part of one
_TABLE_CLASSES, _TABLE_ROWS = 24, 45


class Form(NamedTuple):
    """What a plan remembers of an operand."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    padding: int  # after each row, which keeps its stride's remainder

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        strided = tensor.dim() == 2 and len(tensor) > 1
        padding = (tensor.stride(0) - tensor.shape[1]) % ALIGNMENT if strided else 0
        return Form(tuple(tensor.shape), tensor.dtype, padding)


class Draw:
    """Random float64 tensors on the CPU, the same in every process."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).double()

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        unit = torch.rand(shape, generator=self.generator, dtype=torch.float32).double()
        return low + (high - low) * unit

    def below(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator)


def tame(options: Options, logits: int) -> Options:
    """Moderate values for the options that are on. No binary depends on the values."""
    return options._replace(
        label_smoothing=0.1 * bool(options.label_smoothing),
        z_loss=0.01 * bool(options.z_loss),
        softcap=options.softcap and 8.0,
        plain_share=0.4 * bool(options.plain_share),
        alpha=options.alpha if options.alpha in (1, 1.5, 2) else 1.3,
        xi=0.0 if abs(options.xi) < gev._GUMBEL else math.copysign(0.25, options.xi),
        # The other ranks may be running no trial, so this one holds all the classes.
        shard=options.shard and Shard(0, logits, 0, 1, lambda _: None),
    )


def _logits(draw: Draw, rows: int, width: int, options: Options) -> Tensor:
    """Each row has one best class, and one second best."""
    steps = (draw.normal(rows, width) * (2 / _STEP)).clamp(-_MOST_STEPS, _MOST_STEPS)
    kinked = not TRAITS[options.loss].normalised
    steps = steps.round() if kinked else steps
    best = draw.below(width, rows, 1)
    best[1::6], best[2::6], best[4::6] = width - 1, 0, 0  # a row's edges have code of their own
    steps.scatter_(1, (best + 1 + width // 3) % width, steps.amax(1, True).ceil() + 2)
    steps.scatter_(1, best, steps.amax(1, True) + 2)
    if kinked:  # nor does any logit lie exactly 1 below the row's mean
        steps[:, 0] -= ((steps.sum(1) * _STEP - width) % (width * _STEP) == 0).double()
    return steps * _STEP


def _parameters(draw: Draw, forms: Operands, options: Options, classes: int) -> dict[str, Tensor]:
    """Far from the near-identity start, where a mistake could hide."""
    found = {}
    if forms.weight is not None:
        found["weight"] = draw.uniform(0.5, 1.5, classes)
    if forms.rows is not None:
        blocks, _, logits = forms.rows.shape
        found["rows"] = draw.normal(*forms.rows.shape) * (0.5 / math.sqrt(blocks * logits))
        found["scalars"] = scalars = 0.3 * draw.normal(*forms.scalars.shape)
        scalars[:, 0] = math.log(math.e - 1) + scalars[:, 0] / blocks  # which keeps z's scale
    if forms.link is not None:
        terms = forms.link.shape[1]
        first, rates = draw.uniform(-2, 0, terms), draw.uniform(0.2, 0.8, terms)
        pair = (first, rates.logit()) if options.pinned else (first.exp(), rates)
        found["link"] = torch.stack(pair)
    return found


def _lines(draw: Draw, forms: Operands, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """A noise table's lines. Each starts with its label, and has some empty slots."""
    shape = len(labels), *forms.sources.shape[1:]
    sources = draw.below(classes, *shape).where(draw.below(4, *shape) > 0, -1)
    lines = sources.view(len(labels), -1, shape[-1])
    lines[:, :, 0] = (labels[:, None] + torch.arange(lines.shape[1])) % classes
    rates = draw.uniform(0.1, 0.6, len(labels), *forms.rates.shape[1:])
    rates[..., shape[-1]] /= classes  # the floor
    return {"sources": sources, "rates": rates}


def _rows(forms: Operands, options: Options, rows: int, gaps: bool) -> dict[str, Tensor]:
    draw, logits = Draw(), forms.input.shape[1]
    classes, x = class_count(logits, options), _logits(draw, rows, logits, options)
    labels = draw.below(classes, rows).where(torch.arange(rows) % 3 != 1, x.argmax(1))
    labels = labels.where(labels != options.ignore_index, (labels + 1) % classes)
    found = {"input": x, **_parameters(draw, forms, options, classes)}
    if forms.sources is not None:
        found |= _lines(draw, forms, labels, classes)
    if forms.allowed is not None:
        found["allowed"] = (draw.below(4, rows, classes) > 0).scatter_(1, labels[:, None], True)
    if forms.ids is not None:  # the label, some padding, and perhaps a class twice
        slots = forms.ids.shape[1]
        ids = draw.below(classes, rows, slots)
        ids = ids.where(draw.below(4, rows, slots) > 0, options.ignore_index)
        weights = draw.uniform(0.2, 0.8, rows, slots) / slots
        ids[:, :1], weights[:, :1] = labels[:, None], 0.5
        return found | {"ids": ids, "target": weights}
    if forms.target is None:
        return found
    if forms.target.dtype.is_floating_point:
        # float16 would round less to 0, where an entropy has no derivative.
        spread = (draw.uniform(0.2, 0.8, rows, classes) / classes).clamp_min(2**-24)
        return found | {"target": spread.scatter_add_(1, labels[:, None], 0.5 + 0 * spread[:, :1])}
    if logits > 2 and not options.label_smoothing and TRAITS[options.loss].probabilistic:
        x[0, (labels[0] + 1) % logits] = -math.inf
    if gaps:
        x[rows // 2], labels[rows // 2] = math.nan, options.ignore_index
    return found | {"target": labels}


def _elements(forms: Operands, hard: bool) -> dict[str, Tensor]:
    draw = Draw()
    target = draw.uniform(0.1, 0.9, _GEV_ELEMENTS)
    if hard or not forms.target.dtype.is_floating_point:
        target[:-_GEV_SOFT].round_()
    found = {"input": draw.normal(_GEV_ELEMENTS).clamp(-3, 3), "target": target}
    weights = [name for name in ("weight", "pos_weight") if getattr(forms, name) is not None]
    return found | {name: draw.uniform(0.5, 1.5, _GEV_ELEMENTS) for name in weights}


def operands(
    operation: Operation, forms: Operands, options: Options, rows: int, gaps: bool
) -> Operands:
    """In their forms' dtypes. `gaps` asks for an ignored row, or for GEV's labels of 0 and 1."""
    found = _elements(forms, gaps) if operation is GEV else _rows(forms, options, rows, gaps)
    given = zip(Operands._fields, forms, strict=True)
    return Operands._make([form and found[name].to(form.dtype) for name, form in given])


def placed(values: Any, device: torch.device, padding: int = 0) -> Any:
    """A copy on `device`, made without waiting for it."""
    if values is None:
        return None
    padded = F.pad(values, (0, padding)) if padding else values
    copy = padded.to(device, non_blocking=True, copy=True)
    return copy[:, : values.shape[1]] if padding else copy


def table_and_labels() -> tuple[NoiseCounts, Tensor]:
    """A table with rivals, empty slots and gates that are partly open, and a batch's labels."""
    draw, classes = Draw(), _TABLE_CLASSES
    rivals = (torch.arange(classes)[:, None] + torch.arange(1, SLOTS)) % classes
    rows = draw.uniform(0.01, 1, classes, SLOTS + 2).pow(8) * 30
    rows[:, 0] = draw.uniform(20, 300, classes)
    rows[::2, SLOTS - 4 : SLOTS] = 0
    rows[:, -1] = 1.5 * rows.sum(1)
    gates = (torch.tensor([0, 0.62, 0.5, 0.09], dtype=torch.float64) * FINE).long()
    gates[0] = 2 * noise_gates.enough_credit(classes) * UNIT  # where it stays
    table = noise_table.from_lines(rivals.int(), (rows * UNIT).long(), gates)
    table.recent[: 2 * noise_table.RECENT] = draw.uniform(1, 2, 2 * noise_table.RECENT)
    labels = draw.below(classes, _TABLE_ROWS)
    return table, labels.index_fill_(0, torch.tensor([_TABLE_ROWS // 2]), Options().ignore_index)


def lesson(table: NoiseCounts, labels: Tensor, dtype: torch.dtype, mixed: bool) -> Lesson:
    """Of a model that is often sure of another class than the label."""
    draw, options = Draw(), Options()
    logits = 2 * _logits(draw, len(labels), len(table.counts), options)
    sources, _, chances = noise_table.look_up(table, labels, dtype)
    evidence = noisy.evidence(logits, labels, sources, options).flatten().to(dtype)
    dominance = draw.uniform(0.2, 1, len(labels)).to(dtype) if mixed else None
    return Lesson(sources, chances, evidence, dominance)
