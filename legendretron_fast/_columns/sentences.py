"""Text as the vectors of a sentence encoder."""

import functools
from typing import Any

import numpy as np

_PROBE = "A sentence by which to know the encoder again."
_REMEMBERED = 2**17  # texts, so that a second fit to the same rows need not encode them again


@functools.lru_cache(maxsize=1)
def _load(name: str) -> tuple[Any, dict[str, np.ndarray]]:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ImportError(
            f'a sentence encoder needs {error.name}: run pip install ".[embed]" in a checkout'
        ) from error
    try:
        return SentenceTransformer(name, trust_remote_code=False), {}
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise OSError(f"cannot load the sentence encoder {name!r}: {cause}") from error


def vectors(name: str, texts: list[str]) -> np.ndarray:
    """A unit vector for each text."""
    model, known = _load(name)
    found = {text: known.get(text) for text in texts}
    if new := [text for text, vector in found.items() if vector is None]:
        encoded = model.encode(new, normalize_embeddings=True, show_progress_bar=False)
        found.update(zip(new, encoded, strict=True))
        if len(known) + len(new) <= _REMEMBERED:
            known.update(zip(new, encoded, strict=True))
    return np.array([found[text] for text in texts], dtype=np.float32)


def fingerprint(name: str) -> list[float]:
    """A model's name may come to mean other weights, under which a classifier would be wrong."""
    return vectors(name, [_PROBE])[0].tolist()
