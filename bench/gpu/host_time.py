"""The host's time for a training step on the Triton backend, beside Liger's. It needs no GPU.

    python bench/gpu/host_time.py

Under softgpu's launches that do nothing, Triton's own launcher runs to the end. The real driver's
cost for each launch, the CUDA allocator and autograd's hand-over to its GPU thread are left out.
torch's own operations, of which Liger has a few small ones, run on the CPU.
"""

import statistics
import time

import emulated_steps as steps
import torch

from legendretron_fast._benchmark import markdown

_REPEATS = 30  # of one loss, before the next has its turn


def main() -> None:
    parser = steps.parser(__doc__, (256, 1000))
    parser.add_argument("--turns", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)
    work = {loss: steps.step(loss, *args.shape, args.dtype) for loss in args.loss}
    times: dict[str, list[float]] = {loss: [] for loss in work}
    launches = {}
    with steps.device(90, "null") as gpu:
        for _ in range(args.turns):
            for loss, step in work.items():
                before = gpu.launch_count
                for _ in range(_REPEATS):
                    start = time.perf_counter()
                    step()
                    times[loss].append(1e6 * (time.perf_counter() - start))
                launches[loss] = (gpu.launch_count - before) // _REPEATS
    rows = []
    for loss, each in times.items():
        ratio = f"{min(each) / min(times[steps.LIGER]):.2f}" if steps.LIGER in times else ""
        figures = f"{min(each):.0f}", f"{statistics.median(each):.0f}", ratio
        rows.append([loss, str(launches[loss]), *figures])
    print(f"{args.shape[0]:,} × {args.shape[1]:,}, {args.dtype}, {steps.VERSIONS}\n")
    print(markdown.table(["Loss", "Launches", "Least, µs", "Median, µs", "Least × Liger's"], rows))


if __name__ == "__main__":
    main()
