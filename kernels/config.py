"""What a kernel is compiled for, the tile sizes, and the layout of the buffers between launches.

Nothing here depends on the number of rows, so a new batch size compiles nothing.
"""

from functools import cache
from typing import Any, NamedTuple

from legendretron_fast._core.net_layout import scalar_count

# An H100's. It is not read from the device, so that every card and rank sums in the same order.
MULTIPROCESSORS = 132
FIELDS = 8  # scalars at the head of a row's record
CHUNK = 16  # units that a product with an R × R matrix takes at a time: the least that tl.dot does


def power_of_two(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class RawLayout(NamedTuple):
    """Where the fields of `net_layout.Scalars` start in a block's row, after its first three."""

    out_weight: int
    bias: int
    link_bias: int
    shift: int
    log_scale: int
    link_weight: int
    size: int


class TableLayout(NamedTuple):
    """Where the net's effective parameters start in its table. See `net/table.py`."""

    # By unit
    scale: int
    bias: int
    omega: int
    before: int
    after: int
    mean: int
    # By block
    alpha: int
    linear: int
    linear_mean: int
    # Unit by unit
    link: int
    ratio: int
    mix: int
    # Block by unit
    linear_ratio: int
    linear_mix: int
    size: int


class Net(NamedTuple):
    blocks: int
    width: int
    depth: int
    centered: bool
    learn_scale: bool
    block_units: int
    units: int  # R
    lanes: int  # R, padded to a tile
    block_lanes: int  # blocks, padded to a tile
    chunks: int
    projection: int  # width of a row's projections and its sum
    hidden: int  # width of a row's q, t, d and c
    trace: int  # width of what a backward program adds up over its classes
    raw: RawLayout
    table: TableLayout


def _starts(first: int, sizes: list[int]) -> list[int]:
    return [first + sum(sizes[:i]) for i in range(len(sizes) + 1)]


@cache
def describe_net(blocks: int, width: int, depth: int, centered: bool, learn_scale: bool) -> Net:
    units, linked = blocks * width * depth, (depth - 1) * (width // 2)
    lanes, block_lanes = power_of_two(units, CHUNK), power_of_two(blocks, CHUNK)
    raw = _starts(3, [width, width * depth, linked, linked, linked])
    table = [lanes] * 6 + [block_lanes] * 3 + [lanes * lanes] * 3 + [block_lanes * lanes] * 2
    return Net(
        blocks=blocks,
        width=width,
        depth=depth,
        centered=centered,
        learn_scale=learn_scale,
        block_units=width * depth,
        units=units,
        lanes=lanes,
        block_lanes=block_lanes,
        chunks=lanes // CHUNK,
        projection=lanes + 4,
        hidden=4 * lanes,
        trace=lanes + block_lanes + 1,
        raw=RawLayout._make([*raw, scalar_count(width, depth)]),
        table=TableLayout._make(_starts(0, table)),
    )


class RecordLayout(NamedTuple):
    """A row's record: `FIELDS` scalars, two vectors over the link's terms, two over the units.

    Partial results of a sweep and the state that the backward pass reads both have this form.
    """

    term_lanes: int
    terms: int  # where the vectors start
    units: int
    size: int
    # A summing program's result is the net's two matrices and four vectors, then the link's two.
    link_sums: int
    sums: int


@cache
def describe_record(terms: int, lanes: int) -> RecordLayout:
    term_lanes = power_of_two(terms, 2) if terms else 0
    units, link_sums = FIELDS + 2 * term_lanes, 2 * lanes * lanes + 4 * lanes
    return RecordLayout(
        term_lanes, FIELDS, units, units + 2 * lanes, link_sums, link_sums + 2 * term_lanes
    )


class Tiles(NamedTuple):
    rows: int  # of a tile of logits
    columns: int
    small_rows: int  # for the kernels that see only per-row vectors
    stages: int  # of the loops' prefetching


@cache
def gpu_tiles(columns: int, lanes: int, element_size: int, align: int) -> tuple[Tiles, Tiles]:
    """For kernels that walk along the rows, and for the one that walks down the columns.

    Under a net, each is long on the side that shares what the walk must load beside the logits.
    They are sized for four warps, no spills and 99 KB of shared memory: see bench/gpu/report.py.
    """
    if not lanes:
        width = min(power_of_two(columns, 16), 2048)
        return (Tiles(2048 // width, width, 128, 1),) * 2
    if element_size == 8:
        return (Tiles(16, 32 if lanes <= 32 else 16, 16, 1),) * 2
    # Wider logits, or scalar loads with an address each, leave registers for half the strip.
    room = 2048 if (element_size, align) == (2, 8) else 1024
    strip = min(power_of_two(columns, 32), max(32, room // lanes))
    if lanes <= 32:
        return Tiles(64, 32, 16, 3), Tiles(16, strip, 16, 3)
    return Tiles(32, 32, 16, 1), Tiles(16, strip, 16, 1)


def interpreter_tiles(n: int, columns: int, lanes: int) -> tuple[Tiles, Tiles]:
    """The interpreter pays by the operation, hardly by the element, and compiles nothing."""
    width = min(power_of_two(columns, 2), 2**19 // max(lanes, 16))
    small_rows = min(power_of_two(n, 2), 1024)
    return (Tiles(min(small_rows, 2**19 // width), width, small_rows, 1),) * 2


class Config(NamedTuple):
    """The constants of a call. Options that are off leave no code behind."""

    acc: Any  # the Triton dtype of all arithmetic
    precision: str  # of `numerics.product`
    exact: bool  # whether TF32 holds the logits as the net sees them
    align: int  # divides the number of logits and the row strides
    tiles: Tiles
    record: RecordLayout
    net: Any  # a Net or None. Triton 3.6 passes it on only through a `tl.constexpr` variable.
    target: str  # "labels", "probabilities", "gradient" (of a map's result) or "none"
    dense: bool  # whether the target's mass is spread over the classes
    smoothed: bool
    capped: bool
    fixed: int  # 1 if a logit of 0 follows the last column, as under "softmax+"
    variant: str  # the loss's own choice among its forms
    terms: int
    pinned: bool
    differentiable: bool
