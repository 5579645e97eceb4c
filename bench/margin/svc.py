"""Time and test accuracy of `WestonWatkinsSVC`, beside scikit-learn's Crammer-Singer `LinearSVC`.

    python bench/margin/svc.py DATA aloi
    python bench/margin/svc.py DATA letter --C 0.1 1 10 --turns 3

DATA holds the set as a LIBSVM file, such as letter.scale.xz. Both solvers get the same sparse
80% of it, scaled to [−1, 1], and use one core. Their objectives and stopping rules differ: the peer
runs at LIBLINEAR's own tolerance of 0.1, which is much faster than scikit-learn's default of 1e-4.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import sklearn
from scipy import sparse
from sklearn.model_selection import train_test_split
from sklearn.svm import LinearSVC

from legendretron_fast._files import files
from legendretron_fast.estimators.svc import WestonWatkinsSVC


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of data files")
    parser.add_argument("name", help="the set, such as aloi or letter")
    parser.add_argument("--C", type=float, nargs="+", default=[1.0])
    parser.add_argument("--turns", type=int, default=1, help="times are medians over these")
    arguments = parser.parse_args()
    paths = sorted(arguments.data.glob(f"{arguments.name}.*"))
    if not paths:
        parser.error(f"no file in {arguments.data} is named {arguments.name}.*")
    data = files.read(paths[0])
    X = sparse.csr_matrix(data.X, dtype=np.float64)
    X_train, X_test, y_train, y_test = train_test_split(
        X / abs(X).max(), data.y, test_size=0.2, random_state=0
    )
    print(f"{paths[0].name}: {X_train.shape}, scikit-learn {sklearn.__version__}")

    for C in arguments.C:
        ours = WestonWatkinsSVC(C=C, random_state=0)
        peer = LinearSVC(C=C, multi_class="crammer_singer", tol=0.1, max_iter=10**5, random_state=0)
        seconds: dict[object, list[float]] = {ours: [], peer: []}
        for _ in range(arguments.turns):
            for model in ours, peer:
                start = time.perf_counter()
                model.fit(X_train, y_train)
                seconds[model].append(time.perf_counter() - start)
                print(f"  {type(model).__name__}: {seconds[model][-1]:.3f} s", file=sys.stderr)
        for model in ours, peer:
            gap = f", gap {ours.duality_gap_ / ours.objective_:.1e}" if model is ours else ""
            print(
                f"C={C:<4g} {type(model).__name__:<16} {statistics.median(seconds[model]):8.3f} s, "
                f"test accuracy {model.score(X_test, y_test):.2%}{gap}",
                flush=True,
            )


if __name__ == "__main__":
    main()
