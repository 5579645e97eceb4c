"""The row pipeline's launches: their order, their grids and the buffers between them."""

from typing import Any, NamedTuple

import torch

from legendretron_fast._ops.plan import Needs

from . import backward, forward, reduction
from .config import EDGE_LANES, MULTIPROCESSORS, Config, Digits, Tiles, ceil_div
from .constants import plug
from .losses import Stage
from .net.project import OWN_ROWS, project
from .net.small import small_forward
from .problem import Problem
from .schedule import Schedule
from .whole import whole_rows

_PROGRAMS = 4 * MULTIPROCESSORS  # what a grid aims for, of four warps each
_EASY_SHARE = 512  # columns or rows, over which a program's start and end hardly show
_MOST_PLAIN_PROGRAMS = 128 * MULTIPROCESSORS  # in the backward pass without a net
_MOST_SPLITS = 2 * MULTIPROCESSORS  # every split adds to a serial merge
_MOST_SHARD_SPLITS = 4  # or to the traffic
_LEAST_SHARE = 128
_LEAST_ROUND_SPLITS = 4  # that pay for an iterating stage's further launches
_FOLDED_ROWS = 16384  # past this, a launch costs less than one program's going over all rows again
_IN_SAVED = -16  # in place of a start in the scratch tensor: see `forward.state_at`


class Buffers(NamedTuple):
    """The tensors of a pass."""

    ops: Any
    scratch: Any
    result: Any  # or, in the backward pass, its gradient
    d_x: Any = None
    d_target: Any = None
    d_rows: Any = None
    d_scalars: Any = None
    d_link: Any = None
    upstream: Any = None  # that the forward pass is to expect
    stride: int = 0  # of the rows' upstream gradients
    nothing: None = None


def _with_plain(config: Config) -> Config:
    if config.record is None or config.record.plain == config.record.size:
        return config
    differentiable = config.differentiable and config.terms > 0
    return config._replace(plain=config._replace(net=None, differentiable=differentiable))


def _with_edges(config: Config) -> Config:
    """And with the plain loss's constants, in both."""
    edges = None
    if config.tiles.vector:
        tiles = config.tiles._replace(columns=EDGE_LANES, stages=1, edges=True)
        edges = _with_plain(config._replace(tiles=tiles, whole=config.net is None))
    return _with_plain(config)._replace(edges=edges)


def _untiled(config: Config) -> Config:
    """For a launch that reads no logits, and so is the same however they are read."""
    return config._replace(tiles=config.tiles._replace(near=False, vector=0, step=1))


def _holder(state: int) -> str:
    return "ops.saved" if state == _IN_SAVED else "scratch"


