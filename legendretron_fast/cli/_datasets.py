"""How `train`, `predict` and `audit` read a file, and say what they made of it."""

import argparse
import sys
from collections import Counter
from typing import Any

import numpy as np

from .._files.data import Data, Layout, Request
from . import _file_flags

# What a model's metadata keeps of its training file. It knows the rest itself.
REMEMBERED = "first_index", "label", "columns", "headed", "missing", "usage"
_SHOWN = 40
_TAKEN = {
    "number": "taken as numbers",
    "category": "taken as categories",
    "text": "taken as text",
    "id": "left out as ids, unless --numeric or --categorical names them",
    "date": "left out as dates, unless --categorical names them",
    "empty": "left out as empty",
}


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def read(path: str, request: Request, model: Layout | None = None) -> Data:
    from .._files import files

    try:
        data = files.read(path, request, model)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'reading {path} needs {error.name}: run pip install ".[train]" in a checkout'
        ) from error
    for text in data.notes:
        note(text)
    return data


def _counted(counts: Counter[str], bare: int) -> str:
    shown = [repr(name[:80]) + f" ({count:,})" * (count != bare) for name, count in counts.items()]
    more = f", and {len(shown) - _SHOWN:,} more" if len(shown) > _SHOWN else ""
    return ", ".join(shown[:_SHOWN]) + more


def _note_gaps(X: Any) -> None:
    if hasattr(X, "isna") and (gaps := X.isna().sum()).any():
        note(f"missing cells, by column: {_counted(Counter(gaps[gaps > 0].to_dict()), bare=0)}")


def _with_kinds(data: Data, path: str) -> Data:
    """Only the columns that are of use. All of the file's rows decide, whichever are trained on."""
    from .._columns import kinds
    from .._files.table import list_name

    found = kinds.of(data.X, data.layout.kinds)
    for kind, taken in _TAKEN.items():
        if names := Counter(list_name(name) for name in found if found[name] == kind):
            note(f"{taken}: {_counted(names, bare=1)}")
    used = {name: kind for name, kind in found.items() if kind in kinds.USED}
    if not used:
        raise ValueError(f"{path} has no column left for the features")
    _note_gaps(X := data.X[list(used)])
    return data._replace(X=X, layout=data.layout._replace(width=len(used), kinds=used))


def read_labelled(args: argparse.Namespace, purpose: str, features: bool = True) -> Any:
    """The rows of `args.file`, each of which must have a label."""
    data = read(args.file, _file_flags.request(args)._replace(features=features))
    if (y := data.y) is None:
        raise ValueError(f"{args.file} has no labels to {purpose}")
    if y.dtype.kind == "f":
        for row in np.flatnonzero(~np.isfinite(y) | (y != np.round(y)))[:1]:
            raise ValueError(f"{args.file}: y[{row}] is {y[row]}, and must be a whole number")
    if args.embed is not None and data.layout.columns is None:
        raise ValueError(f"--embed is for a table's text, and {args.file} is no table")
    return _with_kinds(data, args.file) if features and data.layout.columns else data


def read_test(args: argparse.Namespace, training: Layout) -> Data:
    request = _file_flags.request(args, for_test=True)
    test = read(args.test, request._replace(label=training.label), training)
    if test.y is None:
        raise ValueError(f"{args.test} has no labels to test against")
    return test


def _layout_of(model: Any, path: str) -> Layout:
    stored = model.metadata_.get("file", {})
    forms = int, str, list, bool, list, list
    if not isinstance(stored, dict) or stored.get("first_index") not in (None, 0, 1):
        raise ValueError(f"{path} is damaged: it describes its training file as {stored!r:.80}")
    for key, form in zip(REMEMBERED, forms, strict=True):
        if not isinstance(stored.get(key), form | None):
            raise ValueError(f"{path} is damaged: its {key} is {stored[key]!r:.80}")
    names = getattr(model, "feature_names_in_", ())
    kinds = getattr(model, "columns_", None) or dict.fromkeys(names, "number")
    is_named = len(names) > 0 or set(kinds.values()) - {"number"}
    used = {name: kind for name, kind in kinds.items() if kind in ("number", "category", "text")}
    known = {key: stored[key] for key in REMEMBERED if stored.get(key) is not None}
    width, gaps = len(used) or model.n_features_in_, hasattr(model, "columns_")
    return Layout(width, kinds=used if is_named else None, gaps=gaps, **known)


def read_for_model(args: argparse.Namespace, model: Any) -> Data:
    layout = _layout_of(model, args.model)
    label = layout.label if args.label is None else args.label
    wanted: dict[str, Any] = {
        "label": label,
        "unlabelled": True,
        "missing": [*args.missing, *layout.missing],
    }
    data = read(args.file, _file_flags.request(args)._replace(**wanted), layout)
    if args.label is not None and data.y is None:
        raise ValueError(f"{args.file} has no column {args.label!r} for the labels")
    _note_gaps(X := data.X)
    if layout.kinds and hasattr(model, "columns_"):  # it expects those that it left out too
        X = X.reindex(columns=list(model.columns_))
        X = X if hasattr(model, "feature_names_in_") else X.set_axis(range(X.shape[1]), axis=1)
    return data._replace(X=X)
