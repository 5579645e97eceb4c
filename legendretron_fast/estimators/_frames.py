"""Where a DataFrame enters an estimator. Any other input needs neither pandas nor pyarrow."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

from scipy import sparse


def is_frame(X: Any) -> bool:
    """A frame of sparse columns is a sparse matrix to scikit-learn."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(X, pandas.DataFrame):
        return False
    return not all(isinstance(dtype, pandas.SparseDtype) for dtype in X.dtypes)


def fit(X: Any, given: Mapping[Any, str] | None, embed: str | None) -> list[dict[str, Any]] | None:
    """How to encode the columns of `X`, or None if it is no DataFrame."""
    if not is_frame(X):
        if given or embed is not None:
            raise ValueError(f"columns and embed need a DataFrame, got {type(X).__name__}")
        return None
    from .._columns import encoding, kinds

    if not len(X):
        raise ValueError("the DataFrame has no rows")
    found = kinds.of(X, given)
    for name, kind in found.items():
        if kind in kinds.LEFT_OUT and name not in (given or ()):
            message = f"column {name!r} is left out, as its kind is {kind!r}: `columns` settles it"
            warnings.warn(message, stacklevel=3)
    return encoding.fit(X, found, embed)


def is_scaled(columns: list[dict[str, Any]] | None) -> bool:
    if columns is None:
        return False
    from .._columns import encoding

    return encoding.is_scaled(columns)


def transform(columns: list[dict[str, Any]] | None, X: Any) -> Any:
    if columns is None:
        return X
    import pandas as pd

    from .._columns import encoding

    frame = X if is_frame(X) else pd.DataFrame(X.toarray() if sparse.issparse(X) else X)
    if frame.shape[1] != len(columns):
        raise ValueError(f"X has {frame.shape[1]} columns, but the model has {len(columns)}")
    return encoding.transform(columns, frame)