def _sharers(length: int, tile: int, lines: int, warps: int) -> int:
    """Programs for each of `lines`. Their shares are short only if the card would not be full."""
    lines = ceil_div(lines * min(warps, 4), 4)
    filling = min(ceil_div(MULTIPROCESSORS, lines), length // max(tile, _LEAST_SHARE))
    return max(1, filling, min(ceil_div(_PROGRAMS, lines), length // max(tile, _EASY_SHARE)))


class Pipeline(Schedule):
    def __init__(self, problem: Problem, like: int | None = None) -> None:
        """A trial's few rows take the kernels and the class splits of a batch of `like` rows."""
        super().__init__(problem.device)
        self.problem, self.config, self.shard = problem, problem.config, problem.options.shard
        self.n, self.columns = problem.n, problem.sizes.logits + problem.config.fixed
        self.like = problem.n if like is None else like
        self.scalars = problem.sizes, problem.n, *problem.numbers

    def _blocks(self, size: int) -> int:
        """An empty batch has one block too, which writes what does not depend on the rows."""
        return max(1, ceil_div(self.n, size))

    def _add_tiled(
        self, kernel: Any, programs: int, tensors: str, *rest: Any, **changes: Any
    ) -> None:
        config = _with_edges(self.config._replace(**changes))
        warps, stages, rest = (
            config.tiles.warps,
            config.tiles.stages,
            (*self.scalars, *rest, config),
        )
        self.add(kernel, programs, tensors, *rest, warps=warps, stages=stages)

    def _splits(self, tiles: Tiles) -> int:
        """Programs that share a row. All ranks must agree on it."""
        if self.shard is None:
            blocks = max(1, ceil_div(self.like, tiles.rows))
            return min(_MOST_SPLITS, _sharers(self.columns, tiles.columns, blocks, tiles.warps))
        # Tiles may differ between ranks, so this counts 64 rows a block and 2,048 columns a tile.
        most = min(_MOST_SHARD_SPLITS, self.shard.total // self.shard.world // 2048)
        return max(1, min(most, ceil_div(_PROGRAMS * 64, max(self.n, 1))))

    def _add_over_ranks(self, start: int, parts: int, size: int) -> int:
        """Where the sum starts, over all ranks, of `parts` neighbouring arrays of `size`."""
        shard, out = self.shard, self.reserve(size)
        assert shard is not None

        def step(buffers: Buffers) -> None:
            each = buffers.scratch.narrow(0, start, parts * size).view(parts, size)
            shard.all_reduce(torch.sum(each, 0, out=buffers.scratch.narrow(0, out, size)))

        self.steps.append(step)
        return out

    def _general(self, digits: Digits, **more: Any) -> Config:
        """The constants of a launch that serves every loss, and so is compiled once for them."""
        own = self.config
        general = Config(own.acc, digits, own.align, self.problem.net_tiles, None, own.net, False)
        return general._replace(**more)

    def _add_net(self) -> None:
        """Fill the net's table and its hidden vectors."""
        net, digits, tiles = self.config.net, self.config.digits, self.problem.net_tiles
        sizes = self.problem.sizes._replace(target_stride=0, offset=0, classes=0, ignore_index=0)
        splits, own = self._splits(tiles), net.units + net.blocks
        size = (own + self.n) * net.projection
        projections = self.reserve(splits * size)
        self.add(
            project,
            1 + (ceil_div(own, OWN_ROWS.value) + tiles.blocks(self.n) * (self.n > 0)) * splits,
            "ops.x ops.rows ops.scalars ops.saved scratch",
            *(sizes, self.n, self.problem.numbers[2], projections, splits),
            _with_edges(
                self._general(
                    Digits(digits.logits, digits.exact),
                    capped=self.config.capped,
                    spares=self.config.spares,
                )
            ),
            warps=tiles.warps,
            stages=tiles.stages,
        )
        if self.shard is not None:
            projections, splits = self._add_over_ranks(projections, splits, size), 1
        blocks = self._blocks(tiles.small_rows)
        self.add(
            small_forward,
            blocks + min(ceil_div(sizes.logits // net.pad + 1, 4), 2 * MULTIPROCESSORS),
            "ops.rows ops.saved scratch",
            *(sizes._replace(x_stride=0), self.n, projections, splits, blocks, self.config.fixed),
            _untiled(self._general(Digits(), spares=self.config.spares)),
        )

    def _add_sweep(self, stage: Stage, earlier: int, splits: int, round: int) -> tuple[int, ...]:
        """Returns where the partial records start, how many a row has, and their size."""
        shard, over = self.shard, self.config.net or self.config.named
        views = 1 if self.config.record.plain == self.config.record.size else 2
        size = ceil_div(views * stage.fields, 4) * 4 + stage.vectors * (over.lanes if over else 0)
        parts, slot = (splits * shard.world, splits * shard.rank) if shard else (splits, 0)
        partials = self.reserve(entries := parts * self.n * size)
        # Adding up buffers that are zero outside each rank's own slots gathers them.
        if shard is not None:
            self.steps.append(lambda b: b.scratch.narrow(0, partials, entries).zero_())
        programs = self.config.tiles.blocks(self.n) * splits * (self.n > 0)
        plugs = plug(stage.sweep), plug(stage.merge)
        rest = earlier, partials, splits, slot, round, *plugs, stage.fields, size
        self._add_tiled(forward.sweep, programs, f"ops scratch {_holder(earlier)}", *rest)
        if shard is not None:
            exchange = shard.all_reduce
            self.steps.append(lambda b: exchange(b.scratch.narrow(0, partials, entries)))
        return partials, parts, size

    def _add_total(self, subtotals: int, count: int) -> None:
        mean = int(self.problem.options.reduction == "mean")
        header = self.n * self.config.named.evidence if self.config.named else 0
        self.add(reduction.total, 1, "ops.saved scratch result", header, subtotals, count, mean)

    def _add_stage(self, stage: Stage, earlier: int, state: int, ending: str = "") -> None:
        """A stage's `ending` is "loss", or "pullback" if it only finishes the net's adjoints."""
        tiles, how = self.config.tiles, self.problem.options.reduction
        splits, blocks = self._splits(tiles), self._blocks(tiles.small_rows)
        rounds = [splits]
        if stage.rounds:
            rounds = [splits] * stage.rounds * (splits >= _LEAST_ROUND_SPLITS) + [1]
        for round, splits in enumerate(rounds):
            source = state if round else earlier
            partials, parts, size = self._add_sweep(stage, source, splits, round)
            last = bool(ending) and round == len(rounds) - 1
            is_loss, subtotals = last and ending == "loss", self.reserve(2 * blocks * last)
            by_row = is_loss and how == "none"
            folds = is_loss and not by_row and stage.folds and self.like <= _FOLDED_ROWS
            outputs = (
                "result nothing" if by_row else "nothing " + ("result" if folds else "nothing")
            )
            self.add(
                forward.finish,
                blocks + (by_row or folds),
                f"ops scratch {outputs} {_holder(source)} {_holder(state)}",
                *(*self.scalars, source, partials, state, subtotals, parts, blocks),
                *(int(how == "mean"), plug(stage.merge), plug(stage.close), stage.fields),
                *(stage.vectors, size, last, _with_plain(_untiled(self.config))),
            )
            if is_loss and not (by_row or folds):
                self._add_total(subtotals, blocks)

    def _add_whole_rows(self, expected: float | None) -> None:
        loss, blocks = self.problem.loss, self._blocks(self.config.tiles.rows)
        reduces = loss.value is None and self.problem.options.reduction != "none"
        tensors = "ops scratch nothing d_x" if reduces else "ops nothing result nothing"
        *earlier, last = [(plug(s.sweep), plug(s.merge), plug(s.close)) for s in loss.stages]
        self._add_tiled(
            whole_rows,
            blocks,
            ("ops nothing nothing result" if loss.value else tensors) + " upstream",
            *(expected or 1.0, *(earlier[0] if earlier else (None,) * 3), *last),
            *(plug(loss.value), None if expected is None else plug(loss.gradient)),
            whole=True,
        )
        if reduces:
            self._add_total(self.reserve(2 * blocks), blocks)

    def forward(self, expected: float | None = None) -> "Pipeline":
        """With the `expected` divisor of the loss, whole rows also get their gradient."""
        loss, tiles = self.problem.loss, self.config.tiles
        if has_whole_rows(self.problem):
            self._add_whole_rows(expected)
            return self
        if self.config.net is not None:
            self._add_net()
        earlier = _IN_SAVED
        for stage in loss.stages[:-1]:
            state = self.reserve(self.n * self.config.record.size)
            self._add_stage(stage, earlier, state)
            earlier = state
        if loss.stages:
            self._add_stage(loss.stages[-1], earlier, _IN_SAVED, "" if loss.value else "loss")
        if loss.value is not None:
            programs = self._blocks(tiles.rows) * ceil_div(self.columns, tiles.columns)
            self._add_tiled(forward.emit, programs, "ops result", plug(loss.value))
        return self

    def backward(self, needs: Needs, by_row: bool, expected: float | None = None) -> "Pipeline":
        """`by_row` is whether each row has an upstream gradient of its own.

        With the divisor that `forward` `expected`, the logits' gradient is there to be scaled.
        """
        loss, net, tiles = self.problem.loss, self.config.net, self.problem.strip_tiles
        state, upstream = _IN_SAVED, "nothing result" if by_row else "result nothing"
        if loss.pullback is not None:
            state, upstream = self.reserve(self.n * self.config.record.size), "nothing nothing"
            earlier = _IN_SAVED if loss.stages else state
            self._add_stage(loss.pullback, earlier, state, "pullback" if net else "")

        strips, groups = ceil_div(self.columns, tiles.columns), self._blocks(tiles.rows)
        if net is not None:  # each group holds its own ∂A, and any edges are a strip
            groups = _sharers(self.n, tiles.rows, strips, tiles.warps)
            strips += tiles.vector > 0
        groups = min(groups, ceil_div(_MOST_PLAIN_PROGRAMS, strips))
        groups = ceil_div(groups, tiles.step) * tiles.step  # so that a group's rows start alike
        shared = "rows" in needs or "scalars" in needs
        summed, count = shared or "link" in needs, groups * strips * shared
        summers = min(MULTIPROCESSORS, self._blocks(8 * tiles.small_rows)) * summed
        shares = traces = 0
        if shared:
            shares = self.reserve(groups * (net.units + 1) * self.problem.sizes.logits)
            traces = self.reserve(count * net.trace)
        sums = self.reserve(summers * self.config.record.sums)
        tiled = "input" in needs or "target" in needs or shared
        self._add_tiled(
            backward.backward,
            summers * (net.chunks if net else 1) + tiled * groups * strips,
            f"ops scratch {upstream} d_x d_target {_holder(state)} stride",
            *(expected or 1.0, state, shares, traces, sums, summers, groups),
            plug(loss.gradient) if expected is None else None,
            *(plug(loss.class_loss) if "target" in needs else None, shared, summed),
            tiles=tiles,
        )
        if self.shard is not None and shared:
            traces, count = self._add_over_ranks(traces, count, net.trace), 1
        if summed:
            self._add_parameters(needs, shares, traces, sums, summers, groups, count)
        return self

    def _add_parameters(self, needs: Needs, *rest: int) -> None:
        own, programs = self.config, 1
        tiles = self.problem.net_tiles
        if "rows" in needs:
            tiles = tiles._replace(columns=self.problem.strip_tiles.columns)
            programs += own.net.chunks * min(ceil_div(self.columns, 128), 2 * MULTIPROCESSORS)
        sizes = self.problem.sizes._replace(x_stride=0, target_stride=0, offset=0, ignore_index=0)
        self.add(
            backward.parameters,
            programs,
            "ops.rows ops.scalars ops.link ops.saved scratch d_rows d_scalars d_link",
            *(sizes, *rest),
            _untiled(
                self._general(
                    Digits(small=own.digits.small),
                    tiles=tiles,
                    record=own.record,
                    terms=own.terms,
                    pinned=own.pinned,
                )
            ),
        )


def has_whole_rows(problem: Problem) -> bool:
    """Whether a program can keep its rows in registers, from the first read to the gradient."""
    config = problem.config
    fits = problem.sizes.logits + config.fixed <= config.tiles.columns
    return fits and config.net is None and problem.options.shard is None
