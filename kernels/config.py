"""What a kernel is compiled for, the tile sizes, and the layout of the buffers between launches.

Only `with_body` depends on the number of rows, so a new batch size seldom compiles anything.
"""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch

from legendretron_fast._core.net_layout import scalar_count

# An H100's. It is not read from the device, so that every card and rank sums in the same order.
MULTIPROCESSORS = 132
HEADER = 4  # entries in `saved`: the mean's divisor, repeated to keep the rest aligned
FIELDS = 8  # scalars at the head of a row's state
CHUNK = 16  # units that a product with an R × R matrix takes at a time: the least that tl.dot does
EDGE_LANES = 16  # of the tile that holds a row's edges: see `lanes.py`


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
    digits: int  # of a factor that is stored ready for products: see `products.store_factor`
    factor: int  # width of such a factor
    pad: int  # the stored columns of A and b are whole tiles of this width
    projection: int  # width of a row's projections and its sum
    hidden: int  # width of a row's q, t and d, and its factor c
    trace: int  # width of what a backward program adds up over its classes
    raw: RawLayout
    table: TableLayout


def _starts(first: int, sizes: list[int]) -> list[int]:
    return [first + sum(sizes[:i]) for i in range(len(sizes) + 1)]


@cache
def describe_net(
    blocks: int, width: int, depth: int, centered: bool, learn_scale: bool, digits: int
) -> Net:
    units, linked = blocks * width * depth, (depth - 1) * (width // 2)
    lanes, block_lanes = power_of_two(units, CHUNK), power_of_two(blocks, CHUNK)
    factor = lanes * max(digits, 2) // 2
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
        digits=digits,
        factor=factor,
        pad=0,
        projection=lanes + 4,
        hidden=3 * lanes + factor,
        trace=lanes + block_lanes + 1,
        raw=RawLayout._make([*raw, scalar_count(width, depth)]),
        table=TableLayout._make(_starts(0, table)),
    )


class Named(NamedTuple):
    """The classes that a row's loss reads by name. See `named.py`."""

    lines: int
    slots: int  # of a line
    line_lanes: int  # the slots, padded to a tile
    lanes: int
    rates: int  # of a line
    evidence: int  # entries that a row has at the start of `saved`
    evidence_lanes: int


def describe_named(lines: int, slots: int, rates: int, evidence: int) -> Named:
    line_lanes = power_of_two(slots, 2)
    return Named(
        lines, slots, line_lanes, lines * line_lanes, rates, evidence, power_of_two(evidence)
    )


class RecordLayout(NamedTuple):
    """A row's state: `FIELDS` scalars, two vectors over the link's terms, then dd, dq and du.

    In the place of those three, named classes have their gradients and columns, then the label's.
    """

    term_lanes: int
    terms: int  # where the vectors start
    units: int
    plain: int  # where the state of the plain loss starts, if there is one
    size: int
    # A summing program's result is the net's two matrices and four vectors, then the link's two.
    link_sums: int
    sums: int


@cache
def describe_record(terms: int, net: Net | None, named: Named | None, plain: bool) -> RecordLayout:
    lanes, factor = (net.lanes, net.factor) if net else (0, 0)
    term_lanes = power_of_two(terms, 2) if terms else 0
    units, link_sums = FIELDS + 2 * term_lanes, 2 * lanes * lanes + 4 * lanes
    size, sums = units + 2 * lanes + factor, link_sums + 2 * term_lanes
    size += 2 * named.lanes + 4 if named else 0
    return RecordLayout(term_lanes, FIELDS, units, size, size + units * plain, link_sums, sums)


class Digits(NamedTuple):
    """How many bfloat16 digits stand for each kind of factor in a product. See `products.py`.

    Three hold a float32, two a float16 and one a bfloat16. None at all leaves the factor as it is.
    """

    logits: int = 0
    exact: int = 0  # A in A x, which feels the logits' common offset unless it is centred
    small: int = 0  # A elsewhere, c and du
    mass: int = 0  # tiles of probabilities, whose products reach the logits' gradient
    dz: int = 0  # whose products reach only the parameters' gradients


def stored_digits(dtype: torch.dtype) -> int:
    return 3 if dtype is torch.float32 else 2


def choose_digits(dtype: torch.dtype, net: Net, capped: bool, dense: bool, tf32: bool) -> Digits:
    if dtype is torch.float32:
        return Digits(3, 3, 2, 2, 2) if tf32 else Digits(3, 3, 3, 3, 3)
    own = 1 if dtype is torch.bfloat16 else 2
    # A spread target's product cancels that of the probabilities, so neither may be rounded.
    return Digits(3 if capped else own, 2 if net.centered else 3, 2, 2 if dense else own, 1)


class Tiles(NamedTuple):
    rows: int  # of a tile of logits
    columns: int
    small_rows: int  # for the kernels that see only per-row vectors
    warps: int = 4
    stages: int = 1  # of the loops' prefetching
    near: bool = False  # whether offsets within a tile fit 32 bits
    # Where rows are read as a body and its edges: see `lanes.py`.
    vector: int = 0  # logits of one load
    step: int = 1  # between a tile's rows
    edges: bool = False  # whether this is the edges' tile

    def blocks(self, n: int) -> int:
        """An empty batch has some too, which write what does not depend on the rows."""
        return max(1, ceil_div(n, self.rows * self.step)) * self.step


