"""Classifiers for scikit-learn, and an audit of labels. They need the `train` extra."""

try:
    import sklearn  # noqa: F401
    import tqdm  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"the estimators and the train, predict and audit commands need {error.name}: "
        'run pip install ".[train]" in a checkout'
    ) from error

from ._audit import audit
from .classifier import LegendreTronClassifier
from .svc import WestonWatkinsSVC

__all__ = ["LegendreTronClassifier", "WestonWatkinsSVC", "audit"]
