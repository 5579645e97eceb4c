"""Count the Python calls into the package that one training step makes on a CPU.

python bench/cpu/step_calls.py [--list]
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import legendretron_fast as lf

ROWS, FEATURES, CLASSES = 64, 32, 1000


def steps() -> dict[str, Callable[[], None]]:
    x, y = torch.randn(ROWS, CLASSES, requires_grad=True), torch.randint(CLASSES, (ROWS,))
    features, weight = (torch.randn(n, FEATURES, requires_grad=True) for n in (ROWS, CLASSES))
    net, noisy = lf.LegendreTronLoss(CLASSES), lf.NoisyLabelLoss(CLASSES)
    head = lf.LinearLoss(lf.LegendreTronLoss(CLASSES))
    return {
        "LegendreTronLoss": lambda: net(x, y).backward(),
        "NoisyLabelLoss": lambda: noisy(x, y).backward(),
        "LinearLoss": lambda: head(features, weight, y).backward(),
    }


def calls(step: Callable[[], None]) -> list[str]:
    """Of a step in the steady state, which comes when the checks of the set-up have ended."""
    package, found = str(Path(lf.__file__).parent), []

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(package):
            found.append(frame.f_code.co_name)

    parameters = [torch.zeros(1, requires_grad=True)]
    for cell in step.__closure__ or ():
        parameters += getattr(cell.cell_contents, "parameters", list)()
    optimiser = torch.optim.SGD(parameters, 1e-3)
    for _ in range(10):
        step()
        optimiser.step()
    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the functions too")
    listed = parser.parse_args().list
    for name, step in steps().items():
        found = calls(step)
        print(name, len(found), *found * listed)


if __name__ == "__main__":
    main()
