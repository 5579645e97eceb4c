"""The host side of the row pipeline: buffers, grids and the order of launches."""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from legendretron_fast._options import Options, class_count, holds_fixed_class

from . import backward, config, forward, runtime
from .backward import Upstream
from .config import MULTIPROCESSORS, Config, Net, Tiles, ceil_div, describe_net, describe_record
from .losses import Plug, Stage
from .net.project import project
from .net.small import small_forward
from .records import Outputs
from .tiles import Operands

_PROGRAMS = 4 * MULTIPROCESSORS  # what a grid aims for
_MOST_SPLITS = 2 * MULTIPROCESSORS  # every split adds to a serial merge
_MOST_SHARD_SPLITS = 4  # or to the traffic
_LEAST_SPLIT = 256  # columns
_LEAST_GROUP = 128  # rows
_FOLDED_ROWS = 16384  # past this, a launch costs less than one program's going over all rows again
_HEADER = 4  # entries of `saved` that hold the mean's divisor, and keep the rest aligned


class Problem(NamedTuple):
    """The tensors of a call. A map's backward pass has its upstream gradient as the target."""

    input: Tensor
    target: Tensor | None = None
    weight: Tensor | None = None
    rows: Tensor | None = None
    scalars: Tensor | None = None
    link: Tensor | None = None


def choose_tiles(
    n: int, columns: int, lanes: int, element_size: int, align: int
) -> tuple[Tiles, Tiles]:
    if runtime.INTERPRETED:
        return config.interpreter_tiles(n, columns, lanes)
    return config.gpu_tiles(columns, lanes, element_size, align)


def _describe(problem: Problem, options: Options) -> tuple[Net | None, int]:
    """The net, and the link's number of terms."""
    rows, link, net = problem.rows, problem.link, None
    if rows is not None:
        depth = int(rows.shape[1] - 1) // options.width
        centered = options.loss != "softmax+"
        net = describe_net(int(rows.shape[0]), options.width, depth, centered, options.learn_scale)
    return net, 0 if link is None else int(link.shape[1]) + options.pinned


def saved_sizes(problem: Problem, options: Options, plug: Plug) -> list[int]:
    """The parts of `saved`: the divisor, the net's table, its hidden vectors and the state."""
    net, terms = _describe(problem, options)
    n, lanes = problem.input.shape[0], net.lanes if net else 0
    header = 0 if plug.value else _HEADER
    state = n * describe_record(terms, lanes).size if plug.stages else 0
    return [header, net.table.size if net else 0, n * net.hidden if net else 0, state]


def _row_stride(matrix: Tensor) -> int:
    # A lone row's stride is arbitrary, and Triton would compile anew for it.
    return matrix.stride(0) if len(matrix) > 1 else matrix.shape[1]


