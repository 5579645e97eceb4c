"""The head's ops as exported programs of version 0.1.0 name them, in terms of today's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import Operands, Options, accumulator
from . import library
from .operations import HEAD_LOSS, HEAD_TOPK
from .plan import NO_NEEDS

_NAMES = "input", "head_weight", "head_bias", "target", "weight", "rows", "scalars", "link"
_OPTIONS = f"{library.OPTIONS_SCHEMA}, ScalarType logits_dtype, SymInt? chunk_rows"
_FIELDS = library.fields_of(_OPTIONS)
_ARGUMENTS = (
    "Tensor features, Tensor weight, Tensor? bias, Tensor? target, Tensor? class_weight, "
    f"Tensor? rows, Tensor? scalars, Tensor? link, {_OPTIONS}"
)


def _read(given: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
    operands = Operands(**dict(zip(_NAMES, given, strict=False)))
    rows, rest = operands.rows, given[len(_NAMES) :]
    if rows is not None and not rows.is_floating_point():  # a noise table, in the net's place
        operands = operands._replace(rows=None, scalars=None, sources=rows, rates=operands.scalars)
    fields = dict(zip(_FIELDS, rest, strict=False))
    fields["out_dtype"] = accumulator(fields["logits_dtype"])
    return operands, Options(**fields, plain_share=0.0), rest[len(_FIELDS) :]


def _linear(*given: Any) -> list[Tensor]:
    """The loss, and stand-ins for further results that a program names but does not read."""
    operands, options, (_, early) = _read(given)
    wanted = [t is not None and t.requires_grad for t in HEAD_LOSS.pick(operands)]
    needs = library.needs_of(HEAD_LOSS, wanted) if torch.is_grad_enabled() else NO_NEEDS
    loss = library.forward(HEAD_LOSS, operands, options, needs)[0]
    return [loss, *[loss.new_empty(0) for _ in range(sum(early) + (operands.sources is not None))]]


def _topk(*given: Any) -> tuple[Tensor, Tensor | None]:
    operands, options, (k, *allowed) = _read(given)
    operands = operands._replace(weight=None, allowed=allowed[0] if allowed else None)
    return library.forward(HEAD_TOPK, operands, options._replace(k=k), NO_NEEDS)[:2]


for _name, _rest, _function in [
    ("linear", "Tensor? upstream, bool[] needs) -> Tensor[]", _linear),
    ("linear_topk", "SymInt k) -> (Tensor, Tensor)", _topk),
    ("linear_topk_allowed", "SymInt k, Tensor allowed) -> (Tensor, Tensor)", _topk),
]:
    torch.library.define(f"legendretron_fast::{_name}", f"({_ARGUMENTS}, {_rest}")
    torch.library.impl(f"legendretron_fast::{_name}", "CompositeImplicitAutograd", _function)
