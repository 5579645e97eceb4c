"""Fails unless the C++ kernels work on torch's threads: a second pool would spin against them.

It is a script for Linux, since it must see torch alone first. It needs only torch and the package.
"""

import os
import re
import time
from pathlib import Path

os.environ["OMP_WAIT_POLICY"] = "passive"  # so that a worker sleeps after each piece of work

import torch

THREADS, CALLS = 3, 20


def openmp_runtimes():
    return set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", Path("/proc/self/maps").read_text()))


def sleeps():
    """How often each thread of this process has gone to sleep."""
    statuses = {
        task.name: (task / "status").read_text() for task in Path("/proc/self/task").iterdir()
    }
    return {
        thread: int(re.search(r"\bvoluntary_ctxt_switches:\s*(\d+)", status)[1])
        for thread, status in statuses.items()
    }


def check():
    torch.set_num_threads(1)
    x, y = torch.randn(256, 4000, requires_grad=True), torch.randint(4000, (256,))
    torch.nn.functional.cross_entropy(x, y).backward()  # a GPU build starts autograd's threads
    torch.set_num_threads(THREADS)
    others = sleeps().keys()
    x.exp()
    threads, runtimes = sleeps().keys(), openmp_runtimes()
    workers = threads - others
    assert len(workers) == THREADS - 1 and runtimes, (workers, runtimes)

    import legendretron_fast as lf

    lf.LegendreTronLoss(4000, backend="cpu")(x, y).backward()
    assert openmp_runtimes() == runtimes, f"{openmp_runtimes() - runtimes} is a second runtime"
    assert sleeps().keys() == threads, f"{len(threads)} threads became {len(sleeps())}"

    # This call gives torch nothing to share out, so only our kernel can wake the workers.
    criterion, before = lf.CrossEntropyLoss(backend="cpu"), sleeps()
    for _ in range(CALLS):
        criterion(x.detach(), y)
        time.sleep(0.005)
    woken = [sleeps()[worker] - before[worker] for worker in workers]
    assert min(woken) >= CALLS // 2, f"{CALLS} calls woke torch's workers {woken} times"
    print(f"torch {torch.__version__} shares {THREADS} threads through {', '.join(runtimes)}")


if __name__ == "__main__":
    check()
