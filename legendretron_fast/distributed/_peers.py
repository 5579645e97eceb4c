"""The ranks that share the classes, and the handshake that opens every collective call.

Ranks that disagree, or of which one has raised, would wait for each other until the group's
timeout. So each rank checks its own arguments first, and all compare notes before any of them
starts on the arithmetic.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._core.devices import collective_devices
from .._options import Shard

_Result = TypeVar("_Result")


class Report(NamedTuple):
    """One rank's view of a call."""

    logits: int  # that this rank holds
    total: int | None  # over all ranks, if an argument says
    facts: dict[str, Any]  # that must be the same on every rank


class Peers:
    def __init__(self, across: object) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group before shard_classes")
        self.mesh = across if isinstance(across, DeviceMesh) else None
        if self.mesh is not None:
            if self.mesh.ndim != 1:
                raise ValueError(
                    f"across must have one dimension, got {self.mesh}; pass the dimension that "
                    "splits the classes, as in mesh['tp']"
                )
            across = self.mesh.get_group()
        group = dist.group.WORLD if across is None else across
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "across must be a DeviceMesh, a process group that this rank is in, or None; got "
                f"{across!r}"
            )
        self.group, self.rank, self.world = group, group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)
        devices = collective_devices(group)
        self.device = "cpu" if "cpu" in devices else devices[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Peers":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a class-sharded loss cannot be pickled; save its state_dict()")

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """A copy of the first rank's `tensor`."""
        if tensor.is_meta:
            return tensor.detach()
        copy = tensor.detach().to(self.device, copy=True).contiguous()
        dist.broadcast(copy, self.ranks[0], group=self.group)
        return copy.to(tensor.device)

    def shard(self, sizes: list[int]) -> Shard:
        return Shard(sum(sizes[: self.rank]), sum(sizes), self.rank, self.world, self.all_reduce)

    def agree(self, prepare: Callable[[], tuple[_Result, Report]]) -> tuple[_Result, list[int]]:
        """Run `prepare`, and return its result and each rank's logits, or raise on every rank."""
        try:
            result, report = prepare()
            if report.logits == 0:
                raise ValueError(
                    f"rank {self.ranks[self.rank]} holds no classes, and each of the {self.world} "
                    "ranks needs at least one; use fewer ranks, or split the classes more evenly"
                )
        except Exception as error:
            self._exchange(0, 0)
            self._gather(f"{type(error).__name__}: {error}")
            raise
        facts = {"the number of logits over all ranks": report.total, **report.facts}
        digest = hashlib.blake2b(repr(facts).encode(), digest_size=7).digest()
        sizes, digests = self._exchange(report.logits, int.from_bytes(digest, "little"))
        if 0 in sizes or len(set(digests)) > 1:
            raise self._disagreement(self._gather(facts))
        if report.total is not None and report.total != sum(sizes):
            raise ValueError(
                f"the ranks hold {sizes} logits, {sum(sizes)} in all, but num_classes, the class "
                f"weights or the DTensor's shape call for {report.total}"
            )
        return result, sizes

    def _exchange(self, logits: int, digest: int) -> list[list[int]]:
        table = torch.zeros(2, self.world, dtype=torch.int64, device="cpu")
        table[0, self.rank], table[1, self.rank] = logits, digest
        table = table.to(self.device)
        self.all_reduce(table)
        return table.tolist()

    def _gather(self, note: object) -> list[Any]:
        notes: list[Any] = [None] * self.world
        dist.all_gather_object(notes, note, group=self.group)
        return notes

    def _disagreement(self, notes: list[Any]) -> Exception:
        for rank, note in zip(self.ranks, notes, strict=True):
            if isinstance(note, str):
                return RuntimeError(f"rank {rank} of a class-sharded loss raised {note}")
        differences = []
        for name in dict.fromkeys(name for note in notes for name in note):
            values = [note.get(name) for note in notes]
            if len(set(map(repr, values))) > 1:
                differences.append(f"{name}: {values}")
        return ValueError(f"ranks {self.ranks} disagree about {'; '.join(differences)}")
