"""What `train` and `predict` share: reading rows for a model, and scoring it on them."""

import sys
from collections.abc import Callable
from typing import Any


def add_first_index(add: Callable[..., object], default: str) -> None:
    add("--first-index", type=int, choices=(0, 1), help=f"of a LIBSVM file's features {default}")


def read_for_model(
    path: str, first_index: int | None, flag: str, features: int, trained_from: int | None
) -> Any:
    from .._train import files

    data = files.read(
        path, first_index=first_index, flag=flag, features=features, trained_from=trained_from
    )
    if data.dropped:
        doubt = f". It has no index 0, yet is read from 0: if it counts from 1, give {flag} 1"
        print(
            f"note: {path} has {data.dropped:,} values in features beyond the {features:,} of the "
            f"training file; they are ignored{doubt if data.in_doubt else ''}",
            file=sys.stderr,
        )
    return data


def scores(model: Any, data: Any, prefix: str = "") -> dict[str, str]:
    """Accuracy and, where the loss gives probabilities, log loss and calibration error."""
    from ..estimators._metrics import Outcomes

    if hasattr(model, "predict_proba"):
        outcomes = Outcomes.of_model(model, data.X, data.y)
        result = {
            prefix + "accuracy": f"{outcomes.correct.mean():.2%}",
            prefix + "log loss": f"{outcomes.log_loss():.4f}",
            "calibration error": f"{outcomes.calibration_error():.2%}",
        }
    else:
        result = {prefix + "accuracy": f"{(model.predict(data.X) == data.y).mean():.2%}"}
    known = set(model.classes_.tolist())
    if unseen := sum(label not in known for label in data.y.tolist()):
        result["unseen labels"] = f"{unseen:,} rows, counted as wrong"
    return result


def describe(report: dict[str, str]) -> str:
    return "\n".join(f"{name:<18} {value}" for name, value in report.items())
