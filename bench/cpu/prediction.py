"""Time prediction without gradients, against torch's softmax and argmax of the same logits.

python bench/cpu/prediction.py

With ATEN_CPU_CAPABILITY=avx2, both sides use AVX2.
"""

import argparse
from functools import partial

import numpy as np
import torch

import legendretron_fast as lf
from legendretron_fast._benchmark import markdown, measure

LOSSES = {
    "The net's": lf.LegendreTronLoss,
    "The canonical link's": lf.CanonicalLinkLoss,
    'With `squash="canonical"`, the net\'s': partial(lf.LegendreTronLoss, squash="canonical"),
}
PEERS = {"prob": torch.softmax, "log_prob": torch.log_softmax, "predict": torch.argmax}


@torch.no_grad()
def column(rows: int, classes: int, dtype: torch.dtype, seconds: float) -> dict[str, str]:
    x = (3 * torch.randn(rows, classes)).to(dtype)
    losses, cells = {name: build(classes) for name, build in LOSSES.items()}, {}
    for method, peer in PEERS.items():
        steps = {f"{name} `{method}`": partial(getattr(c, method), x) for name, c in losses.items()}
        if method == "predict":  # no squash takes part
            steps = dict([next(iter(steps.items()))])
        rounds = measure.times({"peer": partial(peer, x, 1), **steps}, "cpu", seconds)
        cells[f"`torch.{peer.__name__}`, ms"] = f"{np.median(rounds['peer']) * 1e3:.3g}"
        for name in steps:
            cells[f"{name}, × that"] = f"{np.median(rounds[name] / rounds['peer']):.2f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each case for")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "C"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    shapes = args.shape or [(64, 1000), (4096, 1000), (1024, 32768), (1, 131072)]
    torch.manual_seed(0)
    print(measure.level_the_field(), measure.machine("cpu"), end="\n\n")
    columns = [column(*shape, getattr(torch, args.dtype), args.seconds) for shape in shapes]
    header = ["Rows × classes", *(f"{n:,} × {c:,}" for n, c in shapes)]
    print(markdown.table(header, [[name, *(c[name] for c in columns)] for name in columns[0]]))


if __name__ == "__main__":
    main()
