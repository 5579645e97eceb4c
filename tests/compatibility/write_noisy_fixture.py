"""Writes tests/fixtures/noisy_v1.pt, a sample of `NoisyLabelLoss`'s stored format.

It was run once, when the format was new. A later format gets a file of its own.
"""

import copy
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from support.noisy import noisy_batch, taught

    module, (x, y) = taught(9), noisy_batch(30, 9, 7)
    going_on = copy.deepcopy(module).train()
    stored = {
        "module": module,
        "state_dict": copy.deepcopy(module.state_dict()),
        "noise_rate": module.noise_rate(),
        "table": tuple(module.table()),
        "x": x,
        "y": y,
        "losses": [going_on(x, y) for _ in range(2)],
    }
    torch.save(stored, Path(__file__).parents[1] / "fixtures" / "noisy_v1.pt")