def _plain_tiles(columns: int, light: bool) -> Tiles:
    """Without a net. A row of up to 8,192 logits is one tile, or 4,096 unless the work is `light`.

    A row goes to as few warps as their registers allow, since each repeats the row's scalar work.
    """
    width = power_of_two(columns, 16)
    if width > (8192 if light else 4096):
        return Tiles(1, 4096 if light else 2048, 128)
    if light:
        return Tiles(max(1, 1024 // width), width, 128, max(1, width // 2048))
    return Tiles(max(1, 512 // width), width, 128, max(1, width // 512))


class Demands(NamedTuple):
    """What decides a kernel's tiles, beside the number of classes."""

    lanes: int  # of the net, or 0
    element_size: int
    light: bool = True  # whether a logit's work takes few registers
    aligned: bool = True  # whether logits load 8 bytes or more at a time, or in vectors of a body
    strips: bool = False  # whether it is the backward kernel
    generation: int = 9  # of an NVIDIA card; Hopper's products take factors from shared memory
    named: int = 0  # lanes of named classes


def _net_tiles(demands: Demands) -> Tiles:
    """Sized for no spills in the default net and 99 KB of shared memory: see bench/gpu/report.py.

    Hopper's quick tensor-core instruction wants 64 rows.
    """
    if demands.element_size == 8:
        return Tiles(16, 32 if demands.lanes <= 32 else 16, 16)
    if demands.lanes > 32:
        return Tiles(32, 16 if demands.lanes > 64 and demands.strips else 32, 16)
    wide = demands.light and demands.aligned and demands.lanes == CHUNK
    roomy = wide and demands.element_size == 2 and demands.generation == 9
    # At 64 rows a B200's products go through its tensor memory, which makes them spill and takes
    # twice the instructions. So the newer cards get half the rows, on half the warps.
    rows, warps = (32, 2) if demands.generation >= 10 else (64, 4)
    if demands.strips:
        return Tiles(rows, 64 if roomy else 32, 16, warps, 1 + demands.aligned + wide)
    return Tiles(rows, 128 if roomy else 64 if wide else 32, 16, warps, 3)


def gpu_tiles(columns: int, demands: Demands) -> Tiles:
    if demands.lanes:
        return _net_tiles(demands)
    tiles = _plain_tiles(columns, demands.light and demands.element_size < 8)
    if demands.named:  # they are compared pair by pair, at most 32 pairs to a thread
        pairs = demands.named**2
        warps = max(tiles.warps, pairs // 1024)
        return Tiles(
            min(tiles.rows, 1024 * warps // pairs), tiles.columns, min(4096 // pairs, 64), warps
        )
    return tiles


def with_body(tiles: Tiles, n: int, stride: int, align: int, demands: Demands) -> Tiles | None:
    """`tiles` for the widest loads that these rows can fill, or None if `align` gives as much.

    Rows that lie a step apart come in groups of that many blocks, which few rows would leave empty.
    And a net's backward program keeps to one of each group, so it needs two to pay for its sums.
    """
    for vector in 16 // demands.element_size, 4 // demands.element_size:
        if vector <= align:
            break
        step = vector // gcd(vector, stride) if tiles.rows > 1 else 1
        found = tiles._replace(vector=vector, step=step)
        fills = 8 * found.blocks(n) <= 9 * tiles.blocks(n)
        pays = not demands.strips or found.blocks(n) >= 2 * step
        if step == 1 or (demands.lanes and fills and pays):
            return found
    return None


def interpreter_tiles(n: int, columns: int, lanes: int, named: int = 0) -> Tiles:
    """The interpreter pays by the operation, hardly by the element, and compiles nothing."""
    width = min(power_of_two(columns, 2), 2**19 // max(lanes, 16))
    small_rows = min(power_of_two(n, 2), 2**18 // max(named, 16) ** 2)
    return Tiles(min(small_rows, 2**19 // width), width, small_rows)


class Config(NamedTuple):
    """The constants of a call. Options that are off leave no code behind."""

    acc: Any  # the dtype of all arithmetic, from `constants.py`
    digits: Digits
    align: int  # divides the number of logits and the row strides
    tiles: Tiles
    record: Any  # a RecordLayout
    net: Any  # a Net or None. Triton 3.6 passes it on only through a `tl.constexpr` variable.
    capped: bool
    spares: bool = False  # whether a prediction takes wide rows round the net
    # The launches that come before the loss leave the rest as they are, and so serve every loss.
    plain: Any = None  # under a plain share, the Config of that loss, which has no net
    edges: Any = None  # where rows have edges, the Config of their tile
    named: Any = None  # a Named or None, likewise
    overwrite: bool = False  # whether the logits' gradient goes in their place
    whole: bool = False  # whether a row is one tile, which stays in registers
    target: str = "none"  # or "labels", "probabilities", "gradient" (of a map) or "allowed"
    dense: bool = False  # whether the target is read as a mass on every class
    smoothed: bool = False
    fixed: int = 0  # 1 if a logit of 0 follows the last column, as under "softmax+"
    variant: str = ""  # the loss's own choice among its forms
    terms: int = 0
    pinned: bool = False
    differentiable: bool = False
    predicts: bool = False  # whether the result is a prediction, which covers the fixed class
