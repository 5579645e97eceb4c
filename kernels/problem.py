"""What the row pipeline's kernels are compiled for and told, given a call's operands."""

from math import gcd
from typing import Any, NamedTuple

import torch

from legendretron_fast._ops.backends import allows_tf32
from legendretron_fast._options import TRAITS, Operands, Options, class_count, holds_fixed_class
from legendretron_fast.reference.noisy import FIELDS

from . import config, losses, runtime
from .call import Sizes
from .config import (
    HEADER,
    Config,
    Demands,
    Digits,
    Named,
    Net,
    Tiles,
    describe_net,
    describe_record,
)
from .constants import FLOAT32, FLOAT64

_SHORT_ROW = 512  # logits, beside which a tile for the edges costs more than wide loads save


class Problem(NamedTuple):
    n: int
    sizes: Sizes
    numbers: tuple[float, ...]  # label smoothing, z-loss, softcap, entmax's α − 1, the plain share
    config: Config
    loss: losses.RowLoss
    options: Options
    device: torch.device
    net_tiles: Tiles  # for the net's own launches, which are the same under every loss
    strip_tiles: Tiles  # for the backward kernel


def choose_tiles(n: int, columns: int, demands: Demands) -> Tiles:
    if runtime.INTERPRETED:
        return config.interpreter_tiles(n, columns, demands.lanes, demands.named)
    return config.gpu_tiles(columns, demands)


def _describe(ops: Operands, options: Options) -> tuple[int, Net | None, Named | None]:
    """The link's number of terms, the net and the named classes."""
    x, rows, link, net = ops.input, ops.rows, ops.link, None
    if rows is not None:
        shape = int(rows.shape[0]), options.width, int(rows.shape[1] - 1) // options.width
        digits = 0 if runtime.multiplies_whole(x.dtype) else config.stored_digits(x.dtype)
        net = describe_net(*shape, options.loss != "softmax+", options.learn_scale, digits)
        widest = choose_tiles(1, int(rows.shape[2]) + 1, Demands(net.lanes, x.element_size()))
        net = net._replace(pad=widest.columns)
    named = None
    if ops.sources is not None:
        lines, slots = int(ops.sources.shape[1:-1].numel()), int(ops.sources.shape[-1])
        named = config.describe_named(lines, slots, int(ops.rates.shape[-1]), FIELDS + slots)
    return 0 if link is None else int(link.shape[1]) + options.pinned, net, named


def _has_plain_loss(operation: str, ops: Operands, options: Options) -> bool:
    return operation == "loss" and ops.rows is not None and options.plain_share > 0


