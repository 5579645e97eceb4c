"""The linear head: matrix products around a row operation, a chunk of rows at a time."""

from ..._options import Operands, Options
from ..operations import HEAD_LOSS, Operation
from ..plan import Needs, Plan
from .chunks import Planner
from .loss import HeadLossPlan, comes_early, scaled
from .top import HeadTopKPlan

__all__ = ["comes_early", "plan", "scaled"]


def plan(
    operation: Operation, operands: Operands, options: Options, needs: Needs, planned: Planner
) -> Plan:
    kind = HeadLossPlan if operation is HEAD_LOSS else HeadTopKPlan
    return kind(operation, operands, options, needs, planned)
