"""Writes tests/fixtures/state_v2.pt: format 2 of the noise table and of the net's state.

It was run once, when the formats were new. A later format gets a file of its own.
"""

import copy
import sys
from pathlib import Path

import torch

import legendretron_fast as lf

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from support import scramble
    from support.noisy import noisy_batch, taught

    torch.manual_seed(0)
    x, y = noisy_batch(30, 9, 7, torch.float32)
    x[::4, 0] -= 50  # rows that go round a net with a plain share
    modules = {
        "noisy": taught(9),
        "net": scramble(lf.LegendreTronLoss(9)),
        "net without a share": scramble(lf.LegendreTronLoss(9, plain_share=0)),
    }
    stored = {
        name: {
            "module": module,
            "state_dict": copy.deepcopy(module.state_dict()),
            "x": x,
            "y": y,
            "loss": module(x, y).detach(),
            "log_prob": module.log_prob(x).detach(),
        }
        for name, module in modules.items()
    }
    stored["noisy"]["noise_rate"] = modules["noisy"].noise_rate()
    torch.save(stored, Path(__file__).parents[1] / "fixtures" / "state_v2.pt")
