"""Find a loss that was left outside a data-parallel model, where each rank would learn its own.

Nothing here communicates, so a lone rank or `DistributedDataParallel.join()` cannot trip on it.
"""

import gc
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.optimisers import held_by
from .._core.torch_state import averaged_by, is_fsdp_managed


def several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def only_scaled(gradient: Any, own: Any) -> bool:
    """Whether `gradient` is `own` but for clipping or a loss scale, and so no mean over ranks."""
    if gradient is None:
        return True
    # A DTensor's norm would take a collective.
    local = [t.to_local() if hasattr(t, "to_local") else t for t in (gradient, own)]
    a, b = (t.detach().flatten().float() for t in local)
    tolerance = max(1e-4, 2 * torch.finfo(own.dtype).eps) * a.norm() * b.norm()
    return bool((a * b.norm() - b * a.norm()).norm() <= tolerance)


def _ranks(group: Any) -> set[int]:
    try:
        return set(dist.get_process_group_ranks(group))
    except KeyError:  # of a job that has ended
        return set()


def check_averaged(loss: Any, parameter: Tensor, stepping: list[Optimizer]) -> None:
    """Raise if `stepping` train a data-parallel model, but nothing averages `parameter`."""
    if is_fsdp_managed(loss):
        return
    trained = {id(p): p for optimiser in stepping for p in held_by(optimiser)}
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    spans: dict[str, set[int]] = {"DistributedDataParallel": set(), "FSDP": set()}
    for each in gc.get_objects():  # torch keeps no list of its wrappers
        kind = type(each)
        if issubclass(kind, nn.parallel.DistributedDataParallel) and hasattr(each, "reducer"):
            averaged = set(map(id, averaged_by(each)))
            if id(parameter) in averaged:
                return
            if averaged & trained.keys():
                spans["DistributedDataParallel"] |= _ranks(each.process_group)
        elif fsdp and issubclass(kind, fsdp.FullyShardedDataParallel):
            if any(id(p) in trained for p in each.parameters()):
                spans["FSDP"] |= _ranks(each.process_group)
        elif fsdp and issubclass(kind, fsdp.FSDPModule):
            # Its parameters are gathered copies at this point, so ask the optimisers for theirs.
            shapes = {p.shape for p in each.parameters()}
            for p in trained.values():
                if hasattr(p, "device_mesh") and p.shape in shapes:
                    spans["FSDP"].update(p.device_mesh.mesh.flatten().tolist())

    # The ranks that share a loss's classes see the same rows, and so agree without a wrapper.
    agreeing = set(loss._peers.ranks) if hasattr(loss, "_peers") else {dist.get_rank()}
    for wrapper, ranks in spans.items():
        if ranks - agreeing:
            raise RuntimeError(
                f"the model is trained under {wrapper}, but its {type(loss).__name__} is not, so "
                "each rank would learn a different loss. Make the loss a submodule of the model "
                "before you wrap that, or call it through DistributedDataParallel(criterion), or "
                "freeze it with criterion.requires_grad_(False)."
            )
