"""Store a classifier under `loss="noisy_label"`, as a pickle and as a file. Release 0.1.0 ran it.

python write_noisy_classifier.py tests/fixtures
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from legendretron_fast.estimators import LegendreTronClassifier

if __name__ == "__main__":
    truth, folder = np.arange(600) % 3, Path(sys.argv[1])
    X = 4 * np.eye(3)[truth] + np.random.default_rng(0).normal(size=(600, 3))
    y = np.array(["cat", "dog", "eel"])[truth]
    y[:180:3] = "dog"
    model = LegendreTronClassifier("noisy_label", random_state=0).fit(X, y)
    model.save(folder / "classifier-v2-noisy.npz")
    stored = {"model": model, "X": X[:9], "proba": model.predict_proba(X[:9])}
    stored |= {"noise_rate": model.noise_rate_, "confusion": tuple(model.confusions_[0])}
    (folder / "classifier-v2-noisy.pickle").write_bytes(pickle.dumps(stored))
