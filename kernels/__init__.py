"""The Triton backend. docs/gpu.md describes the launches."""

from legendretron_fast._ops.plan import Operands, Plan
from legendretron_fast._options import Options

from . import gev, operations
from .runtime import INTERPRETED

__all__ = ["INTERPRETED", "plan", "saved_size"]

_PLANS = {
    "loss": operations.RowLoss,
    "net": operations.RowMap,
    "squash": operations.RowMap,
    "gev": gev.GEVLoss,
}


def plan(operation: str, operands: Operands, options: Options) -> Plan:
    return _PLANS[operation](operation, operands, options)


def saved_size(operation: str, operands: Operands, options: Options) -> int:
    return 0 if operation == "gev" else operations.saved_size(operation, operands, options)
