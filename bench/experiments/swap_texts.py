"""The text cases of `noisy_swap.py`, on which no setting was chosen."""

from pathlib import Path

import numpy as np
from torch import Tensor, nn

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(nn.Module):
    """A pretrained encoder with a new linear layer, all of it trained. It takes token numbers."""

    def __init__(self, _: int, classes: int) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=classes)
        self.train()

    def forward(self, input: Tensor) -> Tensor:
        tokens = input[:, input.any(0)].long()
        return self.model(tokens, attention_mask=tokens != 0).logits


def tokens(texts: np.ndarray) -> np.ndarray:
    """Each text's first 20 tokens, padded with 0."""
    from transformers import AutoTokenizer

    tokenise = AutoTokenizer.from_pretrained(ENCODER)
    return np.array(
        tokenise(texts.tolist(), padding=True, truncation=True, max_length=20).input_ids
    )


def news(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """NoisyAG-News: 300 components of TF-IDF, true and given labels, and which rows train."""
    import pandas as pd
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    frame = pd.read_csv(folder / "noisy_ag_news.csv.xz")
    trains = (frame.split == "train").to_numpy()
    features = make_pipeline(TfidfVectorizer(sublinear_tf=True), TruncatedSVD(300, random_state=0))
    X = features.fit(frame.text[trains]).transform(frame.text)
    names, truth = np.unique(frame.true_label, return_inverse=True)
    given = np.searchsorted(names, frame.label.where(trains, frame.true_label))
    return (X - X.mean(0)) / X.std(), truth, given, trains
