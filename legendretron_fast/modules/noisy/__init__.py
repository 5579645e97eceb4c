"""The loss that learns which classes are confused, and the upkeep of its table."""

from .loss import NoisyLabelLoss

NoisyLabelLoss.__module__ = __name__  # the path that pickles name

__all__ = ["NoisyLabelLoss"]
