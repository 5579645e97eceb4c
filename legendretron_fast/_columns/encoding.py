"""Columns as features, through scikit-learn's encoders.

What is learned of a column is a dict of plain values, so that it can be saved as JSON. The features
are the numbers, then a flag for each number that had gaps, then the other columns in their order.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from .._files.text import spelling
from . import sentences
from .kinds import LEFT_OUT, floats, words

Column = dict[str, Any]

# Runs of letters serve misspelt words, and scripts without spaces.
_ANALYSERS = {"word": (1, 2), "char_wb": (2, 4)}
_MOST_TERMS = 2**14  # of each analyser
_RARE_TERMS_UP_TO = 1000  # rows. Above that, a term must occur in two.
# The length of a text's vector, beside numbers of variance 1. The search only raises the decay, so
# this puts its start below the best one on Banking77's validation rows.
_TEXT_LENGTH = 4.0
_DENSE_UP_TO = 2**8  # features
_CODE_LENGTH = 2  # up to which the case of a category counts, as in Aa and aa


def _numbers(frame: pd.DataFrame, positions: list[int]) -> np.ndarray:
    part = frame.iloc[:, positions]
    if all(map(pd.api.types.is_numeric_dtype, set(part.dtypes))):
        X = part.to_numpy(np.float64, na_value=np.nan)
    else:
        X = np.column_stack([floats(column) for _, column in part.items()])
    for row, at in np.argwhere(np.isinf(X))[:1]:
        raise ValueError(f"column {part.columns[at]!r} holds infinity, at position {row}")
    return X


def _texts(column: pd.Series) -> list[str]:
    return words(column).fill_null("").to_pylist()


def _categories(column: pd.Series) -> np.ndarray:
    """A missing cell is the category ""."""
    coded: pa.DictionaryArray = words(column).fill_null("").dictionary_encode()
    names = [spelling(name, _CODE_LENGTH) for name in coded.dictionary.to_pylist()]
    return np.array(names, dtype=object)[coded.indices.to_numpy()]


def _vectoriser(analyser: str, **settings: Any) -> TfidfVectorizer:
    ngrams = _ANALYSERS[analyser]
    return TfidfVectorizer(analyzer=analyser, ngram_range=ngrams, sublinear_tf=True, **settings)


def _fit_text(texts: list[str], embed: str | None) -> Column:
    if embed is not None:
        embed = os.path.abspath(embed) if os.path.isdir(embed) else embed
        return {"embed": embed, "fingerprint": sentences.fingerprint(embed)}
    terms, least = {}, 1 + (len(texts) > _RARE_TERMS_UP_TO)
    for analyser in _ANALYSERS:
        try:
            found = _vectoriser(analyser, min_df=least, max_features=_MOST_TERMS).fit(texts)
        except ValueError:  # no word occurs often enough
            continue
        terms[analyser] = dict(zip(found.get_feature_names_out(), found.idf_.tolist(), strict=True))
    return {"terms": terms}


def _text_blocks(texts: list[str], column: Column) -> list[Any]:
    if name := column.get("embed"):
        now, then = sentences.fingerprint(name), column["fingerprint"]
        if len(now) != len(then) or np.dot(now, then) < 0.999:
            raise ValueError(f"the sentence encoder {name!r} is no longer the one of the training")
        return [column["length"] * sentences.vectors(name, texts)]
    blocks = []
    for analyser, terms in column["terms"].items():
        vectoriser = _vectoriser(analyser, vocabulary=list(terms))
        vectoriser.idf_ = np.array(list(terms.values()))
        blocks.append(
            vectoriser.transform(texts) * (column["length"] / len(column["terms"]) ** 0.5)
        )
    return blocks


def is_scaled(columns: list[Column]) -> bool:
    """Beside categories or text, numbers are standardised here, since those two must not be."""
    return any(column["kind"] in ("category", "text") for column in columns)


def fit(frame: pd.DataFrame, kinds: Mapping[Any, str], embed: str | None) -> list[Column]:
    columns: list[Column] = [{"name": str(name), "kind": kind} for name, kind in kinds.items()]
    if all(kind in LEFT_OUT for kind in kinds.values()):
        raise ValueError(f"no column is left for the features, as their kinds are {dict(kinds)}")
    if embed is not None and "text" not in kinds.values():
        raise ValueError("a sentence encoder needs a column of text, and none is taken as text")
    if numeric := [at for at, column in enumerate(columns) if column["kind"] == "number"]:
        X = _numbers(frame, numeric)
        gaps = np.isnan(X).any(0)
        imputer = SimpleImputer(strategy="mean", keep_empty_features=True).fit(X)
        scaler = StandardScaler().fit(imputer.transform(X)) if is_scaled(columns) else None
        for i, at in enumerate(numeric):
            center, scale = (scaler.mean_[i], scaler.scale_[i]) if scaler else (0, 1)
            learned = {"fill": imputer.statistics_[i], "center": center, "scale": scale}
            columns[at] |= {key: float(value) for key, value in learned.items()}
            columns[at]["flag"] = bool(gaps[i])
    for at, column in enumerate(columns):
        if column["kind"] == "category":
            column["categories"] = sorted(set(_categories(frame.iloc[:, at])))
        elif column["kind"] == "text":
            column |= _fit_text(_texts(frame.iloc[:, at]), embed) | {"length": _TEXT_LENGTH}
    return columns


def transform(columns: list[Column], frame: pd.DataFrame) -> Any:
    """An array, or a sparse matrix if the words and categories are many. Columns go by position."""
    blocks: list[Any] = []
    if numeric := [at for at, column in enumerate(columns) if column["kind"] == "number"]:
        keys = "fill", "center", "scale", "flag"
        fill, center, scale, flag = (np.array([columns[at][k] for at in numeric]) for k in keys)
        gaps = np.isnan(X := _numbers(frame, numeric))
        blocks += [(np.where(gaps, fill, X) - center) / scale, gaps[:, flag].astype(np.float64)]
    for at, column in enumerate(columns):
        if column["kind"] == "category":
            known = np.array(column["categories"], dtype=object)
            encoder = OneHotEncoder(categories=[known], handle_unknown="ignore").fit(known[:, None])
            blocks.append(encoder.transform(_categories(frame.iloc[:, at])[:, None]))
        elif column["kind"] == "text":
            blocks += _text_blocks(_texts(frame.iloc[:, at]), column)
    dtype = np.float32 if set(frame.dtypes.iloc[numeric]) <= {np.dtype("f4")} else np.float64
    if sum(block.shape[1] for block in blocks if sparse.issparse(block)) > _DENSE_UP_TO:
        return sparse.hstack(list(map(sparse.csr_array, blocks)), "csr", dtype)
    return np.hstack([b.toarray() if sparse.issparse(b) else b for b in blocks], dtype=dtype)


def width(columns: list[Column]) -> int:
    """The number of features. It raises for stored columns that would encode nonsense."""
    total, values = 0, []
    for column in columns:
        kind, name = column["kind"], column["name"]
        if kind == "number" and column["scale"] > 0 and isinstance(column["flag"], bool):
            total += 1 + column["flag"]
            values += [column["fill"], column["center"], column["scale"]]
        elif kind == "category":
            total += len({category + "" for category in column["categories"]})
        elif kind == "text" and "embed" in column:
            total += len(column["fingerprint"])
            values += [column["length"], *column["fingerprint"]]
        elif kind == "text" and column["terms"].keys() <= _ANALYSERS.keys():
            weights = [idf for terms in column["terms"].values() for idf in terms.values()]
            total += len(weights)
            values += [column["length"], *weights]
        elif kind not in LEFT_OUT:
            raise ValueError(f"the column {name!r} has no sound encoding as {kind!r}")
    if not np.isfinite(values).all():
        raise ValueError("its columns hold NaN or infinity")
    return total
