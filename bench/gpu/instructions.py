"""PTX instructions that a training step executes for each logit, moves aside. It needs no GPU.

    python bench/gpu/instructions.py

softgpu runs the compiled kernels and counts. Only Triton's kernels are counted, so Liger's figure
leaves out the small torch operations around its own.
"""

import emulated_steps as steps

from legendretron_fast._benchmark import markdown


def main() -> None:
    parser = steps.parser(__doc__, (1024, 8192))
    add = parser.add_argument
    add("--arch", type=int, choices=(80, 90), default=90)
    add("--scale", type=float, default=1.0, help="the upstream gradient (default: 1)")
    args = parser.parse_args()
    (n, classes), rows = args.shape, []
    for loss in args.loss:
        with steps.device(args.arch, races=False) as gpu:
            steps.step(loss, n, classes, args.dtype, args.scale)()
        counts = [
            32 * (launch.instructions.total() - launch.instructions["move"]) / (n * classes)
            for launch in gpu.launches
        ]
        parts = [f"{each.name} {k:.1f}" for each, k in zip(gpu.launches, counts, strict=True)]
        rows.append([loss, f"{sum(counts):.1f}", ", ".join(parts)])
    print(f"{n:,} × {classes:,}, {args.dtype}, sm_{args.arch}, {steps.VERSIONS}\n")
    print(markdown.table(["Loss", "Instructions a logit", "By launch"], rows))


if __name__ == "__main__":
    main()
