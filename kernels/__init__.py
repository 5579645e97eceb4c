"""The Triton backend. docs/gpu.md describes the launches."""

import torch

from legendretron_fast._ops.plan import Operands, Plan, TablePlan
from legendretron_fast._options import Options
from legendretron_fast.reference.noise_table import Table

from . import gev, noise_table, noisy, operations
from .runtime import INTERPRETED

__all__ = ["INTERPRETED", "plan", "saved_size", "table_plan"]

_PLANS = {
    "loss": operations.RowLoss,
    "net": operations.RowMap,
    "squash": operations.RowMap,
    "gev": gev.GEVLoss,
    "noisy": noisy.NoisyLoss,
    "prob": operations.Prediction,
    "log_prob": operations.Prediction,
    "predict": operations.Prediction,
}


def plan(operation: str, operands: Operands, options: Options) -> Plan:
    return _PLANS[operation](operation, operands, options)


def saved_size(operation: str, operands: Operands, options: Options) -> int:
    if operation == "noisy":
        return noisy.saved_size(operands)
    return 0 if operation == "gev" else operations.saved_size(operation, operands, options)


def table_plan(table: Table, rows: int, dtype: torch.dtype) -> TablePlan:
    return noise_table.NoiseTable(table, rows, dtype)
