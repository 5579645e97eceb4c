"""Splitting a loss's parameters by class, and describing the parts to checkpoints."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from .._core.torch_state import sharded_tensors
from ._peers import Peers

_CLASS_DIM = 2  # of `rows`


def chunk_sizes(total: int, world: int) -> list[int]:
    """The split of `torch.chunk` and of DTensor's `Shard`, whose last parts may be empty."""
    step = -(-total // world)
    return [max(0, min(step, total - rank * step)) for rank in range(world)]


def part_of(whole: Tensor, name: str, peers: Peers, sizes: list[int]) -> Tensor:
    """This rank's form of a parameter that every rank has whole. No traffic."""
    part = whole
    if name == "rows":
        part = whole.split(sizes, _CLASS_DIM)[peers.rank].clone(
            memory_format=torch.contiguous_format
        )
    if peers.mesh is None:
        return part
    placement = dtensor.Shard(_CLASS_DIM) if name == "rows" else dtensor.Replicate()
    return DTensor.from_local(
        part, peers.mesh, [placement], shape=whole.shape, stride=whole.contiguous().stride()
    )


def fitted(whole: Tensor, name: str, like: Tensor, peers: Peers, sizes: list[int]) -> Tensor:
    """`whole`, split as the parameter `like` is by now: FSDP2 may have split it further."""
    if not isinstance(like, DTensor):
        return part_of(whole, name, peers, sizes)
    if peers.mesh is None:
        whole = part_of(whole, name, peers, sizes)
    return dtensor.distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def described(rows: Tensor, peers: Peers, sizes: list[int]) -> Any:
    """Plain local `rows`, split along their last dimension, with their place in the whole.

    A DTensor cannot always express that. `torch.distributed.checkpoint` takes a plain tensor to be
    the same on every rank, and would keep only one rank's.
    """
    if isinstance(rows, DTensor):
        raise RuntimeError(
            "FSDP2 cannot checkpoint a loss that was sharded across a process group; give "
            "shard_classes a DeviceMesh"
        )
    sharded_tensor, construct = sharded_tensors()
    if construct is None:
        raise RuntimeError(
            "this torch has no ShardedTensor, which the state dict of a loss that was sharded "
            "across a process group needs; give shard_classes a DeviceMesh"
        )
    others = rows.shape[:-1]
    places = [
        sharded_tensor.ShardMetadata(
            [0] * len(others) + [sum(sizes[:i])], [*others, sizes[i]], f"rank:{rank}/{rows.device}"
        )
        for i, rank in enumerate(peers.ranks)
    ]
    whole = sharded_tensor.ShardedTensorMetadata(
        places,
        torch.Size([*others, sum(sizes)]),
        sharded_tensor.TensorProperties.create_from_tensor(rows),
    )
    return construct(
        [sharded_tensor.Shard(rows, places[peers.rank])], whole, process_group=peers.group
    )


def loadable(
    stored: Any, name: str, like: Tensor, whole: tuple[int, ...], peers: Peers, sizes: list[int]
) -> Any:
    """A state dict's entry in the form of the parameter `like`, if it is whole or `described`."""
    if hasattr(stored, "local_tensor"):  # a ShardedTensor
        return stored.local_tensor()
    if isinstance(stored, Tensor) and not isinstance(stored, DTensor) and stored.shape == whole:
        return fitted(stored.detach(), name, like, peers, sizes)
    return stored
