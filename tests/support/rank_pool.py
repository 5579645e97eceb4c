"""Gloo processes on loopback that stay up, so that many tests share one start."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from support import emulation

_TIMEOUT = 600  # seconds. A hang fails its test after this long.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "legendretron_fast.distributed._sharded",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "pytest",
    ]
)


def _serve(pipe, rank, world, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=_TIMEOUT), world_size=world, rank=rank
    )
    while True:
        check, arguments, arch = pipe.recv()
        try:
            torch.manual_seed(0)
            with emulation.device(arch) as gpu:
                check(*arguments)
            pipe.send(gpu.binaries if gpu else set())
        except BaseException:
            pipe.send(f"rank {rank} of {world}:\n{traceback.format_exc()}")


class RankPool:
    def __init__(self, world):
        self.world, self.processes = world, {}

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.world):
            ours, theirs = _CONTEXT.Pipe()
            arguments = theirs, rank, self.world, os.path.join(self.folder.name, "store")
            self.processes[ours] = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            self.processes[ours].start()
            theirs.close()

    def run(self, check, *arguments):
        """Call `check` on every rank. After a failure the next call gets new processes.

        If the caller is on an emulated GPU, so are the ranks, and their launches count as its own.
        """
        gpu = emulation.active()
        if not self.processes:
            self._start()
        try:
            busy = list(self.processes)
            for pipe in busy:
                pipe.send((check, arguments, gpu and gpu.arch))
            while busy:
                ready = wait(busy, _TIMEOUT)
                assert ready, f"{len(busy)} ranks hang"
                for pipe in ready:
                    answer = pipe.recv()
                    assert isinstance(answer, set), answer
                    if gpu:
                        gpu.binaries |= answer
                    busy.remove(pipe)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self.processes:
            for process in self.processes.values():
                process.kill()
                process.join()
            self.processes = {}
            self.folder.cleanup()