def saved_size(operation: str, ops: Operands, options: Options) -> int:
    """`call.unpack` finds the parts."""
    terms, net, named = _describe(ops, options)
    record = describe_record(terms, net, named, _has_plain_loss(operation, ops, options))
    size, by_row = HEADER, 0 if operation == "net" else record.size
    by_row += named.evidence if named else 0
    if net is not None:
        size += net.table.size + (ops.input.shape[1] // net.pad + 1) * net.pad * (net.factor + 1)
        by_row += net.hidden
    return size + ops.input.shape[0] * by_row


def _row_stride(matrix: Any) -> int:
    # A lone row's stride is arbitrary, and Triton would compile anew for it.
    return matrix.stride(0) if len(matrix) > 1 else matrix.shape[1]


def _fit_tiles(
    n: int, columns: int, stride: int, align: int, demands: Demands, parts: bool
) -> Tiles:
    """With `parts`, rows may be read as a body and its edges."""
    wide = choose_tiles(n, columns, demands._replace(aligned=True))
    found = config.with_body(wide, n, stride, align, demands) if parts else None
    tiles = found or choose_tiles(n, columns, demands)
    if found and found.vector * demands.element_size < 8:  # whose addresses fill the registers
        tiles = found._replace(
            columns=choose_tiles(n, columns, demands._replace(aligned=False)).columns
        )
    reach = (tiles.rows * tiles.step + 1) * max(stride, columns + tiles.columns)
    return tiles._replace(near=demands.lanes > 0 and reach < 2**31)


def describe(operation: str, ops: Operands, options: Options, differentiable: bool) -> Problem:
    """Of a pass. `ops.target` may also be a map's upstream gradient, or the allowed classes."""
    x, target, shard = ops.input, ops.target, options.shard
    is_map = operation not in ("loss", "noisy")
    n, logits = x.shape
    predicts = operation in losses.PREDICTIONS
    fixed = 0 if is_map and not predicts else holds_fixed_class(options)
    x_stride, target_stride, kind = _row_stride(x), 0, "none"
    if target is not None and target.is_floating_point():
        target_stride, kind = _row_stride(target), "gradient" if is_map else "probabilities"
    elif target is not None and predicts:
        target_stride, kind = _row_stride(target), "allowed"
    elif target is not None:
        kind = "labels"
    smoothing, z_loss = map(float, (0, 0) if is_map else (options.label_smoothing, options.z_loss))
    softcap = float(options.softcap or 0)

    terms, net, named = _describe(ops, options)
    lanes = net.lanes if net else 0
    spread = smoothing > 0 or kind in ("probabilities", "gradient")
    loss = losses.choose(
        operation, options, losses.Form(spread, lanes * differentiable, terms, named)
    )
    dense = loss.dense and kind != "none"
    digits = Digits()
    if net and not runtime.multiplies_whole(x.dtype):
        digits = config.choose_digits(x.dtype, net, softcap > 0, dense, allows_tf32())
    size, align = (
        x.element_size(),
        gcd(8, logits, x_stride, 0 if fixed or ops.ids is not None else target_stride),
    )
    demands = Demands(lanes, size, loss.light and not dense, align * size >= 8)
    plain = _has_plain_loss(operation, ops, options)
    demands = demands._replace(
        generation=runtime.generation(x.device), named=named.lanes if named else 0
    )
    # The gradient's rows must start as the logits' do.
    alike = options.overwrite or not differentiable or (x_stride - logits) * size % 16 == 0
    # No tile of a body has room for a fixed class, which every shard has in its trial.
    parts = loss.unordered and kind == "labels" and not TRAITS[options.loss].fixed_class
    parts = parts and alike and logits > _SHORT_ROW
    constants = Config(
        acc=FLOAT64 if size == 8 else FLOAT32,
        digits=digits,
        align=align,
        tiles=_fit_tiles(n, logits + fixed, x_stride, align, demands, parts),
        record=describe_record(terms, net, named, plain),
        net=net,
        capped=softcap > 0,
        spares=predicts and net is not None and options.plain_share > 0,
        named=named,
        overwrite=options.overwrite and differentiable,
        target=kind,
        dense=dense,
        smoothed=smoothing > 0,
        fixed=fixed,
        variant=loss.variant,
        terms=terms,
        pinned=options.pinned and terms > 0,
        differentiable=differentiable and (net is not None or terms > 0),
        predicts=predicts,
    )
    sizes = Sizes(
        logits=logits,
        x_stride=x_stride,
        target_stride=target_stride,
        offset=shard.offset if shard else 0,
        total=shard.total if shard else logits,
        classes=class_count(logits, options),
        ignore_index=int(options.ignore_index),
    )
    numbers = smoothing, z_loss, softcap, float(options.alpha - 1), float(options.plain_share)
    own = demands._replace(lanes=lanes or config.CHUNK, light=True)
    own_tiles = _fit_tiles(n, logits, x_stride, align, own, parts and net is not None)
    own_tiles = own_tiles._replace(near=False)  # `project` has registers to spare
    strip_tiles = _fit_tiles(
        n, logits + fixed, x_stride, align, demands._replace(strips=True), parts
    )
    return Problem(n, sizes, numbers, constants, loss, options, x.device, own_tiles, strip_tiles)
