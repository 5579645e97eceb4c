"""Record what fits with given settings predict. Run by a release, it writes its `fits.npz`."""

import sys

import numpy as np
from scipy import sparse

from legendretron_fast.estimators import LegendreTronClassifier

CASES = {
    "paper": {"recipe": "paper"},
    "paper_cross_entropy": {"loss": "cross_entropy", "recipe": "paper"},
    "decay": {"weight_decay": 0.02},
    "no_decay": {"loss": "canonical", "weight_decay": 0, "scaling": "max", "batch_size": 32},
    "stopping": {"weight_decay": 0.01, "early_stopping": True, "class_weight": "balanced"},
    "sparse": {"loss": "entmax", "weight_decay": 0.01},
    "gev": {"loss": "gev", "weight_decay": 0.01},
}


def probabilities(name):
    rng = np.random.RandomState(0)
    y = rng.randint(2 if name == "gev" else 3, size=120)
    X = (rng.normal(size=(3, 5))[y] + rng.normal(size=(120, 5))).clip(0) * np.arange(1, 6)
    model = LegendreTronClassifier(**CASES[name], epochs=12, random_state=3)
    return model.fit(sparse.csr_array(X) if name == "sparse" else X, y).predict_proba(X[:6])


if __name__ == "__main__":
    np.savez(sys.argv[1], **{name: probabilities(name) for name in CASES})
