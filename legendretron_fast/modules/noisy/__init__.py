"""The loss that learns which classes are confused."""

from .loss import NoisyLabelLoss

__all__ = ["NoisyLabelLoss"]
