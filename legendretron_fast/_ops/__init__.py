"""The fused operations: their operands, their custom ops and their backends."""