class Pipeline:
    """One forward or backward pass."""

    def __init__(
        self, problem: Problem, options: Options, plug: Plug, saved: Tensor, differentiable: bool
    ) -> None:
        input, target = problem.input, problem.target
        self.problem, self.plug, self.shard = problem, plug, options.shard
        self.n, logits = input.shape
        self.saved = saved
        self.divisor, table, hidden, self.state = saved.split_with_sizes(
            saved_sizes(problem, options, plug)
        )

        shard, is_map = options.shard, plug.value is not None
        fixed = 0 if is_map else holds_fixed_class(options)
        x_stride, target_stride, kind = _row_stride(input), 0, "none"
        if target is not None and target.is_floating_point():
            target_stride, kind = _row_stride(target), "gradient" if is_map else "probabilities"
        elif target is not None:
            kind = "labels"
        smoothing, z_loss = (0.0, 0.0) if is_map else (options.label_smoothing, options.z_loss)
        softcap, eps = float(options.softcap or 0), float(options.alpha - 1)
        self.numbers = float(smoothing), float(z_loss), softcap, eps

        net, terms = _describe(problem, options)
        lanes = net.lanes if net else 0
        self.columns = logits + fixed
        align, size = gcd(8, logits, x_stride, 0 if fixed else target_stride), input.element_size()
        self.tiles, self.strip_tiles = choose_tiles(self.n, self.columns, lanes, size, align)
        self.config = Config(
            acc=tl.float64 if size == 8 else tl.float32,
            precision=runtime.product_precision(saved.dtype) if net else "ieee",
            exact=size == 2 and not softcap,
            align=align,
            tiles=self.tiles,
            record=describe_record(terms, lanes),
            net=net,
            target=kind,
            dense=kind in ("probabilities", "gradient") or smoothing > 0,
            smoothed=smoothing > 0,
            capped=softcap > 0,
            fixed=fixed,
            variant=plug.variant,
            terms=terms,
            pinned=options.pinned,
            differentiable=differentiable,
        )
        self.operands = Operands(
            x=input,
            x_stride=x_stride,
            target=target,
            target_stride=target_stride,
            weight=problem.weight,
            rows=problem.rows,
            scalars=problem.scalars,
            link=problem.link,
            table=table if net else None,
            hidden=hidden if net else None,
            logits=logits,
            offset=shard.offset if shard else 0,
            total=shard.total if shard else logits,
            classes=class_count(logits, options),
            ignore_index=int(options.ignore_index),
        )
        self.row_blocks = ceil_div(self.n, self.tiles.rows)

    def _launch(self, kernel: Any, programs: int, *arguments: Any, stages: int = 1) -> None:
        arguments = (self.operands, *arguments, self.config)
        runtime.launch(kernel, programs, *arguments, stages=stages)

    def _launch_rows(self, kernel: Any, programs: int, *arguments: Any, stages: int = 1) -> None:
        self._launch(kernel, programs, self.n, *self.numbers, *arguments, stages=stages)

    def _splits(self) -> int:
        """Programs that share a row. All ranks must agree, whatever their own widths."""
        if self.shard is None:
            most = min(_MOST_SPLITS, self.columns // max(self.tiles.columns, _LEAST_SPLIT))
            return max(1, min(most, ceil_div(_PROGRAMS, max(self.row_blocks, 1))))
        # Tiles may differ between ranks, so this counts 64 rows a block and 2,048 columns a tile.
        most = min(_MOST_SHARD_SPLITS, self.shard.total // self.shard.world // 2048)
        return max(1, min(most, ceil_div(_PROGRAMS * 64, max(self.n, 1))))

    def run_net(self) -> None:
        """Fill the net's table and its hidden vectors."""
        net, ops, splits = self.config.net, self.operands, self._splits()
        own = net.units + net.blocks
        projections = self.saved.new_empty((splits, own + self.n, net.projection))
        programs = 1 + (ceil_div(own, self.tiles.rows) + self.row_blocks) * splits
        # Centring comes after this product, and TF32 would lose too much to logits' common offset.
        precision = "split" if self.config.precision == "tf32" else self.config.precision
        runtime.launch(
            project,
            programs,
            *(ops, self.n, self.numbers[2], projections, splits),
            self.config._replace(precision=precision),
            stages=self.tiles.stages,
        )
        if self.shard is not None:
            projections, splits = projections.sum(0), 1
            self.shard.all_reduce(projections)
        size = self.tiles.small_rows
        arguments = ops.table, ops.hidden, projections, self.n, splits, ops.total, size, net
        programs = max(1, ceil_div(self.n, size))
        runtime.launch(small_forward, programs, *arguments)

    def run_stage(
        self, stage: Stage, earlier: Tensor, state: Tensor, reduction: str, result: Tensor | None
    ) -> None:
        """Sweep and close. `reduction` is also "unfinished", or "map", when there is no loss."""
        n, shard = self.n, self.shard
        splits = self._splits() if stage.splits else 1
        parts, slot = (splits * shard.world, splits * shard.rank) if shard else (splits, 0)
        # Adding up buffers that are zero outside each rank's own slots gathers them.
        allocate = self.saved.new_zeros if shard else self.saved.new_empty
        partials = allocate((parts, n, self.config.record.size))
        arguments: tuple[Any, ...] = earlier, partials, splits, slot, stage.sweep
        programs = self.row_blocks * splits
        self._launch_rows(forward.sweep, programs, *arguments, stages=self.tiles.stages)
        if shard is not None:
            shard.all_reduce(partials)

        blocks = ceil_div(n, self.tiles.small_rows)
        reduces = reduction in ("mean", "sum")
        subtotals = self.saved.new_empty(2 * blocks) if reduces else None
        buffers = earlier, partials, parts, state, result, self.divisor, subtotals
        constants = reduction, stage.folds, stage.close
        if reduces and not (stage.folds and n <= _FOLDED_ROWS):
            self._launch_rows(forward.finish, blocks, *buffers, blocks, 0, *constants)
            self._launch_rows(forward.finish, 1, *buffers, 0, blocks, *constants)
        else:
            programs = blocks + (result is not None)
            self._launch_rows(forward.finish, programs, *buffers, blocks, 0, *constants)

    def run_forward(self, result: Tensor, reduction: str) -> None:
        if self.config.net is not None:
            self.run_net()
        earlier = self.state
        for stage in self.plug.stages[:-1]:
            state = torch.empty_like(self.state)
            self.run_stage(stage, earlier, state, "unfinished", None)
            earlier = state
        if self.plug.value is None:
            self.run_stage(self.plug.stages[-1], earlier, self.state, reduction, result)
            return
        if self.plug.stages:
            self.run_stage(self.plug.stages[-1], earlier, self.state, "map", None)
        programs = self.row_blocks * ceil_div(self.columns, self.tiles.columns)
        self._launch_rows(forward.emit, programs, self.state, result, self.plug.value)

    def run_backward(self, grad: Tensor | None, grads: Sequence[Tensor | None]) -> None:
        """Fill `grads`, which match the problem's tensors. `grad` is that of the row losses."""
        d_input, d_target, _, d_rows, d_scalars, d_link = grads
        state, net, new = self.state, self.config.net, self.saved.new_empty
        if self.plug.pullback is not None:
            state = new(self.n * self.config.record.size)
            self.run_stage(self.plug.pullback, self.state, state, "map", None)

        tiles = self.strip_tiles
        strips, groups = ceil_div(self.columns, tiles.columns), ceil_div(self.n, tiles.rows) or 1
        if net is not None:  # each group holds its own ∂A
            groups = min(groups, ceil_div(_PROGRAMS, strips), ceil_div(self.n, _LEAST_GROUP) or 1)
        shares = traces = sums = None
        summers = summing = 0
        if d_rows is not None or d_scalars is not None:
            shares = new((groups, net.units + 1, self.operands.logits))
            traces = new((groups * strips, net.trace))
        if shares is not None or d_link is not None:
            summers = min(MULTIPROCESSORS, ceil_div(self.n, 8 * tiles.small_rows)) or 1
            summing = summers * (net.chunks if net else 1)
            sums = new((summers, self.config.record.sums))
        out = Outputs(d_input, d_target, shares, traces, sums)
        if grad is not None and grad.dim():
            upstream = Upstream(by_row=grad, stride=grad.stride(0))
        else:
            upstream = Upstream(grad, self.divisor)
        tiled = d_input is not None or d_target is not None or shares is not None
        runtime.launch(
            backward.backward,
            summing + tiled * groups * strips,
            *(self.operands, self.n, *self.numbers),
            *(state, upstream, out, summers, groups),
            *(self.plug.gradient, self.plug.class_loss, self.config._replace(tiles=tiles)),
            stages=tiles.stages,
        )
        if sums is None:
            return

        if self.shard is not None and traces is not None:
            traces = traces.sum(0, keepdim=True)
            self.shard.all_reduce(traces)
        walkers = min(ceil_div(self.columns, self.tiles.columns), 4 * MULTIPROCESSORS)
        programs = 1 + (0 if d_rows is None else net.chunks * walkers)
        partial = Outputs(None, None, shares, traces, sums)
        counts = summers, groups, 0 if traces is None else len(traces)
        self._launch(backward.parameters, programs, partial, *counts, d_rows, d_scalars, d_link)
