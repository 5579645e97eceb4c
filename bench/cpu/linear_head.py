"""Time and peak memory of `LinearLoss`, beside PyTorch's linear cross-entropies, on the CPU.

    python bench/cpu/linear_head.py time
    python bench/cpu/linear_head.py memory --rows 8192

Times are of a forward and a backward pass in float32, taken in turn. Memory is the peak of the
resident set beyond the inputs and their gradients, and needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import legendretron_fast as lf

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
_BASELINES = ("unfused", "torch-256", "torch-512", "torch-1024")
_OURS = ("cross-entropy", "legendretron", "canonical")


def build(name: str, classes: int) -> Head:
    if name == "unfused":
        return lambda features, weight, target: F.cross_entropy(F.linear(features, weight), target)
    if name.startswith("torch-"):
        options = torch.nn.LinearCrossEntropyOptions(
            batch_chunk_size=int(name.removeprefix("torch-")), chunking_method=None
        )
        return lambda *tensors: F.linear_cross_entropy(*tensors, options=options)
    if name == "cross-entropy":
        return lf.LinearLoss(lf.CrossEntropyLoss())
    if name == "canonical":
        return lf.LinearLoss(lf.CanonicalLinkLoss(classes))
    head = lf.LinearLoss(lf.LegendreTronLoss(classes))
    return (lambda f, weight, _: head.topk(f, weight, 10).values) if name == "topk" else head


def inputs(rows: int, width: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    weight = torch.randn(classes, width).mul_(2 * width**-0.5).requires_grad_()
    return torch.randn(rows, width, requires_grad=True), weight, torch.randint(classes, (rows,))


def step(head: Head, features: Tensor, weight: Tensor, target: Tensor) -> int:
    """One pass. Returns the bytes of the inputs' gradients."""
    result = head(features, weight, target)
    if not result.requires_grad:
        return 0
    parameters = list(head.parameters()) if isinstance(head, torch.nn.Module) else []
    return sum(g.nbytes for g in torch.autograd.grad(result, [features, weight, *parameters])[:2])


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def extra_mebibytes(head: Head, tensors: tuple[Tensor, Tensor, Tensor]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _status("VmRSS")
    gradients = step(head, *tensors)
    return (_status("VmHWM") - before - gradients) / 2**20


def measure(name: str, options: argparse.Namespace) -> float:
    """In this process, after a small call has loaded the code that the large one runs."""
    step(build(name, 64), *inputs(32, 8, 64))
    tensors = inputs(options.rows, options.features, options.classes)
    return extra_mebibytes(build(name, options.classes), tensors)


def report_memory(options: argparse.Namespace) -> None:
    sizes = [f"--{name}={getattr(options, name)}" for name in ("rows", "features", "classes")]
    for name in options.heads:
        # A process each, so that no head reuses memory that another has freed.
        command = [sys.executable, __file__, "memory-json", *sizes, "--heads", name]
        extra = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{name:<14}{extra[name]:8.0f} MiB", flush=True)


def report_time(options: argparse.Namespace) -> None:
    tensors = inputs(options.rows, options.features, options.classes)
    heads = {name: build(name, options.classes) for name in options.heads}
    seconds: dict[str, list[float]] = {name: [] for name in heads}
    for head in heads.values():
        step(head, tensors[0][:64], tensors[1], tensors[2][:64])
    for _ in range(options.repeats):
        for name, head in heads.items():
            start = time.perf_counter()
            step(head, *tensors)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min([medians[name] for name in heads if name in _BASELINES] or medians.values())
    for name, times in seconds.items():
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"{name:<14}{medians[name]:6.2f} s {spread}{medians[name] / best:7.2f} x")


def main() -> None:
    chunked = hasattr(F, "linear_cross_entropy") and hasattr(torch.nn, "LinearCrossEntropyOptions")
    heads = [*_BASELINES[: None if chunked else 1], *_OURS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["time", "memory", "memory-json"])
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--features", type=int, default=768)
    parser.add_argument("--classes", type=int, default=50257)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--heads", nargs="+", choices=[*heads, "topk"], default=heads)
    parser.add_argument("--no-onednn", action="store_true", help="time ours on torch.mm alone")
    options = parser.parse_args()
    torch.backends.mkldnn.enabled = not options.no_onednn  # type: ignore[assignment]
    if options.what == "memory-json":
        print(json.dumps({name: measure(name, options) for name in options.heads}))
        return
    print(
        f"{options.rows:,} rows, {options.features:,} features, {options.classes:,} classes; "
        f"torch {torch.__version__}, {torch.get_num_threads()} threads"
    )
    (report_time if options.what == "time" else report_memory)(options)


if __name__ == "__main__":
    main()
