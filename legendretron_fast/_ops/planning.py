"""Check and plan a call once for each description of its operands.

At a thousand classes the checks and the planning take longer than the kernels.
"""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_choice
from .._core.torch_state import PLAIN
from .._options import BACKENDS, Options
from ..reference.noise_table import Table
from . import backends
from .operations import Operation
from .plan import Gradients, Operands, Plan, TablePlan

_MOST_PLANS = 1024
_UNCHANGING = (str, Number, torch.dtype, type(None))
_STRIDED = torch.strided
_plans: dict[tuple[Any, ...], Any] = {}


class _Conforming(Plan):
    """A backend's plan, for operands that must first be copied or converted."""

    def __init__(self, operation: Operation, plan: Plan) -> None:
        self.conform, self.plan = operation.conform, plan

    def forward(self, operands: Operands, differentiable: bool) -> tuple[Tensor, Tensor]:
        return self.plan.forward(self.conform(*operands), differentiable)

    def backward(
        self, grad: Tensor, saved: Tensor, operands: Operands, needs: Sequence[bool]
    ) -> Gradients:
        return self.plan.backward(grad, saved, self.conform(*operands), needs)

    def predict(self, operands: Operands) -> Tensor:
        return self.plan.predict(self.conform(*operands))


def _new_plan(
    operation: Operation, operands: Operands, options: Options, needs: Sequence[bool]
) -> Plan:
    with torch.set_grad_enabled(any(needs)):  # as it was before autograd's Function turned it off
        operation.check(*operands, options)
    backend = backends.choose(options.backend, operands[0])
    if backend is backends.reference:  # takes any operands, and differentiates through conversions
        return backend.plan(operation.name, operands, options)
    conformed = operation.conform(*operands)
    plan = backend.plan(operation.name, conformed, options)
    fit = all(given is taken for given, taken in zip(operands, conformed, strict=True))
    return plan if fit else _Conforming(operation, plan)


def planned(
    operation: Operation, operands: Operands, options: Options, needs: tuple[bool, ...]
) -> Plan:
    """The plan for a call that is to give the gradients that `needs` marks, if it is valid."""
    # The key holds all that a check or a plan may look at. True equals 1, but is no index.
    key: tuple[Any, ...] = operation.name, options, type(options.ignore_index), needs
    for t in operands:
        if t is None:
            key += (None,)
        elif type(t) in PLAIN and t.layout is _STRIDED:
            key += (t.shape, t.stride(), t.dtype, t.device, t.is_neg())
        else:
            return _new_plan(operation, operands, options, needs)
    try:
        plan = _plans.get(key)
    except TypeError:  # an option that cannot be hashed
        plan = None
    if plan is None:
        plan = _new_plan(operation, operands, options, needs)
        if all(isinstance(value, _UNCHANGING) for value in options):
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = plan
    return plan


def planned_table(table: Table, labels: Tensor, dtype: torch.dtype, backend: str) -> TablePlan:
    """The plan of the noise table's steps for a batch with these labels."""
    key = (
        "table",
        backend,
        table.counts.shape,
        table.counts.dtype,
        labels.shape,
        labels.device,
        dtype,
    )
    plan = _plans.get(key)
    if plan is None:
        check_choice("backend", backend, BACKENDS)
        if [t.dtype for t in table] != [torch.int32, torch.int64, torch.int64]:
            raise TypeError(
                f"the noise table's integer buffers were cast to {table.counts.dtype}, as "
                "Module.type does; cast the module with .to(dtype), which leaves them alone"
            )
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = backends.choose(backend, labels).table_plan(table, len(labels), dtype)
    return plan
